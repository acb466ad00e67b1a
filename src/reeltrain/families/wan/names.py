"""Wan's layer names in diffusers, and in the original release, ComfyUI and DiffSynth."""

import re

# (diffusers, original), for the start of a name outside the blocks...
_OUTER = (
    ("condition_embedder.time_embedder.linear_1", "time_embedding.0"),
    ("condition_embedder.time_embedder.linear_2", "time_embedding.2"),
    ("condition_embedder.text_embedder.linear_1", "text_embedding.0"),
    ("condition_embedder.text_embedder.linear_2", "text_embedding.2"),
    ("condition_embedder.time_proj", "time_projection.1"),
    ("condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
    ("condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
    ("condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
    ("condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
    ("condition_embedder.image_embedder.pos_embed", "img_emb.emb_pos"),
    ("proj_out", "head.head"),
    ("scale_shift_table", "head.modulation"),
)
_ATTENTION = (
    ("to_q", "q"),
    ("to_k", "k"),
    ("to_v", "v"),
    ("to_out.0", "o"),
    ("norm_q", "norm_q"),
    ("norm_k", "norm_k"),
    ("add_k_proj", "k_img"),
    ("add_v_proj", "v_img"),
    ("norm_added_k", "norm_k_img"),
)
# ...and for what follows "blocks.N.".
_INNER = (
    *((f"attn1.{ours}", f"self_attn.{theirs}") for ours, theirs in _ATTENTION),
    *((f"attn2.{ours}", f"cross_attn.{theirs}") for ours, theirs in _ATTENTION),
    ("ffn.net.0.proj", "ffn.0"),
    ("ffn.net.2", "ffn.2"),
    ("norm2", "norm3"),
    ("scale_shift_table", "modulation"),
)
_BLOCK = re.compile(r"blocks\.\d+\.")


def to_original(name: str) -> str:
    return _translate(name, 0, 1)


def from_original(name: str) -> str:
    return _translate(name, 1, 0)


def _translate(name: str, source: int, target: int) -> str:
    block = _BLOCK.match(name)
    prefix, table = (block[0], _INNER) if block else ("", _OUTER)
    rest = name.removeprefix(prefix)
    for pair in table:
        if f"{rest}.".startswith(f"{pair[source]}."):
            return prefix + pair[target] + rest.removeprefix(pair[source])
    return name
