"""What all of a server's variants have in common: its sessions, their totals, and the memory budget."""

import secrets
import time
from collections import defaultdict
from weakref import WeakValueDictionary

from batchwire.errors import NotFoundError, UnavailableError
from batchwire.wire.params import Variant
from batchwire_server.config.server import MB, ServerSettings
from batchwire_server.ipc.jobs import Description
from batchwire_server.sampling.resolve import Resolved
from batchwire_server.sampling.samplers import Sampler
from batchwire_server.sessions.budget import Budget
from batchwire_server.sessions.session import Session, Totals
from batchwire_server.sessions.sharing import SharedWork


class Commons:
    """The state that one server keeps once, however many pools it has."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.budget = Budget(int(settings.memory_mb * MB), int(settings.read_ahead_mb * MB))
        self.shared = SharedWork(self.budget, int(settings.share_mb * MB)) if settings.share_mb else None
        self.sessions: dict[str, Session] = {}
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._samplers: WeakValueDictionary[str, Sampler] = WeakValueDictionary()

    def session(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise NotFoundError(f"There is no session {session_id!r}. It may have expired: open a new one.")
        return self.sessions[session_id]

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
        """Every rank sends the same weights, and one copy serves them all."""
        if sampler.values is None:
            return sampler
        if sampler.name not in self._samplers:
            self._check_memory(sampler.values.nbytes)
        return self._samplers.setdefault(sampler.name, sampler)

    def check_room_for_stream(self) -> None:
        if self.budget.streams >= self.settings.max_sessions:
            raise UnavailableError(f"The server is at its limit of max_sessions={self.budget.streams:,} streams.")
        self._check_memory()

    def _check_memory(self, more: int = 0) -> None:
        held = sum(one.values.nbytes for one in self._samplers.values() if one.values is not None)
        if self.budget.used + held + more >= self.budget.total:
            raise UnavailableError(f"The server's buffers are at their limit of memory_mb={self.settings.memory_mb:g}.")
