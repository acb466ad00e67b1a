"""The tasks and the released models that a new recipe can start from. Any other model can be typed in."""

from typing import Any, NamedTuple

TASKS = {
    "text": ("Text to video", "A character, a style or a motion, called up by a prompt"),
    "image": ("Image to video", "The same, starting from a given first frame"),
    "control": ("Control video", "Following depth, pose or edges. Each clip needs one of its own"),
    "inpaint": ("Inpainting", "Filling in a masked part of a video"),
}


class Model(NamedTuple):
    task: str
    title: str
    name: str
    keys: dict[str, Any] = {}  # noqa: RUF012


_BOTH = {"model.expert": "both"}
MODELS = (
    Model("text", "Wan 2.1 1.3B", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
    Model("text", "Wan 2.1 14B", "Wan-AI/Wan2.1-T2V-14B-Diffusers"),
    Model("text", "Wan 2.2 5B", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"),
    Model("text", "Wan 2.2 A14B, both experts", "Wan-AI/Wan2.2-T2V-A14B-Diffusers", _BOTH),
    Model("text", "HunyuanVideo 1.5", "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v"),
    Model("text", "LTX-2, with sound", "Lightricks/LTX-2"),
    Model("text", "MiniMax-H3, with sound", "MiniMaxAI/MiniMax-H3"),
    Model("text", "Kandinsky 5 Lite", "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers"),
    Model("text", "LTX-Video", "Lightricks/LTX-Video"),
    Model("text", "EasyAnimate V5.1", "alibaba-pai/EasyAnimateV5.1-7b-zh-diffusers"),
    Model("text", "Latte-1", "maxin-cn/Latte-1"),
    Model("text", "Tiny, to try on a CPU", "tiny"),
    Model("image", "Wan 2.1 14B", "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"),
    Model("image", "Wan 2.2 5B", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"),
    Model("image", "Wan 2.2 A14B, both experts", "Wan-AI/Wan2.2-I2V-A14B-Diffusers", _BOTH),
    Model("image", "HunyuanVideo 1.5", "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v"),
    Model("image", "LTX-2, with sound", "Lightricks/LTX-2"),
    Model("image", "MiniMax-H3, with sound", "MiniMaxAI/MiniMax-H3"),
    Model("control", "LTX-2, in context", "Lightricks/LTX-2"),
    Model("control", "Wan 2.1 VACE 1.3B", "Wan-AI/Wan2.1-VACE-1.3B-diffusers"),
    Model("control", "Wan 2.1 Fun control 1.3B", "alibaba-pai/Wan2.1-Fun-V1.1-1.3B-Control"),
    Model("inpaint", "EasyAnimate V5.1", "alibaba-pai/EasyAnimateV5.1-7b-zh-InP-diffusers", {"cache.latents": "false"}),
)
_CONDITIONS = {"image": "first_frame", "control": "control_video", "inpaint": "inpaint"}


def keys_for(task: str, name: str) -> dict[str, Any]:
    """Returns a new recipe's keys. They name the task's conditioning, so that a model without it is refused."""
    extra = next((model.keys for model in MODELS if (model.task, model.name) == (task, name)), {})
    return {"model.name": name} | extra | ({f"conditioning.{_CONDITIONS[task]}": "true"} if task in _CONDITIONS else {})
