"""A web server on loopback for a folder, which wants a password or a signed query."""

import base64
import re
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USER, PASSWORD, SIGNATURE = "reader-name", "pass/w0rd", "s1gnature-value"
SECRETS = (USER, PASSWORD, SIGNATURE)


class _Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        basic = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] != basic and f"sig={SIGNATURE}" not in self.path:
            return self.send_error(403, f"Refused {self.path}")
        path, wanted = (
            Path(self.translate_path(self.path)),
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        if not (wanted and path.is_file() and self.server.has_ranges):
            with suppress(ConnectionError):
                super().do_GET()
            return
        data, start = path.read_bytes(), int(wanted[1])
        if not (body := data[start : int(wanted[2]) + 1]):
            return self.send_error(416)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def in_a_thread(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def web_server(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        server.requests, server.has_ranges = [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.with_password = server.url.replace("//", f"//{USER}:{PASSWORD}@")
        with in_a_thread(server):
            yield server
