"""What the end-to-end tests of loading and resuming share."""

from itertools import islice

from tests.support import Server


def serve_module(module, *arguments, **options):
    """A server for every name in a module's `SERVED`."""
    return Server(*[f"{module.__name__}:{name}" for name in module.SERVED], *arguments, **options)


def drawn(loader, steps=None):
    """The indices of each batch of one loop, which is left after `steps` where that is given."""
    return [loader.last.indices for _ in islice(loader, steps)]


def flat(batches):
    return [index for batch in batches for index in batch]


def dealt(ranks):
    """The ranks' batches in the order that they were dealt."""
    return [rank[step] for step in range(max(map(len, ranks))) for rank in ranks if step < len(rank)]
