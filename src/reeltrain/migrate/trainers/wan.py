"""Wan rules for musubi-tuner, diffusion-pipe and ai-toolkit: files, experts and time ranges."""

import math
import re

from reeltrain.core.errors import ReeltrainError
from reeltrain.migrate.flags import Draft

_EXPERT = re.compile(r"(high|low)(?=[_-]?noise)", re.IGNORECASE)
_EXPERT_WORD = re.compile(r"(?<![a-z])(high|low)(?![a-z])", re.IGNORECASE)
_SHARD = re.compile(r"/diffusion_pytorch_model[^/]*$")
_IN_A_RELEASE = re.compile(r"/(high|low)_noise_model/?$")
_I2V = re.compile(r"(?<!t)i2v|flf2v|(?<![a-z])inp(?![a-z])", re.IGNORECASE)


def has_two_experts(*names: str | None) -> bool:
    lasts = " ".join(name.rstrip("/").rpartition("/")[2].lower() for name in names if name)
    return bool(re.search(r"a14b|wan.?2.?2(?!\d)", lasts)) and not re.search(r"(?<![\d.])5b|ti2v", lasts)


def takes_images(*names: str | None) -> bool:
    """Whether the last two parts of any path name an image-to-video model."""
    return any(_I2V.search("/".join(name.rstrip("/").split("/")[-2:])) for name in names if name)


def boundary(is_i2v: bool) -> float:
    return 0.9 if is_i2v else 0.875


def model_of(file: str) -> str:
    """Returns a shard's folder, or else the file itself."""
    return _SHARD.sub("", file)


def named_expert(path: str, *, loosely: bool = False) -> str | None:
    """Returns `high` or `low` from a name with `high_noise`, or, `loosely`, a bare `HIGH`."""
    last = path.rstrip("/").rpartition("/")[2]
    found = _EXPERT.search(last) or (_EXPERT_WORD.search(last) if loosely else None)
    return found[1].lower() if found else None


def expert_by_times(times: tuple[float, float], is_i2v: bool) -> str:
    return "high" if sum(times) / 2 > boundary(is_i2v) else "low"


def _released(is_i2v: bool) -> str:
    return f"Wan-AI/Wan2.2-{'I2V' if is_i2v else 'T2V'}-A14B-Diffusers"


def put_expert_file(draft: Draft, file: str, expert: str, is_i2v: bool) -> None:
    draft.put("model.expert", expert)
    if named_expert(file):
        draft.put("model.name", _IN_A_RELEASE.sub("", file))
    else:
        draft.keys |= {"model.name": _released(is_i2v), "model.transformer": file}
        draft.note(f"{file} is taken as the {expert}-noise expert. Samples take the other from {_released(is_i2v)}.")


def put_expert_files(draft: Draft, low: str, high: str, is_i2v: bool) -> None:
    if named_expert(low, loosely=True) == "high" or named_expert(high, loosely=True) == "low":
        raise ReeltrainError(
            f"{low} is given for low noise and {high} for high noise, against their names. Correct them."
        )
    (folder, _, own), (other_folder, _, other) = (path.rstrip("/").rpartition("/") for path in (low, high))
    is_pair = folder == other_folder and named_expert(low) and _EXPERT.sub("", own) == _EXPERT.sub("", other)
    draft.keys |= {"model.name": _IN_A_RELEASE.sub("", high) if is_pair else _released(is_i2v), "model.expert": "both"}
    if not is_pair:
        draft.note(
            f"{low} and {high} are left out, and {_released(is_i2v)} is trained. To train them, put them in one folder "
            "under names that differ only in low_noise and high_noise, and give either as model.name."
        )


def put_times(draft: Draft, times: tuple[float, float], words: str, is_i2v: bool) -> None:
    """Sets the time range, given by the flags `words`. Call it after `model.expert` is set."""
    expert, edge, (low, high) = draft.keys.get("model.expert"), boundary(is_i2v), times
    if not 0 <= low < high <= 1:
        raise ReeltrainError(f"{words} leave no times to train on. Give a minimum below the maximum, both in range.")
    if expert == "both":
        if times != (0, 1):
            draft.note(f"{words} are left out. With model.expert=both, each trains on the times that it serves.")
        return
    served = (edge, 1.0) if expert == "high" else (0.0, edge) if expert else (0.0, 1.0)
    kept = max(low, served[0]), min(high, served[1])
    asked = f"times {low:.4g} to {high:.4g}, and the {expert}-noise expert serves {served[0]:g} to {served[1]:g}"
    if kept[0] >= kept[1]:
        raise ReeltrainError(f"{words} give the {asked}. Correct them, or name the other expert's weights.")
    if kept != times:
        draft.note(f"The original trained on the {asked}. It is trained on {kept[0]:.4g} to {kept[1]:.4g}.")
    draft.put("objective.time_range", None if kept == served else [round(time, 6) for time in kept])


def put_density(draft: Draft, logit_std: float | None, shift: float = 1.0) -> None:
    """Sets a logit-normal time density, or a uniform one if `logit_std` is None."""
    draft.put("objective.time_density", "uniform" if logit_std is None else "logit_normal")
    draft.put("objective.logit_std", logit_std)
    draft.put("objective.shift", shift)


def flux_shift(draft: Draft, is_hunyuan: bool) -> float:
    """Returns FLUX's shift at the datasets' size: its log is 0.5 at 256 tokens a frame, and 1.15 at 4,096."""
    tokens = draft.found.get("area", 480 * 832) / (32 if is_hunyuan else 16) ** 2
    shift = round(math.exp(0.5 + 0.65 * min(tokens - 256, 1 << 16) / (4096 - 256)), 3)
    draft.note(f"flux_shift followed each clip's size. objective.shift is {shift}, its value at the size of `data`.")
    return shift


def put_first_frame(draft: Draft, last: bool = False) -> None:
    """Turns on image to video explicitly, so that a text-to-video model is refused. Call after the datasets."""
    draft.put("conditioning.first_frame.last", float(last))
    if not draft.found.get("has_videos", True):
        draft.note("The datasets hold only stills, and a still is trained without a first frame.")
