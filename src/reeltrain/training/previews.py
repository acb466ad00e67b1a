"""A run's previews: what they show, and the settings and LoRAs that only they have."""

import os
from itertools import chain
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.core.geometry import Shape
from reeltrain.data.clips import Item
from reeltrain.data.dataset import Dataset
from reeltrain.families.denoiser import Denoiser
from reeltrain.families.family import Family
from reeltrain.families.loras import applies_to, place_loras
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Changes
from reeltrain.recipe.post_training import schedule_of
from reeltrain.recipe.prompt_data import sampling_fps
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import UNGUIDED, Preview, Prompt, ValidationConfig
from reeltrain.recipe.stages import stage_recipes
from reeltrain.recipe.trees import Tree
from reeltrain.sampling.requests import CONDITIONS, Request, RequestMaker

_LONG_TOKENS, _SHORT_SECONDS = 16_384, 2
_SEEDS = {"dmd": 4, "dpo": 2, "nft": 2}  # one video would not show a loss of diversity
_OWN_KEYS = ("guidance", "scheduler", "sigmas")


def validation_requests(recipe: Recipe, family: Family, dataset: Dataset, *, may_be_short: bool) -> list[Request]:
    """With `may_be_short`, no key gives the length, so the default preview of a long clip shows only its start."""
    config, conditioning = recipe.validation, recipe.conditioning
    places = config.held_out if isinstance(config.held_out, list) else range(config.held_out)
    if max(places, default=-1) >= len(dataset.held_out):
        raise ReeltrainError(
            f"validation.held_out is {config.held_out}, but {len(dataset.held_out)} items are held out. "
            "Lower it, or raise data.held_out."
        )
    recipe = stage_recipes(recipe)[-1]
    maker, prompts = RequestMaker(recipe, family), config.prompts or []
    schedule = schedule_of(preview_loras(recipe, family)) if config.has_previews else None
    try:
        maker = maker.with_settings(**own) if (own := _own_settings(config, schedule)) else maker
    except ReeltrainError as error:
        raise ReeltrainError(
            f"validation.{', validation.'.join(_OWN_KEYS)} replace those of sampling: {error}"
        ) from None
    items = [_named(name, dataset) for name in config.items] + [dataset.held_out[place] for place in places]
    if config.prompts is None and not items:
        first, seeds = dataset.items[0], _SEEDS.get(recipe.method.kind, 1)
        if maker.inputs - {"prompt", "label", "control"} or conditioning.control_video:
            videos = [item for item in dataset.items.sample if item.length > 1] or [first]
            items = [
                next((item for item in videos if item.paired or not conditioning.control_video), videos[0])
            ] * seeds
        else:
            text = first.captions[0] if conditioning.text else None
            label, frames = first.record.label if conditioning.label else None, _short_length(recipe, family)
            preview = Preview(prompt=text, label=label, frames=frames if may_be_short else None)
            prompts = config.prompts = [preview] * seeds
    asked_steps = None if schedule and not config.is_changed("steps") else config.steps
    steps, requests = asked_steps or maker.recipe.sampling.steps, list[Request]()
    for prompt in prompts:
        size = prompt.model_dump(include={"frames", "height", "width"}, exclude_none=True)
        seed = config.seed + len(requests) if prompt.seed is None else prompt.seed
        conditions = maker.with_trigger(Prompt(**{key: getattr(prompt, key) for key in CONDITIONS}))
        try:
            requests.append((maker.with_settings(**size) if size else maker).of_prompt(conditions, seed, steps))
        except ReeltrainError as error:
            raise ReeltrainError(
                f"validation.prompts, {prompt.title!r:.60}: {error}\nA prompt with files is written as "
                "{prompt: a cat, image: first.png}, and validation.items takes them from a clip of the data."
            ) from error
    for item in items:
        example = dataset.example(item, 0)
        captions = " / ".join(part.captions[0] for part in example.parts if part.captions)
        title = f"{Path(str(item.record.source)).name}: {captions}"
        requests.append(maker.of_example(example, config.seed + len(requests), steps, title))
    return requests


def _short_length(recipe: Recipe, family: Family) -> int | None:
    """Returns the frames of two seconds, if a whole video would be slow: its attention grows with their square."""
    sampling, geometry = recipe.sampling, family.geometry
    shape = Shape(sampling.frames or 1, sampling.height or 1, sampling.width or 1)
    frames = geometry.legal_frames(round(_SHORT_SECONDS * sampling_fps(recipe)) + 1)
    return frames if frames < shape.frames and geometry.tokens(shape) > _LONG_TOKENS else None


def _named(name: str, dataset: Dataset) -> Item:
    ending, held_out = "/" + Path(name).as_posix().lstrip("/"), (str(item.record.source) for item in dataset.held_out)
    for place, path in enumerate(chain(dataset.items.texts("path"), held_out)):
        if path.replace(os.sep, "/").endswith(ending):
            return dataset.items[place] if place < len(dataset.items) else dataset.held_out[place - len(dataset.items)]
    nearest = suggest(name, (item.record.source.name for item in dataset.sample[:1000]))
    raise ReeltrainError(f"validation.items: the data has no usable {name}.{nearest} `reeltrain check` lists them.")


def _own_settings(config: ValidationConfig, schedule: Tree | None) -> dict[str, Any]:
    """Returns the keys of `sampling` that previews replace. `schedule` is that of a distilled LoRA of theirs."""
    own = (schedule or {}) | config.model_dump(include={*_OWN_KEYS}, exclude_none=True)
    own |= UNGUIDED if config.guidance == 1 else {}
    own |= {"steps": len(own["sigmas"]), "shift": None} if own.get("sigmas") else {}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in own.items()}


def preview_loras(recipe: Recipe, family: Family) -> list[AppliedLora]:
    """Returns `validation.loras`, file by file. A preview uses both networks of a pair, so each must name its own."""
    loras = place_loras(recipe.validation.loras, family, "both", "validation.loras")
    for lora in loras:
        if LoraFile(lora.file).adapts_text_encoder and not recipe.lora.text_encoder:
            raise ReeltrainError(
                f"validation.loras: {lora.file} also adapts the text encoder, whose output this run caches. "
                "Sample with it afterwards, as --lora."
            )
    return loras


def preview_changes(loras: list[AppliedLora], denoiser: Denoiser) -> Changes:
    return denoiser.read_changes(lora for lora in loras if applies_to(lora, denoiser.family))
