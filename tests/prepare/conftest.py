import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.prepare.reels import barred, scene, write


class Dataset:
    """A folder that `prepare` fills, read and edited as a user's own script would."""

    def __init__(self, command, raw, path):
        self.command, self.raw, self.path = command, raw, path

    def prepare(self, *flags, code=0):
        flags = flags if "--captioner" in flags else (*flags, "--captioner", "none")
        found, self.out, self.err = self.command("prepare", self.raw, "--out", self.path, *flags)
        assert found == code, self.err
        return self.rows

    @property
    def rows(self):
        with open(self.path / "metadata.csv", encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def save(self, rows, encoding="utf-8", delimiter=","):
        with open(self.path / "metadata.csv", "w", encoding=encoding, newline="") as file:
            writer = csv.DictWriter(file, {name: 0 for row in rows for name in row}, delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)

    def check(self, *settings):
        code, out, err = self.command("check", self.path, "--json", *settings)
        assert code == 0, err
        return json.loads(out)


@pytest.fixture
def dataset(command, tmp_path):
    (tmp_path / "raw").mkdir()
    return Dataset(command, tmp_path / "raw", tmp_path / "dataset")


@pytest.fixture(scope="session")
def reel_bytes(tmp_path_factory):
    """Shots of 30, 10 and 30 frames, between bars of 12 pixels."""
    frames = np.concatenate([scene(seed, length) for seed, length in enumerate((30, 10, 30))])
    return write(tmp_path_factory.mktemp("reel") / "reel.mp4", barred(frames, down=12)).read_bytes()


@pytest.fixture
def reel(dataset, reel_bytes):
    (dataset.raw / "reel.mp4").write_bytes(reel_bytes)
    return dataset.raw / "reel.mp4"


class _Chat(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]})
            number = len(self.server.requests)
        answer = self.server.answer(number, request)
        self.reply(*(answer if isinstance(answer, tuple) else (200, {"choices": [{"message": {"content": answer}}]})))

    def reply(self, code, body):
        self.send_response(code)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """OpenAI's chat protocol on the loopback address. `answer` gives a caption, or a status and a body."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Chat) as server:
        server.requests, server.lock = [], threading.Lock()
        server.answer = lambda number, request: f"Caption number {number}."
        server.flags = "--captioner", f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
