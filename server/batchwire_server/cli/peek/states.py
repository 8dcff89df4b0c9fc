"""The reading of a loader's state from a file: JSON, a pickle or `torch.save`, alone or anywhere in a checkpoint.

No class or function that a pickle names is imported or called. So a checkpoint runs no code, needs none of the
trainer's modules, and its tensors are not read.
"""

import json
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from batchwire.checkpoint import read_state, without_params
from batchwire.errors import StateError
from batchwire.wire.params import to_text
from batchwire.wire.settings import Cursor

_MARKS = ("version", "fingerprint", "cut_draw")  # Keys of every state.
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # The first of four pickles, of which the last is the saved object.
_MOST_DEPTH = 64
_TRAINER_STATE = "trainer_state.json"  # In a checkpoint folder of the Hugging Face Trainer.


class Saved(NamedTuple):
    """Where a loader that has loaded a state goes on."""

    cursor: Cursor  # As it was saved.
    epoch: int  # Of the data, like `step`.
    step: int
    behind: int  # Further steps that are passed over, perhaps into later epochs.
    served: str  # The parameters of the cursor's epoch,
    upcoming: str  # and those of a new loop.


def read_saved(path: Path, key: str | None) -> Saved:
    cursor, count = read_state(_choose(path, dict(_states(_load(path))), key))
    cursor, params = without_params(cursor)
    epoch, step = (cursor.epoch + 1, 0) if cursor.step and cursor.finished else (cursor.epoch, cursor.step)
    is_resumed = bool(step) if count is None else 0 < count.step < count.steps
    upcoming = params.served if is_resumed else params.served | params.pending
    return Saved(cursor, epoch, step, count.behind if count else 0, to_text(params.served), to_text(upcoming))


def _choose(path: Path, states: dict[str, dict[Any, Any]], key: str | None) -> dict[Any, Any]:
    if not states:
        raise StateError(f"{path} holds nothing that RemoteLoader.state_dict() returns.")
    first = next(iter(states.values()))
    if key is None and all(state == first for state in states.values()):
        return first
    if key is None or key not in states:
        found = "several states" if key is None else f"no state at {key}"
        raise StateError(f"{path} holds {found}. Choose one with --state-key: {', '.join(states)}")
    return states[key]


def _states(saved: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Each state, after the keys that lead to it."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), saved)]
    seen = set()
    while pending:
        keys, value = pending.pop()
        if id(value) in seen or len(keys) > _MOST_DEPTH:
            continue
        seen.add(id(value))
        if isinstance(value, dict) and all(mark in value for mark in _MARKS):
            yield ".".join(keys), value
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [((*keys, str(key)), one) for key, one in items if isinstance(one, dict | list | tuple)][::-1]


def _load(path: Path) -> Any:
    if (path / _TRAINER_STATE).is_file():
        path /= _TRAINER_STATE
    if path.is_dir():
        raise StateError(
            f"{path} is a folder. Name the file that holds the state. To make one of a distributed checkpoint, run: "
            f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch {path} state.pt"
        )
    try:
        with path.open("rb") as file:
            if (start := file.peek(2)[:2]) == b"PK":
                with zipfile.ZipFile(file) as archive:
                    (name,) = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
                    return _unpickled(archive.open(name))
            if start[:1] != pickle.PROTO:
                return json.load(file)
            saved = _unpickled(file)
            return [_unpickled(file) for _ in range(3)][-1] if saved == _OLD_TORCH_MAGIC else saved
    except OSError as error:
        raise StateError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # A damaged pickle may raise anything.
        raise StateError(
            f"{path} is not JSON, a pickle or a file of torch.save, or is damaged: {error!s:.200}"
        ) from None


def _unpickled(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()


class _Inert(dict[Any, Any]):
    """The stand-in for every class, function and object in a pickle. It keeps items, as an `OrderedDict` needs."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> Self:
        return type(self)()

    def _ignore(self, _: object) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    """A reader of plain data."""

    def find_class(self, *_: str) -> type[_Inert]:
        return _Inert

    def persistent_load(self, _: object) -> type[_Inert]:
        """A tensor's storage or, in the older format, a module's class."""
        return _Inert
