"""A loader's state: a cursor as fixed keys and primitive values, so that any checkpointing library can hold it.

`torch.distributed.checkpoint` fails when the live state has a key that the checkpoint lacks, and the first release
reads only format 1. So a state has format 1, and exactly its keys, unless the cursor has a field that those cannot
hold. Format 2 adds one key, `more`, with all such fields as JSON. A streamed dataset's states all have it.

With `steps_per_epoch`, `epoch` and `step` are the loop's, as `set_epoch` counts, and `more` has the data's in `loop`.

Parameters are JSON at the end of `fingerprint`. So `set_params` changes no key, and a release that knows no parameters
refuses the state.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from batchwire.errors import StateError
from batchwire.progress import Count
from batchwire.wire.params import Params
from batchwire.wire.settings import Cursor, check_int

VERSION = 2

_KEYS = ("epoch", "step", "consumed", "draws", "fingerprint", "sampler", "seed", "order", "cut_step", "cut_draw")
_BATCHING_KEYS = ("batch_size", "max_tokens", "bucket", "drop_last", "world_size")
_PREFIXES = {"cut": "", "origin": "first_"}  # Of the keys of each `Batching` in a cursor.
_PARAMS_MARK = " params="


class SavedParams(NamedTuple):
    """The parameters in a state."""

    served: Params  # Those that decide its batches.
    changed: Params  # By `set_params`.
    pending: Params


def with_params(cursor: Cursor, params: SavedParams) -> Cursor:
    if not any(params):
        return cursor
    parts = {name: dict(sorted(part.items())) for name, part in params._asdict().items() if part}
    return replace(cursor, fingerprint=f"{cursor.fingerprint}{_PARAMS_MARK}{json.dumps(parts)}")


def without_params(cursor: Cursor) -> tuple[Cursor, SavedParams]:
    fingerprint, mark, text = str(cursor.fingerprint).partition(_PARAMS_MARK + '{"')
    if not mark:
        return cursor, SavedParams({}, {}, {})
    try:
        parts = json.loads('{"' + text)
        return replace(cursor, fingerprint=fingerprint), SavedParams(
            *({**parts.get(n, {})} for n in SavedParams._fields)
        )
    except (ValueError, TypeError) as error:
        raise StateError(f"This state's parameters are damaged: {error}") from None


def to_state(cursor: Cursor, streamed: bool = False, count: Count | None = None) -> dict[str, Any]:
    rest = cursor.to_dict()
    state = {"version": 1, **{key: rest.pop(key, None) for key in _KEYS}}
    for name, prefix in _PREFIXES.items():
        state |= {prefix + key: rest.get(name, {}).pop(key, None) for key in _BATCHING_KEYS}
    rest = {name: value for name, value in rest.items() if value or name not in _PREFIXES}
    if count is not None:
        data = {"data_epoch": cursor.epoch, "data_step": cursor.step}
        rest["loop"] = {"steps": count.steps, "behind": count.behind, "uniform": count.uniform, **data}
        state |= {"epoch": count.loop, "step": count.step}
    return {**state, "version": 2, "more": json.dumps(rest)} if rest or streamed else state


def from_state(state: Mapping[str, Any]) -> Cursor:
    return read_state(state)[0]


def read_state(state: Mapping[str, Any]) -> tuple[Cursor, Count | None]:
    """The data's cursor, and the count of a loader with `steps_per_epoch`."""
    if not isinstance(state, Mapping) or type(version := state.get("version")) is not int:
        found = f"has the keys {list(state)[:12]}" if isinstance(state, Mapping) else f"is a {type(state).__name__}"
        raise StateError(f"This is not what RemoteLoader.state_dict() returns: it {found}.")
    if version > VERSION:
        raise StateError(f"This state has format {version}, and this batchwire reads up to {VERSION}. Upgrade it.")
    if missing := [key for key in [*to_state(Cursor()), *["more"] * (version > 1)] if key not in state]:
        raise StateError(f"This state lacks {', '.join(missing)}.")
    try:
        values = (json.loads(state["more"]) if version > 1 else {}) | {key: state[key] for key in _KEYS}
        for name, prefix in _PREFIXES.items():
            if state[prefix + "world_size"] is not None:
                values[name] = values.get(name, {}) | {key: state[prefix + key] for key in _BATCHING_KEYS}
        if (loop := values.pop("loop", None)) is None:
            return Cursor.from_dict(values), None
        count = Count(loop["steps"], values["epoch"], values["step"], loop["behind"], bool(loop["uniform"]))
        check_int("steps_per_epoch", count.steps, 1)
        check_int("epoch", count.loop, 0)
        check_int("step", count.step, 0, count.steps)
        check_int("behind", count.behind, 0)
        return Cursor.from_dict(values | {"epoch": loop["data_epoch"], "step": loop["data_step"]}), count
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise StateError(f"This state is damaged: {error}") from None
