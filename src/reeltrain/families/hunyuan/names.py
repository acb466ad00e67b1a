"""The names of HunyuanVideo 1.5's weights in Tencent's code and in ComfyUI."""

import re

from reeltrain.model.adapters.fusing import Placement

# (diffusers, Tencent), for the start of a name...
_OUTER = (
    ("transformer_blocks", "double_blocks"),
    ("context_embedder.token_refiner.refiner_blocks", "txt_in.individual_token_refiner.blocks"),
    ("context_embedder.time_text_embed.timestep_embedder.linear_1", "txt_in.t_embedder.mlp.0"),
    ("context_embedder.time_text_embed.timestep_embedder.linear_2", "txt_in.t_embedder.mlp.2"),
    ("context_embedder.time_text_embed.text_embedder", "txt_in.c_embedder"),
    ("context_embedder.proj_in", "txt_in.input_embedder"),
    ("context_embedder_2.norm", "byt5_in.layernorm"),
    *((f"context_embedder_2.linear_{number}", f"byt5_in.fc{number}") for number in (1, 2, 3)),
    ("image_embedder.norm_in", "vision_in.proj.0"),
    ("image_embedder.linear_1", "vision_in.proj.1"),
    ("image_embedder.linear_2", "vision_in.proj.3"),
    ("image_embedder.norm_out", "vision_in.proj.4"),
    ("time_embed.timestep_embedder.linear_1", "time_in.mlp.0"),
    ("time_embed.timestep_embedder.linear_2", "time_in.mlp.2"),
    ("x_embedder", "img_in"),
    ("cond_type_embed", "cond_type_embedding"),
    ("proj_out", "final_layer.linear"),
)
# ...and for what follows the number of a block.
_IN_BLOCK = (
    *((f"attn.to_{part}", f"img_attn_{part}") for part in "qkv"),
    *((f"attn.add_{part}_proj", f"txt_attn_{part}") for part in "qkv"),
    *((f"attn.norm_{part}", f"img_attn_{part}_norm") for part in "qk"),
    *((f"attn.norm_added_{part}", f"txt_attn_{part}_norm") for part in "qk"),
    ("attn.to_out.0", "img_attn_proj"),
    ("attn.to_add_out", "txt_attn_proj"),
    ("norm1", "img_mod"),
    ("norm1_context", "txt_mod"),
    ("ff.net.0.proj", "img_mlp.fc1"),
    ("ff.net.2", "img_mlp.fc2"),
    ("ff_context.net.0.proj", "txt_mlp.fc1"),
    ("ff_context.net.2", "txt_mlp.fc2"),
)
_IN_REFINER = (
    *((f"attn.to_{part}", f"self_attn_{part}") for part in "qkv"),
    ("attn.to_out.0", "self_attn_proj"),
    ("ff.net.0.proj", "mlp.fc1"),
    ("ff.net.2", "mlp.fc2"),
    ("norm_out.linear", "adaLN_modulation.1"),
)
# (Tencent, ComfyUI), applied in this order to the linear layers.
_COMFYUI = (
    (r"(?<=time_in\.)mlp\.0|(?<=t_embedder\.)mlp\.0|(?<=c_embedder\.)linear_1", "in_layer"),
    (r"(?<=time_in\.)mlp\.2|(?<=t_embedder\.)mlp\.2|(?<=c_embedder\.)linear_2", "out_layer"),
    (r"_attn_(qkv|proj)", r"_attn.\1"),
    (r"_mod\.linear", "_mod.lin"),
    (r"mlp\.fc1", "mlp.0"),
    (r"mlp\.fc2", "mlp.2"),
)
_PROJECTION = re.compile(r"(?<=_attn_)[qkv](?=\.)")
_BLOCK = re.compile(r"(double_blocks|txt_in\.individual_token_refiner\.blocks)\.\d+\.")
_LAST_MODULATION = "norm_out.linear"


def to_original(name: str) -> str:
    """The last modulation layer keeps its name, since Tencent's has its shift and its scale the other way round."""
    name = _renamed(name, _OUTER)
    if block := _BLOCK.match(name):
        return block[0] + _renamed(name[block.end() :], _IN_BLOCK if block[1] == "double_blocks" else _IN_REFINER)
    return name


def placement(name: str) -> Placement:
    original, chunks, count = to_original(name), (0,), 1
    if part := _PROJECTION.search(original):
        original, chunks, count = _PROJECTION.sub("qkv", original), ("qkv".index(part[0]),), 3
    elif name.startswith(_LAST_MODULATION):
        original = name.replace(_LAST_MODULATION, "final_layer.adaLN_modulation.1")
        return Placement(original, original, (1, 0), 2)
    comfyui = original
    for pattern, replacement in _COMFYUI:
        comfyui = re.sub(pattern, replacement, comfyui)
    return Placement(original, comfyui, chunks, count)


def _renamed(name: str, table: tuple[tuple[str, str], ...]) -> str:
    return next((new + name.removeprefix(old) for old, new in table if f"{name}.".startswith(f"{old}.")), name)
