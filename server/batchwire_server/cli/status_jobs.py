"""The jobs, as `status` prints them. The figures are those of the inspector's page."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rich.text import Text

from batchwire.errors import NotFoundError
from batchwire.wire.params import from_text
from batchwire_server.cli.parameters import listed
from batchwire_server.cli.terminal import counted, say, table, text

_RECENT = 3  # Errors, and skipped samples, printed per job.
_PAUSE_SECONDS = 10  # Without a batch, from which a job that is training is said to pause.
_HEADINGS = "job,state,host,dataset,>ranks,>epoch,>step,>samples/s,>waits,bottleneck,>shared,>skipped,session"
_COLOURS = {
    "training": "green",
    "failed": "red",
    "lost": "red",
    "stopped": "yellow",
    "workers": "yellow",
    "network": "yellow",
}
_SLOWNESS = {
    "failed": ("failed", "was the first"),
    "lost": ("lost", "was the first"),
    "behind": ("slowest", "is behind"),
    "waits": ("slowest", "waits most for data"),
}


def print_jobs(listing: dict[str, Any], newest: str, get: Callable[[str], Any]) -> None:
    jobs = listing["jobs"]
    table(_HEADINGS.split(","), (_row(job, loader) for job in jobs for loader in job["loaders"]))
    if more := sum(listing["states"].values()) - len(jobs):
        say(text(f"and {counted(more, 'more job')}", "dim"))
    if not all(job["reported"] for job in jobs):
        say(text("sent: that job does not report, so its figures are of what was sent, ahead of its loop.", "dim"))
    if any(job["reported"] and job["state"] in ("finished", "stopped") for job in jobs):
        say(text("finished, or stopped in mid-loop: no error was seen. A script's exit code is not known.", "dim"))
    for job in jobs:
        notes = [note for loader in job["loaders"] for note in _notes(loader, newest)]
        if job["state"] == "training" and (job["seconds_since_batch"] or 0) >= _PAUSE_SECONDS:
            notes.append((text("paused", "yellow"), f"no batch for {job['seconds_since_batch']:,.0f} s"))
        with suppress(NotFoundError):  # The job has gone since it was listed.
            notes += _problems(job, get)
        if notes:
            say()
            say(text(job["name"], "bold"), text(f"  /v1/jobs/{job['id']}", "dim"))
        for label, note in notes:
            say("  ", label, " " * (9 - len(label)), note)


def _row(job: dict[str, Any], loader: dict[str, Any]) -> list[object]:
    heard, ranks, sent = sum(loader["states"].values()), loader["world_size"], "" if job["reported"] else " sent"
    return [
        job["name"],
        text(job["state"], _COLOURS.get(job["state"], "dim")),
        job["host"],
        loader["dataset"],
        ranks if heard == ranks else f"{heard} of {ranks}",
        loader["epoch"],
        f"{loader['step']:,}/{'?' if loader['steps'] is None else format(loader['steps'], ',')}{sent}",
        "-" if loader["samples_per_second"] is None else f"{loader['samples_per_second']:,.1f}{sent}",
        "-" if loader["wait_share"] is None else f"{loader['wait_share']:.0%}",
        text(loader["bottleneck"] or "-", _COLOURS.get(loader["bottleneck"], "")),
        f"{loader['shared']:,}",
        f"{loader['skipped']:,}",
        loader["session"],
    ]


def _notes(loader: dict[str, Any], newest: str) -> list[tuple[Text, str]]:
    notes, name = [], loader["dataset"]
    if params := listed(from_text(loader["params_text"])):
        notes.append((text("params", "dim"), f"{name}: {params}"))
    if loader["code"] != newest:
        notes.append((text("code", "yellow"), f"{name}: on earlier code"))
    if len(loader["states"]) > 1:
        counts = ", ".join(f"{count:,} {state}" for state, count in loader["states"].items())
        notes.append((text("ranks", "dim"), f"{name}: {counts}"))
    if rank := loader["slowest"]:
        label, reason = _SLOWNESS[rank["why"]]
        notes.append((text(label, "dim"), f"{name}: rank {rank['rank']} on {rank['host']}, which {reason}"))
    return notes


def _problems(job: dict[str, Any], get: Callable[[str], Any]) -> list[tuple[Text, str]]:
    errors = get(f"/v1/jobs/{job['id']}/errors") if job["errors"] else []
    skips = get(f"/v1/jobs/{job['id']}/skips")["skips"] if job["skipped"] else []
    notes = [(text("error", "red"), error["message"].partition("\n")[0][:500]) for error in errors[-_RECENT:]]
    for skip in skips[-_RECENT:]:
        sample = f"sample {skip['index']} " if skip["index"] is not None else "a sample " * (skip["epoch"] is not None)
        notes.append((text("skipped", "yellow"), f"{sample}{skip['reason']}"))
    if len(skips) > _RECENT:
        notes.append((text("skipped", "yellow"), f"and {len(skips) - _RECENT:,} more, at /v1/jobs/{job['id']}/skips"))
    return notes
