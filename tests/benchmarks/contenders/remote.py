"""batchwire: a `RemoteLoader` in this process, and a server beside it for each worker count."""

import inspect
from itertools import count, islice
from pathlib import Path

from batchwire import RemoteLoader
from tests.benchmarks.contenders.base import Contender
from tests.benchmarks.relay import relayed
from tests.benchmarks.results import require
from tests.benchmarks.servers import serving, target

_PATIENCE = 20  # Batches.
_seeds = count()


def remote_loader(url, source, data, **options):
    """Each has a new seed, so that nothing read ahead in an earlier turn counts."""
    options = {"batch_size": data.batch_size, "shuffle": True, "seed": next(_seeds), "retry_for": 0, **options}
    return RemoteLoader(url, source, **options)


class Batchwire(Contender):
    """`tls` is a folder with ca.pem and server.pem. A setting's `link` puts a relay in between."""

    package = "batchwire"

    def __init__(self, name, workers, source=None, tls=None):
        super().__init__(name, workers)
        self.source, self.ca = source or name, tls and f"{tls}/ca.pem"
        arguments = [*target(self.source), *(["--tls-cert", f"{tls}/server.pem"] if tls else [])]
        servers = self.owned.enter_context(serving(*([*arguments, "--workers", count] for count in workers)))
        self.servers = dict(zip(workers, servers, strict=True))

    def settings(self):
        return [{"workers": count} for count in self.workers]

    def batches(self, workers, link=None, **options):
        server = self.servers[workers]
        with relayed(server.port, link) as port:
            url = server.url.replace(f":{server.port}", f":{port}")
            with remote_loader(url, self.source, self.data, ca=self.ca, **options) as loader:
                yield from self._epochs(loader)

    def _epochs(self, loader):
        while True:
            yield from loader


class Choosing(Batchwire):
    """Its stream begins once the loader has turned the palette encoding on by itself, or has had time enough to."""

    def check(self, setting):
        super().check({**setting, "palette": True})  # On a busy machine it may rightly stay off.

    def turn(self, *arguments, **options):
        return {**super().turn(*arguments, **options), "raw_batches": self._raw_batches}

    def _epochs(self, loader):
        stream, self._raw_batches = super()._epochs(loader), f"over {_PATIENCE}"
        for before, _ in enumerate(islice(stream, _PATIENCE)):
            if loader.stats().palette_batches:
                self._raw_batches = before
                break
        yield from stream


class Release(Batchwire):
    """Both halves of an earlier release, whose tree is `root`. This process has it first on its path."""

    package = None

    def __init__(self, name, workers, source, root):
        require(Path(inspect.getfile(RemoteLoader)).is_relative_to(root), "Today's code was imported instead.")
        super().__init__(name, workers, source)
