"""The original's sizes. Its B size is left out: that projects text to one width and attends to another."""

from typing import Any

_UNSCALED = {f"interpolation_scale_{axis}": 1.0 for axis in "thw"}


def _size(layers: int, heads: int, head_size: int, *, rope: bool) -> dict[str, Any]:
    shape = {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": head_size}
    return {**shape, "use_rope": rope, **_UNSCALED}


SIZES = {
    "opensora-s": _size(28, 16, 96, rope=True),
    "opensora-l": _size(32, 24, 96, rope=True),
    "opensora-l-absolute": _size(40, 16, 128, rope=False),
}
