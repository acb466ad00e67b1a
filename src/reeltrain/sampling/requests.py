"""Sampling requests: one checked video each, with its passes of guidance."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError, refuse, suggest
from reeltrain.core.example import Example
from reeltrain.core.mistakes import validated
from reeltrain.families.family import Family
from reeltrain.families.registry import models_that_take
from reeltrain.recipe.checks import check_against_family
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import Prompt, with_schedule
from reeltrain.recipe.trees import merge
from reeltrain.recipe.wiring import build_scheduler, conditionings
from reeltrain.results.trained import require_strength
from reeltrain.sampling.inputs import Warn, requested_example

logger = logging.getLogger(__name__)

CONDITIONS = tuple(Prompt.model_fields)
SETTINGS = ("negative_prompt", "steps", "guidance", "reference_guidance", "frames", "height", "width", "fps")
KEYWORDS = (*CONDITIONS, *SETTINGS, "seed", "lora_strength")

# For each input that a model may lack: its name in messages, and the conditions by which some model takes it.
_OPTIONAL_INPUTS = {
    "shots": ("several shots", ("shots",)),
    "references": ("references", ("references",)),
    **dict.fromkeys(("image", "last_image"), ("an image", ("first_frame", "inpaint"))),
    **dict.fromkeys(("video", "mask"), ("a video and a mask", ("inpaint", "mask"))),
    "control": ("a control video", ("control_video",)),
}


class Branch(NamedTuple):
    """One pass of guidance. The guided prediction is the weighted sum of the branches' predictions."""

    example: Example
    weight: float
    low_noise_weight: float
    """Replaces `weight` for the low-noise network of a pair."""
    audio_weight: float


class Request(NamedTuple):
    """One video to make, for `sample`, validation and `score` alike."""

    recipe: Recipe
    """The sampling settings. Requests with equal settings share the object."""
    branches: list[Branch]
    """The passes of guidance. The first is the conditional one."""
    seed: int
    steps: int
    title: str = ""
    lora_strength: float = 1.0

    @property
    def example(self) -> Example:
        return self.branches[0].example

    @property
    def tags(self) -> dict[str, str]:
        caption = not self.example.shots and next(iter(self.example.captions), "")
        return {"prompt": caption or self.title, "seed": str(self.seed)}


