"""A real S3 server on loopback (SeaweedFS), and a proxy in front of it that cuts, stalls, answers 503 and counts.

with s3_server() as store, FaultyProxy(store.port) as proxy:
    store.put("web/part-0.jsonl", data)  # At s3://data/web/part-0.jsonl.
    subprocess.run([...], env=os.environ | store.environment(proxy.url))
"""

import http.client
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support import free_port

KEY, SECRET, REGION, BUCKET = "AKIALOOPBACKTESTKEY0", "loopback/Test+Secret0123456789abcdefghij", "us-east-1", "data"
MISSING = "needs SeaweedFS: run `make .seaweedfs/bin/weed`, or put `weed` on the PATH"
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def weed():
    """The server's program, or `None`."""
    own = Path(__file__).parents[2] / ".seaweedfs" / "bin" / "weed"
    return str(own) if own.exists() else shutil.which("weed")


def environment(url):
    """The variables that keep a client to this endpoint and these keys, whatever the machine has configured."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Store:
    """A running server with one bucket."""

    def __init__(self, port):
        import botocore.session
        from botocore.config import Config
        from botocore.handlers import add_expect_header

        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = botocore.session.Session().create_client(
            "s3",
            region_name=REGION,
            endpoint_url=self.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
        )
        # After an empty body with this header, botocore misreads the connection's next response.
        self.client.meta.events.unregister("before-call.s3", add_expect_header)

    def environment(self, url=None):
        return environment(url or self.url)

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)
        return f"s3://{BUCKET}/{key}"

    def upload(self, folder, prefix):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def delete(self, key):
        self.client.delete_object(Bucket=BUCKET, Key=key)


@contextmanager
def s3_server():
    with tempfile.TemporaryDirectory(prefix="s3-") as name:
        folder = Path(name)
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        ports = [free_port() for _ in _PORTS]
        flags = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
            **dict(zip(_PORTS, ports, strict=True)),
        }
        command = [weed(), "server", "-s3", *(f"-{flag}={value}" for flag, value in flags.items())]
        own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=folder, env=own, stdout=log, stderr=log)
        try:
            with closing((store := Store(ports[0])).client):
                _wait(store, process, folder / "log")
                yield store
        finally:
            process.kill()
            process.wait()
            for port in ports:  # It makes these wherever its other files are.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _wait(store, process, log):
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 90
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            store.client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            store.put("ready", b"first")
            store.put("ready", b"second")  # Once it has a volume, a master takes no write until it is 15 s old.
            return store.delete("ready")
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


class FaultyProxy:
    """A context manager. Each request meets the next of `faults`, if there is one.

    A fault is `None`, "cut" or "stall" (half way through the body), "drop" (before any answer), or a status. With a
    status, the answer quotes the request's headers, as some stores do.
    """

    def __init__(self, port):
        self.port = port
        self.faults = deque()
        self.met = []  # The faults that have happened.
        self.requests = []  # (method, target)
        self.fetched = 0  # Bytes of bodies passed on.
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Relay)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def reset(self, faults=()):
        with self._lock:
            self.faults, self.met, self.requests, self.fetched = deque(faults), [], [], 0

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        proxy = self.server.proxy
        with proxy._lock:
            proxy.requests.append((self.command, self.path))
            if fault := proxy.faults.popleft() if proxy.faults else None:
                proxy.met.append(fault)
        self.close_connection = isinstance(fault, str)
        if fault == "drop":
            return
        status, headers, body = self._refusal(fault) if isinstance(fault, int) else self._forward(proxy.port)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", len(body))
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if self.close_connection else body
        with proxy._lock:
            proxy.fetched += len(body)
        self.wfile.write(body)
        if fault == "stall":
            self.rfile.read(1)  # Until the client gives up.

    do_HEAD = do_GET

    def _forward(self, port):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
            upstream.request(self.command, self.path, headers=dict(self.headers))
            response = upstream.getresponse()
            return response.status, response.getheaders(), response.read()

    def _refusal(self, status):
        code = {503: "SlowDown", 403: "SignatureDoesNotMatch"}.get(status, "InternalError")
        echo = f"{self.headers['Authorization']} {self.headers['X-Amz-Security-Token']}"
        return status, [], f"<Error><Code>{code}</Code><Message>Refused {echo}</Message></Error>".encode()

    def log_message(self, *_):
        pass
