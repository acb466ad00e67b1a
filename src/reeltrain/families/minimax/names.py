"""The names of MiniMax-H3's weights in MiniMax's code and in ComfyUI."""

import re

from reeltrain.model.adapters.fusing import Placement

# (diffusers, MiniMax), as patterns for whole dotted parts.
_NAMES = (
    ("^transformer_blocks", "blocks"),
    ("refiner_blocks", "blocks"),
    ("^time_embedder.linear_1", "time_embedder.proj_in"),
    ("^time_embedder.linear_2", "time_embedder.proj_out"),
    ("^proj_in", "video_patch_proj"),
    ("^audio_proj_in", "audio_patch_proj"),
    ("^context_embedder", "condition_proj"),
    ("^norm_out.norm", "final_layer.norm"),
    ("^norm_out.linear", "final_layer.adaln_proj.linear"),
    ("^proj_out", "final_layer.video_out"),
    ("^audio_proj_out", "final_layer.audio_out"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
    ("to_out.0", "out_proj"),
    ("ff.net.2", "mlp.fc2"),
)
_GATED = "ff.net.0.proj"


def to_original(name: str) -> str:
    """Layers that the original holds fused, or in another order, keep their own names."""
    for ours, theirs in _NAMES:
        name = re.sub(rf"{ours}(?=\.|$)", theirs, name)
    return name


def placement(name: str) -> Placement:
    original = to_original(name)
    if part := re.search(r"to_([qkv])(?=\.|$)", original):
        fused = original.replace(part[0], "qkv_proj")
        return Placement(fused, fused, ("qkv".index(part[1]),), 3)
    if _GATED in original:  # the gate comes first there
        swapped = original.replace(_GATED, "mlp.fc1")
        return Placement(swapped, swapped, (1, 0), 2)
    return Placement(original, original)
