"""The process behind `Interpreter`. It imports torch once, and forks for each socket that it is sent."""

import importlib
import inspect
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

SLOW_IMPORTS = ("torch", "torch.distributed.checkpoint", "numpy", "httpx")


def stub_parent_packages():
    """Lets the programs be imported without `tests/support/__init__.py`, which is written for today's code."""
    folders = Path(__file__).parents
    for name, folder in (("tests", folders[2]), ("tests.support", folders[1])):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]


def loaded_files():
    ours = [module for name, module in sys.modules.items() if name.split(".")[0] in ("batchwire", "batchwire_server")]
    return [module.__file__ for module in ours if vars(module).get("__file__")]


def answer(channel):
    try:
        function, arguments = channel.recv()
        result = function(*arguments)
        for value in result if inspect.isgenerator(result) else [result]:
            channel.send(("value", value))
            channel.recv()
        channel.send(("ended", loaded_files()))
    except BaseException:
        channel.send(("raised", traceback.format_exc()))


def serve(control):
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    answer(channel)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    stub_parent_packages()
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    serve(socket.socket(fileno=int(sys.argv[1])))
    os.killpg(os.getpid(), signal.SIGKILL)  # It leads a group of its own, with any call that hangs.
