"""The Flask server: access control, security headers and error pages."""

import ipaddress
import logging
import secrets
import socket
from collections.abc import Collection
from importlib.resources import files
from urllib.parse import urlsplit

from flask import Flask, Response, abort, jsonify, request, send_file
from flask.typing import ResponseReturnValue
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.ui import clips, footage, new_run, picking, recipes, results, run_cards, runs, uploads
from reeltrain.ui.request import Question, param, workspace
from reeltrain.ui.widgets import heading, page, problem
from reeltrain.ui.workspace import Outside, Workspace

logger = logging.getLogger(__name__)

_LARGEST_REQUEST = uploads.CHUNK_BYTES + (1 << 16)
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; media-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
# An HTML file in the folder is untrusted, so it gets a separate origin that cannot reach the token.
_SANDBOX = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; media-src data:; frame-ancestors 'none'"
)
_MIME_TYPES = {".mp4": "video/mp4", ".png": "image/png", ".gif": "image/gif", ".html": "text/html"}
_MIME_TYPES |= {".safetensors": "application/octet-stream"}


def create_app(workspace: Workspace, token: str, host: str, names: Collection[str], max_upload: int) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(WORKSPACE=workspace, MAX_UPLOAD=max_upload, MAX_CONTENT_LENGTH=_LARGEST_REQUEST)
    app.before_request(lambda: _authorise(token, host, names))
    app.after_request(lambda response: _add_headers(response, token))
    app.register_error_handler(Exception, _error_response)
    app.add_url_rule("/ui.<any(css, js):kind>", view_func=_asset)
    app.add_url_rule("/file", view_func=_file)
    for module in (footage, clips, new_run, recipes, run_cards, runs, results, picking):
        app.register_blueprint(module.routes)
    return app


def _cookie() -> str:
    """The name has the port, because browsers send a host's cookies to all of its ports."""
    return f"reeltrain-{request.environ['SERVER_PORT']}"


def _is_address(name: str, *, loopback: bool) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback or not loopback
    except ValueError:
        return name == "localhost"


def _authorise(token: str, host: str, names: Collection[str]) -> Response | None:
    def refusal(message: str) -> Response:
        return Response(message + "\n", 403, mimetype="text/plain")

    # Against DNS rebinding: another site can point its name at this machine, but cannot use an IP address.
    asked = request.headers.get("Host", "").lower()
    name = asked[1:].partition("]")[0] if asked.startswith("[") else asked.partition(":")[0]
    if name not in names and not _is_address(name, loopback=_is_address(host, loopback=True)):
        return refusal("This host name is not allowed. Start `reeltrain ui` with --allow-host and the name.")
    offered = request.args.get("token") if request.method == "GET" else None
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site", "none")
    is_same_origin = origin is None or origin.lower().partition("://")[2] in (asked, *names)
    if not is_same_origin or (site not in ("none", "same-origin") and not offered):
        return refusal("Requests from other pages are refused. Open the address that `reeltrain ui` printed.")
    if not secrets.compare_digest((offered or request.cookies.get(_cookie(), "")).encode(), token.encode()):
        return refusal("The token is missing or out of date. Open the address that `reeltrain ui` printed.")
    return None


def _add_headers(response: Response, token: str) -> Response:
    if secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
        response.set_cookie(_cookie(), token, httponly=True, samesite="Strict")
    response.headers.setdefault("Content-Security-Policy", _POLICY)
    response.headers.setdefault("Cache-Control", "private, no-cache")
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Referrer-Policy"] = response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
    return response


def _error_response(error: Exception) -> ResponseReturnValue:
    if isinstance(error, Question):
        return jsonify(ask=str(error), yes=error.yes)
    if isinstance(error, ReeltrainError):
        message, code = str(error), 403 if isinstance(error, Outside) else 400
    elif isinstance(error, HTTPException):
        message, code = error.description or error.name, error.code or 500
    elif isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        message = f"{where}{error.strerror or first_line(error)}. Check the path, its permissions and the free space."
        code = 404 if isinstance(error, FileNotFoundError) else 400
    else:
        logger.error("%s %s failed.", request.method, request.path, exc_info=error)
        message, code = f"{type(error).__name__}: {first_line(error)}. The server's terminal has the details.", 500
    if request.method != "GET":
        return jsonify(error=message), code
    shown = page("", heading("This cannot be shown"), problem(message), title="This cannot be shown")
    shown.status_code = code
    return shown


def _asset(kind: str) -> Response:
    """Joins the report's script or style, the shared one, and each screen's own, in that order."""
    own = (file for file in files("reeltrain.ui").iterdir() if file.name.endswith(f".{kind}"))
    parts = [files("reeltrain.results.report") / f"page.{kind}"]
    parts += sorted(own, key=lambda file: (file.name != f"ui.{kind}", file.name))
    text = "\n".join(part.read_text(encoding="utf-8") for part in parts)
    return Response(text, mimetype="text/css" if kind == "css" else "text/javascript")


def _file() -> Response:
    file = workspace.path(param("path"))
    if file.suffix not in _MIME_TYPES or not file.is_file():
        abort(404, f"{param('path')} is not a sample, a page or a LoRA.")
    name = "".join(filter(str.isprintable, param("name") or file.name))
    response = send_file(
        file, _MIME_TYPES[file.suffix], as_attachment=file.suffix == ".safetensors", download_name=name
    )
    if file.suffix == ".html":
        response.headers["Content-Security-Policy"] = _SANDBOX
    return response


def serve(workspace: Workspace, host: str, port: int, names: list[str], max_upload: int) -> None:
    token, is_local = secrets.token_urlsafe(24), _is_address(host, loopback=True)
    names = [urlsplit(name if "//" in name else f"//{name}").hostname or "" for name in names]
    names += [] if is_local else [host.lower(), socket.gethostname().lower()]
    app = create_app(workspace, token, host, names, max_upload)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a page of thumbnails always queues
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address, family=family)
    except OSError as error:
        raise ReeltrainError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Give another --port or --host."
        ) from error
    # Requests stay in memory, so that none is written outside the folder.
    server = create_server(
        app,
        sockets=[listening],
        threads=16,
        channel_request_lookahead=1,  # so that a preview learns when nobody waits for it
        max_request_body_size=_LARGEST_REQUEST,
        inbuf_overflow=2 * _LARGEST_REQUEST,
    )
    uploads.drop_abandoned_uploads(workspace)
    shown = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(
        host, f"[{host}]" if ":" in host else host
    )
    if not is_local:
        logger.warning("Other machines can connect, without encryption. An SSH tunnel to 127.0.0.1 is safer.")
    logger.info("The page for %s is at this address. Ctrl-C ends it, and its runs go on.", workspace.root)
    print(f"http://{shown}:{listening.getsockname()[1]}/?token={token}", flush=True)
    server.run()
