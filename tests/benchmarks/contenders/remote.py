"""batchwire: a `RemoteLoader` in this process, and a server beside it for each worker count."""

from itertools import count

from batchwire import RemoteLoader
from tests.benchmarks.contenders.base import Contender
from tests.benchmarks.relay import relayed
from tests.benchmarks.servers import serving, target


class Batchwire(Contender):
    """`tls` is a folder with ca.pem and server.pem. A setting's `link` puts a relay in between."""

    package = "batchwire"

    def __init__(self, name, workers, source=None, tls=None):
        super().__init__(name, workers)
        self.source, self.ca = source or name, tls and f"{tls}/ca.pem"
        arguments = [*target(self.source), *(["--tls-cert", f"{tls}/server.pem"] if tls else [])]
        servers = self.owned.enter_context(serving(*([*arguments, "--workers", count] for count in workers)))
        self.servers = dict(zip(workers, servers, strict=True))
        self._seeds = count()

    def settings(self):
        return [{"workers": count} for count in self.workers]

    def batches(self, workers, link=None, **options):
        server = self.servers[workers]
        # A new loader and seed for each turn, so that nothing read ahead in an earlier one counts.
        options.update(batch_size=self.data.batch_size, shuffle=True, seed=next(self._seeds), ca=self.ca, retry_for=0)
        with (
            relayed(server.port, link) as port,
            RemoteLoader(server.url.replace(f":{server.port}", f":{port}"), self.source, **options) as loader,
        ):
            while True:
                yield from loader
