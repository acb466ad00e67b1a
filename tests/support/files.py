"""Weight files in the forms that people have them."""

import json
import math

import gguf
import torch

from tests.support.runs import shared


def save_gguf(file, tensors, architecture="wan", kind=gguf.GGMLQuantizationType.Q8_0):
    """As ComfyUI-GGUF's tools write it, with the gguf library. Returns the values that the file stands for."""
    file.parent.mkdir(parents=True, exist_ok=True)
    writer, meant = gguf.GGUFWriter(file, architecture), {}
    for name, tensor in tensors.items():
        values = tensor.float().numpy()
        if tensor.ndim == 2 and tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            writer.add_tensor(name, packed := gguf.quantize(values, kind), raw_dtype=kind)
            values = gguf.dequantize(packed, kind)
        else:
            writer.add_tensor(name, values)
        meant[name] = torch.from_numpy(values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def released_shapes(name):
    return json.loads(shared(f"released/tensors/{name}.json").read_text())["shapes"]


def save_sparse(file, shapes, dtype="BF16"):
    """A safetensors file of zeros, of its full length, that takes no room on disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * {"BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        opened.truncate(8 + len(text) + end)
    return file
