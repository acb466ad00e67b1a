"""A model, or one of its components, on disk or on the Hugging Face Hub."""

import re
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from reeltrain.errors import ReeltrainError, first_line, suggest
from reeltrain.files import read_json

_HUB_ID = re.compile(r"([A-Za-z0-9][\w.-]*/[\w.-]+)((?:/\w[\w.-]*)*)")
_SMALL_FILES = ["*.json", "*.model", "*.jinja", "*vocab.txt", "*merges.txt"]
_DIFFUSERS_STEMS = (("diffusion_pytorch_model", "safetensors"), ("diffusion_pytorch_model", "bin"))
_TRANSFORMERS_STEMS = (("model", "safetensors"), ("pytorch_model", "bin"))
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


@dataclass(frozen=True)
class Location:
    """A folder or a single file of weights. A hub model has only its configs on disk until `weight_files` is called."""

    root: Path
    inside: str = ""
    repo: str | None = None
    variant: str | None = None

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
            return self if self.repo else replace(self, root=self.root.parent)
        return replace(self, inside="/".join(PurePosixPath(self.inside).parts[:-1]))

    @property
    def has_tokenizer(self) -> bool:
        return self.has("tokenizer_config.json") or self.has("tokenizer.json")

    def child(self, name: str) -> "Location":
        return replace(self, inside=f"{self.inside}/{name}".lstrip("/"))

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """The JSON file's content; empty if there is no such file."""
        return read_json(self.path / name) if self.has(name) else {}

    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded if need be."""
        if self.is_file:
            return [self._require(self)]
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
                return [self._require(self.child(shard)) for shard in shards]
            if found := self.child(f"{stem}{tag}.{suffix}")._fetch():
                return [found]
        of_variant = f" of model.variant={self.variant}" if self.variant else ""
        raise ReeltrainError(f"{self} holds no weights{of_variant}. Download the model again, or name another.")

    def _require(self, file: "Location") -> Path:
        if found := file._fetch():
            return found
        raise ReeltrainError(f"{file} is missing. Download the model again.")

    def _fetch(self) -> Path | None:
        if self.path.is_file() or self.repo is None:
            return self.path if self.path.is_file() else None
        from huggingface_hub import hf_hub_download

        try:
            # A snapshot folder is named after its commit.
            return Path(hf_hub_download(self.repo, self.inside, revision=self.root.name))
        except OSError as error:
            # A mirror's plain 404 arrives as the cause of another error.
            answers = (getattr(found, "response", None) for found in (error, error.__cause__))
            if any(answer is not None and answer.status_code == HTTPStatus.NOT_FOUND for answer in answers):
                return None
            raise ReeltrainError(f"Cannot download {self}: {first_line(error)}. {_HUB_REMEDY}") from error


_HUB_REMEDY = "Check the name and the connection, run `hf auth login` for a gated model, or give a local folder."


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists()


def locate(name: str, key: str, *, revision: str | None = None, variant: str | None = None) -> Location:
    """Find `name`, a path or `owner/model[/path inside]` on the hub. `key` is the recipe key that gave it."""
    if is_local(name):
        return Location(Path(name).expanduser().absolute(), variant=variant)
    hub_id = _HUB_ID.fullmatch(name)
    if hub_id is None or hub_id[1].endswith(WEIGHT_SUFFIXES):
        raise ReeltrainError(f"{key}: {name} does not exist. Give a path, or a hub id such as owner/model.")
    repo, inside = hub_id[1], hub_id[2].lstrip("/")
    try:
        location = Location(_fetch_configs(repo, revision, key), inside, repo, variant)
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


def _fetch_configs(repo: str, revision: str | None, key: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return Path(snapshot_download(repo, revision=revision, allow_patterns=_SMALL_FILES))
    except (OSError, ValueError) as error:
        raise ReeltrainError(
            f"{key}: {repo} is not a local path, and the Hugging Face Hub did not give it ({first_line(error)}). "
            + _HUB_REMEDY
        ) from error
