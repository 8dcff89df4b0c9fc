"""Measures batchwire beside other loaders. docs/benchmarks.md gives the method."""

import argparse
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.processes import ROOT
from tests.benchmarks.race import ENTRANTS
from tests.benchmarks.results import CPUS, Failed, Options, Result, Skipped

BENCHMARKS = {
    "pad": "throughput:pad",
    "pad-user": "throughput:pad_user",
    "large": "throughput:large",
    "tokenize": "throughput:tokenize",
    "jpeg": "throughput:jpeg",
    "imagenet": "images:imagenet",
    "imagenet-user": "images:imagenet_user",
    "stream": "streams:stream",
    "tls": "streams:tls",
    "link": "streams:link",
    "floats": "floats:floats",
    "floats-cpu": "floats:floats_cpu",
    "wire": "sizes:wire",
    "steps": "trainers:steps",
    "crowd": "trainers:crowd",
    "lockstep": "lockstep:lockstep",
    "memory": "trainers:memory",
    "gpu": "trainers:gpu",
    "resume": "resume:resume",
    "padding": "sizes:padding",
    "imports": "imports:imports",
    "imports-jsonl": "imports:jsonl",
    "imports-parquet": "imports:parquet",
    "ray": "scaling:ray",
    "replicas": "scaling:replicas",
    "sharing": "scaling:sharing",
    "text": "shard_races:text",
    "text-start": "shard_races:text_start",
    "tar": "shard_races:tar",
    "shards": "shard_costs:shards",
    "ranks": "shard_costs:ranks",
    "fetched": "shard_costs:fetched",
    "shuffle": "shuffle:shuffle",
}
ON_REQUEST = ["imports-jsonl", "imports-parquet"]
CONTENDERS = ["batchwire-simple", *(one.key for one in ENTRANTS)]


def _positive(kind):
    def parse(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    parse.__name__ = kind.__name__
    return parse


def _arguments():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: all but imports-*)")
    add("--only", type=lambda text: text.split(","), metavar="CONTENDER,...", help=", ".join(sorted(CONTENDERS)))
    add("--workers", type=_positive(int), metavar="N", help="this worker count, in place of a sweep")
    add("--rounds", type=_positive(int), metavar="N", help="turns for each contender (default: 5, or 3 with --only)")
    add("--seconds", type=_positive(float), metavar="S", help="the length of a turn (default: 1)")
    add("--quick", action="store_true", help="only prove that everything runs and delivers the right data")
    add("--out", type=Path, help="the folder for results (default: .bench, or .bench/trial with any option above)")
    arguments = parser.parse_args()
    for given, known in ((arguments.names, BENCHMARKS), (arguments.only or [], CONTENDERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    return arguments


def _options(arguments):
    quick, fixed = arguments.quick, arguments.workers
    swept = sorted({1, max(1, CPUS // 2), CPUS, min(2 * CPUS, CPUS + 2)})
    return Options(
        rounds=arguments.rounds or (1 if quick else 3 if arguments.only else 5),
        seconds=arguments.seconds or (0.1 if quick else 1.0),
        workers=[fixed or min(CPUS, 2)] if fixed or quick else swept,
        only=arguments.only,
        quick=quick,
    )


def _measure(name, options):
    try:
        return pkgutil.resolve_name(f"tests.benchmarks.suites.{BENCHMARKS[name]}")(options)
    except Skipped as error:
        return Result("", [], skipped={name: str(error)})
    except Exception as error:
        return Result("", [], failed={name: str(error) if isinstance(error, Failed) else traceback.format_exc()})


def main():
    arguments = _arguments()
    options = _options(arguments)
    trial = any(getattr(arguments, name) for name in ("only", "workers", "rounds", "seconds", "quick"))
    out = arguments.out or ROOT / (".bench/trial" if trial else ".bench")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that servers are stopped then too.
    entries = {}
    with tempfile.TemporaryDirectory(prefix="batchwire-bench-") as scratch:
        for name in ("RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        os.environ.update(
            BENCH_SCRATCH=scratch,
            BATCHWIRE_CACHE_DIR=f"{scratch}/cache",
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            TOKENIZERS_PARALLELISM="false",
        )
        for name in arguments.names or [name for name in BENCHMARKS if name not in ON_REQUEST]:
            print(f"Running {name}...", file=sys.stderr, flush=True)
            began, circumstances = time.monotonic(), report.circumstances()
            result = asdict(_measure(name, options))
            entry = {**result, **circumstances, "options": asdict(options), "seconds": time.monotonic() - began}
            entries[name] = entry
            if result["rows"] or result["failed"] or not options.only:
                entries[name] = report.save(out, name, entry, BENCHMARKS)
            print(f"{report.section(name, entry, aligned=True)}\n\nTook {entry['seconds']:.0f} s.\n", flush=True)
    print(f"{report.targets(entries, aligned=True)}\n\nResults are in {out}.")
    return any(entry["failed"] for entry in entries.values())


if __name__ == "__main__":
    sys.exit(main())
