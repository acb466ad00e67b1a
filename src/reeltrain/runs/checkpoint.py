"""The one checkpoint format: tensors keyed by name, in safetensors shards, with a JSON index and checksums.

A tensor is stored as runs of rows, so a checkpoint reads the same whichever ranks wrote it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import INDEX, digest_of, file_digest, require_version, write_json
from reeltrain.model.names import EXTRA, LOSSES
from reeltrain.model.weights.reading import Weights, read_tensor
from reeltrain.model.weights.writing import split_by_size, write_tensors

VERSION = 1
_SHARD_BYTES = 2 << 30
_SMALL_BYTES = 1 << 16


class DamagedCheckpoint(ReeltrainError):
    pass


class Piece(NamedTuple):
    rows: Tensor
    first_row: int
    shape: tuple[int, ...]
    """The shape of the whole tensor."""


def write_pieces(folder: Path, pieces: Mapping[str, Piece], rank: int) -> dict[str, Any]:
    """Write one rank's pieces, named `<group>/<name>`, and return its part of the index."""
    files, tensors = {}, {}
    for group in dict.fromkeys(name.partition("/")[0] for name in pieces):
        sizes = {name: piece.rows.nbytes for name, piece in pieces.items() if name.startswith(f"{group}/")}
        for number, names in enumerate(split_by_size(sizes, _SHARD_BYTES)):
            file = folder / f"{group}-{rank:05d}-{number:03d}.safetensors"
            # The 8-bit optimizer's weights share one table, and safetensors refuses tensors that share memory.
            shard = {name: pieces[name].rows.to("cpu", copy=sizes[name] < _SMALL_BYTES) for name in names}
            if group != "optimizer" and (
                bad := next((n for n, rows in shard.items() if not rows.isfinite().all()), None)
            ):
                raise ReeltrainError(
                    f"{bad} holds NaN or infinity, so it is not saved. Resume with a lower optimizer.lr."
                )
            write_tensors(file, shard)
            files[file.name] = {"bytes": file.stat().st_size, "xxh3_128": file_digest(file)}
            for name in names:
                where = {"file": file.name, "first_row": pieces[name].first_row}
                tensors[name] = {"shape": list(pieces[name].shape), "pieces": [where]}
    return {"files": files, "tensors": tensors}


def write_index(folder: Path, parts: list[dict[str, Any]], content: Mapping[str, Any]) -> None:
    tensors: dict[str, Any] = {}
    for part in parts:
        for name, entry in part["tensors"].items():
            tensors.setdefault(name, {"shape": entry["shape"], "pieces": []})["pieces"] += entry["pieces"]
    files = {name: entry for part in parts for name, entry in part["files"].items()}
    index = {"format": "reeltrain-checkpoint", "version": VERSION, **content, "files": files, "tensors": tensors}
    write_json(folder / INDEX, index | {"xxh3_128": digest_of(index)})


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    index: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            return cls.parse(path, (path / INDEX).read_bytes())
        except OSError as error:
            raise DamagedCheckpoint(f"{path} is damaged: its {INDEX} cannot be read.") from error

    @classmethod
    def parse(cls, path: Path, content: bytes) -> "Checkpoint":
        """Returns the checkpoint that an index describes, whose files are in `path`."""
        try:
            index = dict(json.loads(content))
        except (ValueError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} is damaged: its {INDEX} cannot be read.") from error
        if isinstance(index.get("version"), int):
            require_version(path, index["version"], VERSION)
        if index.pop("xxh3_128", None) != digest_of(index):
            raise DamagedCheckpoint(f"{path} is damaged: its {INDEX} fails its checksum.")
        return cls(path, index)

    @property
    def step(self) -> int:
        return self.index["step"]

    def verify(self, *groups: str) -> None:
        """Check the checksums of these groups, or of all."""
        for name in self.files(*groups):
            if not self.is_sound(name):
                problem = "fails its checksum" if self._file(name).is_file() else "is missing"
                raise DamagedCheckpoint(f"{self.path} is damaged: {name} {problem}.")

    def files(self, *groups: str) -> list[str]:
        return [name for name in self.index["files"] if not groups or name.partition("-")[0] in groups]

    def is_sound(self, name: str) -> bool:
        file, expected = self._file(name), self.index["files"][name]
        return file.is_file() and file.stat().st_size == expected["bytes"] and file_digest(file) == expected["xxh3_128"]

    def group(self, group: str) -> Weights:
        """The tensors of "weights", "ema" or "optimizer", each put together when it is read."""
        prefix = f"{group}/"
        entries = {
            name.removeprefix(prefix): entry for name, entry in self.index["tensors"].items() if name.startswith(prefix)
        }
        readers = {name: partial(self._read, prefix + name) for name in entries}
        return Weights(readers, {name: tuple(entry["shape"]) for name, entry in entries.items()})

    def trained(self, ema: bool | None = None) -> Weights:
        """Returns the exported network's weights. `ema=None` takes the EMA if there is one."""
        if ema and not self.group("ema"):
            raise ReeltrainError(f"{self.path} has no EMA weights, since its run had ema.decay=0. Use the raw weights.")
        weights = self.group("ema") if ema is not False and self.group("ema") else self.group("weights")
        return weights.renamed(lambda name: None if name.startswith((LOSSES, EXTRA)) else name)

    def digest(self, ema: bool | None = None) -> str:
        group = "ema-" if ema is not False and self.group("ema") else "weights-"
        return digest_of([entry["xxh3_128"] for name, entry in self.index["files"].items() if name.startswith(group)])

    def _read(self, name: str) -> Tensor:
        pieces = sorted(self.index["tensors"][name]["pieces"], key=lambda piece: piece["first_row"])
        rows = [read_tensor(self._file(piece["file"]), name) for piece in pieces]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def _file(self, name: str) -> Path:
        return self.path / Path(name).name