class RequestMaker:
    """Checks and makes the requests for one model, without reading weights."""

    def __init__(self, recipe: Recipe, family: Family, *, has_lora: bool = False, warn: Warn | None = None) -> None:
        self.recipe, self.family, self._has_lora = recipe, family, has_lora
        self._warn = warn or cache(logger.warning)
        self._conditionings = conditionings(recipe, family)
        self.inputs = {name for each in self._conditionings for name in each.request_inputs}
        """The inputs that the model's conditionings read."""
        self.inputs |= {"control" for each in self._conditionings if "control" in each.reads_paired}
        self.with_settings = lru_cache(maxsize=64, typed=True)(self._with_settings_uncached)
        """Returns the maker with these conditionings turned on, and these keys of `sampling`."""

    def of_keywords(self, keywords: Mapping[str, Any]) -> Request:
        """A keyword of `sample` that is None counts as left out."""
        if unknown := next((str(key) for key in keywords if key not in KEYWORDS), None):
            hint = suggest(unknown, KEYWORDS) or f" The keywords are: {', '.join(KEYWORDS)}."
            raise ReeltrainError(f"{unknown!r:.80} is not a keyword of sample.{hint}")
        given = {key: value for key, value in keywords.items() if value is not None}
        conditions = {key: str(given[key]) if key == "label" else given[key] for key in CONDITIONS if key in given}
        prompt = validated(Prompt, conditions)
        settings = {key: given[key] for key in SETTINGS if key in given}
        settings = {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}
        if wrong := next((key for key, value in settings.items() if not _is_plain(value)), None):
            raise ReeltrainError(f"{wrong} cannot be {given[wrong]!r:.80}. Give one value.")
        # Some models take an image or a control video whether or not the recipe trains with one.
        has_image = prompt.image or (prompt.last_image and "last_image" not in self.inputs)
        needed = {"first_frame": has_image, "control_video": prompt.control}
        maker = self.with_settings(
            *(key for key in needed if needed[key] and key in self.family.conditions), **settings
        )
        seed, strength = given.get("seed", 0), given.get("lora_strength", 1.0)
        require_strength(strength, has_lora=self._has_lora)
        if "reference_guidance" in given and not prompt.references:
            raise ReeltrainError("--reference-guidance has no effect without --reference. Give one, or leave it out.")
        if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
            raise ReeltrainError(f"The seed cannot be {seed!r}. Give a whole number from 0 to 2^63 - 1.")
        if "frames" in given and prompt.shots and all(shot.frames for shot in prompt.shots):
            raise ReeltrainError("--frames has no effect when every shot has its own length. Leave it out.")
        request = maker.of_prompt(self.with_trigger(prompt), int(seed), maker.recipe.sampling.steps)
        return request._replace(lora_strength=strength)

    def of_prompt(self, prompt: Prompt, seed: int, steps: int) -> Request:
        self._check(prompt)
        return self.of_example(
            requested_example(self.recipe, self.family, prompt, self._warn), seed, steps, prompt.title
        )

    def of_example(self, example: Example, seed: int, steps: int, title: str) -> Request:
        is_unguided = self._guidance == (1, 1) and self.recipe.sampling.audio_guidance in (None, 1)
        if is_unguided and self._has_negative_prompt:
            raise ReeltrainError("A negative prompt has no effect at guidance 1. Raise the guidance, or remove it.")
        if (count := len(self.recipe.sampling.sigmas or ())) not in (0, steps):
            self._warn("sampling.sigmas has %d noise levels, so %d steps are spread along their curve.", count, steps)
        return Request(self.recipe, self._branches(replace(example, variant=None, stills=())), seed, steps, title)

    def with_trigger(self, prompt: Prompt) -> Prompt:
        data = self.recipe.data
        if not (data.placeholder and data.placeholder in prompt.title):
            return prompt
        if not data.trigger_word:
            self._warn("%s stays as typed in a prompt, since the recipe has no data.trigger.", data.placeholder)
            return prompt

        def filled(text: str | None) -> dict[str, str | None]:
            return {"prompt": text and text.replace(data.placeholder, data.trigger_word)}

        shots = [shot.model_copy(update=filled(shot.prompt)) for shot in prompt.shots]
        return prompt.model_copy(update={**filled(prompt.prompt), "shots": shots})

    def _with_settings_uncached(self, *turned_on: str, **sampling: Any) -> "RequestMaker":
        changes = {"sampling": sampling, "validation": {"prompts": []}, "conditioning": {key: {} for key in turned_on}}
        recipe = Recipe.from_dict(merge(self.recipe.to_dict(), with_schedule(changes)))
        check_against_family(recipe, self.family)
        build_scheduler(recipe, self.family)  # a wrong one is refused before any weights load
        return RequestMaker(recipe, self.family, warn=self._warn)

    def _check(self, prompt: Prompt) -> None:
        given = {key: value for key, value in prompt if value not in (None, [])}
        takes_text, takes_label = "prompt" in self.inputs, "label" in self.inputs
        unread = [key for key in _OPTIONAL_INPUTS if key in given and key not in self.inputs]
        unread = [key for key in unread if key != "shots" or len(prompt.shots) > 1]
        refuse(
            (
                (prompt.prompt or prompt.shots or self._has_negative_prompt) and not takes_text,
                "This model takes no text. Leave out the prompt" + (", and give a label." if takes_label else "."),
            ),
            (
                "label" in given and not takes_label,
                "This model has no classes. Leave out the label" + (", and give a prompt." if takes_text else "."),
            ),
            (
                takes_text and not given.keys() & {"prompt", "shots"},
                'This model needs a prompt. Give one (--prompt, or `prompt`), or "" for none.',
            ),
            ("prompt" in given and prompt.shots, "Each shot has its own prompt. Give a prompt or shots, not both."),
            *((True, self._lacks(*lacked)) for lacked in dict.fromkeys(map(_OPTIONAL_INPUTS.__getitem__, unread))),
            (prompt.control and prompt.shots[1:], "A control video cannot span several shots. Give one or the other."),
        )
        for conditioning in self._conditionings:
            conditioning.check_request(given)

    def _lacks(self, what: str, conditions: Sequence[str]) -> str:
        if possible := self.family.conditions.intersection(conditions):
            return f"This model is not set up for {what}. Train and sample it with conditioning.{min(possible)}=true."
        able = "; ".join(models for condition in conditions for models in models_that_take(condition))
        return f"This model cannot take {what}. These can: {able}."

    def _branches(self, wanted: Example) -> list[Branch]:
        """Returns the passes of guidance. Text and references each pull away from the prediction without them."""
        sampling, negative = self.recipe.sampling, wanted
        for conditioning in self._conditionings:
            negative = conditioning.negative_example(negative)
        captions = (sampling.negative_prompt if self.recipe.conditioning.text else "",)
        parts = tuple(replace(part, captions=captions, label=None) for part in negative.parts)
        negative = replace(negative, shots=parts) if negative.shots else parts[0]
        text_only = replace(wanted, references=negative.references)
        skipped = frozenset(f"self_attention {block}" for block in sampling.stg_blocks)
        perturbed = [
            (replace(wanted, without=skipped), sampling.stg),
            (replace(wanted, without=frozenset({"cross_modal"})), sampling.modality_guidance - 1),
        ]

        def weights(guidance: float) -> dict[Example, float]:
            references = guidance if sampling.reference_guidance is None else sampling.reference_guidance
            found = {wanted: references + sum(scale for _, scale in perturbed)}
            others = (text_only, guidance - references), (negative, 1 - guidance), *((e, -s) for e, s in perturbed)
            for example, weight in others:
                found[example] = found.get(example, 0.0) + weight
            return found

        high, low = map(weights, self._guidance)
        audio = high if sampling.audio_guidance is None else weights(sampling.audio_guidance)
        branches = (Branch(example, high[example], low[example], audio[example]) for example in high)
        return [branch for branch in branches if any(branch[1:]) or branch.example is wanted]

    @property
    def _guidance(self) -> tuple[float, float]:
        guidance = self.recipe.sampling.guidance
        return guidance if isinstance(guidance, tuple) else (guidance, guidance)

    @cached_property
    def _has_negative_prompt(self) -> bool:
        """The model's default negative prompt may be ignored; a user's may not."""
        negative = self.recipe.sampling.negative_prompt
        return bool(negative) and negative != self.family.defaults().get("sampling", {}).get("negative_prompt")


def _is_plain(value: object) -> bool:
    return all(isinstance(part, Hashable) for part in (value if isinstance(value, tuple) else [value]))
