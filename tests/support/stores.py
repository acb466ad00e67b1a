"""Object stores on the loopback address: an S3 server, a web server, and a faulty proxy in front of either.

Tests take the fixtures `s3`, `web` and `proxy`; benchmarks use the context managers. Clients are pointed at S3 through
the environment, so child processes reach the same store.
"""

import http.client
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import pytest

OFFLINE = {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": "no S3 server was started",  # not a URL, so that no client can be made
    "NO_GCE_CHECK": "true",
}
"""The environment in which no client looks for credentials or for a store outside this machine."""

_MOTO = """
import logging, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()  # ends with the parent, however that ends
"""


@contextmanager
def s3_server():
    """Runs moto's S3 server in a process of its own, and yields its endpoint."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _MOTO], env=os.environ | OFFLINE, **pipes) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@contextmanager
def s3_clients_use(endpoint):
    """Points the S3 clients of this process, and of those that it starts, at an endpoint."""
    before = os.environ.get("AWS_ENDPOINT_URL", OFFLINE["AWS_ENDPOINT_URL"])
    os.environ |= OFFLINE | {"AWS_ENDPOINT_URL": endpoint}
    _forget_s3_clients()
    try:
        yield
    finally:
        os.environ["AWS_ENDPOINT_URL"] = before
        _forget_s3_clients()


def _forget_s3_clients():
    if "s3fs" in sys.modules:
        sys.modules["s3fs"].S3FileSystem.clear_instance_cache()


class Bucket:
    """A new, empty bucket. Its methods go straight to the server, and share no code with the product."""

    def __init__(self, endpoint):
        self.endpoint, self.name = endpoint, f"bucket-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self._ask("PUT", "")

    def write(self, key, content):
        self._ask("PUT", f"/{quote(key)}", content)

    def read(self, key):
        return self._ask("GET", f"/{quote(key)}")

    def delete(self, key):
        self._ask("DELETE", f"/{quote(key)}")

    def keys(self, prefix=""):
        from xml.etree import ElementTree

        listing = ElementTree.fromstring(self._ask("GET", f"?list-type=2&max-keys=1000000&prefix={quote(prefix)}"))
        return [key.text for key in listing.iterfind(".//{*}Key")]

    def upload(self, folder, prefix):
        """Copies a folder's files, and returns their URL."""
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.write(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def _ask(self, method, path, body=None):
        # moto checks no signature, but treats a request without one as a stranger's.
        headers = {"Authorization": "AWS4-HMAC-SHA256 Credential=dummy-key/20250101/us-east-1/s3/aws4_request"}
        headers["Content-Type"] = "application/octet-stream"
        response, content = _forward(self.endpoint, method, f"/{self.name}{path}", body, headers)
        assert response.status < 300, content
        return content


def _forward(origin, method, path, body, headers):
    connection = http.client.HTTPConnection(urlsplit(origin).netloc, timeout=60)
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response, response.read()
    finally:
        connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body=b"", headers=(), *, length=None):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", len(body) if length is None else length)]:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):  # the client was killed, or wanted only the start
            super().handle()

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def web_server(folder, *, ranges=True, etags=True, listings=True):
    """Serves a folder as it is at each request, as nginx would, and yields its URL."""

    class Handler(_Handler):
        def do_GET(self):
            path = Path(folder, unquote(urlsplit(self.path).path).lstrip("/"))
            if listings and path.is_dir():
                base = urlsplit(self.path).path.rstrip("/")
                names = sorted(child.name + "/" * child.is_dir() for child in path.iterdir())
                page = "".join(f'<a href="{base}/{quote(name)}">{escape(name)}</a>\n' for name in names)
                return self.answer(200, page.encode(), [("Content-Type", "text/html")])
            if not path.is_file():
                return self.answer(404)
            stat = path.stat()
            etag, size = f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"', stat.st_size
            headers = [("Last-Modified", formatdate(stat.st_mtime, usegmt=True))]
            headers += [("ETag", etag)] * etags + [("Accept-Ranges", "bytes")] * ranges
            if etags and self.headers["If-Match"] not in (None, etag):
                return self.answer(412)
            start, end = 0, size
            part = ranges and re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
            if part:
                start = int(part[1]) if part[1] else max(0, size - int(part[2]))
                end = min(size, int(part[2]) + 1) if part[1] and part[2] else size
                if start >= size:
                    return self.answer(416, headers=[("Content-Range", f"bytes */{size}")])
                headers.append(("Content-Range", f"bytes {start}-{end - 1}/{size}"))
            with path.open("rb") as file:
                file.seek(start)
                body = file.read(end - start) if self.command == "GET" else b""
            return self.answer(206 if part else 200, body, headers, length=end - start)

        def do_HEAD(self):
            self.do_GET()

    with _serving(Handler) as url:
        yield url


