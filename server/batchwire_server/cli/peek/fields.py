"""The printing of a document's fields, for a batch and for a sample alike."""

import math
from typing import Any

from rich.text import Text

from batchwire_server.cli.terminal import counted, say, table, text


def print_fields(document: dict[str, Any], rows: int) -> None:
    """A table of the fields, and then the first `rows` rows of each."""
    fields = document["fields"]
    say()
    table(
        ["field", "dtype", "shape", ">min", ">max", ">NaNs", ">padding"],
        [_summary(path, field) for path, field in fields.items()],
    )
    for path, field in fields.items() if rows else ():
        say()
        say(text(path, "bold cyan"), text("  (cut; --limit fetches more)" * field["truncated"], "dim"))
        _print_rows(_rows(field), rows, math.prod(field["shape"][:-1]) if len(field["shape"]) > 1 else None)
        tokens = field.get("tokens", {})
        if "text" in tokens:
            say(text(f"{path}, decoded", "cyan"))
            _print_rows(tokens["text"], rows)
        if "error" in tokens:
            say("  ", text(tokens["error"], "yellow"))
    if rows and any(not label.lstrip("-").isdigit() for label in document.get("labels") or []):
        say()
        say(text("classes", "cyan"))
        say("  ", ", ".join(document["labels"]), clip=True)


def _summary(path: str, field: dict[str, Any]) -> list[object]:
    nans = text(f"{field['nans']:,}", "bold red" if field["nans"] else "") if "nans" in field else Text()
    padding = f"{field['padding']['share']:.1%}" if "padding" in field else ""
    shape = " x ".join(map(str, field["shape"]))
    extremes = [_value(field.get(end, "")) for end in ("min", "max")]
    return [text(path, "cyan"), field["dtype"], shape, *extremes, nans, padding]


def _rows(field: dict[str, Any]) -> list[str]:
    """One for each run along the last dimension, or for each string of a list."""
    rows = [field["values"]]
    for _ in field["shape"][1:]:
        rows = [inner for row in rows for inner in row]
    if not field["shape"] or (len(field["shape"]) == 1 and field["dtype"] == "str"):
        return list(map(_value, rows[0] if field["shape"] else rows))
    return list(map(_row, rows))


def _print_rows(lines: list[str], most: int, total: int | None = None) -> None:
    for line in lines[:most]:
        say("  ", line, clip=True)
    if left := (total or len(lines)) - len(lines[:most]):
        say(text(f"  and {counted(left, 'more row')}", "dim"))


def _row(values: list[Any]) -> str:
    return " ".join(map(_value, values))


def _value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
