"""Files behind a URL, through fsspec: where they are, their credentials, and trying again."""

import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from reeltrain.core.errors import ReeltrainError, first_line

_T = TypeVar("_T")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_WEB = ("http", "https")
_credentials: dict[tuple[str, str], tuple[str, str]] = {}
"""Maps a scheme and host to the `user:password` and the query that their URL came with. Only this process has them."""


class StorageError(ReeltrainError):
    """A request that failed every time that it was tried."""


def public(url: str) -> str:
    """Returns the URL without its credentials, which `locate` remembers. Only this form may be stored or shown."""
    scheme, rest = url.split("://", 1)
    rest, _, query = rest.partition("?") if scheme in _WEB else (rest, "", "")  # elsewhere, `?` is a glob
    authority, slash, path = rest.partition("/")
    user, _, host = authority.rpartition("@")
    if user or query:
        _credentials[scheme, host] = (user, query)
    return f"{scheme}://{host}{slash}{path}"


def redacted(text: str) -> str:
    """Removes credentials from a library's message, which may quote a URL."""
    for user, query in _credentials.values():
        secrets = [user, user.partition(":")[2], query, *(pair.partition("=")[2] for pair in query.split("&"))]
        for secret in filter(lambda secret: len(secret) > 3, secrets):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return re.sub(r"(://)[^/@\s]+@", r"\1", text)


def locate(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of a public URL, and its path there."""
    import fsspec

    parts = urlsplit(url)
    user, query = _credentials.get((parts.scheme, parts.netloc), ("", ""))
    options: dict[str, Any] = {"use_listings_cache": False}
    if user and parts.scheme in ("s3", "s3a"):
        options["key"], _, options["secret"] = map(unquote, user.partition(":"))
    elif user:
        url = url.replace("://", f"://{user}@", 1)
    try:
        return fsspec.url_to_fs(f"{url}?{query}" if query else url, **options)
    except ImportError as error:
        remedy = f"pip install {_PACKAGES[parts.scheme]}" if parts.scheme in _PACKAGES else first_line(error)
        raise ReeltrainError(f"{parts.scheme}:// needs a package: {remedy}") from error
    except ValueError as error:
        raise ReeltrainError(f"{public(url)}: {redacted(first_line(error))}. Use s3, gs, hf or https.") from error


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
        raise StorageError(f"{url} failed {attempts} times: {redacted(first_line(cause))}.") from None
