"""The index of a dataset of latents: what made it, and the names of its tables and shards."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from reeltrain.core.encoder import Encoder, EncodeRequest, Tensors
from reeltrain.core.errors import ReeltrainError, first_line, is_url
from reeltrain.core.files import LATENTS_MARK, file_digest, require_version
from reeltrain.core.storage import StorageError
from reeltrain.data import remote
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.latents.identity import EncoderRecord, name_of
from reeltrain.data.latents.shards import Entries, entry_key

VERSION = 1
INDEX = "reeltrain-index.json"
"""Written last. `LATENTS_MARK` is written first, and is an index with no files."""
_OF_FOOTAGE = (".tar", ".parquet", ".csv", ".tsv", ".json", ".jsonl")  # such a URL is worth no request

FileName = Annotated[str, Field(pattern=r"^([\w-]+/)+[0-9a-f]{32}\.\w+$")]
"""A path below the dataset. Its stem is the hash of its content."""


class StageRecord(BaseModel):
    data: dict[str, Any]
    """The keys of `data` that decided the items and their cuts."""
    reads: dict[str, Any]
    """What else decided the items, by recipe key."""
    variants: int
    has_own_path: bool
    items: FileName | None = None


class Index(BaseModel):
    format: str = "reeltrain-latents"
    version: int = VERSION
    model: str
    tiling: bool
    encoders: list[EncoderRecord]
    needs: list[str]
    """The recipe keys whose encodings every item has."""
    data: dict[str, Any]
    """As a stage's, but for the recipe itself."""
    variants: int | None
    stages: list[StageRecord]
    keys: FileName | None = None
    shards: list[FileName] = []
    undecodable: list[str] = []
    """The request keys of what indexed footage lists, but could not decode."""


@dataclass(frozen=True, eq=False)
class Latents:
    """A dataset of latents, in a store or on disk."""

    path: str
    index: Index
    cache: CacheFolder | None = None
    """Where its tables are kept, if they must be downloaded."""

    def file(self, name: str) -> Path:
        """Returns one of its tables on disk."""
        assert self.cache, "only the index is read without a cache"
        try:
            file = remote.local_copy(remote.stat(f"{self.path}/{name}"), self.cache.base / "latents")
        except FileNotFoundError:
            file = None
        if file and file_digest(file) == Path(name).stem:
            return file
        if file and is_url(self.path):
            file.unlink(missing_ok=True)
        raise StorageError(f"{self.path}/{name} is {'damaged' if file else 'missing'}. Copy the dataset again, whole.")

    @cached_property
    def entries(self) -> Entries:
        return Entries(self.file(str(self.index.keys)), [f"{self.path}/{name}" for name in self.index.shards])

    def has(self, request: EncodeRequest) -> bool:
        return self.entries.find(entry_key(name_of(request.encoder), request)) is not None

    def get(self, request: EncodeRequest) -> Tensors | None:
        row = self.entries.find(entry_key(name_of(request.encoder), request))
        return None if row is None else self.entries.read(row)

    def digest_of(self, encoder: Encoder) -> str | None:
        """Returns the hash of the weights that made the entries of this role."""
        return next((record.digest for record in self.index.encoders if record.role == encoder.role), None)


def folder_of(path: Path | str) -> str:
    """Returns the dataset's folder, which may also be named by its index."""
    whole = str(path) if is_url(str(path)) else os.path.abspath(path)
    return whole.removesuffix(INDEX).removesuffix(LATENTS_MARK).rstrip("/" + os.sep)


def read_index(folder: str, name: str = INDEX) -> Index | None:
    content = None if remote.is_pattern(folder) else remote.read_small(f"{folder}/{name}")
    if content is None or content.lstrip().startswith(b"<"):  # some web servers answer every path with a page
        return None
    try:
        fields = json.loads(content)
        require_version(f"{folder}/{name}", fields.get("version"), VERSION)
        return Index.model_validate(fields)
    except (ValueError, AttributeError, ValidationError) as error:
        raise ReeltrainError(f"Cannot read {folder}/{name}: {first_line(error)}. Restore it from a copy.") from error


def open_latents(path: Path | str | None, cache: CacheFolder | None = None) -> Latents | None:
    """Returns the dataset of latents at a `data.path`, or None if that is footage."""
    if path is None or (is_url(folder := folder_of(path)) and folder.endswith(_OF_FOOTAGE)):
        return None
    if (begun := read_index(folder, LATENTS_MARK)) is None:
        return None
    if (index := read_index(folder)) is None:
        raise ReeltrainError(
            f"data.path: {folder} is an unfinished dataset of latents, for {begun.model}. Run the same "
            "`reeltrain cache --out` again: it goes on where it stopped."
        )
    return Latents(folder, index, cache)
