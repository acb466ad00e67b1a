"""CLIP's text tower and SigLIP's vision tower from ComfyUI's single files, which have transformers' names."""

import math
from typing import Any

from reeltrain.encoders.pretrained import file_weights
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.reading import Weights

_POSITIONS, _FEED_FORWARD = "embeddings.position_embedding.weight", "encoder.layers.0.mlp.fc1.weight"
_CLIP_HEAD_WIDTH, _CLIP_L_WIDTH = 64, 768
_SIGLIP_HEADS = 16


def clip_text_file(file: Location) -> Component | None:
    weights = _tower(file_weights(file, "text_encoders.clip_l.transformer."), "text_model.")
    tokens = weights.shapes.get("embeddings.token_embedding.weight")
    if not (tokens and (config := _sizes(weights))):
        return None
    config |= {
        "model_type": "clip_text_model",
        "architectures": ["CLIPTextModel"],
        "vocab_size": tokens[0],
        "max_position_embeddings": weights.shapes[_POSITIONS][0],
        "num_attention_heads": max(tokens[1] // _CLIP_HEAD_WIDTH, 1),
        "hidden_act": "gelu" if tokens[1] > _CLIP_L_WIDTH else "quick_gelu",
        "bos_token_id": 0,
        "eos_token_id": 2,  # as in OpenAI's config: it makes transformers pool at the highest token, which is the end
    }
    return Component(config, weights.renamed("text_model.".__add__))


def siglip_file(file: Location) -> Component | None:
    weights = _tower(file_weights(file), "vision_model.")
    patches = weights.shapes.get("embeddings.patch_embedding.weight", ())
    if len(patches) != 4 or "embeddings.class_embedding" in weights or not (config := _sizes(weights)):
        return None
    side = math.isqrt(weights.shapes[_POSITIONS][0]) * patches[-1]
    config |= {
        "model_type": "siglip_vision_model",
        "architectures": ["SiglipVisionModel"],
        "num_attention_heads": math.gcd(patches[0], _SIGLIP_HEADS),
        "patch_size": patches[-1],
        "image_size": 384 if side == 378 else side,  # 27 patches of 14 leave a margin
        "vision_use_head": "head.probe" in weights,
    }
    return Component(config, weights.renamed("vision_model.".__add__))


def _tower(weights: Weights, prefix: str) -> Weights:
    return weights.inside(prefix).renamed(lambda name: None if name.endswith("position_ids") else name)


def _sizes(tower: Weights) -> dict[str, Any]:
    if _POSITIONS not in tower or _FEED_FORWARD not in tower:
        return {}
    ffn_width, width = tower.shapes[_FEED_FORWARD]
    layers = sum(name.startswith("encoder.") and name.endswith("fc1.weight") for name in tower)
    return {"hidden_size": width, "intermediate_size": ffn_width, "num_hidden_layers": layers}
