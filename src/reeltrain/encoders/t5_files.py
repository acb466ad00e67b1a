"""T5, umT5 and ByT5 encoders from a single file: Wan's original, ComfyUI's, or a GGUF file."""

from reeltrain.encoders.pretrained import file_weights
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames, under

_EMBEDDING, _TIED_EMBEDDING = "shared.weight", "encoder.embed_tokens.weight"
_POSITIONS, _QUERY = "layer.0.SelfAttention.relative_attention_bias", "layer.0.SelfAttention.q"
_FEED_FORWARD = "layer.1.DenseReluDense"
_UMT5_BLOCK = (
    ("norm1", "layer.0.layer_norm"),
    *under("attn", "layer.0.SelfAttention", [(part, part) for part in "qkvo"]),
    ("pos_embedding.embedding", _POSITIONS),
    ("norm2", "layer.1.layer_norm"),
    *under("ffn", _FEED_FORWARD, [("gate.0", "wi_0"), ("fc1", "wi_1"), ("fc2", "wo")]),
)
_UMT5_NAMES = Renames(  # (original, transformers)
    ("^token_embedding.weight", _EMBEDDING),
    (f"^{_TIED_EMBEDDING}", _EMBEDDING),
    ("^norm.weight", "encoder.final_layer_norm.weight"),
    *under("^blocks.*", "encoder.block.*", _UMT5_BLOCK),
)
_GGUF_BLOCK = (
    ("attn_norm", "layer.0.layer_norm"),
    *((f"attn_{part}", f"layer.0.SelfAttention.{part}") for part in "qkvo"),
    ("attn_rel_b", _POSITIONS),
    ("ffn_norm", "layer.1.layer_norm"),
    *((f"ffn_{old}", f"{_FEED_FORWARD}.{new}") for old, new in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo"))),
)
_GGUF_NAMES = Renames(  # (llama.cpp, transformers)
    ("^token_embd.weight", _EMBEDDING),
    ("^enc.output_norm", "encoder.final_layer_norm"),
    *under("^enc.blk.*", "encoder.block.*", _GGUF_BLOCK),
)
_PREFIXES = ("text_encoders.umt5xxl.transformer.", "text_encoders.t5xxl.transformer.")


def t5_file(file: Location) -> Component | None:
    """Reads an encoder with gated feed-forward layers, as all of these have."""
    weights = file_weights(file, *_PREFIXES).renamed(_library_name)
    shapes, layers = weights.shapes, sum(name.endswith("SelfAttention.q.weight") for name in weights)
    needed = [_EMBEDDING, *(f"encoder.block.0.{part}.weight" for part in (_POSITIONS, _QUERY, f"{_FEED_FORWARD}.wi_1"))]
    if not all(name in shapes for name in needed):
        return None
    (vocabulary, width), (buckets, heads), (attention_width, _), (ffn_width, _) = (shapes[name] for name in needed)
    is_umt5 = f"encoder.block.{layers - 1}.{_POSITIONS}.weight" in shapes  # T5 has a position bias only in its first
    config = {
        "model_type": "umt5" if is_umt5 else "t5",
        "architectures": ["UMT5EncoderModel" if is_umt5 else "T5EncoderModel"],
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": attention_width // heads,
        "d_ff": ffn_width,
        "num_heads": heads,
        "num_layers": layers,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }
    return Component(config, weights)


def _library_name(name: str) -> str | None:
    """Returns None for tensors outside the encoder, such as the tokenizer that ComfyUI packs into the file."""
    name = _GGUF_NAMES(_UMT5_NAMES(name))
    return name if name == _EMBEDDING or name.startswith("encoder.") else None
