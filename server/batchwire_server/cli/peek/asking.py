"""The requests of `peek`, for settings, a session, a job or a saved state."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from batchwire.errors import NotFoundError, SettingsError
from batchwire.wire.settings import Cursor

if TYPE_CHECKING:
    from batchwire.transport.connection import Connection

_ANSWER_SECONDS = 3600  # The server ends a batch that hangs, and sends nothing until then.
_OF_A_SAMPLE = ("params", "epoch", "session")

Document = dict[str, Any]


@dataclass(frozen=True)
class Asking:
    """One epoch of a dataset, as the options have chosen it."""

    server: "Connection"
    dataset: str
    query: dict[str, Any]
    cursor: Cursor | None = None
    sessions: dict[int, str] = field(default_factory=dict)  # A job's, by rank.

    def changed(self, **query: Any) -> Self:
        return replace(self, query=self.query | query)

    def in_job(self, job: str) -> Self:
        """Takes the job's loader of this dataset, or that which has the session."""
        loaders = self.server.json("GET", f"/v1/jobs/{quote(job, safe='')}")["loaders"]
        session = self.query.get("session")
        found = [
            sessions
            for loader in loaders
            if loader["dataset"] == self.dataset
            and (sessions := {one["rank"]: one["session"] for one in loader["ranks"] if one["session"]})
            and session in (None, *sessions.values())
        ]
        if not found:
            names = ", ".join(sorted({loader["dataset"] for loader in loaders}))
            wanted = repr(self.dataset) + f" with session {session}" * bool(session)
            raise NotFoundError(f"Job {job} has no loader of {wanted}. It reads: {names}.")
        firsts = [sessions[min(sessions)] for sessions in found]
        if len(found) > 1:
            raise SettingsError(
                f"Job {job} has several loaders of {self.dataset!r}. Add --session: {', '.join(firsts)}"
            )
        asking = replace(self.changed(session=session or firsts[0]), sessions=found[0])
        return asking.of_rank(self.query["rank"]) if "rank" in self.query else asking

    def of_rank(self, rank: int) -> Self:
        return self.changed(rank=rank, session=self.sessions.get(rank, self.query.get("session")))

    def settled(self) -> Self:
        """With the session's epoch named, since its ranks may be in different ones and move on."""
        if "epoch" in self.query or "session" not in self.query:
            return self
        return self.changed(epoch=self._session_settings()["epoch"])

    def world_size(self, step: int) -> int:
        if "session" in self.query:
            return int(self._session_settings(step=step)["arguments"]["world_size"])
        return int(self.query.get("world_size", self.cursor.cut.world_size if self.cursor and self.cursor.cut else 1))

    def batch(self, step: int, **options: Any) -> Document:
        return self._ask(f"batches/{step}", self.query | options, self.cursor)

    def sample(self, index: int, **options: Any) -> Document:
        return self._ask(f"samples/{index}", {key: self.query.get(key) for key in _OF_A_SAMPLE} | options, None)

    def steps(self, index: int, from_draw: int | None) -> Document:
        return self._ask(f"samples/{index}/steps", self.query | {"from_draw": from_draw}, self.cursor)

    def _session_settings(self, **query: int) -> Document:
        path = f"/v1/sessions/{quote(self.query['session'], safe='')}/settings"
        query |= {"epoch": self.query["epoch"]} if "epoch" in self.query else {}
        settings: Document = self.server.json("GET", path, query)
        return settings

    def _ask(self, what: str, query: dict[str, Any], cursor: Cursor | None) -> Document:
        path = f"/v1/datasets/{quote(self.dataset, safe='')}/{what}"
        query = {name: value for name, value in query.items() if value is not None}
        method, body = ("GET", None) if cursor is None else ("POST", cursor.to_dict())
        try:
            document: Document = self.server.json(method, path, query, timeout=_ANSWER_SECONDS, body=body)
        except (NotFoundError, SettingsError) as error:
            if str(error).startswith(("There is no route", "Method Not Allowed")):
                feature = "finding a sample's steps" if cursor is None else "--state"
                raise SettingsError(f"The server at {self.server.url} is too old for {feature}. Upgrade it.") from None
            raise
        return document
