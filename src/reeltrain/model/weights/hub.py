"""Downloading whole files and byte ranges from the Hugging Face Hub."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.progress import size_text
from reeltrain.core.status import Phase, phase
from reeltrain.model.weights.reading import Shapes, header_shapes

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.model", "*.jinja", "*vocab.txt", "*merges.txt"]
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class _Missing(Exception):
    pass


class _NoRanges(Exception):
    """The server, perhaps a mirror, does not support range requests."""


def fetch_configs(repo: str, revision: str | None, key: str) -> Path:
    """Downloads a model's configs and tokenizers, and returns its snapshot folder, which is named after the commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if shows_bars := not are_progress_bars_disabled():
        disable_progress_bars()
    try:
        with _quietly():
            return Path(snapshot_download(repo, revision=revision, allow_patterns=_SMALL_FILES))
    except Exception as error:  # the client, its HTTP library and its downloader share no error type
        raise ReeltrainError(
            f"{key}: {repo} is not a local path, and the Hugging Face Hub did not give it ({first_line(error)}). "
            "Check the name and the connection, run `hf auth login` for a gated model, or give a local folder."
        ) from error
    finally:
        if shows_bars:
            enable_progress_bars()


@dataclass(frozen=True)
class HubFile:
    repo: str
    commit: str
    name: str

    def __str__(self) -> str:
        return f"{self.repo}/{self.name}"

    def download(self) -> Path | None:
        """Returns the cached file, or None if the model has no such file."""
        from huggingface_hub import hf_hub_download

        try:
            with self._translating_errors(), _quietly(), phase(f"Downloading {self}") as status:
                return Path(hf_hub_download(self.repo, self.name, revision=self.commit, tqdm_class=_bar(status)))
        except _Missing:
            return None

    def exists(self) -> bool:
        try:
            self.read(0, 1)
        except _Missing:
            return False
        return True

    def read_part(self, start: int, count: int) -> tuple[bytes, int]:
        """`read`, for callers that have no other way to the bytes."""
        try:
            return self.read(start, count)
        except (_Missing, _NoRanges):
            raise ReeltrainError(f"The server sends no part of {self}.") from None

    def read(self, start: int, count: int) -> tuple[bytes, int]:
        """Returns up to `count` bytes, and the size of the whole file."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self.repo, self.name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            self._translating_errors(),
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response,
        ):
            hf_raise_for_status(response)
            is_part = response.status_code == HTTPStatus.PARTIAL_CONTENT
            size = response.headers.get("Content-Range" if is_part else "Content-Length", "").rpartition("/")[2]
            if start and not is_part:
                raise _NoRanges
            content = next(response.iter_bytes(count), b"")
            return content, int(size) if size.isdecimal() else 0

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except _NoRanges:
            raise
        except Exception as error:  # the client, its HTTP library and its downloader share no error type
            # A mirror's plain 404 arrives as the cause of another error.
            answers = (getattr(found, "response", None) for found in (error, error.__cause__))
            codes = {answer.status_code for answer in answers if answer is not None}
            if HTTPStatus.NOT_FOUND in codes:
                raise _Missing from error
            remedy = (
                "Ask for access on the model's page, and run `hf auth login`."
                if codes.intersection(_REFUSALS)
                else "Check the connection and the free space, and run the same command again: finished files are kept."
            )
            raise ReeltrainError(f"Cannot download {self}: {first_line(error)}. {remedy}") from error


def _bar(status: Phase) -> Any:
    """Returns a progress bar class for the hub client that also updates the run's status, even when it is hidden."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            status.total = options.get("total") or status.total
            status.first = self.counted = options.get("initial") or 0

        def update(self, n: float | None = 1) -> Any:
            self.counted += int(n or 0)
            status.done = max(status.done, self.counted)  # Xet has one bar for fetching and one for writing
            status.detail = f"{size_text(status.done)} of {size_text(status.total)}"
            return super().update(n)

    return Bar


@cache
def remote_shapes(file: HubFile) -> Shapes | None:
    """Reads the shapes from a remote file's header. None if the file is missing, or must be downloaded to tell."""
    try:
        return header_shapes(_RemoteReader(file), str(file))
    except _NoRanges:
        logger.info("The server does not send parts of files, so all of %s is downloaded.", file)
    except _Missing:
        pass
    return None


class _RemoteReader(io.RawIOBase):
    """A seekable file on the hub, in which each read is one range request."""

    def __init__(self, file: HubFile) -> None:
        self._file = file
        self._position = 0

    @cached_property
    def _size(self) -> int:
        if size := self._file.read(0, 1)[1]:
            return size
        raise _NoRanges

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = self._size if whence == io.SEEK_END else self._position if whence == io.SEEK_CUR else 0
        self._position = max(origin + offset, 0)
        return self._position

    def read(self, count: int = -1, /) -> bytes:
        left = self._size - self._position
        count = left if count < 0 else min(count, left)
        content = self._file.read(self._position, count)[0] if count > 0 else b""
        self._position += len(content)
        return content


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the hub client's warnings about retries, which our error covers, and about a model with no configs."""

    def is_shown(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(("Error while downloading", "No files matched"))

    clients = [logging.getLogger(f"huggingface_hub.{name}") for name in ("file_download", "_snapshot_download")]
    for client in clients:
        client.addFilter(is_shown)
    try:
        yield
    finally:
        for client in clients:
            client.removeFilter(is_shown)
