"""One cache entry: a safetensors file that carries its own checksum."""

from pathlib import Path

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError

from reeltrain.files import atomic_file
from reeltrain.interfaces.encoder import Tensors

_CHECKSUM = "checksum"


def write_entry(path: Path, tensors: Tensors) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    checksum = torch.tensor(list(_checksum(path, tensors)), dtype=torch.uint8)
    # Not synced to disk: an entry that a power cut tears fails its checksum, and is made again.
    with atomic_file(path, durable=False) as partial:
        partial.write_bytes(safetensors.torch.save({**tensors, _CHECKSUM: checksum}))


def read_entry(path: Path) -> Tensors | None:
    """None if the entry is missing or damaged."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (FileNotFoundError, SafetensorError, KeyError):
        return None
    stored = tensors.pop(_CHECKSUM, None)
    return tensors if stored is not None and stored.tolist() == list(_checksum(path, tensors)) else None


def _checksum(path: Path, tensors: Tensors) -> bytes:
    digest = xxhash.xxh3_128(path.stem.encode())  # with the key in it, an entry under another's name fails too
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.digest()
