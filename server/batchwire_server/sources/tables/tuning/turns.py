"""Cells as conversations and tools, in the form that chat templates take."""

import ast
import json
import re
from typing import Any

from batchwire_server.sources.tables.table import BadRow, shown
from batchwire_server.sources.tables.values import as_text, is_missing, unexpected

Turn = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
# The marks of a turn that is not to be learnt, as Axolotl, ms-swift and torchtune spell them.
_NOT_LEARNT = {"train": False, "training": False, "loss": False, "masked": True}
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}(?=\s+\{)""")
# A list of objects, or one alone that begins as a turn does. Other JSON may well be what the model is to write.
_SAVED_TURNS = re.compile(
    r"""\s*(\[\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value|tool_calls)["']\s*:)"""
    r"""|\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt)["']\s*,\s*["'](content|value)["'])""",
    re.DOTALL,
)


def is_conversation(cell: Any) -> bool:
    """Whether a cell is a list of turns, or a text that spells one."""
    try:
        turns = _structure(cell) if isinstance(cell, str) and _SAVED_TURNS.match(cell) else cell
    except BadRow:
        return False
    first = turns[0] if isinstance(turns, list) and turns else turns
    keys = first.keys() if isinstance(first, dict) else set()
    return keys >= {"from", "value"} or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def spells_turns(cell: Any) -> bool:
    """Whether a cell is meant as a conversation, even if it is a broken one."""
    return isinstance(cell, list | dict) or (isinstance(cell, str) and bool(_SAVED_TURNS.match(cell)))


def as_turns(cell: Any, pads_objects: bool) -> list[Turn]:
    """`pads_objects` says that the format gives each object the keys of all others, as Parquet does with nulls."""
    turns = None if is_missing(cell) else _structure(cell)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns:
        raise unexpected('a list of turns such as [{"role": "user", "content": "Hi"}]', cell)
    if pads_objects and turns is cell:
        turns = _without_nulls(turns)
    found = []
    for number, turn in enumerate(turns, 1):
        try:
            found.append(_turn(turn))
        except BadRow as fault:
            raise BadRow(f"turn {number}: {fault}") from None
    return found


def as_tools(cell: Any, pads_objects: bool) -> list[dict[str, Any]] | None:
    """`None` for an empty list too, for which some templates print a preamble about tools."""
    if is_missing(cell):
        return None
    return _objects(_without_nulls(cell) if pads_objects else cell, "a list of tools' JSON schemas") or None


def is_empty_answer(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not (turn.get("content", "").strip() or "tool_calls" in turn)


def name_of(call: dict[str, Any]) -> str:
    """That of a tool, or of the tool that is called."""
    function = call.get("function")
    return str((function if isinstance(function, dict) else call).get("name", ""))


def reasoning_of(turn: Turn) -> Any:
    return next((turn[key] for key in _REASONING if key in turn), None)


def with_parsed_arguments(turn: Turn) -> Turn:
    """The turn with each call's arguments as an object. OpenAI's format has them as a text of JSON."""
    calls = []
    for call in turn.get("tool_calls", ()):
        if isinstance(arguments := call["function"].get("arguments"), str):
            call = {**call, "function": {**call["function"], "arguments": _structure(arguments.strip() or "{}")}}
        calls.append(call)
    return {**turn, "tool_calls": calls} if calls else turn


def _turn(given: Any) -> Turn:
    if not isinstance(given, dict) or (given.get("role") is None and given.get("from") is None):
        raise unexpected("an object with role and content, or with from and value,", given)
    turn = {key: value for key, value in given.items() if value is not None}
    if "role" not in turn:
        turn = {{"from": "role", "value": "content"}.get(key, key): value for key, value in turn.items()}
    speaker = str(turn["role"]).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"the role {shown(turn['role'])} is unknown. Rename it to system, user, assistant or tool.")
    turn["role"] = _ROLES[speaker]
    calls = turn.pop("tool_calls", None) or turn.pop("content" if speaker == "function_call" else "function_call", None)
    if calls and (calls := _objects(calls, "a list of tool calls")):
        turn["tool_calls"] = list(map(_call, calls))
    if "content" in turn or not calls:
        turn["content"] = _content(turn.get("content"), turn["role"])
    if (reasoning := reasoning_of(turn)) is not None:  # Templates differ in the name that they read.
        turn = {"thinking": reasoning, **turn, "reasoning_content": reasoning}
    if turn.get("weight", 1) not in (0, 1):
        raise unexpected("a weight of 0 or 1", turn["weight"])
    if turn["role"] == "assistant" and any(turn.get(key) == value for key, value in _NOT_LEARNT.items()):
        turn["weight"] = 0
    return turn


def _content(content: Any, role: str) -> str:
    """Always a text, since a template that expects one would print a list as Python does."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_parts and (others := [part["type"] for part in content if part["type"] != "text"]) and role != "tool":
        raise BadRow(f"the content has a part of type {shown(others[0])}, and only text can be served.")
    if is_parts and content and not others:
        return "".join(as_text(part.get("text")) for part in content)
    if role in ("tool", "ipython") and isinstance(content, dict | list | int | float):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str | bytes):
        raise unexpected("text as its content", content)
    return as_text(content)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    if not name_of(call):
        raise unexpected("a tool call with a name", call)
    return call if isinstance(call.get("function"), dict) else {"type": "function", "function": call}


def _objects(cell: Any, wanted: str) -> list[dict[str, Any]]:
    found = _structure(cell)
    items = [_structure(item) for item in found] if isinstance(found, list) else [found]
    if not all(isinstance(item, dict) for item in items):
        raise unexpected(wanted, cell)
    return items


def _structure(cell: Any) -> Any:
    """What a text spells in JSON, or as pandas saves lists in a CSV file. Any other cell is itself."""
    if not isinstance(cell, str | bytes):
        return cell
    text = as_text(cell).strip()
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
    if re.match(r"[\[{\s]+'", text):
        try:
            # NumPy prints no comma between the items.
            return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "},", text))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            pass
    raise BadRow(f"{shown(text)} is not valid JSON: {cause}.")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
