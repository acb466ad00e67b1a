"""Decoder-only text encoders from a single file, ComfyUI's or llama.cpp's GGUF: Qwen2.5-VL, Qwen3-VL and Gemma.

The result is the language model alone, except that Qwen3-VL keeps its vision tower. What shapes cannot show, such as
the rotary base, is that of the released models.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash

from reeltrain.core.files import atomic_file
from reeltrain.encoders.ltx_files import header_json
from reeltrain.encoders.pretrained import file_weights
from reeltrain.encoders.text import DECODER_CLASSES
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames, under
from reeltrain.model.weights.reading import Shapes, Weights

_EMBEDDING, _GGUF_EMBEDDING, _FIRST = "embed_tokens.weight", "token_embd.weight", "layers.0."
_ARCHITECTURES = {"qwen2vl": "qwen2_5_vl_text", "qwen3vl": "qwen3_vl_text", "gemma3": "gemma3_text"}
_QWEN_HEAD_WIDTH = 128
_TOKENIZER = {"tokenizer_json": "tokenizer.json", "hf_asset__tokenizer_config.json": "tokenizer_config.json"}
_GGUF_LAYER = (
    ("attn_norm", "input_layernorm"),
    *((f"attn_{part}", f"self_attn.{part}_proj") for part in "qkv"),
    *((f"attn_{part}_norm", f"self_attn.{part}_norm") for part in "qk"),
    ("attn_output", "self_attn.o_proj"),
    *((f"ffn_{part}", f"mlp.{part}_proj") for part in ("gate", "up", "down")),
    ("post_attention_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
)
_GGUF_NAMES = Renames(  # (llama.cpp, transformers). The meaning of `ffn_norm` depends on the model.
    ("^token_embd", "embed_tokens"), ("^output_norm", "norm"), ("^blk", "layers"), *_GGUF_LAYER
)
_PATCHES = "patch_embed.proj.weight"
_MMPROJ_BLOCK = (("ln*", "norm*"), ("attn_qkv", "attn.qkv"), ("attn_out", "attn.proj"))
_MMPROJ_NAMES = Renames(  # (llama.cpp, transformers)
    ("^v.patch_embd", "patch_embed.proj"),
    ("^v.position_embd", "pos_embed"),
    ("^v.post_ln", "merger.norm"),
    ("^mm.0", "merger.linear_fc1"),
    ("^mm.2", "merger.linear_fc2"),
    ("fc*", "linear_fc*"),
    *under("^v.blk.*", "blocks.*", (*_MMPROJ_BLOCK, ("ffn_up", "mlp.linear_fc1"), ("ffn_down", "mlp.linear_fc2"))),
)
_DEEPSTACK_BLOCKS = {27: [8, 16, 24], 24: [5, 11, 17]}  # by the vision tower's depth


def decoder_file(file: Location) -> Component | None:
    weights = _language_weights(file)
    if not (kind := _model_type(weights.shapes)):
        return _gemma4(file, weights)
    metadata = file.metadata()
    architecture = metadata.get("general.architecture")
    if _GGUF_EMBEDDING in file.weights() and _ARCHITECTURES.get(str(architecture), architecture) not in (kind, None):
        return None  # such as Qwen3, whose tensors are Qwen3-VL's
    config = _language_config(kind, weights.shapes, int(metadata.get(f"{architecture}.attention.head_count", 0)))
    if kind == "qwen3_vl_text":  # MiniMax-H3's file ends with the last layer that it reads
        weights = Weights.of({"norm.weight": torch.ones(config["hidden_size"])}).overlaid(weights)
    if kind != "qwen3_vl_text" or not (vision := _vision_tower(file, config["hidden_size"])):
        return Component(config | {"architectures": [DECODER_CLASSES[kind]]}, weights)
    whole: dict[str, Any] = {"model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"]}
    whole |= {"text_config": config, "vision_config": vision.config, "tie_word_embeddings": True}  # so it has no head
    language = weights.renamed("model.language_model.".__add__)
    return Component(whole, language.overlaid(vision.weights.renamed("model.visual.".__add__)))


def packed_tokenizer(file: Location) -> Location | None:
    """Unpacks the tokenizer that ComfyUI's Gemma 4 holds as tensors of bytes, into Hugging Face's folder of assets."""
    from huggingface_hub import cached_assets_path

    stored = replace(file, component=None).weights()
    if not all(name in stored for name in _TOKENIZER) or any(stored[name].dtype != torch.uint8 for name in _TOKENIZER):
        return None
    contents = {name: stored[tensor].numpy().tobytes() for tensor, name in _TOKENIZER.items()}
    folder = cached_assets_path("reeltrain", "tokenizers", xxhash.xxh3_128_hexdigest(b"".join(contents.values())))
    for name in (name for name in contents if not (folder / name).is_file()):
        with atomic_file(folder / name) as unfinished:
            unfinished.write_bytes(contents[name])
    return Location(folder)


def _gemma4(file: Location, weights: Weights) -> Component | None:
    """Gemma 4's layers differ from each other, so it loads only with the config that Lightricks puts in the header."""
    config = header_json(file, "gemma_config") if _EMBEDDING in weights else {}
    if config.get("model_type") != "gemma4_unified":
        return None
    config |= {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "vision_config": None, "audio_config": None}
    return Component(config | {"tie_word_embeddings": True}, weights.renamed("model.language_model.".__add__))


