"""Decoder-only language models as the single files of ComfyUI and llama.cpp."""

import gguf
import torch
from safetensors.torch import save_file

from tests.support.files import save_gguf


def save_as(file, tensors, architecture="wan"):
    """The name chooses the format: GGUF, in Q8_0 where rows are whole blocks; scaled fp8; or plain."""
    file.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
    if file.suffix == ".gguf":
        save_gguf(file, tensors, architecture)
        return file
    for name in [name for name in tensors if "fp8" in file.name and name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors |= {name.replace(".weight", ".scale_weight"): scale, "scaled_fp8": torch.zeros(0)}
    save_file(tensors, file)
    return file


def llama_cpp_names(tensors, architecture):
    """Renames by llama.cpp's own table."""
    table = gguf.get_tensor_name_map(architecture, 64)
    return {table.get_name(name, (".weight", ".bias")): tensor for name, tensor in tensors.items()}


def save_decoder(file, language_model, visual=None):
    tensors = {f"model.{name}": tensor for name, tensor in language_model.state_dict().items()}
    vision = {f"visual.{name}": tensor for name, tensor in visual.state_dict().items()} if visual else {}
    if file.suffix != ".gguf":
        return save_as(file, tensors | vision)
    kinds = {"qwen2_5_vl_text": "QWEN2VL", "qwen3_vl_text": "QWEN3VL", "gemma3_text": "GEMMA3"}
    kind = kinds[language_model.config.model_type]
    if kind == "GEMMA3":
        tensors = {name: tensor + name.endswith("norm.weight") for name, tensor in tensors.items()}
    if visual:
        save_as(file.with_name(f"mmproj-{file.name}"), _mmproj(vision, visual.config), "clip")
    return save_as(file, llama_cpp_names(tensors, gguf.MODEL_ARCH[kind]), kind.lower())


def _mmproj(vision, config):
    """The layers that llama.cpp's converter names by hand, and the others by its table."""
    first, second = vision.pop("visual.patch_embed.proj.weight").unbind(2)
    tensors = {"v.patch_embd.weight": first, "v.patch_embd.weight.1": second}
    by_hand = {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2", "merger.norm": "v.post_ln"}
    for index, block in enumerate(config.deepstack_visual_indexes):
        for layer in ("norm", "linear_fc1", "linear_fc2"):
            by_hand[f"deepstack_merger_list.{index}.{layer}"] = f"v.deepstack.{block}.{layer.removeprefix('linear_')}"
    for old, new in by_hand.items():
        tensors |= {f"{new}.{part}": vision.pop(f"visual.{old}.{part}") for part in ("weight", "bias")}
    return tensors | llama_cpp_names(vision, gguf.MODEL_ARCH.MMPROJ)
