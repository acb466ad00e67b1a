"""Built-in sizes of the Wan network, for training from nothing."""

from typing import Any, NamedTuple

RELEASED = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


class Size(NamedTuple):
    layers: int
    heads: int
    head_size: int
    lr: float
    vae: str = RELEASED
    text_encoder: str = "google/flan-t5-base"
    text_length: int = 128

    def config(self) -> dict[str, Any]:
        return {
            "num_layers": self.layers,
            "num_attention_heads": self.heads,
            "attention_head_dim": self.head_size,
            "ffn_dim": 4 * self.heads * self.head_size,
            "freq_dim": min(self.head_size * self.heads // 4, 256),
        }


SIZES = {
    "tiny": Size(2, 4, 32, 1.5e-3, vae="pixels", text_encoder="words", text_length=64),
    "small": Size(12, 6, 64, 5e-4),
    "base": Size(12, 12, 64, 3e-4),
    "large": Size(24, 16, 64, 2e-4),
}
