"""What all of a server's variants have in common: its sessions and jobs, their totals, and the memory budget."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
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
from batchwire_server.sessions.jobs.board import Board
from batchwire_server.sessions.memory.budget import Budget
from batchwire_server.sessions.memory.unread import UnreadAnswers
from batchwire_server.sessions.session import EpochRead, Session, Totals
from batchwire_server.sessions.sharing import SharedWork

_STREAMED_JOBS = 2  # That may read streamed datasets however short memory is: a training loop, and its validation.
_SPARE_SAMPLERS = 256  # In a sixteenth of the memory at most.


class _Samplers:
    """The weights and the indices that trainers have sent. Every rank sends the same, and one copy serves them all."""

    def __init__(self, spare_bytes: int) -> None:
        self.by_name: WeakValueDictionary[str, Sampler] = WeakValueDictionary()
        self._spare: dict[str, Sampler] = {}  # The latest, kept past their sessions for a look at earlier batches.
        self._spare_bytes = spare_bytes

    def keep(self, name: str) -> None:
        if (sampler := self.by_name.get(name)) is not None:
            self._spare.pop(name, None)
            self._spare[name] = sampler
            while len(self._spare) > _SPARE_SAMPLERS or _bytes(self._spare.values()) > self._spare_bytes:
                del self._spare[next(iter(self._spare))]

    @property
    def bytes(self) -> int:
        return _bytes(self.by_name.values())

    def shed(self) -> None:
        """Each then goes with the last session that has it."""
        self._spare.clear()


def _bytes(samplers: Iterable[Sampler]) -> int:
    return sum(one.values.nbytes for one in samplers if one.values is not None)


class Commons:
    """The state that one server keeps once, however many pools it has."""

    def __init__(self, settings: ServerSettings, slots: Slots | None = None) -> None:
        self.settings = settings
        self.budget = Budget(int(settings.memory_mb * MB), int(settings.read_ahead_mb * MB), slots)
        self.shared = SharedWork(self.budget, int(settings.share_mb * MB)) if settings.share_mb else None
        self.sessions: dict[str, Session] = {}
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._samplers, self._streamed = _Samplers(self.budget.total // 16), Counter[Hashable]()
        self.board = Board(settings)
        self.unread = UnreadAnswers(self.budget)
        self.budget.stores.add(self._samplers)

    def session(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise NotFoundError(f"There is no session {session_id!r}. It may have expired: open a new one.")
        return self.sessions[session_id]

    def epoch_read(self, session_id: str, epoch: int | None, step: int | None = None) -> EpochRead:
        """How a session read this epoch, or its latest, for as long as its job is listed.

        `step` matters where the variant or the cut changed within the epoch.
        """
        if (rank := self.board.rank(session_id)) is not None and rank.epochs:
            if epoch is None and rank.is_reported:
                epoch = rank.figures.epoch
            found = rank.epochs.find(epoch, step)
            return found or rank.epochs.suppose(epoch or 0, earlier_too=not rank.is_reported)
        session = self.session(session_id)
        cursor = session.cursor if epoch in (None, session.cursor.epoch) else Cursor(epoch=epoch or 0)
        return EpochRead(session.dataset, session.variant, session.settings, cursor)

    def note_read(self, session: Session, read: EpochRead) -> None:
        if self.board.note_read(session, read):
            self._samplers.keep(read.settings.sampler.name)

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
        self.board.attach(session)

    def close_session(self, session_id: str) -> None:
        del self.sessions[self.session(session_id).id]
        self.board.detach(session_id, is_closed=True)

    def expire_sessions(self) -> None:
        oldest = time.monotonic() - self.settings.session_timeout
        for key in [key for key, one in self.sessions.items() if not one.streams and one.last_used <= oldest]:
            del self.sessions[key]
            self.board.detach(key, is_closed=False)
        self.board.tend()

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
