"""The handle that ends a request from another thread."""

import os
import socket

from batchwire.transport.socket import Interrupt


def test_only_the_process_that_opened_a_socket_ends_its_request(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        (interrupt := Interrupt()).watch(ours)
        with monkeypatch.context() as forked:
            forked.setattr(os, "getpid", os.getppid)
            interrupt.set()
        theirs.sendall(b"x")
        assert ours.recv(1) == b"x"
        interrupt.set()
        assert ours.recv(1) == b""