def _language_weights(file: Location) -> Weights:
    """Returns the embedding, the layers and the final norm, under whatever prefix the file has them."""
    stored = file.weights()
    if _GGUF_EMBEDDING not in stored:
        prefix = _prefix_of(stored, _EMBEDDING)
        weights = Weights({}, {}) if prefix is None else file_weights(file, prefix)
    elif "blk.0.post_ffw_norm.weight" in stored:
        gemma = stored.renamed(_GGUF_NAMES).renamed(Renames(("ffn_norm", "pre_feedforward_layernorm")))
        # Gemma's norms add 1 to their weights, which llama.cpp does beforehand.
        norms = {name: shape for name, shape in gemma.shapes.items() if name.endswith("norm.weight")}
        weights = gemma.overlaid(Weights({name: partial(lambda name: gemma[name] - 1, name) for name in norms}, norms))
    else:
        weights = stored.renamed(_GGUF_NAMES).renamed(Renames(("ffn_norm", "post_attention_layernorm")))
    return weights.renamed(lambda name: name if name.startswith((_EMBEDDING, "layers.", "norm.")) else None)


def _prefix_of(names: Mapping[str, Any], ending: str) -> str | None:
    return min((name.removesuffix(ending) for name in names if name.endswith(ending)), key=len, default=None)


def _model_type(shapes: Shapes) -> str | None:
    def has(*names: str) -> bool:
        return all(_FIRST + name in shapes for name in names)

    if _EMBEDDING not in shapes or not has("self_attn.q_proj.weight", "self_attn.k_proj.weight", "mlp.up_proj.weight"):
        return None
    if has("pre_feedforward_layernorm.weight"):  # Gemma 2 has no norm of queries, and Gemma 4 scales each layer
        is_later = has("layer_scalar") or has("layer_output_scale.weight")
        return "gemma3_text" if has("self_attn.q_norm.weight") and not is_later else None
    if has("self_attn.q_norm.weight"):
        return "qwen3_vl_text"
    return "qwen2_5_vl_text" if has("self_attn.q_proj.bias") else None


