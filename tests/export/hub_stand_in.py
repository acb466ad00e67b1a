"""A stand-in, on the loopback address, for the part of the Hugging Face Hub that takes uploads and lists them."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_" + "madeUp" * 6


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    commits: int = 0


class Hub(ThreadingHTTPServer):
    """It knows one user, alice, who belongs to the organisation studio."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.requests, self._large_files = {}, [], {}
        self.role, self.refuses_commits = "write", False

    def answer(self, method, address, authorization, body):
        _, _, path, query, _ = urlsplit(address.replace("=True", "=true"))
        self.requests.append(path)
        if path.startswith("/storage/"):
            self._large_files[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        # Both refusals quote the token, as a proxy or the HTTP library might.
        if authorization != f"Bearer {TOKEN}":
            return 401, {"error": f"Invalid credentials: {authorization}"}
        if "/commit/" in path and self.refuses_commits:
            return 403, {"error": f"The storage of {authorization} is full"}
        match method, path.split("/")[1:]:
            case "GET", ["api", "whoami-v2"]:
                return 200, {
                    "name": "alice",
                    "orgs": [{"name": "studio"}],
                    "auth": {"accessToken": {"role": self.role}},
                }
            case "POST", ["api", "validate-yaml"]:
                return 200, {}
            case "POST", ["api", "repos", "create"]:
                return self._create(json.loads(body))
            case _, ["api", "models", owner, name, *_] if f"{owner}/{name}" not in self.repos:
                return 404, {"error": "Repository not found"}
            case "GET", ["api", "models", owner, name, "tree", _, *inside]:
                return self._tree(self.repos[f"{owner}/{name}"], unquote("/".join(inside)), "recursive=true" in query)
            case "POST", ["api", "models", owner, name, "paths-info", _]:
                everything = self._tree(self.repos[f"{owner}/{name}"], "", is_recursive=True)[1]
                asked = json.loads(body)["paths"] if body.startswith(b"{") else parse_qs(body.decode())["paths"]
                return 200, [entry for entry in everything if entry["path"] in asked]
            case _, [owner, name, "resolve", _, *inside]:
                content = self.repos[f"{owner}/{name}"].files.get(unquote("/".join(inside)))
                return (404, {"error": "Entry not found"}) if content is None else (200, content)
            case "GET", ["api", "models", owner, name]:
                return 200, {"id": f"{owner}/{name}", "private": self.repos[f"{owner}/{name}"].private}
            case "POST", ["api", "models", _, _, "preupload", "main"]:
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
                return 200, {"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]}
            case "POST", [_, _, "info", "lfs", "objects", "batch"]:
                actions = {"upload": {"href": f"{self.address}/storage/file"}}
                return 200, {"objects": [file | {"actions": actions} for file in json.loads(body)["objects"]]}
            case "POST", ["api", "models", owner, name, "commit", "main"]:
                self._commit(self.repos[f"{owner}/{name}"], map(json.loads, body.splitlines()))
                return 200, {"commitUrl": f"{self.address}/{owner}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 400, {"error": f"The stand-in does not know {method} {path}"}

    def _tree(self, repo, folder, is_recursive):
        entries = {str(parent): {"type": "directory"} for name in repo.files for parent in PurePosixPath(name).parents}
        if folder and folder not in entries:
            return 404, {"error": "Entry not found"}
        entries |= {name: {"type": "file", "size": len(content)} for name, content in repo.files.items()}
        below = {name: name.removeprefix(f"{folder}/") for name in entries if name.startswith(f"{folder}/".lstrip("/"))}
        listed = [name for name, rest in below.items() if name != "." and (is_recursive or "/" not in rest)]
        return 200, [entries[name] | {"path": name, "oid": "0" * 40} for name in listed]

    def _create(self, request):
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(request.get("visibility") == "private" or request.get("private", False)))
        return status, {"url": f"{self.address}/{name}"}

    def _commit(self, repo, lines):
        repo.commits += 1
        for line in lines:
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
            elif line["key"] == "lfsFile":
                repo.files[line["value"]["path"]] = self._large_files[line["value"]["oid"]]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.answer(self.command, self.path, self.headers["Authorization"], body)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound" if "Entry" in reply["error"] else "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass
