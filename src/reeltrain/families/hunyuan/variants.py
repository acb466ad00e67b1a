"""Which HunyuanVideo 1.5 a checkpoint is: its sizes from its tensors, and its task and resolution from its name."""

import re
from pathlib import PurePath
from typing import Any

from reeltrain.model.weights.location import Location
from reeltrain.model.weights.names import count_blocks
from reeltrain.model.weights.reading import Shapes

TENCENT_CLASS = "HunyuanVideo_1_5_DiffusionTransformer"
SIGNATURE = ("byt5_in.fc1.weight", "vision_in.proj.1.weight")
_TARGET_SIZES = {"480p": 640, "720p": 960}


def checkpoint_name(location: Location | None) -> str:
    """Returns the name of the file or folder, after its parent's if only that has the task, as in Tencent's layout."""
    path = PurePath(str(location).lower())
    return f"{path.parent.name}/{path.name}" if not _task(path.name) and _task(path.parent.name) else path.name


def named_variant(name: str) -> dict[str, Any]:
    size = next((size for word, size in _TARGET_SIZES.items() if word in name), None)
    return {key: value for key, value in {"task_type": _task(name), "target_size": size}.items() if value}


def tencent_variant(config: dict[str, Any]) -> dict[str, Any]:
    named = named_variant(f"{config.get('ideal_resolution')} {config.get('ideal_task')}")
    return named | {"rope_axes_dim": config["rope_dim_list"]} if "rope_dim_list" in config else named


def _task(name: str) -> str | None:
    found = re.search("[ti]2v", name)
    return found[0] if found else None


def sizes_of(shapes: Shapes) -> dict[str, Any]:
    """Returns diffusers' config entries for tensors in Tencent's names. Empty if they have other names."""
    block = "double_blocks.0"
    needed = ("img_in.proj", "final_layer.linear", "txt_in.input_embedder", f"{block}.img_attn_q_norm")
    if not all(name in shapes for name in (*SIGNATURE, *(f"{layer}.weight" for layer in needed))):
        return {}
    (width, inputs, *_), (outputs, _), (_, text_width), (head_width,) = (shapes[f"{name}.weight"] for name in needed)
    return {
        "in_channels": inputs,
        "out_channels": outputs,
        "num_attention_heads": width // head_width,
        "attention_head_dim": head_width,
        "num_layers": count_blocks(shapes, "double_blocks"),
        "num_refiner_layers": count_blocks(shapes, "txt_in.individual_token_refiner.blocks"),
        "text_embed_dim": text_width,
        "text_embed_2_dim": shapes[SIGNATURE[0]][1],
        "image_embed_dim": shapes[SIGNATURE[1]][1],
        "use_meanflow": any(name.startswith("time_r_in.") for name in shapes),
    }


def rotary_axes(sizes: dict[str, Any]) -> dict[str, Any]:
    """Divides a head's channels among time, rows and columns in the released proportion, 16 : 56 : 56."""
    side = (head_width := sizes.get("attention_head_dim", 128)) * 7 // 32 * 2
    return {"rope_axes_dim": (head_width - 2 * side, side, side)}
