"""A stand-in for the Hugging Face Hub on the loopback address, serving one folder as one repository."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "abcd"


@dataclass
class Traffic:
    ranges: bool = True
    """Whether parts of files are sent."""
    dropping: str | None = None
    """The connection breaks halfway through a file whose name ends so."""
    paths: list[str] = field(default_factory=list)
    sent: Counter = field(default_factory=Counter)
    """Bytes, by file."""


@contextmanager
def serving(repo, folder, traffic=None, kind="model"):
    traffic = traffic or Traffic()
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    tree = [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in files.items()
    ]
    info = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            traffic.paths.append(path)
            name = path.removeprefix("/datasets").removeprefix(f"/{repo}/resolve/").partition("/")[2]
            is_api = path.startswith(f"/api/{kind}s/{repo}")
            below = path.partition("/tree/")[2].partition("/")[2] if kind == "dataset" else ""
            listed = [entry for entry in tree if entry["path"].startswith(below)]
            whole = json.dumps(listed if "/tree/" in path else info).encode() if is_api else files.get(name)
            part = whole and traffic.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            body = whole[int(part[1]) : int(part[2] or len(whole)) + 1] if part else whole or b""
            self.send_response(404 if whole is None else 206 if part else 200)
            if part:
                self.send_header("Content-Range", f"bytes {part[1]}-{int(part[1]) + len(body) - 1}/{len(whole)}")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(whole or b"").hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                body = body[: len(body) // 2] if traffic.dropping and name.endswith(traffic.dropping) else body
                traffic.sent[name] += len(body)
                with suppress(ConnectionError):  # the client may want only the start
                    self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
