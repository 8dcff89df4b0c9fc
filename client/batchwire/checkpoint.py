"""A cursor as a checkpoint: fixed keys and primitive values, so that any checkpointing library can hold it."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from batchwire.errors import SettingsError, StateError
from batchwire.wire.settings import Batching, Cursor

VERSION = 1

_CUTS = {"cut": "", "origin": "first_"}  # The prefix of each cut's keys.


def to_state(cursor: Cursor) -> dict[str, Any]:
    state = {"version": VERSION, **asdict(cursor)}
    for name, prefix in _CUTS.items():
        cut = state.pop(name) or {}
        state.update({prefix + field.name: cut.get(field.name) for field in fields(Batching)})
    return state


def from_state(state: Mapping[str, Any]) -> Cursor:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        found = f"has the keys {list(state)[:12]}" if isinstance(state, Mapping) else f"is a {type(state).__name__}"
        raise StateError(f"This is not what RemoteLoader.state_dict() returns: it {found}.")
    if state["version"] > VERSION:
        raise StateError(
            f"This state has format {state['version']}, and this batchwire reads up to {VERSION}. Upgrade it."
        )
    if missing := [key for key in to_state(Cursor()) if key not in state]:
        raise StateError(f"This state lacks {', '.join(missing)}.")
    values = dict(state)
    for name, prefix in _CUTS.items():
        cut = {field.name: state[prefix + field.name] for field in fields(Batching)}
        values[name] = None if cut["world_size"] is None else cut
    try:
        return Cursor.from_dict(values)
    except SettingsError as error:
        raise StateError(f"This state is damaged: {error}") from None
