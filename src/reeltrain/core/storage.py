"""Files behind a URL, through fsspec: where they are, their credentials, and trying again."""

import re
from base64 import b64encode
from collections.abc import Callable
from posixpath import commonpath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from reeltrain.core.errors import ReeltrainError, first_line

_T = TypeVar("_T")
_S3, _WEB = ("s3", "s3a"), ("http", "https")
_PACKAGES = {**dict.fromkeys(_S3, "s3fs"), "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_USER = re.compile(r"[^/\s]+(?=@)|[^/:@\s\[]+:[^@\s]+(?=@)")  # a secret key may hold slashes
_PORT = re.compile(r"[^/:@]+:\d{1,5}/")
_SHORTEST_SECRET = 6


class StorageError(ReeltrainError):
    """A request that failed every time that it was tried."""


class _Credentials(NamedTuple):
    user: str = ""
    """`user:password`, `key:secret` or a token."""
    query: str = ""


_credentials: dict[str, _Credentials] = {}
"""What each public URL came with. Only this process has them."""


def _split(url: str) -> tuple[str, _Credentials]:
    scheme, rest = url.split("://", 1)
    has_none = scheme == "abfs" or (scheme in _WEB and _PORT.match(rest))  # Azure has its container before the @
    user = found[0] if not has_none and (found := _USER.match(rest)) else ""
    rest = rest.removeprefix(f"{user}@") if user else rest
    path, _, query = rest.partition("?")
    if scheme.lower() not in _WEB and "=" not in query:  # then `?` is a glob
        path, query = rest, ""
    return f"{scheme.lower()}://{path}", _Credentials(user, query)


class SharedStorageError(StorageError):
    """One rank's failed request, raised on every rank at the same point."""


def public(url: str) -> str:
    """Returns the URL without its credentials, which `locate` remembers. Only this form may be stored or shown."""
    bare, credentials = _split(url)
    if any(credentials):
        _credentials[bare] = credentials
    return bare


def has_credentials(url: str) -> bool:
    return any(_split(url)[1])


def redacted(text: str) -> str:
    """Removes credentials from a message, which may quote a URL."""
    text = re.sub(r"\b[a-zA-Z][a-zA-Z0-9+.-]+://[^\s'\"]+", lambda found: _split(found[0])[0], text)
    for user, query in list(_credentials.values()):
        for secret in [user, query, *user.split(":", 1), *(pair.partition("=")[2] for pair in query.split("&"))]:
            for form in {secret, unquote(secret), quote(unquote(secret), safe="")}:
                text = text.replace(form, "***") if len(form) >= _SHORTEST_SECRET else text
    return text


def _credentials_for(url: str) -> _Credentials:
    """Returns those of the most similar URL on the same host, so that they also serve for the files beside it."""
    known = [each for each in list(_credentials) if each.split("/")[:3] == url.split("/")[:3]]
    nearest = max(known, key=lambda each: (len(commonpath([each, url])), -len(each)), default=None)
    return _credentials[nearest] if nearest else _Credentials()


def _options(url: str) -> dict[str, Any]:
    scheme, (user, query) = url.partition("://")[0], _credentials_for(url)
    name, _, password = map(unquote, user.partition(":"))
    if scheme in _WEB:
        import aiohttp

        # The default limits a whole download to five minutes, and would wait as long for a dead server.
        client = {"timeout": aiohttp.ClientTimeout(sock_connect=15, sock_read=60), "trust_env": True}
        login = {"headers": {"Authorization": f"Basic {b64encode(f'{name}:{password}'.encode()).decode()}"}}
        return {"client_kwargs": client | (login if user else {})} | ({"params": parse_qsl(query)} if query else {})
    if query or (user and scheme not in (*_S3, "hf")):
        raise ReeltrainError(f"{url} was given with a login or a query, which {scheme}:// does not take. Remove it.")
    if scheme in _S3:  # s3fs and `retried` try again, and botocore's own tries would multiply theirs
        once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        return once | ({"key": name, "secret": password} if user else {})
    return {"token": password or name} if user else {}


def locate(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of a URL, and its path there, which holds no credentials."""
    import fsspec

    url = public(url)
    scheme = url.partition("://")[0]
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False, **_options(url))
    except ImportError as error:
        remedy = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else first_line(error)
        raise ReeltrainError(f"{scheme}:// needs a package: {remedy}") from error
    except ValueError as error:
        raise ReeltrainError(f"{url}: {redacted(first_line(error))}. Use s3, gs, hf or https.") from None


def retried(request: Callable[[], _T], url: str, *, attempts: int = 6) -> _T:
    """Returns `request()`, tried again at growing intervals. `FileNotFoundError` is an answer, and passes through."""
    import tenacity

    final = (FileNotFoundError, ReeltrainError)
    trying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and not isinstance(error, final)),
        stop=tenacity.stop_after_attempt(attempts),
        wait=tenacity.wait_random_exponential(0.25, 15),
    )
    try:
        return trying(request)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception() or error
        # The cause is not chained, since its traceback could show credentials.
        raise StorageError(redacted(f"{url} failed {attempts} times: {first_line(cause)}") + ".") from None
