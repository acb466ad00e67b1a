"""Reading weights one tensor at a time, without ever running code from the file."""

import io
import json
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.threads import prefetch
from reeltrain.model.weights.gguf import read_gguf

# Where training scripts put the weights inside a pickled checkpoint, best first.
_WRAPPERS = ("ema", "ema_state_dict", "state_dict", "gen_model", "model", "module")
_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
_READERS = 2

Shapes = Mapping[str, tuple[int, ...]]


class Weights(Mapping[str, Tensor]):
    """Named tensors that are read when they are asked for. `shapes` is known without reading any."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]], shapes: Shapes) -> None:
        self._readers = readers
        self.shapes = shapes

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def renamed(self, rename: Callable[[str], str | None]) -> "Weights":
        """Returns the same tensors under new names, without those that `rename` maps to None."""
        names = {new: old for old in self if (new := rename(old)) is not None}
        return Weights(
            {new: self._readers[old] for new, old in names.items()},
            {new: self.shapes[old] for new, old in names.items()},
        )

    def inside(self, prefix: str) -> "Weights":
        """Returns one component of an all-in-one checkpoint, without its prefix; everything if no name has it."""
        return self.renamed(lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None) or self

    def overlaid(self, other: "Weights") -> "Weights":
        return Weights({**self._readers, **other._readers}, {**self.shapes, **other.shapes})

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Weights":
        readers = {name: partial(tensors.__getitem__, name) for name in tensors}
        return cls(readers, {name: tuple(tensor.shape) for name, tensor in tensors.items()})


def read_weights(files: Sequence[Path]) -> Weights:
    weights = Weights({}, {})
    for file in files:
        weights = weights.overlaid({".safetensors": _safetensors, ".gguf": _gguf}.get(file.suffix, _pickled)(file))
    return weights


def read_ahead(weights: Mapping[str, Tensor], names: Iterable[str]) -> Iterator[Tensor]:
    """Yields the named tensors. Threads read the next few while the caller converts and copies this one."""
    return prefetch(weights.__getitem__, names, _READERS)


def read_metadata(file: Path) -> dict[str, str]:
    if file.suffix == ".gguf":
        return read_gguf(file)[1]
    if file.suffix != ".safetensors":
        return {}
    with _open(file) as opened:
        return opened.metadata() or {}


def read_tensor(file: Path, name: str) -> Tensor:
    """Reads a tensor of a safetensors file. The library would parse the header each time, and block other threads."""
    with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError), open(file, "rb") as opened:
        length = _within_limit(int.from_bytes(opened.read(8), "little"))
        entry = _parsed(opened.read(length))[name]
        (start, end), dtype = entry["data_offsets"], _DTYPES[entry["dtype"]]
        if start >= 0 and 0 < end - start <= os.fstat(opened.fileno()).st_size:
            content = torch.empty(end - start, dtype=torch.uint8, device="cpu")
            opened.seek(8 + length + start)
            if opened.readinto(content.numpy().data) == end - start:
                return content.view(dtype).view(entry["shape"])
    with _open(file) as stock:  # it reads the rarer formats, and says what is wrong with a damaged file
        return stock.get_tensor(name)


_parsed = lru_cache(maxsize=8)(json.loads)


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt", backend="pread")  # a file larger than RAM and swap cannot be mapped
    except (SafetensorError, OSError, RuntimeError) as error:  # torch reopens it, and may raise too
        raise _unreadable(file, error) from error


def _unreadable(file: Path | str, error: Exception) -> ReeltrainError:
    return ReeltrainError(f"Cannot read {file}: {first_line(error)}. Download or copy it again.")


def _safetensors(file: Path) -> Weights:
    with _open(file) as opened:
        shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.offset_keys()}
    return Weights({name: partial(read_tensor, file, name) for name in shapes}, shapes)


def _gguf(file: Path) -> Weights:
    tensors = read_gguf(file)[0]
    return Weights({name: each.read for name, each in tensors.items()}, {name: t.shape for name, t in tensors.items()})


def header_shapes(file: Any, name: str) -> Shapes | None:
    """Reads the shapes of an open file without its tensors. None for GGUF, and a pickle from before torch 1.6."""
    try:
        if name.endswith(".safetensors"):
            length = _within_limit(int.from_bytes(file.read(8), "little"))
            file.seek(0)  # even a server that sends no ranges sends the start of a file
            header = json.loads(file.read(8 + length)[8:])
            return {key: tuple(map(int, entry["shape"])) for key, entry in header.items() if key != "__metadata__"}
        if file.read(2) != b"PK":
            return None
        skeleton = _without_tensors(file)
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise ReeltrainError(
            f"Cannot read {name}: its header is damaged ({first_line(error)}). Name another."
        ) from error
    with torch.serialization.skip_data():
        return _unpickled(name, lambda: torch.load(skeleton, map_location="meta", weights_only=True)).shapes


def _within_limit(length: int) -> int:
    if length > _LARGEST_HEADER:
        raise ValueError(f"it claims {length} bytes")
    return length


def _without_tensors(file: Any) -> io.BytesIO:
    """Copies one of torch's zip files with the pickle that describes the tensors, but with empty tensor records."""
    skeleton = io.BytesIO()
    with zipfile.ZipFile(file) as archive, zipfile.ZipFile(skeleton, "w") as copy:
        for record in archive.infolist():
            inside = record.filename.partition("/")[2]
            if inside in ("data.pkl", "version", ".data/version"):
                _within_limit(max(record.file_size, record.compress_size))
                copy.writestr(record.filename, archive.read(record))
            elif inside.startswith("data/"):
                copy.writestr(record.filename, b"")
    skeleton.seek(0)
    return skeleton


