"""From the keywords of `sample` to a checked request, with the settings under which it is made."""

import logging
from collections.abc import Hashable, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from reeltrain.conditioning.captions import Label
from reeltrain.core.errors import ReeltrainError, suggest
from reeltrain.core.mistakes import validated
from reeltrain.recipe.checks import check_against_family
from reeltrain.recipe.schedulers import build_scheduler
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt
from reeltrain.recipe.trees import Tree, merge
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling import requests
from reeltrain.sampling.requests import Request, guidance_branches, requested_example

CONDITIONS = tuple(Prompt.model_fields)
SETTINGS = ("negative_prompt", "steps", "guidance", "reference_guidance", "frames", "height", "width", "fps")
KEYWORDS = (*CONDITIONS, *SETTINGS, "seed", "lora_strength")


class Job(NamedTuple):
    recipe: Recipe
    """Jobs with the same settings have the same object."""
    request: Request
    lora_strength: float


class Jobs:
    """Makes the jobs of one list. It reads no weights, and gives each warning once."""

    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        self._recipe = lru_cache(maxsize=64, typed=True)(self._recipe_with)
        self._warnings: set[str] = set()

    def make(self, keywords: Mapping[str, Any]) -> Job:
        """A keyword that is None counts as left out."""
        trained, family = self._trained, self._trained.family
        if unknown := next((str(key) for key in keywords if key not in KEYWORDS), None):
            hint = suggest(unknown, KEYWORDS) or f" The keywords are: {', '.join(KEYWORDS)}."
            raise ReeltrainError(f"{unknown!r:.80} is not a keyword of sample.{hint}")
        given = {key: value for key, value in keywords.items() if value is not None}
        conditions = {key: str(given[key]) if key == "label" else given[key] for key in CONDITIONS if key in given}
        wanted = validated(Prompt, conditions)
        settings = {key: given[key] for key in SETTINGS if key in given}
        settings = {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}
        if wrong := next((key for key, value in settings.items() if not _is_plain(value)), None):
            raise ReeltrainError(f"{wrong} cannot be {given[wrong]!r:.80}. Give one value.")
        # Some models take an image or a control video whether or not the recipe trains with one.
        frames = family.frame_input and (wanted.image or (wanted.last_image and family.frame_input.as_tokens))
        control = wanted.control and "control_video" in family.conditions
        recipe = self._recipe(bool(frames), bool(control), **settings)
        seed, strength = given.get("seed", 0), given.get("lora_strength", 1.0)
        trained.require_strength(strength)
        if "reference_guidance" in given and not wanted.references:
            raise ReeltrainError("--reference-guidance has no effect without --reference. Give one, or leave it out.")
        if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
            raise ReeltrainError(f"The seed cannot be {seed!r}. Give a whole number from 0 to 2^63 - 1.")
        if "frames" in given and wanted.shots and all(shot.frames for shot in wanted.shots):
            raise ReeltrainError("--frames has no effect when every shot has its own length. Leave it out.")
        requests.logger.addFilter(self._is_new)
        try:
            wanted = requests.with_trigger(wanted, recipe.data)
            example = requested_example(recipe, family, wanted)
        finally:
            requests.logger.removeFilter(self._is_new)
        if recipe.conditioning.label:
            Label(recipe.conditioning.label, family.classes).row(wanted.label)
        request = Request(guidance_branches(recipe, example), int(seed), recipe.sampling.steps, wanted.title)
        return Job(recipe, request, strength)

    def _recipe_with(self, first_frame: bool, control_video: bool, **sampling: Any) -> Recipe:
        asked = {"first_frame": first_frame, "control_video": control_video}
        conditioning: Tree = {name: {} for name, is_on in asked.items() if is_on}
        changes: Tree = {"sampling": sampling, "validation": {"prompts": []}, "conditioning": conditioning}
        recipe = Recipe.from_dict(merge(self._trained.recipe.to_dict(), changes))
        check_against_family(recipe, self._trained.family)
        build_scheduler(recipe, self._trained.family)  # a wrong one is refused before any weights load
        return recipe

    def _is_new(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._warnings
        self._warnings.add(record.getMessage())
        return is_new


def _is_plain(value: object) -> bool:
    return all(isinstance(part, Hashable) for part in (value if isinstance(value, tuple) else [value]))
