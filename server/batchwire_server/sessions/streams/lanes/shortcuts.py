"""The shortcuts that lanes have recorded, kept on disk so that they outlast the server. Each only saves time."""

import shutil
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from batchwire_server.ipc.lane_jobs import PassSpec, Shortcut
from batchwire_server.sampling.keys import digest

_KEPT = 16  # Of one lane.
_MOST_BYTES = 2**28


class Shortcuts:
    """Those of one lane of one pass. Each is a file that is named after the samples that it passes over."""

    def __init__(self, cache_dir: str, spec: PassSpec, lane: int) -> None:
        key = spec.name, spec.facts.content, spec.facts.lanes, spec.seed, spec.epoch, lane
        self._folder = Path(cache_dir).expanduser() / "lanes" / digest(ascii(key).encode())

    def before(self, count: int) -> bytes | None:
        """The furthest that does not pass this sample."""
        with suppress(OSError, ValueError):
            return (self._folder / str(max(taken for taken in self._listed() if taken <= count))).read_bytes()
        return None

    def keep(self, shortcut: Shortcut) -> None:
        with suppress(OSError):
            if not self._folder.exists():
                _make_room(self._folder.parent)
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (draft := self._folder / f".{uuid4().hex}").write_bytes(shortcut.data)
            draft.replace(self._folder / str(shortcut.taken))
            if len(kept := self._listed()) > _KEPT:
                # Gaps grow with age, as the age of a trainer's checkpoint is not known.
                at = min(range(1, len(kept) - 1), key=lambda at: (kept[at + 1] - kept[at - 1]) / (kept[-1] - kept[at]))
                (self._folder / str(kept[at])).unlink()

    def _listed(self) -> list[int]:
        return sorted(int(file.name) for file in self._folder.iterdir() if file.name.isdecimal())


def _make_room(root: Path) -> None:
    held = 0
    for folder in sorted(root.glob("*"), key=lambda folder: -folder.stat().st_mtime):
        held += sum(max(file.stat().st_size, 2**14) for file in folder.iterdir())
        if held > _MOST_BYTES:
            shutil.rmtree(folder, ignore_errors=True)
