"""Results as JSON that grows across runs, as Markdown, and as text for the terminal."""

import hashlib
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

_TARGET_COLUMNS = ["benchmark", "measure", "measured", "runs", "target", "met"]
_MEASURED = ("client", "server", "tests/benchmarks")
_ALIKE = ("code", "hardware", "versions", "options")  # What runs must share to make one range.


def _code():
    """A digest of what is measured. Unlike the commit, it follows uncommitted edits, and not those to the docs."""
    digest = hashlib.sha256()
    for path in sorted(path for folder in _MEASURED for path in (ROOT / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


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
        "code": _code(),
        "hardware": f"{CPUS} cores of {processor}, {memory:.0f} GiB, {platform.system()}",
        "load_average": psutil.getloadavg()[0],
        "versions": {
            "Python": platform.python_version(),
            **{name: metadata.version(name) for name in ("batchwire", "torch", "numpy", "pyarrow", "uvicorn")},
        },
    }


def _earlier_runs(last, entry):
    """The targets of the runs before `entry` that are like it. One in which a contender failed is dropped."""
    if any(last.get(key) != entry[key] for key in _ALIKE):
        return []
    return last["earlier"] + ([] if last["failed"] else [{key: last[key] for key in ("time", "commit", "targets")}])


def save(folder, name, entry, order):
    """Replaces that benchmark's figures, since only those of one run can be compared. Gives the entry as saved."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    entries = json.loads(path.read_text()) if path.exists() else {}
    entries[name] = {**entry, "earlier": _earlier_runs(entries.get(name, {}), entry)}
    entries = {name: entries[name] for name in order if name in entries}
    path.write_text(json.dumps(entries, indent=1) + "\n")
    (folder / "results.md").write_text(markdown(entries), encoding="utf-8")
    if drawing := chart(entries):
        (folder / "throughput.svg").write_text(drawing, encoding="utf-8")
    return entries[name]


def _table(columns, rows, aligned):
    lines = [columns, ["---"] * len(columns), *rows]
    widths = [max(map(len, column)) if aligned else 0 for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _range(runs):
    """The cells for one target, as each of these runs measured it."""
    peers = ", ".join(dict.fromkeys(filter(None, (run.get("peer") for run in runs))))
    ends = dict.fromkeys(pick(runs, key=lambda run: run["value"])["shown"] for pick in (min, max))
    met, last = sum(bool(run["met"]) for run in runs), runs[-1]
    verdict = "" if last["met"] is None else {0: "**no**", len(runs): "yes"}.get(met, f"**in {met} of {len(runs)}**")
    return [last["measure"] + (peers and f" ({peers})"), " to ".join(ends), str(len(runs)), last["target"], verdict]


def targets(entries, aligned=False):
    rows = []
    for name, entry in entries.items():
        measured = [target for run in (*entry.get("earlier", []), entry) for target in run["targets"]]
        for measure in dict.fromkeys(target["measure"] for target in measured):
            rows.append([f"`{name}`", *_range([target for target in measured if target["measure"] == measure])])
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
        "## Targets",
        "A range goes from the lowest to the highest of that many runs of the same code.",
        targets(entries),
        "## Figures",
        "Each is the median of the latest run's turns, with the lowest and the highest in brackets.",
        *(section(name, entry) for name, entry in entries.items()),
        "## Settings tried",
        sweeps(entries),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
