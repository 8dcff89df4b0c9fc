"""Calls functions under one version of batchwire, each in a process that has imported none of it before."""

import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

_ANSWER_SECONDS = 120  # Below pytest's own limit, so that the failure names the function.


class Interpreter:
    """A context manager. Arguments and results are pickled, so they must name no class of batchwire."""

    def __init__(self, code):
        self.code = code

    def __enter__(self):
        self._control, other = socket.socketpair()
        with other:
            command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(other.fileno())]
            env = {**os.environ, **self.code.env, "OMP_NUM_THREADS": "1"}
            self._process = subprocess.Popen(command, env=env, pass_fds=[other.fileno()], start_new_session=True)
        return self

    def __exit__(self, *_):
        self._control.close()
        self._process.wait(_ANSWER_SECONDS)

    def call(self, function, *arguments):
        [result] = self.steps(function, *arguments)
        return result

    def steps(self, function, *arguments):
        """What a generator function yields. It runs only while its next value is asked for."""
        own, other = socket.socketpair()
        with other:
            socket.send_fds(self._control, [b"."], [other.fileno()])
        with Connection(own.detach()) as channel:
            channel.send((function, arguments))
            while True:
                assert channel.poll(_ANSWER_SECONDS), f"{function.__name__} hangs under {self.code.root}"
                kind, value = channel.recv()
                assert kind != "raised", f"{function.__name__} failed under {self.code.root}:\n{value}"
                if kind == "ended":
                    return self.code.assert_holds(value)
                yield value
                channel.send("go on")
