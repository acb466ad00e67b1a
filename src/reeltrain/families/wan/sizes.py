"""Built-in sizes of the Wan network, for training from nothing."""

from typing import Any

from reeltrain.families.scratch import Size

RELEASED = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
SIZES = {
    "tiny": Size(2, 4, 32, 1.5e-3, vae="pixels", text_encoder="words", text_length=64),
    "small": Size(12, 6, 64, 5e-4),
    "base": Size(12, 12, 64, 3e-4),
    "large": Size(24, 16, 64, 2e-4),
}


def size_config(size: Size) -> dict[str, Any]:
    return size.config() | {"ffn_dim": 4 * size.width, "freq_dim": min(size.width // 4, 256)}
