"""Small pipelines, written as Lightricks' and ComfyUI's single files."""

import json
import re

import gguf
import torch
from safetensors.torch import load_file, save_file

PREFIX = "model.diffusion_model."
STATISTICS = {
    "latents_mean": "per_channel_statistics.mean-of-means",
    "latents_std": "per_channel_statistics.std-of-means",
}


def tensors_of(folder):
    return load_file(next(folder.glob("*.safetensors")))


def renamed(tensors, names, prefix=""):
    pattern = re.compile(r"(?<![^.])(" + "|".join(map(re.escape, names)) + r")(?![^.])")
    return {prefix + pattern.sub(lambda match: names[match[0]], name): tensor for name, tensor in tensors.items()}


def original_vae(tensors):
    """Numbers the parts in running order, as Lightricks' two flat lists do."""
    down = [f"encoder.down_blocks.{n}.{part}" for n in range(4) for part in ("resnets", "downsamplers.0", "conv_out")]
    up = [f"decoder.up_blocks.{n}.{part}" for n in range(4) for part in ("conv_in", "upsamplers.0", "resnets")]
    lists = {
        "encoder.down_blocks": [*down, "encoder.mid_block.resnets"],
        "decoder.up_blocks": ["decoder.mid_block.resnets", *up],
    }
    names = {"decoder.time_embedder": "decoder.last_time_embedder", "conv_shortcut.conv": "conv_shortcut"}
    names |= {"decoder.scale_shift_table": "decoder.last_scale_shift_table", "norm3": "norm3.norm", **STATISTICS}
    for blocks, parts in lists.items():
        for index, part in enumerate(part for part in parts if any(name.startswith(part) for name in tensors)):
            names[part] = f"{blocks}.{index}" + ".res_blocks" * part.endswith("resnets")
            if part.endswith("resnets"):
                names[part.replace("resnets", "time_embedder")] = f"{blocks}.{index}.time_embedder"
    return renamed(tensors, names) | {"per_channel_statistics.channel": torch.arange(4.0)}


def save(file, tensors, **header):
    """The name chooses the format: GGUF, with its matrices in fp16; scaled fp8; or plain."""
    file.parent.mkdir(parents=True, exist_ok=True)
    header = {key: json.dumps(value) for key, value in header.items()}
    if file.suffix == ".gguf":
        writer = gguf.GGUFWriter(file, "ltxv")
        for key, value in header.items():
            writer.add_string(key, value)
        for name, tensor in tensors.items():
            writer.add_tensor(name.removeprefix(PREFIX), (tensor.half() if tensor.ndim == 2 else tensor).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [name for name in tensors if "fp8" in file.name and name.endswith("to_q.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    save_file(tensors, file, header)
    return file
