"""The goals, the tasks and the released models that a new recipe can start from. Any other can be typed in."""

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
    has_short_clips: bool = False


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
    Model("text", "Latte-1", "maxin-cn/Latte-1", has_short_clips=True),
    Model("text", "Tiny, to try on a CPU", "tiny", has_short_clips=True),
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


class Goal(NamedTuple):
    title: str
    note: str
    keys: dict[str, Any]
    prompts: tuple[str, ...] = ()
    """Samples that are unlike any likely footage, so they show whether the trigger word alone calls it up."""
    suffix: str = ""
    """For the run's name."""


_SHORT = {"data.frames": "49"}
GOALS = {
    "character": Goal(
        "Character",
        "A person, an animal or an object. From 15 to 40 shots or photos.",
        _SHORT,
        ("[trigger] walks through a meadow. Medium shot.", "[trigger] drives a bus at night. Close-up."),
    ),
    "style": Goal(
        "Style",
        "A look, whatever the subject. From 30 to 100 shots.",
        _SHORT,
        ("[trigger], a woman walks a dog along a harbour.", "[trigger], a train crosses a bridge in a storm."),
    ),
    "motion": Goal(
        "Motion",
        "A movement or a camera move. From 10 to 30 videos that show all of it.",
        {},
        ("A man in a kitchen does [trigger].", "A robot on a beach does [trigger]."),
    ),
    "speed-up": Goal(
        "Speed-up",
        "Videos in four steps, without CFG. It needs only captions.",
        {"method.kind": "dmd", "method.steps": "4"},
        suffix="-4-steps",
    ),
    "preference": Goal(
        "Your taste", "More like the samples that you picked, by DPO.", {"method.kind": "dpo"}, suffix="-dpo"
    ),
}


def keys_to_teach(goal: str, task: str, name: str, trigger: str) -> dict[str, Any]:
    """Returns a goal's keys for the model `name`. A look needs no long clips, and short ones train faster."""
    keys = dict(GOALS[goal].keys)
    if any(model.has_short_clips for model in MODELS if model.name == name):
        keys.pop("data.frames", None)
    if trigger and task == "text" and GOALS[goal].prompts:
        keys["validation.prompts"] = list(GOALS[goal].prompts)
    return keys
