"""Built-in sizes of the EasyAnimate network, for training from nothing."""

from typing import Any

from reeltrain.families.scratch import Size

RELEASED = "alibaba-pai/EasyAnimateV5.1-7b-zh-diffusers"
SIZES = {
    "easyanimate-tiny": Size(4, 4, 32, 2e-3, vae="pixels", text_encoder="words", text_length=32),
    "easyanimate-small": Size(12, 6, 64, 5e-4),
    "easyanimate-base": Size(12, 12, 64, 3e-4),
}


def size_config(size: Size) -> dict[str, Any]:
    return size.config() | {"time_embed_dim": min(size.width, 512), "patch_size": 2}
