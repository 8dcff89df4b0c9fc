"""The options and the report of `batchwire check`. The work is in `loads`."""

import logging
import re
import statistics
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from batchwire.wire.settings import Sampling
from batchwire_server.cli.check.arguments import with_arguments
from batchwire_server.cli.flags import SamplingFlags, flags_from, given
from batchwire_server.cli.serve import CALL_FLAGS, FUNCTIONS, Targets, read_arguments
from batchwire_server.cli.terminal import byte_size, counted, duration, say, text
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings
from batchwire_server.sources.registry import DatasetConfig

if TYPE_CHECKING:
    from batchwire_server.cli.check.findings import Findings

_TIMEOUT_SECONDS = 60.0  # Someone is waiting, and each hang costs this twice: for its batch, and for its sample.


@flags_from(DatasetConfig, "Data files", leave_out=("source", *CALL_FLAGS))
@flags_from(ServerSettings, "Workers", only=("workers", "start_method", "cache_dir", "cache_mb", "max_batch_mb"))
@flags_from(SamplingFlags, "Sampling (default: as served)", leave_out=("rank", "world_size", "even_batches"))
@flags_from(DatasetConfig, FUNCTIONS, only=CALL_FLAGS)
def check(
    targets: Targets = None,
    batches: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many. Default: one epoch, or 200 of a stream.")
    ] = None,
    max_faults: Annotated[int, typer.Option(min=1, help="Leave a dataset after this many faults.")] = 20,
    batch_timeout: Annotated[
        float | None, typer.Option(help=f"Seconds after which a batch counts as hung. Default: {_TIMEOUT_SECONDS:g}.")
    ] = None,
    **options: Any,
) -> None:
    """Load a target without serving it. Report bad samples, cost, and any difference from its own DataLoader."""
    from batchwire_server.cli.check.loads import check_targets
    from batchwire_server.cli.check.trial import Limits

    # With a value, --param means what it does in peek and bench.
    opened, values = ([one for one in options["params"] or () if ("=" in one) == has] for has in (False, True))
    found, settings = read_arguments(targets, options | {"batch_timeout": batch_timeout, "args": [], "params": opened})
    found = with_arguments(found, [*(options["args"] or ()), *values])
    # The check runs on this machine, so a number of workers that is meant for a cluster does not apply.
    own = {"ray": None, "min_workers": None, "workers": options["workers"] if settings.ray else settings.workers}
    if "batch_timeout" not in settings.model_fields_set:
        own["batch_timeout"] = _TIMEOUT_SECONDS
    settings = settings.model_copy(update=own)
    configure_logs(settings)
    logging.getLogger("batchwire").setLevel(logging.ERROR)  # The report tells of each lost worker.
    sampling = Sampling(**given(SamplingFlags, options))
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        results = check_targets(found, settings, sampling, Limits(batches, max_faults), progress)
    for findings in results:
        _report(findings)
    faults = sum(len(findings.faults) for findings in results)
    say(text(f"{counted(faults, 'fault')} found.", "bold red") if faults else text("No faults found.", "bold green"))
    raise typer.Exit(1 if faults else 0)


def _report(findings: "Findings") -> None:
    tried = f"{findings.tried:,} of {counted(findings.steps, 'batch')} ({counted(findings.samples, 'sample')})"
    summary = "not loaded" if findings.size is None else f"{counted(findings.size, 'sample')}; tried {tried}"
    if findings.is_streamed:
        summary = f"streamed; tried {counted(findings.tried, 'batch')} ({counted(findings.samples, 'sample')})"
    say(text(findings.dataset, "bold"), f"  {summary}")
    for note in findings.notes:
        say("  ", text(note, "dim"))
    for warning in findings.warnings:
        say(text("  warning  ", "yellow"), warning)
    if seconds := sorted(findings.seconds):
        slow, mean = seconds[len(seconds) * 95 // 100], statistics.fmean(seconds)
        say(
            text("  cost     ", "dim"),
            f"{duration(statistics.median(seconds))} a batch (95%: {duration(slow)}, slowest: {duration(seconds[-1])})"
            f", {byte_size(findings.bytes / len(seconds))} each; about {1 / mean:,.1f} batches/s per worker",
        )
    if findings.remade:
        same = f"{findings.repeated:,} of {counted(findings.remade, 'batch')} came out the same"
        say(text("  repeats  ", "dim"), f"{same} after loading the target afresh")
    if findings.compared:
        equal = f"{findings.equal:,} of {counted(findings.compared, 'batch')} equalled the real loader's"
        say(text("  matches  ", "dim"), equal)
    if findings.order:
        say(text("  epoch    ", "dim"), findings.order)
    explained = set()
    for fault in sorted(findings.faults):
        headline, _, details = fault.message.partition("\n")
        say("  ", text(fault.kind, "red"), "  ", headline)
        # One traceback for each place in the code, however many samples fail there.
        if "most recent call first" in details:  # The server's own frames come last, and explain nothing.
            details = re.split(r'\n +File "[^"]*batchwire_server.(?:worker|pipeline.fetcher)', details)[0]
        where = tuple(line for line in details.split("\n") if line.lstrip().startswith("File "))
        if details.strip() and (where or details) not in explained:
            explained.add(where or details)
            for line in details.strip("\n").split("\n"):
                say("      ", text(line, "dim"))
    say()
