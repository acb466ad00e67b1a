"""What EasyAnimate's scripts mean for V1 to V4, whose network the YAML file of `--config_path` partly describes."""

import re
from pathlib import PurePosixPath
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.config import ModelConfig
from reeltrain.migrate.flags import Draft, ruled
from reeltrain.migrate.settings import read_small_text
from reeltrain.recipe.parsing import parse_yaml

_VERSION = re.compile(r"(?:(?<![a-z\d])|easyanimate)v([1-5])(?!\d)")
_RENAMED = {"sample_size": "data.resolution", "sample_stride": "data.stride", "sample_n_frames": "data.frames"}
FLAGS = [ruled(f"--{word}", int, None, key, f"V1's name for `--video_{word}`.") for word, key in _RENAMED.items()]


def recognise(draft: Draft) -> None:
    """Leaves the model's generation, and the YAML file's options for its transformer, in `draft.found`."""
    if re.match(r"train_t2i(?!v)", script := PurePosixPath(draft.origin.script).name):
        raise ReeltrainError(f"{script} trains PixArt as an image model. Only the scripts for videos are converted.")
    for word in filter(draft.has, _RENAMED):
        draft.settings[f"video_{word}"] = draft[word]
    named = draft["config_path"] or ""
    file = draft.origin.find(named) if named else None
    tree = parse_yaml(read_small_text(file), str(file)) if file else {}
    options = (tree.get("transformer_additional_kwargs") or {}) if isinstance(tree, dict) else None
    if not isinstance(options, dict):
        raise ReeltrainError(f"{file} is not one of EasyAnimate's YAML files. Correct --config_path.")
    names = " ".join(PurePosixPath(name or "").name for name in (named, draft["pretrained_model_name_or_path"])).lower()
    told = _VERSION.search(names)
    version = int(told[1]) if told else 1 if "pixart" in names else 5
    if options:  # 3 stands for all of V1 to V3, which no rule tells apart
        version = {"": 5, "basic": 4}.get(str(options.get("basic_block_type", "")), 3)
    draft.found |= {"version": version, "options": options}


def is_older(draft: Draft) -> bool:
    return draft.found.get("version", 5) < 5


def has_sigma_loss(draft: Draft) -> bool:
    return draft.found["version"] < 4


def put_model(draft: Draft) -> None:
    if not is_older(draft):
        return
    options = draft.found["options"]
    draft.keys |= {f"model.config.{key}": value for key, value in _typed(options).items()}
    if draft["config_path"] and not options:
        draft.note(f"{draft['config_path']} is not found or sets no network, so the model's own config.json decides.")
    if not draft.keys["conditioning.inpaint"]:
        draft.put("conditioning.clip_image", False)
    if not (draft.has("tokenizer_max_length") and has_sigma_loss(draft)):
        del draft.keys["model.text_length"]
        draft.note("Captions have the lengths of the release: 120 tokens, or for V4 77 and 256, with special tokens.")
    if "pixart" in draft.keys.get("model.name", "").lower() and "model.transformer" not in draft.keys:
        draft.put("model.partial", True)
        draft.note("No --transformer_path names a motion file, so the motion modules start fresh, as in the original.")
    if options.get("transformer_type") == "HunyuanTransformer3DModel":
        draft.note(
            "V4 runs as its release code does. To go on from weights that the later trainer made, which left out "
            "rotary positions in the first block, set model.config.rotate_first_block=false."
        )


def _typed(options: dict[str, Any]) -> dict[str, Any]:
    nested = {key: ModelConfig(config=value).config for key, value in options.items() if isinstance(value, dict)}
    return ModelConfig(config=options).config | nested
