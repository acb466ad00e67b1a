"""Converts another trainer's lists of datasets and of sample prompts."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.config import DatasetConfig
from reeltrain.migrate.flags import Draft

_MAX_ENTRIES = 1000
_DATASET_KEYS = [f"data.{key}" for key in DatasetConfig.model_fields]
# Used when datasets disagree, since they neither drop nor duplicate clips.
_FALLBACKS = {"data.window": "first", "data.short_clips": "shorten"}
_CAPTION_ENDINGS = ("txt", "caption", "json")


_PROMPT = "validation.prompts."
_NEVER = 1_000_000  # validation.every cannot be null


class Cut(NamedTuple):
    """A length and size at which a dataset's clips are trained."""

    frames: int
    size: tuple[int, int]
    """Height and width."""
    is_exact: bool = False
    """Whether clips are cropped to that size. Otherwise they keep their aspect, at its area."""
    enlarges: bool = True

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def resolution(self) -> int | list[int]:
        return list(self.size) if self.is_exact else math.isqrt(self.area - 1) + 1


def put_datasets(draft: Draft, datasets: Sequence[Draft]) -> None:
    """Makes `data` and `data.more`, with an entry for each `Cut` in each dataset's `found["cuts"]`."""
    entries = [(dataset, cut) for dataset in datasets for cut in dataset.found["cuts"]]
    if len(entries) > _MAX_ENTRIES:
        raise ReeltrainError(f"the datasets have over {_MAX_ENTRIES:,} lengths and sizes in all. Name fewer.")
    # The first entry's length bounds data.min_frames, and only its size can be a cap.
    entries.sort(key=lambda entry: (bool(entry[0].keys.get("data.prior")), -entry[1].frames, -entry[1].area))
    (first, main), *others = entries
    _put_shared(draft, datasets)
    is_capped = not (main.enlarges or main.is_exact)
    draft.keys |= _dataset_keys(first, "data.") | {"data.frames": main.frames}
    draft.keys |= {"data.max_pixels": main.area} if is_capped else {"data.resolution": main.resolution}
    more = []
    for dataset, cut in others:
        more.append(_dataset_keys(dataset, "") | {"frames": cut.frames})
        if not (is_capped and cut._replace(frames=main.frames) == main):
            more[-1]["resolution"] = cut.resolution
            if not (cut.enlarges or cut.is_exact):
                draft.note("An entry of data.more that has a resolution enlarges small clips; the original did not.")
    draft.put("data.more", more or None)
    draft.found |= {"area": main.area, "has_videos": main.frames > 1}
    if len(entries) > len(datasets):
        draft.note("A dataset is listed once for each of its lengths and sizes, so that an epoch holds them all.")
    if any(dataset.found.get("is_folder") for dataset in datasets):
        draft.note(
            "A folder is read with its subfolders, for both videos and stills, and a clip needs a caption or a trigger "
            "word. `reeltrain check RECIPE` lists what is taken."
        )


def _dataset_keys(dataset: Draft, prefix: str) -> dict[str, Any]:
    return {prefix + key.removeprefix("data."): dataset.keys[key] for key in _DATASET_KEYS if key in dataset.keys}


def _put_shared(draft: Draft, datasets: Sequence[Draft]) -> None:
    if least := [dataset.keys.pop("data.min_frames") for dataset in datasets if "data.min_frames" in dataset.keys]:
        draft.put("data.min_frames", min(least))
    for key in dict.fromkeys(key for dataset in datasets for key in dataset.keys if key not in _DATASET_KEYS):
        values = list(dict.fromkeys(dataset.keys[key] for dataset in datasets if key in dataset.keys))
        draft.keys[key] = values[0] if len(values) == 1 else _FALLBACKS.get(key, values[0])
        if len(values) > 1:
            listed = " and ".join(map(str, values)).lower()
            draft.note(f"{key} is one for all datasets, which ask for {listed}. It is {str(draft.keys[key]).lower()}.")
    if "data.fps" in draft.keys and draft.keys.pop("data.stride", None):
        draft.note(
            f"data.fps is one for all datasets, so those that kept every frame get {draft.keys['data.fps']} too."
        )
    if draft.keys.get("data.window") != "random":
        draft.keys.pop("cache.variants", None)


def put_folder(dataset: Draft, folder: str, caption_word: str) -> None:
    """Sets a folder of clips with caption files. Detection would take numbered stills for one video."""
    dataset.keys |= {"data.path": folder, "data.layout": "files"}
    dataset.found["is_folder"] = True
    if (ending := (dataset[caption_word] or "txt").rpartition(".")[2].lower()) not in _CAPTION_ENDINGS:
        dataset.note(f"Captions that end in .{ending} are not read. Rename those in {folder} to end in .txt.")


def options_after(line: str, words: Mapping[str, str]) -> dict[str, str]:
    """Parses a line such as `a cat --w 640`. `words` maps each option to its key."""
    prompt, *options = re.split(r"\s--(?=[A-Za-z])", line)
    pairs = (option.partition(" ") for option in options)
    return {"prompt": prompt.strip()} | {words.get(name.lower(), f"--{name}"): text.strip() for name, _, text in pairs}


def put_previews(draft: Draft, samples: Sequence[Draft]) -> None:
    """Sets the validation prompts and their shared settings. Call it after `conditioning` is set."""
    takes = ["image"] * any(
        key.startswith("conditioning.first_frame") and value is not False for key, value in draft.keys.items()
    )
    takes += ["last_image"] * bool(draft.keys.get("conditioning.first_frame.last"))
    needs = takes if "conditioning.first_frame.last" in draft.keys else []
    takes = takes + ["control"] * ("conditioning.control_video.dropout" in draft.keys)
    prompts = []
    for sample in samples:
        own = {key.removeprefix(_PROMPT): value for key, value in sample.keys.items() if key.startswith(_PROMPT)}
        if not own.keys() >= {*needs}:
            draft.note("Sample prompts without the images that this model needs are left out.")
            continue
        if unused := own.keys() - {"prompt", *takes}:
            draft.note("Images of sample prompts that this run does not train with are left out.")
        kept = {"prompt": ""} | {key: value for key, value in own.items() if key not in unused}
        prompts.append(kept if len(kept) > 1 else kept["prompt"])
    draft.put("validation.prompts", prompts)
    for key in dict.fromkeys(key for sample in samples for key in sample.keys if not key.startswith(_PROMPT)):
        values = [sample.keys[key] for sample in samples if key in sample.keys]
        draft.put(key, values[0])
        if len(set(values)) > 1:
            outcome = "and each next prompt gets one more" if key == "validation.seed" else "for all of them"
            draft.note(f"The sample prompts differ in {key}. It is the first one's, {outcome}.")
    if draft.keys.get("sampling.guidance") == 1 and draft.keys.pop("sampling.negative_prompt", None):
        draft.note("The negative prompt is left out, since it has no effect at guidance 1.")
    if needs and draft.keys.get("sampling.frames") == 1:
        del draft.keys["sampling.frames"]
        draft.note("Samples get the clips' length, since a sample of one frame would be the given image.")


def put_intervals(draft: Draft, steps: int | None, epochs: int | None) -> None:
    draft.put("validation.every", steps or _NEVER)
    draft.put("validation.every_epochs", epochs or None)