def _pickled(file: Path) -> Weights:
    def load() -> object:
        with open(file, "rb") as opened:
            zipped = opened.read(2) == b"PK"
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)

    return _unpickled(file, load)


def _unpickled(file: Path | str, load: Callable[[], Any]) -> Weights:
    try:
        content = load()
    except pickle.UnpicklingError as error:
        raise ReeltrainError(
            f"{file} is not a file of plain tensors, and loading other pickled objects could run code. "
            "If you trust it, save its weights as safetensors and name that file."
        ) from error
    except (RuntimeError, OSError, EOFError, KeyError, IndexError) as error:
        if "unable to mmap" in str(error):
            raise ReeltrainError(
                f"{file} is a pickle, which must fit in RAM and swap to be opened. Name a safetensors copy of it."
            ) from error
        raise _unreadable(file, error) from error
    for wrapper in _WRAPPERS:
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping) and content[wrapper]:
            content = content[wrapper]
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {
        name.removeprefix("module.").removeprefix("_orig_mod."): value
        for name, value in items
        if isinstance(value, Tensor)
    }
    if not tensors:
        raise ReeltrainError(f"{file} holds no named weights. Give a model's checkpoint.")
    return Weights.of(tensors)


_SCALES = ("scale_weight", "weight_scale")
# Format markers, and activation scales, which only fp8 matrix products use.
_MARKERS = ("scaled_fp8", "comfy_quant", "scale_input", "input_scale")
_UNREAD_SCALES = ("weight_scale_2", "absmax", "weight_scale_inv", "pre_quant_scale")  # of 4 bits, blocks, and AWQ
_REMEDY = "Name the model's GGUF file, or its fp8, fp16, bf16 or fp32 safetensors file."


def dequantised(stored: Weights, origin: str) -> Weights:
    """Drops scales and format markers, and converts each fp8 weight to fp32 on reading. `origin` is for errors."""

    def unsupported(name: str) -> ReeltrainError:
        return ReeltrainError(f"{origin} is quantised in a way that cannot be loaded (see {name}). {_REMEDY}")

    scales = {}
    for name, shape in stored.shapes.items():
        layer, _, leaf = name.rpartition(".")
        if leaf in _UNREAD_SCALES:
            raise unsupported(name)
        if leaf in _SCALES and (weight := f"{layer}.weight") in stored:
            rows = stored.shapes[weight][0]
            if math.prod(shape) != 1 and shape not in ((rows,), (rows, 1)):
                raise unsupported(name)
            scales[weight] = name

    def read(name: str) -> Tensor:
        tensor = stored[name]
        if not tensor.is_floating_point():
            raise unsupported(name)
        if name in scales:
            return tensor.float() * stored[scales[name]].float().reshape(-1, *[1] * (tensor.ndim - 1))
        return tensor.to(torch.float32) if tensor.dtype.itemsize == 1 else tensor

    shapes = {name: shape for name, shape in stored.shapes.items() if name.rpartition(".")[2] not in _SCALES + _MARKERS}
    return Weights({name: partial(read, name) for name in shapes}, shapes)
