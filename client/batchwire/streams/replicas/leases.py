"""The leases that share an epoch's steps among replicas, and the reordering of what they send. No I/O and no clock.

Every step from `head` on has arrived, lies in an open lease, or is free to be leased.
"""

import heapq
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass(eq=False)
class Lease:
    """A run of steps that one replica is to send.

    A late lease is hedged: another replica gets a lease on the same steps, with the same `stop`. The two are rivals.
    """

    owner: object
    step: int  # The next one due.
    stop: int
    since: float
    superseded: bool = False  # Its rival finished first.


class LeaseTable(Generic[Item]):
    """The record of which steps are free, leased or have arrived."""

    def __init__(self, start: int, stop: int) -> None:
        self.head, self.stop = start, stop
        self._free = [(start, stop)] if start < stop else []
        self._open: list[Lease] = []
        self._arrived: dict[int, Item] = {}

    @property
    def unleased(self) -> int:
        return sum(stop - start for start, stop in self._free)

    def grant(self, owner: object, size: int, window: int, now: float) -> Lease | None:
        """The earliest free steps, if they end within `window` of the head. `size` must not exceed `window`."""
        while self._free:
            start, stop = self._free[0]
            start = max(start, self.head)
            end = min(start + size, stop)
            if end > self.head + window:
                return None
            heapq.heappop(self._free)
            if start < stop:
                if end < stop:
                    heapq.heappush(self._free, (end, stop))
                self._open.append(lease := Lease(owner, start, end, now))
                return lease
        return None

    def straggler(self, owner: object) -> Lease | None:
        """The lease that everything waits for, if it is another's and is not yet hedged."""
        due = [lease for lease in self._open if lease.step <= self.head < lease.stop]
        if self.head in self._arrived or len(due) != 1 or due[0].owner is owner or self._rivals(due[0]):
            return None
        return due[0]

    def hedge(self, owner: object, late: Lease, now: float) -> Lease:
        self._open.append(lease := Lease(owner, self.head, late.stop, now))
        return lease

    def add(self, lease: Lease, item: Item) -> None:
        if lease.step >= self.head:
            self._arrived.setdefault(lease.step, item)
        lease.step += 1

    def add_failure(self, lease: Lease, item: Item) -> None:
        """In place of the lease's next step, unless a rival has sent that. Nothing after a failure is wanted."""
        if self.head <= lease.step < lease.stop and lease.step not in self._arrived:
            self._arrived[lease.step], lease.step = item, lease.stop

    def release(self, lease: Lease) -> list[Lease]:
        """Frees the steps that it did not send. Returns the rivals that it supersedes."""
        if lease.superseded:
            return []
        rivals = self._rivals(lease)
        self._open.remove(lease)
        if lease.step < lease.stop:
            if not rivals:
                heapq.heappush(self._free, (lease.step, lease.stop))
            return []
        for rival in rivals:
            rival.superseded = True
            self._open.remove(rival)
        return rivals

    def take(self) -> Item | None:
        """The head's item, once it has arrived."""
        item = self._arrived.pop(self.head, None)
        self.head += item is not None
        return item

    def _rivals(self, lease: Lease) -> list[Lease]:
        return [other for other in self._open if other is not lease and other.stop == lease.stop]
