"""GGUF files, as ComfyUI-GGUF and llama.cpp write them. Each tensor is dequantised when it is read."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError, first_line

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # for tensors that were reshaped to whole quantisation blocks


class GgufTensor(NamedTuple):
    file: Path
    kind: Any
    offset: int
    stored: tuple[tuple[int, ...], Any]
    """The shape and the NumPy type of its bytes."""
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        import gguf

        shape, dtype = self.stored
        data = np.fromfile(self.file, dtype, math.prod(shape), offset=self.offset).reshape(shape)
        try:
            values = gguf.dequantize(data, self.kind) if data.dtype == np.uint8 else data
        except NotImplementedError as error:
            raise ReeltrainError(
                f"{self.file} has tensors of the type {self.kind.name}, which the gguf package cannot read. Name a "
                "file of another type, such as Q8_0 or Q4_K_M."
            ) from error
        return torch.from_numpy(values).reshape(self.shape)


def read_gguf(file: Path) -> tuple[dict[str, GgufTensor], dict[str, str]]:
    """Returns the file's tensors by name, and its metadata other than lists."""
    stat = file.stat()
    return _read_header(file, stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=16)  # the library takes seconds to parse a text encoder's vocabulary
def _read_header(file: Path, *stamp: int) -> tuple[dict[str, GgufTensor], dict[str, str]]:
    try:
        import gguf
    except ImportError as error:
        raise ReeltrainError(f"{file} is a GGUF file, which needs a package: pip install gguf") from error
    try:
        reader = gguf.GGUFReader(file)
    except (ValueError, IndexError, KeyError, OSError, OverflowError) as error:
        raise ReeltrainError(
            f"{file} is not a whole GGUF file ({first_line(error)}). Download or copy it again."
        ) from error
    fields, tensors = reader.fields, {}
    for tensor in reader.tensors:
        original = fields.get(_ORIGINAL_SHAPE + tensor.name)
        shape = tuple(map(int, original.contents() if original else reversed(tensor.shape)))
        stored = tensor.data.shape, tensor.data.dtype
        if tensor.data.nbytes != tensor.n_bytes:
            raise ReeltrainError(f"{file} is not a whole GGUF file: it ends early. Download or copy it again.")
        tensors[tensor.name] = GgufTensor(file, tensor.tensor_type, tensor.data_offset, stored, shape)
    if not tensors:
        raise ReeltrainError(f"{file} is a GGUF file that holds no tensors. Download or copy it again.")
    plain = (field for field in fields.values() if field.types[:1] != [gguf.GGUFValueType.ARRAY])
    return tensors, {field.name: str(field.contents()) for field in plain}
