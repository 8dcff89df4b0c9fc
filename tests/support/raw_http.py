"""Requests on bare sockets, for tests that leave an answer unread or read it without the client."""

import json
import socket

import msgpack

MSGPACK = {"Accept": "application/msgpack"}


def raw_request(port, method, path, body=None, headers=()):
    """Sends a request and returns its socket, unread."""
    data = b"" if body is None else json.dumps(body).encode()
    fields = {"Host": "127.0.0.1", "Content-Type": "application/json", "Content-Length": len(data), **dict(headers)}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    connection = socket.create_connection(("127.0.0.1", port), 60)
    connection.sendall(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + data)
    return connection


def frames(data):
    """The headers in a stream's bytes, read with the stock unpacker."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    unpacker.feed(data)
    return [item for item in unpacker if isinstance(item, dict)]


def open_stream(server, **request):
    """A socket that has asked for a stream, and has read nothing."""
    return raw_request(server.port, "POST", "/v1/sessions", request, MSGPACK)
