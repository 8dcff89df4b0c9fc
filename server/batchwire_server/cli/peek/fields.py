"""The printing of a document's fields, for a batch and for a sample alike."""

import math
from typing import Any

from rich.text import Text

from batchwire_server.cli.terminal import counted, say, table, text

Json = dict[str, Any]

_GUESS = " (a guess)"
# The bits after the point, and the lowest exponent, of the floats that are narrower than Python's.
_FLOATS = {"float32": (23, -126), "complex64": (23, -126), "float16": (10, -14), "bfloat16": (7, -126)}
_MOST_PLACES = 4  # Of NaNs, and of infinities, in each field.


def print_fields(document: Json, rows: int) -> None:
    """A table of the fields, and then the first `rows` rows of each. A field of every sample is one line."""
    groups = document.get("groups", {})
    shared = {path: field for path, field in document["fields"].items() if not (groups and "sample" in field)}
    say()
    table(
        ["field", "dtype", "shape", ">min", ">max", ">NaNs", ">padding"],
        [_summary(path, field) for path, field in (shared | groups).items()],
    )
    for note in [note for path, field in (shared | groups).items() for note in _notes(document, path, field)]:
        say(text(note, "yellow"))
    if document.get("next_field") is not None:
        say(text("There are more fields than these. --field shows any one, and the inspector all.", "yellow"))
    if not rows:
        return
    for path, field in shared.items():
        _print_field(path, field, rows)
    if groups:
        _print_samples(document, rows)
    if any(not label.lstrip("-").isdigit() for label in document.get("labels") or []):
        say()
        source = f", going by {document['labels_source']}{_GUESS}" if document.get("labels_guess") else ""
        say(text("classes", "cyan"), text(source, "yellow"))
        say("  ", ", ".join(document["labels"]), clip=True)


def exact(value: Any, dtype: str) -> str:
    """A float has the shortest digits that give it back in its own dtype, and a whole one all its digits."""
    if isinstance(value, list):
        real, imaginary = (exact(part, dtype) for part in value)
        return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    if not isinstance(value, float):
        return str(value)
    if value.is_integer() and abs(value) < 2**53:
        return f"{value:.0f}"
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10) if dtype in _FLOATS)
    return repr(next((one for one in shorter if _rounded(one, *_FLOATS[dtype]) == value), value))


def _rounded(number: float, bits: int, lowest: int) -> float:
    unit = math.ldexp(1, max(math.frexp(number)[1] - 1, lowest) - bits)
    return round(number / unit) * unit


def _summary(path: str, field: Json) -> list[object]:
    nans = text(f"{field['nans']:,}", "bold red" if field["nans"] else "") if "nans" in field else Text()
    padding = field.get("padding")
    share = f"{padding['share']:.1%}{_GUESS * padding.get('guess', False)}" if padding else ""
    shape = " x ".join("?" if extent is None else str(extent) for extent in field["shape"])
    extremes = [exact(field.get(end, ""), field["dtype"]) for end in ("min", "max")]
    return [text(path, "cyan"), field["dtype"], shape, *extremes, nans, share]


def _notes(document: Json, path: str, field: Json) -> list[str]:
    notes = []
    for noun, key in (("NaN", "nans"), ("infinity", "infinities")):
        if places := field.get(f"{key}_at", [])[:_MOST_PLACES]:
            left = field[key] - len(places)
            notes.append(f"{path}: {noun} at {', '.join(map(str, places))}" + f" and {left:,} more" * bool(left))
    if rows := field.get("nonfinite_rows"):
        notes.append(f"{path}: not finite in {', '.join(_sample(document, row) for row in rows[:_MOST_PLACES])}")
        notes[-1] += f" and {len(rows) - _MOST_PLACES:,} more" * (len(rows) > _MOST_PLACES)
    return notes


def _sample(document: Json, row: int) -> str:
    return f"{'draw' if document['steps'] is None else 'sample'} {document['indices'][row]}"


def _layout(samples: Json) -> str:
    """What a reader would get wrong by taking each row for the next sample."""
    if samples.get("sides"):
        return f"  all the {' rows, then all the '.join(samples['sides'])} rows"
    words = ["a column for each sample"] * (samples.get("axis") == 1)
    words += ["one item of each sample's list"] * ("list" in samples)
    words += [f"samples in the order {' '.join(map(str, samples['order']))}"] if "order" in samples else []
    words += [f"{counted(samples['left_out'], 'sample')} left out"] if "left_out" in samples else []
    return f"  {', '.join(words)}{_GUESS * samples['guess']}" if words else ""


def _print_field(path: str, field: Json, rows: int) -> None:
    say()
    cut = "  (cut; --limit fetches more)" * field["truncated"]
    shape = field["shape"]
    if window := field.get("window"):
        cut = f"  [{', '.join(f'{start}:{stop}' for start, stop in window)}]"
        shape = [stop - start for start, stop in window]
    say(text(path, "bold cyan"), text(cut + _layout(field.get("samples", {})), "dim"), clip=True)
    _print_rows(_rows(field), rows, math.prod(shape[:-1]) if len(shape) > 1 else None)
    tokens = field.get("tokens", {})
    if "text" in tokens:
        guessed = (
            "that these are tokens" if tokens.get("guess") else "how the pieces join" * tokens.get("text_guess", 0)
        )
        marks = f", with « » around what is in the loss by {tokens['learnt_source']}" if "learnt" in tokens else ""
        say(text(f"{path}, decoded", "cyan"), text(marks, "dim"), text(guessed and f" (a guess: {guessed})", "yellow"))
        _print_rows(_texts(tokens), rows, shape["ids" in tokens] if len(shape) > 1 else None)
    if "error" in tokens:
        say("  ", text(tokens["error"], "yellow"))


def _texts(tokens: Json) -> list[str]:
    if "learnt" not in tokens:
        return list(tokens["text"])
    return [
        "".join(f"«{run['text']}»" if run["learnt"] else run["text"] for run in runs) if runs else f"(unmarked) {line}"
        for line, runs in zip(tokens["text"], tokens["runs"], strict=True)
    ]


def _print_samples(document: Json, most: int) -> None:
    count = len(document["indices"])
    shown = range(min(most, document["rows"][1]))
    for row in shown:
        own = {path: one for path, one in document["fields"].items() if one.get("sample", {}).get("row") == row}
        say()
        is_guess = any(field["sample"]["guess"] for field in own.values())
        say(text(_sample(document, row), "bold cyan"), text(_GUESS * is_guess, "yellow"))
        for path, field in own.items():
            say("  ", text(path, "cyan"), "  ", " | ".join(_rows(field)), " …" * field["truncated"], clip=True)
    if left := count - len(shown):
        say(text(f"and {counted(left, 'more sample')}", "dim"))


def _rows(field: Json) -> list[str]:
    """One for each run along the last dimension, or for each string of a list."""
    rows, dtype = [field["values"]], field["dtype"]
    if not field["shape"] or not isinstance(rows[0], list):  # A sparse tensor has a shape, and is only described.
        return [exact(rows[0], dtype)]
    for _ in field["shape"][1:]:
        rows = [inner for row in rows for inner in row]
    if len(field["shape"]) == 1 and dtype == "str":
        return list(map(str, rows[0]))
    return [" ".join(exact(value, dtype) for value in row) for row in rows]


def _print_rows(lines: list[str], most: int, total: int | None = None) -> None:
    for line in lines[:most]:
        say("  ", line, clip=True)
    if left := (total or len(lines)) - len(lines[:most]):
        say(text(f"  and {counted(left, 'more row')}", "dim"))
