"""Servers of the modules in `apps`, and ways to look at what a loader draws from them."""

from itertools import islice

from tests.support import Server, get_json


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


def describe(url, name):
    """What the server says of a dataset."""
    return get_json(url, f"/v1/datasets/{name}")


def padding_share(masks):
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def serve_inspected(names, *arguments, **options):
    """A server for these names in `apps.inspected`."""
    targets = [f"tests.support.apps.inspected:{name}" for name in names.split()]
    return Server(*targets, "--workers", 2, *arguments, **options)
