"""Built-in sizes of the EasyAnimate network, for training from nothing."""

from typing import Any, NamedTuple

RELEASED = "alibaba-pai/EasyAnimateV5.1-7b-zh-diffusers"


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
            "time_embed_dim": min(self.heads * self.head_size, 512),
            "patch_size": 2,
        }


SIZES = {
    "easyanimate-tiny": Size(4, 4, 32, 2e-3, vae="pixels", text_encoder="words", text_length=32),
    "easyanimate-small": Size(12, 6, 64, 5e-4),
    "easyanimate-base": Size(12, 12, 64, 3e-4),
}
