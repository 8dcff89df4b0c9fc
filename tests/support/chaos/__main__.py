"""The chaos run's command line."""

import argparse
import importlib.util
import logging
import tempfile
from pathlib import Path

from tests.support import chaos
from tests.support.chaos.run import run
from tests.support.warm import warm_starts

parser = argparse.ArgumentParser(description=chaos.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--no-ray", action="store_true", help="leave Ray out, though it is installed")
parser.add_argument("--verbose", action="store_true", help="show the loaders' warnings")
arguments = parser.parse_args()
logging.basicConfig(format="        %(message)s", level=logging.WARNING if arguments.verbose else logging.ERROR)
with_ray = not arguments.no_ray and importlib.util.find_spec("ray") is not None
with tempfile.TemporaryDirectory() as name, warm_starts():
    report = run(arguments.faults, arguments.seed, Path(name), with_ray, lambda line: print(line, flush=True))
print(report)
raise SystemExit(not report.passed)
