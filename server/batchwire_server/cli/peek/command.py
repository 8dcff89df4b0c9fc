"""The `peek` command, which prints a batch, a step on all ranks, or a sample with the steps that hold it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwire.errors import BatchwireError, DataError, SettingsError
from batchwire.wire.params import pack_params, to_text
from batchwire_server.cli.flags import AsJson, Authority, Dataset, SamplingFlags, Token, Url, flags_from, given
from batchwire_server.cli.parameters import Param, read_params
from batchwire_server.cli.peek.asking import Asking
from batchwire_server.cli.peek.fields import print_fields
from batchwire_server.cli.peek.places import a_type, print_batch, print_steps
from batchwire_server.cli.peek.ranks import ask_ranks, print_ranks
from batchwire_server.cli.peek.states import Saved, read_saved
from batchwire_server.cli.terminal import say, text

_UNCUT = (
    "warning: This state was saved before its epoch began, so it does not say how the trainer batches. The served "
    "settings stand in. Add the trainer's, such as --batch-size and --world-size."
)
_EARLIER = (
    "warning: A state says nothing of the epochs before its own. This one is taken to have had the state's settings "
    "and parameters, and today's data."
)


@flags_from(SamplingFlags, "Sampling (default: as served, or as in the state)")
def peek(
    url: Url,
    dataset: Dataset,
    param: Param = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="The batch's place in its epoch. Default: the state's next, or 0.")
    ] = None,
    epoch: Annotated[int | None, typer.Option(min=0, help="Default: the session's or the state's, or 0.")] = None,
    session: Annotated[str | None, typer.Option(help="Take the parameters and settings of this session.")] = None,
    job: Annotated[str | None, typer.Option(help="Take those of this job, and show all its ranks.")] = None,
    state: Annotated[
        Path | None, typer.Option(help="Take those of a saved state_dict(): JSON, torch.save, or a checkpoint.")
    ] = None,
    state_key: Annotated[str | None, typer.Option(help="Which state, in a checkpoint that has several.")] = None,
    all_ranks: Annotated[bool, typer.Option("--all-ranks", help="Show the step on every rank.")] = False,
    sample: Annotated[
        int | None, typer.Option(min=0, help="Show this sample, before collation, and the steps that hold it.")
    ] = None,
    from_draw: Annotated[int | None, typer.Option(min=0, help="Go on with a search for steps that was cut.")] = None,
    rows: Annotated[int, typer.Option(min=0, help="The most rows printed of each field.")] = 4,
    limit: Annotated[int | None, typer.Option(min=1, help="The most values fetched of each field.")] = None,
    field: Annotated[str | None, typer.Option(help="Show only the field with this path.")] = None,
    window: Annotated[str | None, typer.Option(help="Show this part of --field, as slices: 25:26,0:40.")] = None,
    as_json: AsJson = False,
    token: Token = None,
    ca: Authority = None,
    **options: Any,
) -> None:
    """Print a batch, a step on all ranks, or a sample with the steps that hold it. No trainer is moved on."""
    from batchwire.transport.connection import Connection

    settings = given(SamplingFlags, options)
    for is_wrong, message in (
        (sample is not None and (step or all_ranks), "--sample searches all steps. Leave out --step and --all-ranks."),
        (sample is None and from_draw is not None, "--from-draw needs --sample."),
        (state is None and state_key is not None, "--state-key needs --state."),
        (state and (job or session), "--state brings its own settings. Leave out --job and --session."),
        (all_ranks and "rank" in settings, "--all-ranks shows every rank. Leave out --rank."),
    ):
        if is_wrong:
            raise SettingsError(message)
    saved = None if state is None else read_saved(state, state_key)
    query = settings | {"epoch": epoch, "session": session, "params": to_text(pack_params(read_params(param))) or None}
    server = Connection(url, token=token, ca=ca)
    server.json("GET", "/v1/server")  # Finds a dead address in less time.
    asking = Asking(server, dataset, {name: value for name, value in query.items() if value is not None})
    if job is not None:
        asking = asking.in_job(job)
    if saved is not None:
        asking, step = _from_state(asking, saved, step, sample is None)
        if saved.cursor.cut is None and not settings.keys() & {"batch_size", "max_tokens", "world_size"}:
            typer.echo(_UNCUT, err=True)
        if epoch is not None and epoch < saved.cursor.epoch:
            typer.echo(_EARLIER, err=True)
    preview = {"limit": limit, "rich": not as_json, "field": field, "window": window}
    if sample is not None:
        _sample(asking.settled(), sample, from_draw, preview, None if as_json else rows)
    elif all_ranks or (job is not None and "rank" not in settings):
        if as_json:
            print(json.dumps({"ranks": ask_ranks(asking, step or 0, **preview)}))
        else:
            print_ranks(ask_ranks(asking, step or 0, limit=1))
    elif as_json:
        print(json.dumps(asking.batch(step or 0, **preview)))
    else:
        print_batch(batch := asking.batch(step or 0, **preview))
        print_fields(batch, rows)


def _from_state(asking: Asking, saved: Saved, step: int | None, wants_batch: bool) -> tuple[Asking, int | None]:
    """With no step and no epoch, the batch that a resumed loader gets first. A step alone is in the state's epoch."""
    is_next = wants_batch and step is None and "epoch" not in asking.query
    epoch = saved.epoch if is_next else asking.query.get("epoch", saved.cursor.epoch)
    params = saved.upcoming if is_next or epoch > saved.cursor.epoch else saved.served
    asking = replace(asking, cursor=saved.cursor).changed(
        epoch=epoch, params=asking.query.get("params", params or None)
    )
    if not is_next:
        return asking, saved.cursor.cut_step if step is None and epoch == saved.cursor.epoch else step
    first, step = saved.step, saved.step + saved.behind
    while step > first and (steps := asking.batch(first, limit=1)["steps"]) is not None and step >= steps:
        asking, first, step = asking.changed(epoch=asking.query["epoch"] + 1), 0, step - steps
    return asking, step


def _sample(asking: Asking, index: int, from_draw: int | None, preview: dict[str, Any], rows: int | None) -> None:
    """`rows` is `None` for JSON. A sample that fails to load still has its steps printed."""
    epoch = asking.query.get("epoch", 0)
    try:
        document = asking.sample(index, **preview)
    except DataError:
        if rows is not None:
            print_steps(asking.steps(index, from_draw), epoch)
        raise
    if rows is not None:
        say(text(document["dataset"], "bold"), f"  sample {index}: {a_type(document)}")
        print_fields(document, rows)
        say()
    try:
        found = asking.steps(index, from_draw)
    except BatchwireError as error:
        if asking.query.keys() - {"params"}:
            raise
        found = {"steps_error": str(error)}  # Only the sample was asked for, and a released server has no steps.
    if rows is None:
        print(json.dumps(document | found))
    elif "steps" in found:
        print_steps(found, epoch)
    else:
        say(text(found["steps_error"], "yellow"))
