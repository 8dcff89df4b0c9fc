"""The watch on the user's files, which reloads them under `--reload`, and otherwise says that they have changed."""

import asyncio
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from batchwire.errors import BatchwireError
from batchwire_server.ipc.code import read_files
from batchwire_server.variants.catalog import Catalog
from batchwire_server.variants.version import Version

logger = logging.getLogger("batchwire")

_RELOAD_SECONDS = 0.25  # Between looks. Polling also works in containers and on network disks, which send no events.
_NOTICE_SECONDS = 1.0
_MOST_NAMED = 5

_Marks = dict[str, tuple[int, int, int] | None]


async def watch(catalog: Catalog) -> None:
    """Runs until cancelled."""
    await _Watch(catalog).run()


class _Watch:
    """The files that are watched, and what has been done about them."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._pause = _RELOAD_SECONDS if catalog.settings.reload else _NOTICE_SECONDS
        self._handled: _Marks = {}
        self._broken: _Marks | None = None  # Of what the last attempt read, if it failed.

    async def run(self) -> None:
        while True:
            if (marks := await self._settled_marks()) != self._handled:
                self._handled = marks
                await self._compare(marks)

    def _paths(self) -> set[str]:
        """A failed load does not tell what it imported, so then any file beside a target may be the one to mend."""
        used = self._catalog.base.version.used
        return {*used} if self._broken is None else {*used, *self._catalog.launcher.code_files()}

    async def _look(self) -> _Marks:
        await asyncio.sleep(self._pause)
        return await asyncio.to_thread(lambda: _marks(self._paths()))

    async def _settled_marks(self) -> _Marks:
        """An editor may save in several steps, and several files at once."""
        before, now = await self._look(), await self._look()
        while now != before:
            before, now = now, await self._look()
        return now

    async def _compare(self, marks: _Marks) -> None:
        catalog, served = self._catalog, self._catalog.base.version
        files = await asyncio.to_thread(read_files, marks)
        changed = sorted(path for path in served.used if files.get(path) != served.files[path])
        names, before = [Path(path).name for path in changed], catalog.changed_files
        catalog.changed_files = names
        if not changed:
            catalog.reload_error = self._broken = None
        elif not catalog.settings.reload:
            if names != before:
                logger.warning(
                    "%s changed on disk, and the server still runs the earlier code. Restart it, or start it with "
                    "--reload.",
                    _some(names),
                )
        elif marks != self._broken:  # Any save tries again, since what was mended may be a package or the data.
            await self._reload(names)

    async def _reload(self, names: list[str]) -> None:
        catalog, served = self._catalog, self._catalog.base.version
        logger.info("%s changed: reloading.", _some(names))
        marks = await asyncio.to_thread(_marks, {*served.used, *await asyncio.to_thread(catalog.launcher.code_files)})
        version = Version(await asyncio.to_thread(read_files, marks))
        # A file that the new code no longer imports must not count in its name, which a restart has to arrive at too.
        version.hidden = served.hidden & version.files.keys()
        version.used = version.reached_from(version.hidden)
        files = {path: version.files[path] for path in version.reached_from(served.used)}
        attempt = asyncio.create_task(catalog.take_up(version))
        try:
            # An edit that hangs must not keep the next one out.
            while not (await asyncio.wait([attempt], timeout=4 * self._pause))[0]:
                if await asyncio.to_thread(read_files, files) != files:
                    self._handled = {}
                    return
            attempt.result()
        except BatchwireError as error:
            catalog.reload_error, self._broken = str(error), marks
            logger.error("The new code cannot be served, so the earlier code goes on. %s", error)
        else:
            catalog.changed_files, catalog.reload_error, self._broken = [], None, None
            logger.info("Reloaded. Each trainer takes the new code, %s, with its next loop.", version.code)
        finally:
            attempt.cancel()


def _marks(paths: Iterable[str]) -> _Marks:
    marks: _Marks = {}
    for path in paths:
        try:
            found = os.stat(path)
            marks[path] = found.st_mtime_ns, found.st_ctime_ns, found.st_size
        except OSError:
            marks[path] = None
    return marks


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
