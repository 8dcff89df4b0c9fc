"""An object in a process of its own, called through lines of JSON. The process may run another environment's Python."""

import json
import os
import pkgutil
import select
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import closing, suppress

from tests.benchmarks.processes import ROOT, family, kill
from tests.benchmarks.results import Failed, Skipped

_ANSWER_SECONDS = 300
_EXIT_SECONDS = 30


class Child:
    """Builds `target` ("module:Class", in this package) in the background. It needs a `close` method."""

    def __init__(self, target, python=sys.executable, env=None, **arguments):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [python, "-m", "tests.benchmarks.child", target, json.dumps(arguments)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, cwd=ROOT, env=env, text=True
        )
        self.pid = self._process.pid
        self._built = False

    def wait(self):
        if not self._built:
            self._answer()
            self._built = True

    def call(self, method, **arguments):
        self.wait()
        with suppress(BrokenPipeError):  # The missing answer says more.
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not (ready := select.select([self._process.stdout], [], [], 1)[0]):
            if self._process.poll() is not None or time.monotonic() > deadline:
                break
        if not ready or not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise Failed(f"Its process gave no answer.\n{self._log.read().decode(errors='replace')[-2000:]}")
        kind, value = json.loads(line)
        if kind != "value":
            raise Skipped(value) if kind == "skipped" else Failed(value)
        return value

    def close(self):
        if self._log.closed:
            return
        processes = family(self.pid) if self._process.poll() is None else []
        with self._log, self._process:
            with suppress(BrokenPipeError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(_EXIT_SECONDS)
            kill(processes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _serve(target, arguments):
    # Libraries print, and their own children inherit the standard streams, so the calls move to other descriptors.
    calls, answers = open(os.dup(0)), open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(kind, value):
        print(json.dumps([kind, value]), file=answers, flush=True)

    try:
        with closing(pkgutil.resolve_name(f"tests.benchmarks.{target}")(**arguments)) as own:
            answer("value", None)
            for method, arguments in map(json.loads, calls):
                answer("value", getattr(own, method)(**arguments))
    except Skipped as error:
        answer("skipped", str(error))
    except Failed as error:
        answer("failed", str(error))
    except Exception:
        answer("failed", traceback.format_exc())


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
    os._exit(0)  # Some peers leave threads that never end. `Child.close` ends any process that is left.