def _language_config(kind: str, shapes: Shapes, heads: int) -> dict[str, Any]:
    """`heads` is 0 where the file does not say."""
    layers = ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj")
    queries, keys, ffn_width = (shapes[f"{_FIRST}{layer}.weight"][0] for layer in layers)
    likely = queries // heads if heads else math.gcd(queries, keys, _QWEN_HEAD_WIDTH)
    head_width = shapes.get(f"{_FIRST}self_attn.q_norm.weight", (likely,))[0]
    config = {
        "model_type": kind,
        "vocab_size": shapes[_EMBEDDING][0],
        "hidden_size": shapes[_EMBEDDING][1],
        "intermediate_size": ffn_width,
        "num_hidden_layers": sum(name.endswith("q_proj.weight") for name in shapes),
        "num_attention_heads": queries // head_width,
        "num_key_value_heads": keys // head_width,
        "rms_norm_eps": 1e-6,
    }
    if kind == "gemma3_text":
        rotary = {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }
        own = {"query_pre_attn_scalar": head_width, "sliding_window": 1024, "rope_parameters": rotary}
        return config | own | {"head_dim": head_width}
    is_qwen3, pairs = kind == "qwen3_vl_text", head_width // 2
    side = pairs * (20 if is_qwen3 else 24) // 64  # of the rotary pairs, those for an image's rows, and for its columns
    rope = {"rope_type": "default", "mrope_section": [pairs - 2 * side, side, side], "rope_theta": 1e6}
    if is_qwen3:
        config["head_dim"], rope = head_width, rope | {"mrope_interleaved": True, "rope_theta": 5e6}
    return config | {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": None}


def _vision_tower(file: Location, width: int) -> Component | None:
    """Returns Qwen3-VL's vision tower: from the file, or from the `mmproj` file that llama.cpp writes beside it."""
    if (prefix := _prefix_of(file.weights(), "deepstack_merger_list.0.norm.weight")) is not None:
        return _described(file_weights(file, prefix))
    beside = (path for path in sorted(file.path.parent.glob("*.gguf")) if "mmproj" in path.name.lower())
    for stored in (Location(path).weights() for path in beside):
        blocks = sorted({int(name.split(".")[2]) for name in stored if name.startswith("v.deepstack.")})
        if blocks and stored.shapes.get("mm.2.weight", (0,))[0] == width:
            return _described(_from_mmproj(stored, blocks), blocks)
    return None


def _from_mmproj(stored: Weights, blocks: list[int]) -> Weights:
    """llama.cpp numbers the deepstack mergers by their `blocks`, and splits the patch embedding into its two frames."""
    mergers = ((f"^v.deepstack.{block}", f"deepstack_merger_list.{index}") for index, block in enumerate(blocks))
    named, frames = stored.renamed(_MMPROJ_NAMES).renamed(Renames(*mergers)), (_PATCHES, f"{_PATCHES}.1")
    outputs, inputs, *patch = named.shapes[_PATCHES]
    joined = {_PATCHES: lambda: torch.stack([named[frame] for frame in frames], dim=2)}
    others = named.renamed(lambda name: None if name in frames else name)
    return others.overlaid(Weights(joined, {_PATCHES: (outputs, inputs, len(frames), *patch)}))


def _described(weights: Weights, deepstack_blocks: list[int] | None = None) -> Component:
    shapes = weights.shapes
    depth, mergers = (
        sum(bool(re.fullmatch(rf"{layers}\.\d+\.(mlp\.)?linear_fc1\.weight", name)) for name in shapes)
        for layers in ("blocks", "deepstack_merger_list")
    )
    width = shapes[_PATCHES][0]
    config = {
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": shapes["blocks.0.mlp.linear_fc1.weight"][0],
        "num_heads": min(16, width // 4),
        "out_hidden_size": shapes["merger.linear_fc2.weight"][0],
        "num_position_embeddings": shapes["pos_embed.weight"][0],
        "patch_size": shapes[_PATCHES][-1],
        "deepstack_visual_indexes": deepstack_blocks or _DEEPSTACK_BLOCKS.get(depth, list(range(mergers))),
    }
    return Component(config, weights)
