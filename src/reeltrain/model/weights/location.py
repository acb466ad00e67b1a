"""A model, or one of its components, on disk or on the Hugging Face Hub."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.core.files import read_json
from reeltrain.model.weights.hub import HubFile, fetch_configs, remote_shapes
from reeltrain.model.weights.reading import Weights, read_metadata, read_weights

_HUB_ID = re.compile(r"([A-Za-z0-9][\w.-]*/[\w.-]+)((?:/\w[\w.-]*)*)")
_DIFFUSERS_STEMS = (("diffusion_pytorch_model", "safetensors"), ("diffusion_pytorch_model", "bin"))
_TRANSFORMERS_STEMS = (("model", "safetensors"), ("pytorch_model", "bin"))
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".gguf")
_absent: ContextVar[dict[Path, HubFile | None] | None] = ContextVar("absent", default=None)


@contextmanager
def without_downloads() -> Iterator[dict[Path, HubFile | None]]:
    """Makes `weight_files` only name its files. Yields those that are not on disk, each with its place on the hub."""
    absent: dict[Path, HubFile | None] = {}
    token = _absent.set(absent)
    try:
        yield absent
    finally:
        _absent.reset(token)


def downloads_are_off() -> bool:
    return _absent.get() is not None


class Component(NamedTuple):
    """A network in a single file, as its folder in diffusers' layout would hold it."""

    config: dict[str, Any]
    weights: Weights
    """Under the library's names, and dequantised."""


@dataclass(frozen=True)
class Location:
    """A folder or a single file of weights. A hub model has only its configs on disk until its weights are needed."""

    root: Path
    inside: str = ""
    repo: str | None = None
    variant: str | None = None
    component: Component | None = field(default=None, compare=False, repr=False)
    """Set it on a single file, which then answers `config` and `weights` as a folder does."""

    def __str__(self) -> str:
        return str(self.path) if self.repo is None else f"{self.repo}/{self.inside}".rstrip("/")

    @property
    def path(self) -> Path:
        return self.root / self.inside

    @property
    def is_file(self) -> bool:
        return self.path.suffix in WEIGHT_SUFFIXES and not self.path.is_dir()

    @property
    def parent(self) -> "Location":
        """The folder that holds this file or folder. The top of a hub model is its own parent."""
        if not self.inside:
            return self if self.repo else replace(self, root=self.root.parent, component=None)
        return replace(self, inside="/".join(PurePosixPath(self.inside).parts[:-1]), component=None)

    @property
    def has_tokenizer(self) -> bool:
        return self.has("tokenizer_config.json") or self.has("tokenizer.json")

    def child(self, name: str) -> "Location":
        return replace(self, inside=f"{self.inside}/{name}".lstrip("/"), component=None)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """Reads a JSON file in this folder; empty if there is no such file."""
        if self.component and name == "config.json":
            return deepcopy(self.component.config)
        return read_json(self.path / name) if self.has(name) else {}

    def weights(self) -> Weights:
        """Opens the weights lazily. Only the header of a hub file is fetched until a tensor is read."""
        if self.component:
            return self.component.weights
        weights = Weights({}, {})
        for file in self._weight_parts(Location.exists):
            weights = weights.overlaid(file._file_weights())
        return weights

    def metadata(self) -> dict[str, str]:
        """Reads a single file's metadata. Empty for a folder, and for a hub file that is not downloaded yet."""
        return read_metadata(self.path) if self.path.is_file() else {}

    def weight_files(self) -> list[Path]:
        """Returns the weight files, downloading them if need be."""
        if (absent := _absent.get()) is None:
            return [file._require() for file in self._weight_parts(Location.fetch)]
        try:
            parts = self._weight_parts(Location.exists)
        except ReeltrainError:  # there are none, or the hub does not answer
            absent[self.path] = None
            return [self.path]
        absent |= {part.path: part._on_hub if self.repo else None for part in parts if not part.path.is_file()}
        return [part.path for part in parts]

    def exists(self) -> bool:
        """Whether this file is on disk or on the hub."""
        return self.path.is_file() or (self.repo is not None and self._on_hub.exists())

    def fetch(self) -> Path | None:
        """Returns this file, downloading it if need be; None if it does not exist."""
        if self.path.is_file():
            return self.path
        return self._on_hub.download() if self.repo else None

    @property
    def _on_hub(self) -> HubFile:
        return HubFile(self.repo or "", self.root.name, self.inside)

    def _weight_parts(self, is_there: Callable[["Location"], object]) -> list["Location"]:
        if self.is_file:
            return [self]
        tag = f".{self.variant}" if self.variant else ""
        stems = (
            _TRANSFORMERS_STEMS + _DIFFUSERS_STEMS
            if "transformers_version" in self.config()
            else _DIFFUSERS_STEMS + _TRANSFORMERS_STEMS
        )
        # What is on disk goes first, so that a cached model needs no connection.
        for stem, suffix in sorted(
            stems,
            key=lambda pair: (
                not self.has(f"{pair[0]}{tag}.{pair[1]}") and not self.has(f"{pair[0]}.{pair[1]}.index{tag}.json")
            ),
        ):
            if index := self.config(f"{stem}.{suffix}.index{tag}.json"):
                shards = sorted({Path(name).name for name in index.get("weight_map", {}).values()})
                return [self.child(shard) for shard in shards]
            if is_there(file := self.child(f"{stem}{tag}.{suffix}")):
                return [file]
        variant = f" of model.variant={self.variant}" if self.variant else ""
        raise ReeltrainError(f"{self} holds no weights{variant}. Download the model again, or name another.")

    def _file_weights(self) -> Weights:
        whole = cache(lambda: read_weights([self._require()]))
        shapes = remote_shapes(self._on_hub) if self.repo and not self.path.is_file() else None
        if shapes is None:
            return whole()
        return Weights({name: partial(lambda name: whole()[name], name) for name in shapes}, shapes)

    def _require(self) -> Path:
        if found := self.fetch():
            return found
        remedy = "Check the name." if self.repo else "Download the model again."
        raise ReeltrainError(f"{self} is missing. {remedy}")


Convert = Callable[[Location], Component | None]
"""Reads one kind of network from a single file, with a config from its shapes. None if the file holds another kind."""


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists()


def locate(name: str, key: str, *, revision: str | None = None, variant: str | None = None) -> Location:
    """Finds `name`, a path or `owner/model[/path inside]` on the hub. `key` is the recipe key that gave it."""
    if is_local(name):
        return Location(Path(name).expanduser().absolute(), variant=variant)
    hub_id = _HUB_ID.fullmatch(name)
    if hub_id is None or hub_id[1].endswith(WEIGHT_SUFFIXES):
        raise ReeltrainError(f"{key}: {name} does not exist. Give a path, or a hub id such as owner/model.")
    repo, inside = hub_id[1], hub_id[2].lstrip("/")
    try:
        location = Location(fetch_configs(repo, revision, key), inside, repo, variant)
    except ReeltrainError as error:
        if not Path(name).parent.is_dir():
            raise
        nearest = suggest(name, (path.as_posix() for path in Path(name).parent.iterdir()))
        raise ReeltrainError(
            f"{name} does not exist, here or on the Hugging Face Hub.{nearest} Check the name."
        ) from error
    if not location.is_file and not location.path.is_dir():
        raise ReeltrainError(f"{key}: the hub model {repo} has no folder {inside}. Check the name.")
    return location
