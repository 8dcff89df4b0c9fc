"""Results as JSON that grows across runs, as Markdown, and as text for the terminal."""

import json
import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil

from tests.benchmarks.chart import chart
from tests.benchmarks.processes import ROOT
from tests.benchmarks.race import describe
from tests.benchmarks.results import CPUS, number

_TARGET_COLUMNS = ["benchmark", "measure", "measured", "target", "met"]


def circumstances():
    processor, commit = platform.processor() or platform.machine(), None
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    memory = psutil.virtual_memory().total / 2**30
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit,
        "hardware": f"{CPUS} cores of {processor}, {memory:.0f} GiB, {platform.system()}",
        "load_average": psutil.getloadavg()[0],
        "versions": {
            "Python": platform.python_version(),
            **{name: metadata.version(name) for name in ("batchwire", "torch", "numpy", "pyarrow", "uvicorn")},
        },
    }


def save(folder, name, entry, order):
    """Replaces that benchmark's entry whole, since only figures from one run can be compared."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    entries = {**(json.loads(path.read_text()) if path.exists() else {}), name: entry}
    entries = {name: entries[name] for name in order if name in entries}
    path.write_text(json.dumps(entries, indent=1) + "\n")
    (folder / "results.md").write_text(markdown(entries), encoding="utf-8")
    if drawing := chart(entries):
        (folder / "throughput.svg").write_text(drawing, encoding="utf-8")


def _table(columns, rows, aligned):
    lines = [columns, ["---"] * len(columns), *rows]
    widths = [max(map(len, column)) if aligned else 0 for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def targets(entries, aligned=False):
    verdicts = {True: "yes", False: "**no**", None: ""}
    rows = [
        [f"`{name}`", target["measure"], target["shown"], target["target"], verdicts[target["met"]]]
        for name, entry in entries.items()
        for target in entry["targets"]
    ]
    return _table(_TARGET_COLUMNS, rows, aligned) if rows else ""


def section(name, entry, aligned=False):
    parts = [f"### `{name}`" + (f": {entry['title']}" if entry["title"] else "")]
    if entry["options"]["quick"]:
        parts.append("A quick run: these figures mean nothing.")
    if entry["rows"]:
        parts.append(_table(entry["columns"], entry["rows"], aligned))
    parts += [f"Skipped {what}: {why}." for what, why in entry["skipped"].items()]
    parts += [f"FAILED {what}: {why}" for what, why in entry["failed"].items()]
    return "\n\n".join(parts)


def sweeps(entries, aligned=False):
    rows = [
        [f"`{name}`", key, "; ".join(f"{describe(setting)}: {number(rate)}" for rate, setting in tried)]
        for name, entry in entries.items()
        for key, tried in entry["figures"].get("sweeps", {}).items()
    ]
    return _table(["benchmark", "contender", "batches/s in one short turn"], rows, aligned) if rows else ""


def markdown(entries):
    hardware = dict.fromkeys(entry["hardware"] for entry in entries.values())
    versions = dict.fromkeys(
        f"{name} {version}"
        for entry in entries.values()
        for name, version in {**entry["versions"], **entry["figures"].get("versions", {})}.items()
    )
    parts = [
        f"Measured with `make bench` on {'; '.join(hardware)}. {', '.join(versions)}.",
        "A figure is the median of its turns, with the lowest and the highest in brackets.",
        "## Targets",
        targets(entries),
        "## Figures",
        *(section(name, entry) for name, entry in entries.items()),
        "## Settings tried",
        sweeps(entries),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
