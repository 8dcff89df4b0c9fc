"""The memory budget, which holds all that the server buffers within `memory_mb`.

- A job is promised its expected size before it is given to a worker. That only avoids wasted work.
- The bound is kept when the job's result arrives: one that does not fit is dropped, and is made again.
- A stream's head is its next result. The rest is read-ahead, which yields to any head that waits.
- Heads wait by owner, which is all the ranks of one training job. The owner that holds least goes first.
"""

import asyncio
import logging
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakSet, proxy

from batchwire_server.config.server import MB
from batchwire_server.ipc.slots import Slots
from batchwire_server.sessions.memory.accounts import Account, Charge, Holder, Owner, Store

logger = logging.getLogger("batchwire")

_TICK_SECONDS = 0.05  # Between checks, while heads wait or stores may shrink.
_STUCK_SECONDS = 1.0  # After this long with no start, neither slow jobs nor slow readers hold back another owner.
_STORED = 3 / 4  # Of the whole: the most that stores take from batches.
_COMMON = 7 / 8  # Of the room. The rest is left for owners that have less than their share.
_RESERVED = 1 / 2  # Of the room: the most that is kept free, or is freed, for an owner that holds nothing.
_OVERSIZE = 5 / 8  # Of the room: what a result counts for that is larger than all of it. So there is one at a time.


