"""Writing weights in the layout that diffusers and transformers load."""

import logging
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from reeltrain.core.files import sync, write_json
from reeltrain.model.weights.reading import Weights, read_ahead

logger = logging.getLogger(__name__)

_SHARD_BYTES = 4 << 30
_LINK_FROM_BYTES = 1 << 30


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Writes a safetensors file durably, with the usual permissions. A full disk raises OSError."""
    file.touch()
    mode = file.stat().st_mode
    try:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt", **(metadata or {})}
        )
    except SafetensorError as error:
        raise OSError(f"{file}: {error}") from error
    file.chmod(mode)
    sync(file)  # on a network drive, no other machine can flush it for us


def write_weights(folder: Path, weights: Weights, dtype: torch.dtype, stem: str = "diffusion_pytorch_model") -> None:
    """Writes shard by shard, so that only one is ever in memory."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in weights.shapes.items()}
    shards = split_by_size(sizes, _SHARD_BYTES)
    tags = [f"-{number:05d}-of-{len(shards):05d}" for number in range(1, len(shards) + 1)] if shards[1:] else [""]
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for tag, names in zip(tags, shards, strict=True):
        file = f"{stem}{tag}.safetensors"
        tensors = zip(names, read_ahead(weights, names), strict=True)
        write_tensors(folder / file, {name: tensor.to(dtype, copy=True) for name, tensor in tensors})
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def split_by_size(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > limit:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def copy_files(files: Iterable[Path], folder: Path, variant: str | None = None) -> None:
    """Copies a frozen component's files. Large ones become hard links where the file system allows it."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        # The variant's tag is dropped, except from shards, whose names the index lists.
        name = file.name.replace(f".{variant}.", ".") if variant else file.name
        if file.stat().st_size >= _LINK_FROM_BYTES:
            try:
                os.link(file.resolve(), folder / name)
                continue
            except OSError as error:
                logger.info("Copying %s, which cannot be linked (%s).", file, error.strerror)
        shutil.copyfile(file, folder / name)
