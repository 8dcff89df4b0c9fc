"""Time and memory of converting a file, and of starting again from the cache."""

import csv
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.processes import scratch
from tests.benchmarks.results import Result, number, require

BLOCK_ROWS = 5000
POLL_SECONDS = 0.05

# Each start is a process of its own, so that none gains from another's imports or heap.
START = """
import json, sys, time
from pathlib import Path
from batchwire_server.sources.registry import DatasetConfig
from batchwire_server.sources.registry import load_source

began = time.perf_counter()
pipeline = load_source(DatasetConfig.model_validate_json(sys.argv[1]), Path(sys.argv[2]))
rows = len(pipeline.dataset)
pipeline.collate_fn(pipeline.dataset.__getitems__([0, rows // 2, rows - 1]))
print(json.dumps({"rows": rows, "seconds": time.perf_counter() - began}))
"""


def blocks() -> Iterator[list[dict[str, str]]]:
    """Rows of about 500 bytes: made-up words with commas and accents, and one of 50 labels."""
    random = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwé"))
    words = ["".join(random.choice(letters, size)) + "," * int(size == 3) for size in random.integers(2, 8, 20_000)]
    stock = random.choice(np.array(words, object), 1_000_000).tolist()
    while True:
        starts = random.integers(0, len(stock) - 512, BLOCK_ROWS).tolist()
        lengths = np.clip(random.lognormal(4.2, 0.7, BLOCK_ROWS), 4, 512).astype(int).tolist()
        yield [
            {"text": " ".join(stock[start : start + length]), "label": f"class_{start % 50}"}
            for start, length in zip(starts, lengths, strict=True)
        ]


def write_file(path: Path, megabytes: float) -> int:
    """Writes blocks until the file has that size, and returns the number of rows."""
    rows = 0
    with path.open("wb") as file:
        parquet = None
        if path.suffix == ".parquet":
            parquet = pq.ParquetWriter(file, pa.schema({"text": pa.string(), "label": pa.string()}))
        elif path.suffix == ".csv":
            file.write(b"text,label\r\n")
        for block in blocks():
            if parquet:
                parquet.write_table(pa.Table.from_pylist(block))
            elif path.suffix == ".csv":
                text = io.StringIO()
                csv.writer(text).writerows(row.values() for row in block)
                file.write(text.getvalue().encode())
            else:
                file.write("".join(json.dumps(row) + "\n" for row in block).encode())
            rows += len(block)
            if file.tell() >= megabytes * 1e6:
                break
        if parquet:
            parquet.close()
    return rows


def start(options: dict[str, str | None], cache: Path) -> dict[str, float]:
    """One start, up to its first batch. Private memory is the unique set size, polled from outside."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, "-c", START, json.dumps(options), str(cache)]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_full_info().uss)
            time.sleep(POLL_SECONDS)
        whole = time.perf_counter() - began
        require(not process.returncode, f"The start failed with status {process.returncode}.")
        return {**json.loads(process.stdout.read()), "process_seconds": whole, "peak_mb": peak / 1e6}


def imports(options, suffix="csv") -> Result:
    columns = ["file MB", "rows", "first start, s", "s per GB", "peak private MB", "second start, s"]
    result = Result(f"Serving a .{suffix} file. In brackets: with Python's own start, imports and exit", columns)
    runs = result.figures["runs"] = []
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        small, large = paths = [Path(folder, f"{name}.{suffix}") for name in ("small", "large")]
        written = dict(zip(paths, map(write_file, paths, (1, 5) if options.quick else (100, 1000)), strict=True))
        sizes = {path: path.stat().st_size / 1e6 for path in paths}
        firsts, seconds = {small: [], large: []}, {}
        # A machine's speed drifts over the large file's half minute, so the small one is timed on both sides of it.
        around = [small] * (1 if options.quick else 3)
        for path in [*around, large, *around]:
            config = {"source": str(path), "text": "text", "label": "label"}
            with tempfile.TemporaryDirectory(dir=folder) as cache:
                firsts[path].append(start(config, Path(cache)))
                seconds[path] = seconds.get(path) or start(config, Path(cache))
    for path in paths:
        rows, size, second = written[path], sizes[path], seconds[path]
        first = {key: statistics.mean(run[key] for run in firsts[path]) for key in second}
        require(rows == first["rows"] == second["rows"], f"Wrote {rows} rows; read {first['rows']}, {second['rows']}.")
        per_gb, peak = 1000 * first["seconds"] / size, max(run["peak_mb"] for run in [*firsts[path], second])
        runs.append({"megabytes": size, "per_gb": per_gb, "peak_mb": peak, "first": first, "second": second})
        times = [f"{number(one['seconds'])} ({number(one['process_seconds'])})" for one in (first, second)]
        result.rows.append([f"{size:,.0f}", f"{rows:,}", times[0], number(per_gb), number(peak), times[1]])
    result.target("time per GB, larger file against smaller", runs[1]["per_gb"] / runs[0]["per_gb"], "at most", 1.25)
    result.target("private memory", max(run["peak_mb"] for run in runs), "at most", 500, "{:.0f} MB")
    again, whole = (
        max(run["second"][key] / run["first"][key] for run in runs) for key in ("seconds", "process_seconds")
    )
    result.target("second start against first, without Python's own start", again, "at most", 0.1, "{:.1%}")
    result.target("the same, with it", whole, form="{:.1%}")
    return result


jsonl, parquet = partial(imports, suffix="jsonl"), partial(imports, suffix="parquet")
