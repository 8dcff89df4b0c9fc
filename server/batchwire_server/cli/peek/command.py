"""The `peek` command, which prints a batch or a sample."""

import json
from typing import Annotated, Any
from urllib.parse import quote

import typer

from batchwire.errors import SettingsError
from batchwire.wire.params import pack_params, to_text
from batchwire_server.cli.flags import AsJson, Authority, Dataset, SamplingFlags, Token, Url, flags_from, given
from batchwire_server.cli.parameters import Param, read_params
from batchwire_server.cli.peek.fields import print_fields
from batchwire_server.cli.terminal import counted, say, text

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
                say(text(f"{name}  ", "dim"), " ".join(map(str, found[:_MOST_INDICES])), more)
    print_fields(document, rows)