class Request(NamedTuple):
    method: str
    path: str
    """With its query."""
    headers: dict[str, str]
    fault: str | None
    """`refused`, `dropped` before it reached the store, or `cut` after the store had acted on it."""


@dataclass
class Proxy:
    """What a proxy does to requests, which may be changed at any time, and what it has seen."""

    delay: float = 0.0
    """Seconds added to every request."""
    jitter: float = 0.0
    """Up to so many seconds more."""
    drop: float = 0.0
    """The share of requests whose connection breaks: half of them before the store, half in the answer."""
    refuse: float = 0.0
    """The share of requests that get `status`."""
    status: int = 503
    seed: int = 0
    only: Callable[[str, str], bool] = lambda method, path: True
    """Which requests meet the faults. It runs in the request's thread, so it can also hold a request back."""
    url: str = ""
    requests: list[Request] = field(default_factory=list)
    sent: int = 0
    """Bytes of answers' bodies."""


@contextmanager
def proxying(origin, **faults):
    """Puts a proxy in front of a server on the loopback address, and yields the `Proxy`."""
    assert urlsplit(origin).hostname == "127.0.0.1"
    proxy = Proxy(**faults)
    chance, lock = random.Random(proxy.seed), threading.Lock()

    class Handler(_Handler):
        def relay(self):
            body = self.body()
            with lock:
                luck, wait = chance.random(), proxy.delay + proxy.jitter * chance.random()
            faulty = bool(proxy.only(self.command, unquote(self.path)))
            limits = {"dropped": proxy.drop / 2, "cut": proxy.drop, "refused": proxy.drop + proxy.refuse}
            fault = next((name for name, limit in limits.items() if faulty and luck < limit), None)
            proxy.requests.append(Request(self.command, unquote(self.path), dict(self.headers), fault))
            time.sleep(wait * faulty)
            if fault == "refused":
                code = "SlowDown" if proxy.status == 503 else "AccessDenied"
                return self.answer(
                    proxy.status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
                )
            if fault == "dropped":
                return self.hang_up()
            response, content = _forward(origin, self.command, self.path, body or None, _end_to_end(self.headers))
            length = response.headers.get("Content-Length", 0) if self.command == "HEAD" else len(content)
            content = content[: len(content) // 2] if fault else content
            with lock:
                proxy.sent += len(content)
            if content or not fault:
                self.answer(response.status, content, _end_to_end(response.headers).items(), length=length)
            return self.hang_up() if fault else None

        def body(self):
            if self.headers["Transfer-Encoding"] != "chunked":
                return self.exactly(int(self.headers["Content-Length"] or 0))
            chunks = []
            while size := int(self.rfile.readline().partition(b";")[0].strip() or self.exactly(1), 16):
                chunks.append(self.exactly(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def exactly(self, size):
            if len(content := self.rfile.read(size)) < size:
                raise ConnectionResetError  # a store keeps nothing of an upload that broke off
            return content

        def hang_up(self):
            self.close_connection = True
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)

    for method in ("GET", "HEAD", "PUT", "POST", "DELETE"):
        setattr(Handler, f"do_{method}", Handler.relay)
    with _serving(Handler) as proxy.url:
        yield proxy


def _end_to_end(headers):
    own = ("connection", "content-length", "expect", "keep-alive", "transfer-encoding")
    return {name: value for name, value in headers.items() if name.lower() not in own}


@pytest.fixture(scope="session")
def s3_endpoint():
    with s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """A new `Bucket`, which the product reaches as `s3.url`."""
    with s3_clients_use(s3_endpoint):
        yield Bucket(s3_endpoint)


@pytest.fixture
def web():
    """`web(folder)` serves a folder until the test ends, and returns its URL."""
    with ExitStack() as stack:
        yield lambda folder, **options: stack.enter_context(web_server(folder, **options))


@pytest.fixture
def proxy(request):
    """`proxy(s3, drop=0.1)` sends all S3 clients through a `Proxy`. For `proxy(web(folder))`, use its `url`."""
    if "s3" in request.fixturenames:
        request.getfixturevalue("s3")  # so that it ends after this fixture
    with ExitStack() as stack:

        def start(store, **faults):
            is_s3 = isinstance(store, Bucket)
            started = stack.enter_context(proxying(store.endpoint if is_s3 else store, **faults))
            if is_s3:
                stack.enter_context(s3_clients_use(started.url))
            return started

        yield start
