"""What all of a server's variants have in common: its sessions, their totals, and the memory budget."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from batchwire.errors import NotFoundError, UnavailableError
from batchwire.wire.params import Variant
from batchwire.wire.settings import Cursor
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc import descriptors
from batchwire_server.ipc.jobs import Description
from batchwire_server.ipc.slots import Slots
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.memory.unread import UnreadAnswers
from batchwire_server.sessions.session import EpochRead, Session, Totals
from batchwire_server.sessions.sharing import SharedWork

_STREAMED_JOBS = 2  # That may read streamed datasets however short memory is: a training loop, and its validation.


class _Samplers:
    """The weights and the indices that trainers have sent. Every rank sends the same, and one copy serves them all."""

    def __init__(self) -> None:
        self.by_name: WeakValueDictionary[str, Sampler] = WeakValueDictionary()

    @property
    def bytes(self) -> int:
        return sum(one.values.nbytes for one in self.by_name.values() if one.values is not None)

    def shed(self) -> None:
        """Each goes with the last session that has it."""


class Commons:
    """The state that one server keeps once, however many pools it has."""

    def __init__(self, settings: ServerSettings, slots: Slots | None = None) -> None:
        self.settings = settings
        self.budget = Budget(int(settings.memory_mb * MB), int(settings.read_ahead_mb * MB), slots)
        self.shared = SharedWork(self.budget, int(settings.share_mb * MB)) if settings.share_mb else None
        self.sessions: dict[str, Session] = {}
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._samplers, self._streamed = _Samplers(), Counter[Hashable]()
        self.unread = UnreadAnswers(self.budget)
        self.budget.stores.add(self._samplers)

    def session(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise NotFoundError(f"There is no session {session_id!r}. It may have expired: open a new one.")
        return self.sessions[session_id]

    def epoch_read(self, session_id: str, epoch: int | None) -> EpochRead:
        """How a session read this epoch, or its latest."""
        session = self.session(session_id)
        cursor = session.cursor if epoch in (None, session.cursor.epoch) else Cursor(epoch=epoch or 0)
        return EpochRead(session.dataset, session.variant, session.settings, cursor)

    def new_session(
        self, dataset: Description, variant: Variant, settings: Resolved, client: str, session_id: str | None
    ) -> Session:
        """The session that is listed under this id, with its counters; or else a new one, not yet listed."""
        session = self.sessions.get(session_id or "")
        if session is None or session.dataset.name != dataset.name:
            session = Session(session_id or secrets.token_hex(8), dataset, settings, self.totals[dataset.name])
        session.dataset, session.variant, session.settings, session.client = dataset, variant, settings, client
        return session

    def keep(self, session: Session) -> None:
        if session.id not in self.sessions and len(self.sessions) >= self.settings.max_sessions:
            raise UnavailableError(f"The server is at its limit of max_sessions={self.settings.max_sessions:,}.")
        session.last_used = time.monotonic()
        self.sessions[session.id] = session

    def expire_sessions(self) -> None:
        oldest = time.monotonic() - self.settings.session_timeout
        self.sessions = {key: one for key, one in self.sessions.items() if one.streams or one.last_used > oldest}

    def intern(self, sampler: Sampler) -> Sampler:
        """The one copy of a sampler that has weights or indices."""
        if sampler.values is None:
            return sampler
        if sampler.name not in self._samplers.by_name:
            self._check_memory(sampler.values.nbytes)
        sampler = self._samplers.by_name.setdefault(sampler.name, sampler)
        self.budget.measure()
        return sampler

    def check_room_for_stream(self) -> None:
        if self.budget.streams >= self.settings.max_sessions:
            raise UnavailableError(f"The server is at its limit of max_sessions={self.budget.streams:,} streams.")
        descriptors.check_room()

    def check_room_for_answer(self, size: int) -> None:
        """For one that is sent whole, and so cannot be taken back."""
        if self.unread.bytes + size > self.budget.total / 8:
            self.unread.shed()
        if self.unread.bytes and self.unread.bytes + size > self.budget.total / 8:
            raise UnavailableError(
                f"Answers that nobody has read are at their limit, an eighth of memory_mb={self.settings.memory_mb:g}."
            )

    @contextmanager
    def streaming(self, job: Hashable) -> Iterator[None]:
        """While one of a job's ranks reads a streamed dataset, whose memory cannot be taken back."""
        if job not in self._streamed and len(self._streamed) >= _STREAMED_JOBS:
            self._check_memory(0)
        self._streamed[job] += 1
        try:
            yield
        finally:
            self._streamed -= Counter([job])

    def _check_memory(self, more: int) -> None:
        if not self.budget.can_store(more):
            raise UnavailableError(
                "Samplers' weights, streamed datasets and shared work are at their limit, three quarters of the "
                f"server's memory_mb={self.settings.memory_mb:g}."
            )
