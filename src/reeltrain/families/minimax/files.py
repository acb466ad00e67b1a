"""MiniMax-H3's single files, as ComfyUI has them: the sizes of the transformer, and the two VAEs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from reeltrain.encoders.hunyuan_files import LDM_NAMES, level_sizes
from reeltrain.encoders.pretrained import file_weights
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames, count_blocks
from reeltrain.model.weights.reading import Shapes, Weights

TABLE, TABLE_ROWS = "adaln_t_table", "adaln_t_table_size"
"""A pruned model's table of time embeddings, and the key for its length in a folder's config."""
_PATCH_CELLS = 4
_STATISTICS = ("latents_mean", "latents_std")
_VAE_NAMES = Renames(  # (MiniMax, diffusers)
    ("x_embedder", "proj_in"), ("attn.to_out", "attn.to_out.0"), ("ff.w1", "ff.net.0.proj"), ("ff.w2", "ff.net.2")
)
_VAE_HEAD_WIDTH = 64
# fmt: off
_VIDEO_STATISTICS = {  # the released config's, for a file that lacks them
    "latents_mean": [
        0.8580903, -0.9606591, 1.0661640, -0.5090325, -0.2727582, -1.3675414, -0.2553255, -0.2690755,
        -0.5376841, -0.0464097, 0.6657370, 0.1969013, -0.5460608, -0.4035342, -0.2368302, 0.2592845,
        -0.3013394, 0.2113420, -1.1206849, 0.3581933, -0.0422514, 0.2604830, 0.2286409, 0.7056032,
    ],
    "latents_std": [
        1.2223774, 1.2767264, 1.6831775, 1.7549455, 1.5636216, 2.1941435, 0.9653138, 1.0569886,
        0.8419489, 0.7729953, 1.8955938, 0.9468418, 0.7996809, 0.4498890, 0.7197400, 0.6936293,
        2.9610951, 2.7694199, 3.0496185, 2.1088054, 3.2762263, 3.1627357, 2.2816813, 2.6127844,
    ],
}
# fmt: on
_AUDIO_RATE, _AUDIO_HEADS = 32_000, 8


def transformer_sizes(shapes: Shapes) -> dict[str, Any]:
    """Returns diffusers' config entries for tensors in MiniMax's names. Empty if they have other names."""
    layers = ("video_patch_proj", "audio_patch_proj", "condition_proj", "final_layer.adaln_proj.linear")
    needed = [f"{name}.weight" for name in (*layers, "blocks.0.mlp.fc2", "blocks.0.attn.out_proj")]
    if not all(name in shapes for name in (*needed, "blocks.0.attn.q_norm.weight")):
        return {}
    patch, audio, text, time, ffn, attention = (shapes[name][1] for name in needed)
    (head_width,), first = shapes["blocks.0.attn.q_norm.weight"], shapes.get("time_embedder.proj_in.weight")
    sizes = {
        "hidden_size": shapes[needed[0]][0],
        "in_channels": patch // _PATCH_CELLS,
        "audio_in_channels": audio,
        "text_dim": text,
        "time_embed_dim": time,
        "ffn_dim": ffn,
        "num_attention_heads": attention // head_width,
        "attention_head_dim": head_width,
        "num_layers": count_blocks(shapes, "blocks"),
        "num_refiner_layers": count_blocks(shapes, "token_refiner.blocks"),
    }
    sizes |= {"time_embed_hidden_dim": first[0], "freq_dim": first[1]} if first else {}
    optional = {"rope_freq_dim": "rope.inv_freq", TABLE_ROWS: TABLE}
    return sizes | {key: shapes[name][0] for key, name in optional.items() if name in shapes}


def video_vae_file(file: Location) -> Component | None:
    stored = file_weights(file, "vae.")
    if not all(name in stored for name in ("decoder.x_embedder.weight", "encoder.conv_in.weight")):
        return None
    stored = stored.renamed(LDM_NAMES).renamed(_VAE_NAMES)
    width, channels = stored.shapes["decoder.proj_in.weight"]
    heads, levels = width // math.gcd(width, _VAE_HEAD_WIDTH), level_sizes(stored.shapes)

    def projection(name: str, index: int) -> Tensor:  # the rows are q, k and v for each head in turn
        return stored[name].unflatten(0, (heads, 3, -1))[:, index].flatten(0, 1)

    def gate_last(name: str) -> Tensor:
        return stored[name].roll(stored.shapes[name][0] // 2, 0)

    readers: dict[str, Callable[[], Tensor]] = {}
    shapes = {}
    for name, shape in stored.shapes.items():
        if ".to_qkv." in name:
            for index, own in enumerate(name.replace("to_qkv", f"to_{part}") for part in "qkv"):
                readers[own], shapes[own] = partial(projection, name, index), (width, *shape[1:])
        elif name not in (*_STATISTICS, "decoder.mask_token"):
            readers[name] = partial(gate_last if ".ff.net.0." in name else stored.__getitem__, name)
            shapes[name] = shape
    numbers, widths = range(len(levels["block_out_channels"])), levels["block_out_channels"]
    config = {
        "_class_name": "AutoencoderKLMiniMaxH3",
        "latent_channels": channels,
        "spatial_downsample_factors": [
            1 + (f"encoder.down_blocks.{level}.downsamplers.0.conv.weight" in shapes) for level in numbers
        ],
        "temporal_downsample_factors": [1 + (level in (1, 2)) for level in numbers],
        "norm_num_groups": math.gcd(32, *widths),
        "decoder_num_layers": count_blocks(shapes, "decoder.transformer_blocks"),
        "decoder_num_attention_heads": heads,
        "decoder_attention_head_dim": width // heads,
        "clip_length": 17,
    }
    return Component(config | levels | _VIDEO_STATISTICS | _statistics(stored), Weights(readers, shapes))


def audio_vae_file(file: Location) -> Component | None:
    stored = file_weights(file, "audio_vae.")
    marks = ("pre_block.attn.qkv.weight", "dec_in_proj.weight", "decoder.conv_pre.weight", *_STATISTICS)
    if not all(name in stored for name in marks):
        return None
    shapes, levels = stored.shapes, count_blocks(stored.shapes, "decoder.ups")
    (latent_width, channels, _), blocks = (
        shapes["dec_in_proj.weight"],
        count_blocks(shapes, "decoder.resblocks") // levels,
    )
    strided = (f"encoder.block.{level}.block.4.weight" for level in range(count_blocks(shapes, "encoder.block")))
    kernels = [shapes[f"decoder.ups.{level}.0.weight"][2] for level in range(levels)]
    config = {
        "_class_name": "AutoencoderKLMiniMaxH3Audio",
        "encoder_dim": shapes["encoder.block.0.weight"][0],
        "encoder_rates": [shapes[name][2] // 2 for name in strided if name in shapes],
        "latent_dim": latent_width,
        "latent_channels": channels,
        "num_attention_heads": _AUDIO_HEADS,
        "decoder_dim": shapes["decoder.conv_pre.weight"][0],
        "decoder_rates": [-(-kernel // 2) for kernel in kernels],
        "decoder_kernel_sizes": kernels,
        "resblock_kernel_sizes": [shapes[f"decoder.resblocks.{block}.convs1.0.weight"][2] for block in range(blocks)],
        "resblock_dilation_sizes": [[1, 3, 5][: count_blocks(shapes, "decoder.resblocks.0.convs1")]] * blocks,
        "sampling_rate": _AUDIO_RATE,
    }
    return Component(config | _statistics(stored), _with_weight_norm(stored))


def _with_weight_norm(stored: Weights) -> Weights:
    """Splits each convolution into a direction and a norm, as diffusers has them. ComfyUI's file has their product."""
    folded = [name for name in stored if name.startswith(("encoder.", "decoder.")) and name.endswith(".weight")]
    norms = {f"{name}_g": partial(lambda name: stored[name].norm(dim=(1, 2), keepdim=True), name) for name in folded}
    others = stored.renamed(lambda name: None if name in _STATISTICS else f"{name}_v" if name in folded else name)
    return others.overlaid(Weights(norms, {f"{name}_g": (stored.shapes[name][0], 1, 1) for name in folded}))


def _statistics(stored: Weights) -> dict[str, list[float]]:
    return {name: stored[name].flatten().tolist() for name in _STATISTICS if name in stored}
