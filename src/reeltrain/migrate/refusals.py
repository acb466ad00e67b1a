"""Recognises, by name, the kinds of training and the models that cannot be converted."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reeltrain.core.errors import ReeltrainError


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])", re.IGNORECASE)


class _Kind(NamedTuple):
    what: str
    in_script: re.Pattern[str]
    """Matches the .py file's name, or the value of `--task` or `--train_mode`."""
    in_flags: re.Pattern[str]
    """Matches a flag that the ordinary trainer lacks."""
    advice: str = ""


CONTROL = "training with a further input (control, VACE, camera, pose or audio)"
_CONTROL_RECIPES = " For Wan VACE or Fun control, start from recipes/wan-vace.yaml or recipes/wan-fun-control.yaml."
_BY_HAND = " For that job, write a recipe with method.kind="
_KINDS = (
    _Kind(
        "training of a VAE",
        _words("train_((causal|wf)?(vq)?v?ae|taehv|videogpt)"),
        _words("disc_start|disc_cls|perceptual_weight|kl_weight"),
    ),
    _Kind("training on preferences", _words("dpo"), _words("dpo"), f"{_BY_HAND}dpo."),
    _Kind("training against a reward", _words("reward|grpo|rlhf"), _words("reward|grpo|backprop"), f"{_BY_HAND}nft."),
    _Kind(
        "distillation",
        _words(r"distill\w*|lcm|dmd2?|ode|dfd|pdd|forcing|consistency"),
        _words(r"distill\w*|teacher|critic|dmd2?|ode|dfd|frame_per_block|denoising_step_indices_list"),
        f"{_BY_HAND}dmd, which needs prompts and a flow model.",
    ),
    _Kind(
        CONTROL,
        _words("control(net)?|vace|camera|s2v|avatar|videoip|train_animate"),
        _words("control(net)?|vace|audio|motion_bucket_id|input_contains"),
        _CONTROL_RECIPES,
    ),
)
_ONLY = "Only plain fine-tuning is converted, in full or by LoRA, and VideoX-Fun's DMD for plain Wan"


def other_training(script: str, unknown: Iterable[str], modes: Mapping[str, str], converted: str = "") -> str | None:
    """Returns why the command is refused, or None. `converted` matches words that may stand in the script's name."""
    for kind in _KINDS:
        signs = [
            *(f"{flag} {value}" for flag, value in modes.items() if kind.in_script.search(value)),
            *([script] if kind.in_script.search(re.sub(converted, "", script)) else []),
            *filter(kind.in_flags.search, unknown),
        ]
        if signs:
            return refusal(", ".join(signs[:3]), kind.what)
    return None


def refusal(sign: str, what: str) -> str:
    advice = "".join(kind.advice for kind in _KINDS if kind.what == what)
    return f"this is {what}, going by {sign}. {_ONLY}. If it is one of those, rename or remove what misleads.{advice}"


_CONVERTED_MODEL = _words("wan|easyanimate")
_CONTROL_MODEL = re.compile(
    r"(wan|easyanimate).*[-_](control|vace|animate|s2v|dancer)|vace[-_]wan|wantodance|video-as-prompt"
)
_OTHER_MODEL = _words(
    r"cogvideox|hunyuan\w*|ltx|longcat|mochi|minimax|mova|flux|qwen-image|z-image|stable-diffusion|sdxl|kolors"
)


def _model_part(name: str) -> str:
    *_, folder, last = ["", *re.split(r"[/\\]+", name.lower().rstrip("/\\"))]
    # A file or a subfolder, such as `dit`, is often named by its folder alone.
    return last if _CONVERTED_MODEL.search(last) else f"{folder}/{last}"


def wan_control(name: str) -> str | None:
    """Returns `vace` or `control` if the name is that of a supported Wan control model."""
    found = re.search(r"wan.*?[-_](vace|control)(?!.*camera)|(vace)[-_]wan", _model_part(name))
    return found[1] or found[2] if found else None


def require_plain_model(name: str) -> None:
    """Refuses control models and other families by name, since the files may be absent."""
    telling = _model_part(name)
    if _CONTROL_MODEL.search(telling):
        raise ReeltrainError(
            f"{name} is a model for {CONTROL}, going by its name. {_ONLY}. Name a plain model."
            + _CONTROL_RECIPES * bool(wan_control(name))
        )
    if _OTHER_MODEL.search(telling) and not _CONVERTED_MODEL.search(telling):
        raise ReeltrainError(
            f"{name} is another family's model, going by its name, and this trainer's scripts are converted only for "
            "Wan or EasyAnimate. Write a recipe by hand, if reeltrain loads the model."
        )


_HUNYUAN_15 = r"(hunyuan.?video|(?<![a-z])hv).?1.?5"
_UNLOADABLE = {
    r"hunyuan.?video|^hv": "HunyuanVideo",
    r"fpack|framepack": "FramePack",
    r"longcat": "LongCat-Video",
    r"cosmos": "Cosmos",
    r"flux|flex|chroma|qwen|z.?image|^sd|lumina|hidream|omnigen|auraflow|pixart|hunyuan.?image": "an image model",
}
# reeltrain trains these, but not every trainer's keys for them are converted.
_RECIPES = {
    r"ltx.?2": ("LTX-2", "recipes/ltx-2.yaml"),
    r"minimax|^h3": ("MiniMax-H3", "recipes/minimax-h3.yaml"),
    _HUNYUAN_15: ("HunyuanVideo 1.5", "recipes/hunyuan-video-1.5.yaml"),
    r"kandinsky": ("Kandinsky 5", "recipes/kandinsky-5.yaml"),
}


def is_hunyuan_15(name: str) -> bool:
    return bool(re.search(_HUNYUAN_15, name.lower()))


def unloadable(name: str) -> str | None:
    found = (model for mark, model in _UNLOADABLE.items() if re.search(mark, name.lower()))
    return None if is_hunyuan_15(name) else next(found, None)


def _with_recipe(name: str) -> tuple[str, str] | None:
    return next((entry for mark, entry in _RECIPES.items() if re.search(mark, name.lower())), None)


def is_known_model(name: str) -> bool:
    return bool(_with_recipe(name) or unloadable(name))


def other_model(sign: str, name: str, converted: str) -> ReeltrainError:
    if found := _with_recipe(name):
        return ReeltrainError(
            f"this trains {found[0]}, going by {sign}. reeltrain trains it too, but these keys are not carried over. "
            f"Start from {found[1]}, and set data.path."
        )
    what = f"{model}, which reeltrain does not load" if (model := unloadable(name)) else "another model"
    return ReeltrainError(f"this trains {what}, going by {sign}. Only setups for {converted} are converted.")
