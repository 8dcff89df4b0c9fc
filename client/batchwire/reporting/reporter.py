"""The threads that send reports: one for each server, however many loaders the process has.

A thread lives while a loader is open, also between loops, since silence is how a server knows that a job is lost.
"""

import atexit
import logging
import multiprocessing.util
import os
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from batchwire.errors import NotFoundError
from batchwire.reporting.account import Account, describe_failure, uncaught
from batchwire.reporting.launch import describe_launch
from batchwire.transport.connection import Connection

logger = logging.getLogger("batchwire")

_FIRST_SECONDS = 2.0  # Between reports, until the server names a time.
_REQUEST_SECONDS = 5.0
_PARTING_SECONDS = 0.5  # The longest that closing a loader, or the exit of the process, waits for its last report.
_PARTING_TRIES = 3  # Of that report, in the background.
_PER_REQUEST = 16  # Loaders.


class _Reporter:
    """The accounts that one server is to hear of, and the thread that tells it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._changed = connection, threading.Condition()
        self._told: dict[Account, int] = {}  # With the number of the last skip that the server has of each.
        self._thread: threading.Thread | None = None
        self._is_due, self._failures, self._seconds = False, 0, _FIRST_SECONDS

    def add(self, account: Account) -> None:
        with self._changed:
            if account not in self._told or account.ending:
                self._told.setdefault(account, 0)
                self._is_due = True
                self._changed.notify_all()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="batchwire-reporter", daemon=True)
                thread.start()
                self._thread = thread

    def has(self, account: Account) -> bool:
        return account in self._told

    def wait_for(self, account: Account, deadline: float) -> None:
        """Until an ended account has been told, unless the server is known not to answer."""
        with self._changed:
            self._changed.wait_for(lambda: self._failures or account not in self._told, deadline - time.monotonic())

    def _run(self) -> None:
        while True:
            with self._changed:
                if self._told:
                    self._changed.wait_for(lambda: self._is_due, self._seconds)
                if not self._told:
                    self._thread, self._failures = None, 0
                    return
                accounts, self._is_due = list(self._told), False
            for start in range(0, len(accounts), _PER_REQUEST):
                self._send(accounts[start : start + _PER_REQUEST])

    def _send(self, accounts: list[Account]) -> None:
        reports: list[dict[str, Any]] = []
        try:
            reports = [account.report(self._told[account]) for account in accounts]
            answer = self._connection.json("POST", "/v1/jobs", timeout=_REQUEST_SECONDS, body={"loaders": reports})
            self._seconds, failures = min(max(float(answer["seconds"]), 0.1), 600), 0
        except Exception as error:  # A loop must never learn of it.
            logger.debug("A report to %s failed: %s", self._connection.url, error)
            # A replica of an earlier release has no such route.
            failures = _PARTING_TRIES if isinstance(error, NotFoundError) else self._failures + 1
        with self._changed:
            self._failures = failures
            if not failures:
                for account, report in zip(accounts, reports, strict=True):
                    self._note_told(account, report)
            elif failures >= _PARTING_TRIES:
                for account in filter(lambda account: account.ending, accounts):
                    del self._told[account]
            self._changed.notify_all()

    def _note_told(self, account: Account, report: dict[str, Any]) -> None:
        told = self._told[account] = max([self._told[account], *(skip["number"] for skip in report["skips"])])
        if account.ending and account.has_skips_after(told):
            self._is_due = True
        elif account.ending == (report["state"], report["error"]):
            del self._told[account]


class _Process:
    """All the reporting of one process. A forked child begins anew, and leaves its parent's to the parent."""

    def __init__(self) -> None:
        self.pid, self.name = os.getpid(), secrets.token_hex(8)
        self.reporters: dict[Hashable, _Reporter] = {}
        self.numbers = Counter[Hashable]()
        self.accounts: dict[Account, Sequence[Connection]] = {}  # Those that are open, and the last that has ended.
        atexit.register(self._exit)
        if multiprocessing.parent_process() is not None:  # Such a process may end without `atexit`.
            multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    def reporter(self, connection: Connection) -> _Reporter:
        return self.reporters.setdefault(connection.key, _Reporter(connection))

    def part(self, accounts: Iterable[Account]) -> None:
        pairs = [(self.reporter(one), account) for account in accounts for one in self.accounts.get(account, ())]
        deadline = time.monotonic() + _PARTING_SECONDS
        try:
            for reporter, account in pairs:
                reporter.add(account)
        except RuntimeError:  # No thread can be started.
            return
        for reporter, account in pairs:
            reporter.wait_for(account, deadline)

    def _is_untold(self, account: Account) -> bool:
        return any(reporter.has(account) for reporter in list(self.reporters.values()))

    def _exit(self) -> None:
        if self.pid != os.getpid():
            return
        # At a prompt, the last exception is one that the user has long survived.
        is_prompt = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        error = sys.exception() or (None if is_prompt else uncaught())
        accounts = [account for account in list(self.accounts) if account.ending is None or self._is_untold(account)]
        if not accounts and describe_failure(error):  # The exception has dropped or closed its loaders on the way.
            accounts = list(self.accounts)[-1:]
        for account in accounts:
            account.end(error)
        self.part(accounts)
        self.accounts.clear()


_processes: dict[int, _Process] = {}


def _process() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def begin(account: Account, connections: Sequence[Connection], name: str | None, loader: dict[str, Any]) -> None:
    """As a loop begins. `loader` has the session, the dataset, the rank and the world size."""
    process = _process()
    if any(account.facts.get(key) != value for key, value in loader.items()):
        launch = describe_launch(name, loader["rank"], loader["world_size"])
        key = launch["name"], loader["dataset"], loader["rank"], loader["world_size"]
        account.facts = {**launch, **loader, "process": process.name, "number": process.numbers[key]}
        process.numbers[key] += 1
    for other in [other for other in list(process.accounts) if other.ending]:
        process.accounts.pop(other, None)
    process.accounts[account] = connections
    for connection in connections:
        try:
            process.reporter(connection).add(account)
        except RuntimeError as error:
            logger.debug("No thread for reports can be started: %s", error)


def end(account: Account) -> None:
    """As a loader is closed."""
    if account.pid == os.getpid() and account.ending is None:
        account.close()
        _process().part([account])