class Budget:
    """The account of one server's buffers."""

    def __init__(self, total: int, per_stream: int, slots: Slots | None = None) -> None:
        self.total, self.per_stream = total, per_stream
        self.slots = slots or Slots(0)
        self.slots.room = lambda: self.room - self._made_weight
        self.stores: WeakSet[Store] = WeakSet()
        self.room = total  # For batches: what the stores leave.
        self.streams = 0  # That are open.
        self.taken_back = 0  # Results that were dropped to make room.
        self._held = self._made_weight = self._made_bytes = 0
        self._owners: dict[Hashable, Owner] = {}
        self._accounts: set[Account] = set()
        self._waiting: set[Owner] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_due = False
        self._last_start = 0.0
        self._warned: set[str] = set()

    @property
    def stored(self) -> int:
        return sum(store.bytes for store in self.stores)

    @property
    def used(self) -> int:
        """The memory that is really taken. A promise takes none."""
        return self._made_bytes + self.slots.spare_bytes + self.stored

    def can_store(self, size: int = 0) -> bool:
        """Whether the stores have room for so much more, if need be once they have freed what they can."""
        if self.stored + size > self.total * _STORED:
            for store in self.stores:
                store.shed()
        return self.stored + size <= self.total * _STORED

    @contextmanager
    def account(self, holder: Holder, key: Hashable) -> Iterator[Account]:
        owner = self._owners.setdefault(key, Owner())
        owner.streams += 1
        # The holder keeps its account, and a cycle would keep a stream's plan and sampler long after its end.
        self._accounts.add(account := Account(proxy(holder), owner))
        try:
            yield account
        finally:
            self._accounts.remove(account)
            owner.streams -= 1
            if not owner.streams:
                del self._owners[key]

    def share(self, account: Account) -> float:
        """The bytes that one stream may read ahead while memory is short."""
        return min(self.per_stream, self._owner_share / account.owner.streams)

    def allows(self, account: Account, size: int, is_head: bool) -> bool:
        """Whether a job may start at once. Half of the room is for whoever comes first, and the rest in shares."""
        owner = account.owner
        if (first := self._first()) is not None and first.owner.held <= owner.held + (0 if is_head else size):
            return False
        if is_head:
            return self._fits(owner, size)
        is_plenty = self._held + size <= self.room / 2 and first is None
        most = self.per_stream if is_plenty else self.share(account)
        return account.held + size <= most and self._fits(owner, size)

    async def wait(self, account: Account, is_urgent: bool) -> None:
        """Until the stream's head has been started. An urgent one goes before its owner's others."""
        account.holder.give_back_ahead()  # Or it might wait for itself.
        owner, account.since = account.owner, time.monotonic()
        account.turn = asyncio.get_running_loop().create_future()
        (owner.waiting.appendleft if is_urgent else owner.waiting.append)(account)
        self._waiting.add(owner)
        self._start_soon()
        self._tick_later()
        try:
            await account.turn
        finally:
            if account.turn is not None:
                self._leave_queue(account)
                self._start_soon()

    def promise(self, account: Account, charge: Charge, size: int) -> None:
        self._set(account, charge, self._weigh(size), None)

    def accept(self, account: Account, charge: Charge, size: int, is_head: bool) -> bool:
        """Whether a result that has arrived may be kept. If not, release it."""
        account.owner.need = weight = self._weigh(size)
        if is_head:
            self._take_back_ahead(weight)
        if self._made_weight + weight > self.room:
            return False
        if size > self.room:
            self._warn(
                "batch",
                f"A batch of {size / MB:,.0f} MB does not fit memory_mb={self.total / MB:g}. Such batches are made "
                "one at a time, and pass the bound. Raise memory_mb.",
            )
        self._set(account, charge, weight, size)
        self.slots.shed()
        return True

    def release(self, account: Account, charge: Charge) -> None:
        self._set(account, charge, 0, None)

    def measure(self) -> None:
        """Makes room for what the stores hold now. Call it whenever one has grown."""
        if not self.can_store():
            self._warn(
                "stores",
                f"Streamed datasets need {self.stored / MB:,.0f} MB for the windows and the batches that their ranks "
                f"are reading, which is more than memory_mb={self.total / MB:g} leaves them. The server may pass the "
                "bound. Raise memory_mb, or lower shuffle_mb or the batch size.",
            )
        self.room = self.total - min(self.stored, int(self.total * _STORED))
        self._take_back_ahead(0)
        if self._made_weight > self.room:
            now = time.monotonic()
            for account in sorted(self._largest_first(), key=lambda account: not account.holder.is_stalled(now)):
                if self._made_weight > self.room:
                    account.holder.give_back_head()
        self.slots.shed()
        self._tick_later()

    @property
    def _owner_share(self) -> float:
        return self.room / (2 * len(self._owners))

    def _weigh(self, size: int) -> int:
        return size if size <= self.room else int(self.room * _OVERSIZE)

    def _fits(self, owner: Owner, size: int) -> bool:
        weight = self._weigh(size)
        if not owner.held or owner.held + weight <= self._owner_share:
            return self._held + weight <= self.room
        if self._held + weight > self.room * _COMMON:
            return False
        # An owner that is between two batches must find its place again, however slowly this one reads.
        kept = max((other.need for other in self._owners.values() if not other.held), default=0)
        return self._held + weight + min(kept, self.room * _RESERVED) <= self.room

    def _set(self, account: Account, charge: Charge, weight: int, made: int | None) -> None:
        more = weight - charge.weight
        account.held += more
        account.owner.held += more
        self._held += more
        self._made_weight += (made is not None) * weight - (charge.made is not None) * charge.weight
        self._made_bytes += (made or 0) - (charge.made or 0)
        charge.weight, charge.made = weight, made
        if more < 0:
            self._start_soon()

    def _take_back_ahead(self, more: int) -> None:
        """Until the results in hand leave room for so much more."""
        if self._made_weight + more > self.room:
            for account in self._largest_first():
                if self._made_weight + more > self.room:
                    account.holder.give_back_ahead()

    def _largest_first(self) -> list[Account]:
        holding = (account for account in self._accounts if account.held)
        return sorted(holding, key=lambda account: (account.owner.held, account.held), reverse=True)

    def _first(self) -> Account | None:
        if not self._waiting:
            return None
        return min(self._waiting, key=lambda owner: (owner.held, owner.waiting[0].since)).waiting[0]

    def _leave_queue(self, account: Account) -> None:
        account.turn = None
        account.owner.waiting.remove(account)
        if not account.owner.waiting:
            self._waiting.remove(account.owner)

    def _start_soon(self) -> None:
        """Not at once, since memory is freed in the middle of a stream's own changes."""
        if self._waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._start_heads)

    def _start_heads(self) -> Account | None:
        """Those that fit, in turn. Returns the first that is left waiting."""
        self._is_due = False
        while (first := self._first()) is not None and self._fits(first.owner, first.holder.head_bytes()):
            self._start(first)
        return first

    def _start(self, account: Account) -> None:
        turn, self._last_start = account.turn, time.monotonic()
        self._leave_queue(account)
        if turn is not None and not turn.done():
            try:
                account.holder.start_head()
            except Exception as error:  # It is that stream's own, and the others must go on.
                turn.set_exception(error)
            else:
                turn.set_result(None)

    def _tick_later(self) -> None:
        if self._timer is None and (self._waiting or self.streams):
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer, now = None, time.monotonic()
        self.measure()
        if (first := self._start_heads()) is None:
            return
        holding = self._largest_first()
        for account in [account for account in holding if account.holder.is_stalled(now)]:
            if first is None:
                return
            if not first.owner.held or first.owner is account.owner or account.owner.held > self._owner_share:
                account.holder.give_back_ahead()
                if self._start_heads() is not None:
                    account.holder.give_back_head()
                first = self._start_heads()
        for account in holding:
            if first is not None and not first.owner.held:
                account.holder.give_back_ahead()
                first = self._start_heads()
        if first is not None and not first.owner.held and now - max(self._last_start, first.since) >= _STUCK_SECONDS:
            self._make_way(first)

    def _make_way(self, first: Account) -> None:
        """Even readers yield, where their owner is past its share. Each owner keeps one, and so goes on."""
        weight = self._weigh(first.holder.head_bytes())
        for account in self._largest_first() if weight <= self.room * _RESERVED else ():
            if self._made_weight + weight > self.room and account.owner.held > max(self._owner_share, account.held):
                account.holder.give_back_head()
        if self._made_weight + weight <= self.room:
            self._start(first)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("%s", message)
