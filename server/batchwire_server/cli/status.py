"""The `status` command, which prints a server's workers, variants and jobs."""

import json
from functools import partial
from typing import Any

from rich.text import Text

from batchwire.errors import NotFoundError
from batchwire.wire.params import from_text
from batchwire_server.cli.flags import AsJson, Authority, Token, Url
from batchwire_server.cli.parameters import listed, signature
from batchwire_server.cli.status_jobs import print_jobs
from batchwire_server.cli.terminal import byte_size, counted, say, table, text

_RECENT = 3  # Errors, and skipped samples, printed per session. The JSON has all that the server keeps.
_IDLE_SECONDS = 10  # Small batches are sent far ahead, so a busy trainer may have no stream open for a while.
_HEADINGS = "session,client,dataset,rank,>epoch,>sent,>batches/s,>bytes/s,waiting for,>shared,>skipped,>errors"


def status(url: Url, as_json: AsJson = False, token: Token = None, ca: Authority = None) -> None:
    """Print a server's workers, variants and jobs, and whether its code is out of date."""
    from batchwire.transport.connection import Connection

    connection = Connection(url, token=token, ca=ca)
    server, sessions = (connection.json("GET", path) for path in ("/v1/server", "/v1/sessions"))
    targets = connection.json("GET", "/v1/variants") if "variants" in server else []  # Earlier releases have none.
    try:
        listing = connection.json("GET", "/v1/jobs")
    except NotFoundError:  # Nor have they jobs.
        listing = {"jobs": []}
    if as_json:
        print(json.dumps({"server": server, "sessions": sessions, "targets": targets, "jobs": listing["jobs"]}))
        return
    say(text(connection.url, "bold"), f"  batchwire {server['version']}")
    say(
        f"{counted(server['workers'], 'worker')} ({server['workers_busy']:,} busy, {server['worker_restarts']:,} "
        f"restarted), {counted(server['queued_jobs'], 'request')} queued, "
        f"{byte_size(server['buffered_bytes'])} buffered"
    )
    _print_code(server)
    for target in targets:
        if target["open"] or target["variants"]:
            _print_target(target, server["code"])
    say()
    if not sessions and all(job["state"] != "training" for job in listing["jobs"]):
        say("No trainer is connected.")
    if listing["jobs"]:
        print_jobs(listing, server["code"], partial(connection.json, "GET"))
    elif sessions:
        _print_sessions(sessions, server)


def _print_sessions(sessions: list[dict[str, Any]], server: dict[str, Any]) -> None:
    """For a server of an earlier release, which knows only what it has sent."""
    table(_HEADINGS.split(","), map(_row, sessions))
    for session in sessions:
        params, is_earlier = (
            listed(from_text(session.get("params_text", ""))),
            session.get("code") != server.get("code"),
        )
        if params or is_earlier or session["errors"] or session["skipped"]:
            say()
            say(text(session["id"], "bold"), text("  on earlier code" * is_earlier, "yellow"))
        if params:
            say("  ", text("params", "dim"), "   ", params)
        for error in session["errors"][-_RECENT:]:
            say("  ", text("error", "red"), "    ", error["message"].partition("\n")[0])
        for sample in session["skipped"][-_RECENT:]:
            say("  ", text("skipped", "yellow"), f"  sample {sample['index']} {sample['reason']}")


def _print_code(server: dict[str, Any]) -> None:
    if not (files := ", ".join(server.get("changed_files", ()))):
        return
    say()
    if error := server["reload_error"]:
        say(text(f"{files} changed on disk and cannot be served, so the earlier code goes on.", "bold red"))
        for line in error.strip("\n").split("\n"):
            say("  ", line)
    elif server["reloads"]:
        say(text(f"{files} changed on disk: reloading.", "yellow"))
    else:
        advice = "Restart it, or start it with --reload."
        say(text(f"{files} changed on disk, and the server still runs the earlier code. {advice}", "yellow"))


def _print_target(target: dict[str, Any], newest: str) -> None:
    say()
    takes = signature(target["open"], target["required"], from_text(target["defaults_text"]))
    say(text(target["name"], "bold"), f"  trainers can set {takes or 'nothing'}")
    for variant in target["variants"]:
        idle = variant["idle_seconds"]
        state = "building" if not variant["datasets"] else f"idle {idle:,.0f} s" if idle else "in use"
        earlier = text("  on earlier code" * (variant["code"] not in ("", newest)), "yellow")
        say(
            "  ",
            text(f"{state:<10}", "dim"),
            "  ",
            listed(from_text(variant["params_text"])) or "the defaults",
            earlier,
        )


def _row(session: dict[str, Any]) -> list[object]:
    settings, rates, totals = session["settings"], session["rates"], session["totals"]
    return [
        session["id"],
        session["client"],
        session["dataset"],
        f"{settings['rank']}/{settings['world_size']}",
        session["epoch"],
        f"{session['step']:,}/{'?' if session['steps'] is None else format(session['steps'], ',')}",
        f"{rates['batches']:,.1f}",
        byte_size(rates["bytes"]),
        _waiting(session),
        *(f"{totals[name]:,}" for name in ("shared", "skipped", "errors")),
    ]


def _waiting(session: dict[str, Any]) -> Text:
    """Over the last seconds, since the side that is waited for changes with every batch."""
    if session["idle_seconds"] > _IDLE_SECONDS or not (session["waiting_for"] or session["totals"]["batches"]):
        return text(f"idle {session['idle_seconds']:,.0f} s", "dim")
    share = min(1, session["rates"]["workers_seconds"])
    return text(f"workers {share:.0%}", "yellow") if share >= 0.5 else text(f"trainer {1 - share:.0%}", "green")
