"""The watch on a server's memory, through all its restarts."""

from contextlib import suppress

import httpx
import psutil

from tests.support import http
from tests.support.memory import MB, real_bytes

_LOOK_SECONDS = 0.1


class Bound:
    """The peaks of the metric, and of real memory above that of the server when idle, each with its limit."""

    def __init__(self, server, memory_mb, overhead):
        self._server, self._idle = server, real_bytes(server)
        self.limit, self.overhead = memory_mb * MB, overhead
        self.metric = self.real = self.looks = 0

    @property
    def held(self):
        return self.metric <= self.limit and self.real <= self.limit + self.overhead

    def watch(self, done):
        with http(self._server.url, timeout=5) as client:
            while not done.wait(_LOOK_SECONDS):
                with suppress(httpx.HTTPError, psutil.Error, OSError):  # It is being started again.
                    self._look(client)

    def _look(self, client):
        process = self._server.process
        state = client.get("/v1/server").raise_for_status().json()
        self.metric, self.looks = max(self.metric, state["buffered_bytes"]), self.looks + 1
        real = real_bytes(self._server) - self._idle
        if self._server.process is process:  # A warm start is a copy of the fork server at first.
            self.real = max(self.real, real)

    def __str__(self):
        return (
            f"{self.metric / MB:.1f} MB buffered of {self.limit / MB:g}, and {self.real / MB:.1f} MB of real memory "
            f"above idle of {(self.limit + self.overhead) / MB:.0f}, in {self.looks:,} looks"
        )
