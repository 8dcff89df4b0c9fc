"""The `peek` command, which prints a batch or a sample."""

import json
import math
from typing import Annotated, Any
from urllib.parse import quote

import typer
from rich.text import Text

from batchwire.errors import SettingsError
from batchwire.wire.params import pack_params, to_text
from batchwire_server.cli.flags import AsJson, Authority, Dataset, SamplingFlags, Token, Url, flags_from, given
from batchwire_server.cli.parameters import Param, read_params
from batchwire_server.cli.terminal import counted, say, table, text

_ANSWER_SECONDS = 3600  # The server ends a batch that hangs, and sends nothing until then.
_MOST_INDICES = 32


@flags_from(SamplingFlags, "Sampling (default: as served)")
def peek(
    url: Url,
    dataset: Dataset,
    param: Param = None,
    step: Annotated[int, typer.Option(min=0, help="The batch's place in its epoch.")] = 0,
    epoch: Annotated[int | None, typer.Option(min=0, help="Default: the session's, or 0.")] = None,
    session: Annotated[str | None, typer.Option(help="Take the parameters and settings of this session.")] = None,
    sample: Annotated[int | None, typer.Option(min=0, help="Show this one sample, before collation.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="The most rows printed of each field.")] = 4,
    limit: Annotated[int | None, typer.Option(min=1, help="The most values fetched of each field.")] = None,
    as_json: AsJson = False,
    token: Token = None,
    ca: Authority = None,
    **options: Any,
) -> None:
    """Print a batch's structure and values. No trainer is moved on."""
    from batchwire.transport.connection import Connection

    query = given(SamplingFlags, options) | {"epoch": epoch, "session": session}
    if sample is not None and (step or any(value is not None for value in query.values())):
        raise SettingsError("--sample names one sample by its index. Leave out the options that choose a batch.")
    query |= {"params": to_text(pack_params(read_params(param))) or None, "limit": limit, "rich": not as_json}
    query = {name: value for name, value in query.items() if value is not None}
    what = f"batches/{step}" if sample is None else f"samples/{sample}"
    server = Connection(url, token=token, ca=ca)
    server.json("GET", "/v1/server")  # Finds a dead address in less time.
    document = server.json("GET", f"/v1/datasets/{quote(dataset, safe='')}/{what}", query, timeout=_ANSWER_SECONDS)
    if as_json:
        print(json.dumps(document))
    else:
        _print(document, rows)


def _print(document: dict[str, Any], rows: int) -> None:
    fields = document["fields"]
    if "index" in document:
        say(text(document["dataset"], "bold"), f"  sample {document['index']}: a {document['type']}")
    else:
        place = f"epoch {document['epoch']}, step {document['step']}"
        place += "" if document["steps"] is None else f" of {document['steps']:,}"
        contents = f"a {document['type']} of {counted(len(document['indices']), 'sample')}"
        say(text(document["dataset"], "bold"), f"  {place}: {contents}")
        for name in ("indices", "skipped"):
            if found := document[name]:
                more = f" and {len(found) - _MOST_INDICES:,} more" * (len(found) > _MOST_INDICES)
                say(text(f"{name}  ", "dim"), _row(found[:_MOST_INDICES]), more)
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
