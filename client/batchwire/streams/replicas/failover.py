"""A streamed dataset's batches from one replica at a time, since a step cannot be found without those before it.

Every rank begins each epoch on the first replica, so that the work which ranks share is done once.
"""

import time
from collections.abc import Generator, Mapping

from batchwire.errors import BatchwireError, DataError, LimitError, UnavailableError
from batchwire.streams.replicas.replica import Replica
from batchwire.streams.retry import FIRST_CONTACT_SECONDS, asked_pause, next_pause
from batchwire.streams.stream import Stream
from batchwire.wire.messages import Batch, EpochLayout


class Failover(Stream):
    """A stream that goes on from the same place on the next replica when one fails."""

    def read(self, stop: int | None = None, *, speculative: bool = False) -> Generator[EpochLayout | Batch]:
        faults: dict[Replica, BatchwireError] = {}  # Since the latest batch.
        turn, pause, lost_since = 0, 0.0, None
        while True:
            replica, started = self.replicas[turn % len(self.replicas)], False
            try:
                for item in self._span(replica.connection, stop, speculative):
                    if isinstance(item, Batch):
                        self._count(item)
                        replica.log_recovery()
                        faults, pause, lost_since = {}, 0.0, None
                        yield item
                    elif self._accept(item):
                        yield item
                    started = True
                return
            except BatchwireError as error:
                if started and isinstance(error, DataError | LimitError):
                    raise named(replica, error) from None  # The batch's own, and not the replica's.
                if self.end is not None:
                    return
                if self._interrupt.is_set():
                    raise
                if self._was_dropped(error):
                    continue
                faults[replica] = error
            self.retry.reopened = False
            self.retry.outages += replica.log_outage(faults[replica])
            turn += 1
            if len(faults) == len(self.replicas):
                lost_since, pause = lost_since or time.monotonic(), next_pause(pause)
                asked = min(map(asked_pause, faults.values()))
                self._interrupt.wait(min(max(pause, asked), patience_left(faults, self.retry_for, lost_since)))


def patience_left(faults: Mapping[Replica, BatchwireError], patience: float, since: float) -> float:
    """The seconds for which to keep trying while every replica has a fault. Raises once there are none."""
    if not any(isinstance(fault, UnavailableError) for fault in faults.values()):
        raise named(*next(iter(faults.items())))
    if not any(replica.connection.reached for replica in faults):
        patience = min(patience, FIRST_CONTACT_SECONDS)
    if (left := since + patience - time.monotonic()) <= 0:
        reasons = "".join(f"\n  {replica.connection.url}: {fault}" for replica, fault in faults.items())
        raise UnavailableError(f"No replica could be used for {patience:g} seconds (see retry_for):{reasons}")
    return left


def named(replica: Replica, error: BatchwireError) -> BatchwireError:
    url = replica.connection.url
    return error if url in str(error) else type(error)(f"The replica {url} says: {error}")
