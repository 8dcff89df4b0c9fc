"""A real server in a process of its own, for tests, notebooks and the demo."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from batchwire.errors import BatchwireError, SettingsError, UnavailableError
from batchwire_server.config.logs import configure_logs
from batchwire_server.config.server import ServerSettings, validated
from batchwire_server.config.targets import Pickled, Target, check_name, parse_targets
from batchwire_server.imports import lasting_imports
from batchwire_server.ipc.registrations import dumps_with_registrations
from batchwire_server.sources.options import split_python_target
from batchwire_server.sources.python.options import PythonOptions
from batchwire_server.sources.registry import DatasetConfig

_STOP_SECONDS = 10


@contextmanager
def serve_locally(target: Any, **settings: Any) -> Iterator[str]:
    """Runs a server on a free loopback port, and yields its URL once it is ready.

    Args:
        target: What `batchwire serve` takes, as text; or a `DataLoader`, `Pipeline` or dataset, which is served as
            "train"; or a dict of these by name. Objects are copied to the server, so later changes do not reach it.
        settings: Server settings such as `workers=2`, options for data files such as `text="body"`, and `args` and
            `params` for a function. BATCHWIRE_* variables are not read.
    """
    options = {name: settings.pop(name) for name in list(settings) if name in DatasetConfig.model_fields}
    with tempfile.TemporaryDirectory(prefix="batchwire-") as folder:
        targets, from_file = _targets(target, options, Path(folder))
        values = {"log_level": "warning", **from_file, "host": "127.0.0.1", "port": 0, **settings}
        launch = pickle.dumps((targets, validated(ServerSettings, values, "serve_locally's settings"), folder))
        reading, writing = os.pipe()
        with open(reading, "rb") as answer:
            try:
                command = [sys.executable, "-P", "-m", __name__, str(writing)]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], start_new_session=True)
            finally:
                os.close(writing)
            try:
                yield _wait_until_ready(process, launch, answer)
            finally:
                _stop(process)


def _targets(target: Any, options: Mapping[str, Any], folder: Path) -> tuple[dict[str, Target], dict[str, Any]]:
    if isinstance(target, str | os.PathLike):
        return parse_targets([os.fspath(target)], options)
    named = isinstance(target, Mapping) and all(isinstance(name, str) for name in target)
    values = dict(target) if named else {"train": target}
    texts = {check_name(name): value for name, value in values.items() if isinstance(value, str | os.PathLike)}
    calling = {
        name: options[name] for name in ("args", "params") if name in options and any(map(callable, values.values()))
    }
    has_code = any(split_python_target(os.fspath(value)) for value in texts.values())
    shared = {name: value for name, value in options.items() if has_code or name not in calling}
    targets, _ = parse_targets([f"{name}={os.fspath(value)}" for name, value in texts.items()], shared)
    called = validated(PythonOptions, calling, "serve_locally's settings")
    for name in values.keys() - texts.keys():
        path = folder / f"{check_name(name)}.pickle"
        try:
            path.write_bytes(dumps_with_registrations(values[name]))
        except Exception as error:  # An object refuses with whatever its author chose.
            raise SettingsError(
                f"{name!r} cannot be copied to the server: {error}. Pass a function that builds it, or 'app.py:attr'."
            ) from error
        targets[name] = Pickled(str(path), [os.path.abspath(entry) for entry in sys.path], called)
    if not targets:
        raise SettingsError("There is nothing to serve.")
    return {name: targets[name] for name in values}, {}


def _wait_until_ready(process: subprocess.Popen[bytes], launch: bytes, answer: Any) -> str:
    assert process.stdin is not None
    try:
        process.stdin.write(launch)
        process.stdin.flush()
        outcome = pickle.load(answer)
    except (EOFError, BrokenPipeError):
        raise UnavailableError(f"The server exited with code {process.wait()} before it was ready.") from None
    if isinstance(outcome, BatchwireError):
        raise outcome
    return str(outcome)


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def _serve_for_parent(answer_fd: int) -> None:
    with lasting_imports():
        from batchwire_server.api.server import run_server

    def answer(outcome: object) -> None:
        with open(answer_fd, "wb") as pipe:
            pickle.dump(outcome, pipe)

    def stop_with_parent() -> None:
        os.read(0, 1)  # Returns when the parent's end closes, however it died.
        shutil.rmtree(folder, ignore_errors=True)  # It holds a copy of the data, and a killed parent leaves it.
        os.kill(os.getpid(), signal.SIGTERM)

    targets, settings, folder = pickle.load(sys.stdin.buffer)
    configure_logs(settings)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        run_server(targets, settings, lambda ready: answer(ready.url))
    except BatchwireError as error:
        answer(error)


if __name__ == "__main__":
    _serve_for_parent(int(sys.argv[1]))
