"""The maker of read-aheads, and what they share: the budget, shared work, and the measured cost of a batch."""

import secrets
from collections.abc import Hashable, Sequence
from functools import lru_cache

from batchwire.errors import LimitError
from batchwire.wire.frames import BUNDLES
from batchwire_server.ipc.jobs import Description, MakeBatches, Preview
from batchwire_server.pool.scheduler import Pool
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sessions.commons import Commons
from batchwire_server.sessions.cost import Cost
from batchwire_server.sessions.encodings import WantsPalette, never
from batchwire_server.sessions.read_ahead import ReadAhead
from batchwire_server.sessions.steps import Steps


class Batcher:
    """The maker of one pool's read-aheads."""

    def __init__(self, pool: Pool, commons: Commons) -> None:
        self._pool, self._budget, self._most = pool, commons.budget, commons.settings.max_batch_size
        self._shared = commons.shared and commons.shared.within(secrets.token_hex(8))
        # Remembered across streams, so that an epoch starts at full speed.
        self._cost = lru_cache(maxsize=1024)(lambda *_: Cost())

    def check_batch_size(self, size: int) -> None:
        if size > self._most:
            raise LimitError(
                f"These settings put {size:,} samples in one batch, which is past the server's "
                f"max_batch_size={self._most:,}."
            )

    def read_ahead(
        self,
        dataset: Description,
        settings: Resolved,
        epoch: int,
        steps: Steps,
        encodings: Sequence[str] = (),
        preview: Preview | None = None,
        palette: WantsPalette = never,
    ) -> ReadAhead:
        # Shared work goes by a batch's indices, and a stream's draw numbers do not say which samples they are.
        shared = None if preview or dataset.stream else self._shared
        prototype = MakeBatches(
            dataset=dataset.name,
            seed=settings.seed,
            epoch=epoch,
            batches=[],
            encodings=tuple(name for name in encodings if name != BUNDLES or shared is None),  # It keeps single frames.
            preview=preview,
        )
        cut = settings.cut
        kind = dataset.name, cut.batch_size, cut.max_tokens, prototype.encodings, palette()
        cost = Cost() if preview else self._cost(*kind)
        owner = self.owner(dataset, settings)
        return ReadAhead(self._pool, shared, self._budget, cost, steps, prototype, palette, owner)

    def owner(self, dataset: Description, settings: Resolved) -> Hashable:
        """The name of a training job, as far as the server can tell: its ranks agree on all of this."""
        return id(self), dataset.name, settings.seed, settings.cut, settings.sampler.name
