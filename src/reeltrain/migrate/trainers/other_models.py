"""The models beside Wan that the creators' trainers take, told by their names."""

import re

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft

_HUNYUAN_15 = r"(hunyuan.?video|(?<![a-z])hv).?1.?5"
_UNLOADABLE = {
    r"hunyuan.?video|^hv": "HunyuanVideo",
    r"fpack|framepack": "FramePack",
    r"kandinsky": "Kandinsky",
    r"longcat": "LongCat-Video",
    r"cosmos": "Cosmos",
    r"flux|flex|chroma|qwen|z.?image|^sd|lumina|hidream|omnigen|auraflow|pixart|hunyuan.?image": "an image model",
}
# These load, but no table here has their keys.
_RECIPES = {
    r"ltx.?2": ("LTX-2", "recipes/ltx-2.yaml"),
    r"minimax|^h3": ("MiniMax-H3", "recipes/minimax-h3.yaml"),
    _HUNYUAN_15: ("HunyuanVideo 1.5", "recipes/hunyuan-video-1.5.yaml"),
}
HUNYUAN_ENCODERS = (
    "HunyuanVideo 1.5's VAE and encoders are read from folders in diffusers' layout, by default the released ones."
)


def is_hunyuan_15(name: str) -> bool:
    return bool(re.search(_HUNYUAN_15, name.lower()))


def unloadable(name: str) -> str | None:
    found = (model for mark, model in _UNLOADABLE.items() if re.search(mark, name.lower()))
    return None if is_hunyuan_15(name) else next(found, None)


def _with_recipe(name: str) -> tuple[str, str] | None:
    return next((entry for mark, entry in _RECIPES.items() if re.search(mark, name.lower())), None)


def is_known(name: str) -> bool:
    return bool(_with_recipe(name) or unloadable(name))


def other_model(sign: str, name: str, converted: str) -> ReeltrainError:
    if found := _with_recipe(name):
        return ReeltrainError(
            f"this trains {found[0]}, going by {sign}. reeltrain trains it too, but these keys are not carried over. "
            f"Start from {found[1]}, and set data.path."
        )
    what = f"{model}, which reeltrain does not load" if (model := unloadable(name)) else "another model"
    return ReeltrainError(f"this trains {what}, going by {sign}. Only setups for {converted} are converted.")


def put_hunyuan_15(draft: Draft, file: str | None, task: str) -> None:
    """Nothing in its weights tells the task, and Tencent's own files have it only in their folder's name."""
    draft.put("model.name", file)
    draft.put("model.config.task_type", task)
