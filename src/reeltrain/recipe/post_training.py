"""The defaults, limits and warnings of the post-training methods."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.core.mistakes import validated
from reeltrain.core.section import class_name
from reeltrain.diffusion.times import few_step_levels
from reeltrain.families.family import Family
from reeltrain.families.loras import frozen_loras, start_file
from reeltrain.methods.config import FROM_PROMPTS, METHOD_CONFIGS
from reeltrain.methods.flows import guidance_scales
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.adapters.header import SAMPLING_KEY
from reeltrain.model.weights.reading import read_metadata
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.sections import UNGUIDED, SamplingConfig, with_schedule
from reeltrain.recipe.trees import Tree, merge
from reeltrain.recipe.wiring import method_config
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.ref import RunRef

_RATES = {"dmd": (1e-4, 2e-6), "dpo": (5e-5, 1e-6), "nft": (3e-4, 1e-5)}
"""The learning rate of a LoRA, and of all weights."""
_SHIFT, _DMD_TIMES = 5.0, (0.02, 0.98)
_OF_THE_NOISE = ("offset_noise", "input_perturbation", "shared_noise", "independent_audio_time")
_OF_THE_LOSS = ("weighting", "motion_weight", "outlier_cut")
SCHEDULE = ("steps", "sigmas", "scheduler", "guidance")
"""The keys of `sampling` that the files of a distilled model store."""


def own_sampling(family: Family) -> Tree:
    """Returns the model's keys of `sampling`, whatever the recipe says."""
    keys: Tree = merge(family.defaults(), family.source.notes.get("defaults", {})).get("sampling", {})
    return keys


def schedule_in(file: Path) -> Tree | None:
    """Returns the keys of `sampling` that a distilled LoRA or checkpoint needs, if its header has them."""
    if (text := read_metadata(file).get(SAMPLING_KEY)) is None:
        return None
    try:
        keys = SamplingConfig.model_validate_json(text).model_dump(mode="json", include={*SCHEDULE})
    except ValueError as error:
        raise ReeltrainError(f"The {SAMPLING_KEY} in the header of {file} is damaged. Export it again.") from error
    return keys | UNGUIDED


def schedule_of(loras: Iterable[AppliedLora]) -> Tree | None:
    return next(filter(None, (schedule_in(lora.file) for lora in loras if lora.strength > 0)), None)


def frozen_schedule(family: Family) -> Tree | None:
    """Returns the schedule of a distilled LoRA among `model.loras`, or else of a distilled single file."""
    file = family.location.path if family.has_weights and family.location else None
    return schedule_of(frozen_loras(family)) or (schedule_in(file) if file and file.is_file() else None)


def distilled_defaults(family: Family) -> Tree:
    schedule = frozen_schedule(family)
    return with_schedule({"sampling": schedule, "validation": {"steps": None}}) if schedule else {}


def method_defaults(asked: Recipe, family: Family, model: Tree) -> Tree:
    """Returns the keys in which the method differs from `model`, the defaults for ordinary training."""
    kind = asked.method.kind
    if kind not in METHOD_CONFIGS:
        return {}
    keys: Tree = {
        "optimizer": {"lr": _RATES[kind][not model["lora"]["rank"]]},
        "conditioning": {name: {"dropout": 0.0} for name in family.conditions & {"text", "label"}},
        "losses": {"guidance": None} | ({"diffusion": {"weight": 0.0}} if kind == "dpo" else {}),
    }
    is_flow = asked.given().get("objective", {}).get("kind", model.get("objective", {}).get("kind", "flow")) == "flow"
    if kind == "dpo" or not is_flow:
        return keys
    teacher, config = SamplingConfig(**model.get("sampling", {})), method_config(asked)
    shift = asked.objective.shift if "shift" in asked.objective.model_fields_set else _SHIFT
    usual = type(asked.objective)().model_dump(include={*_OF_THE_NOISE, *_OF_THE_LOSS, "still_shift", "time_density"})
    keys |= {"objective": usual | {"shift": shift}, "method": {"negative_prompt": teacher.negative_prompt}}
    if kind == "nft":
        guided = {"negative_prompt": (asked.method.model_extra or {}).get("negative_prompt", teacher.negative_prompt)}
        return keys | {"sampling": UNGUIDED | {"guidance": config.guidance} | (guided if config.guidance != 1 else {})}
    guidance = teacher.guidance[family.expert == "low"] if isinstance(teacher.guidance, tuple) else teacher.guidance
    keys["method"] |= {"guidance": guidance, "audio_guidance": teacher.audio_guidance}
    keys["objective"]["time_range"] = max(family.time_range[0], _DMD_TIMES[0]), min(family.time_range[1], _DMD_TIMES[1])
    student = UNGUIDED | {"shift": None, "guidance_rescale": 0.0} | _student_schedule(config.steps, shift)
    return merge(keys, {"sampling": student, "validation": {"steps": None}})


def _student_schedule(steps: int, shift: float) -> Tree:
    return {"sigmas": few_step_levels(steps, shift), "steps": steps, "scheduler": "lcm", "guidance": 1.0}


def method_notes(recipe: Recipe, family: Family, start_from: Checkpoint | None) -> list[str]:
    """Returns the warnings about keys that are allowed with a method, but seldom do what is meant."""
    kind, start = recipe.method.kind, recipe.lora.init_from
    starts_distilled = bool(start and RunRef(start).exists and schedule_in(start_file(start, family)))
    wears_off = kind != "dmd" and not (class_name(recipe.method) or recipe.losses.guidance or family.distilled)
    rules: list[tuple[object, str]] = [
        (
            wears_off and (starts_distilled or frozen_schedule(family)),
            "This run starts from distilled weights, and training wears the distillation off, so that its samples "
            "blur. Train without them. A distilled LoRA can be given as validation.loras, and afterwards as --lora.",
        )
    ]
    if kind in METHOD_CONFIGS:
        config, role = method_config(recipe), "teacher" if kind == "dmd" else "reference model"
        is_other_kind = start_from and start_from.index["recipe"].get("method", {}).get("kind") != kind
        key = "train.start_from" if is_other_kind else "lora.init_from"
        rules += [
            (
                is_other_kind or (start and not starts_distilled),
                f"The {role} of method.kind={kind} lacks the weights of {key}, so the run can unlearn them. To "
                "build on them, give a LoRA as model.loras, or a fine-tune's final/ folder as the model.",
            ),
            (
                kind != "dpo"
                and guidance_scales(config) == (1, 1)
                and config.negative_prompt not in ("", own_sampling(family).get("negative_prompt")),
                "method.negative_prompt has no effect at method.guidance=1. Raise that, or remove it.",
            ),
            (
                kind in FROM_PROMPTS
                and recipe.data.held_out
                and not (recipe.validation.held_out or recipe.validation.score),
                f"data.held_out only shrinks the data: method.kind={kind} has no held-out loss. Remove it, or preview "
                "those items with validation.held_out.",
            ),
        ]
    if kind == "dmd":
        trained, own = _student_schedule(config.steps, recipe.objective.shift), recipe.sampling
        other = [f"sampling.{key}" for key in ("guidance", "steps", "scheduler") if getattr(own, key) != trained[key]]
        if len(own.sigmas or ()) != config.steps or not np.allclose(own.sigmas or (), trained["sigmas"], atol=5e-3):
            other.append("sampling.shift" if own.shift else "sampling.sigmas")
        rules.append(
            (
                other,
                f"With {' and '.join(other)}, the result is sampled and exported with other settings than it is "
                "trained for. Those of training are method.steps, objective.shift and the teacher's method.guidance.",
            )
        )
    return [note for applies, note in rules if applies]


def check_method_keys(recipe: Recipe) -> None:
    """Refuses another kind's key with the kinds that have it, before it is taken for a typo."""
    kind, keys = recipe.method.kind, recipe.method.model_extra or {}
    if class_name(recipe.method):
        refuse((kind != "diffusion", "method.class replaces method.kind. Remove one of them."))
        return
    for key in keys:
        kinds = [name for name, config in METHOD_CONFIGS.items() if key in config.model_fields]
        if kinds and kind not in kinds:
            raise ReeltrainError(
                f"method.{key} has no effect with method.kind={kind}. Remove it, or set method.kind to "
                f"{' or '.join(kinds)}."
            )
    if kind in METHOD_CONFIGS:
        validated(METHOD_CONFIGS[kind], keys, "method.")


def check_method(recipe: Recipe, family: Family) -> None:
    if (kind := recipe.method.kind) not in METHOD_CONFIGS:
        return
    config, name, method = method_config(recipe), recipe.model.name, f"method.kind={kind}"
    unread = [f"losses.{loss}" for loss in recipe.losses.active if loss != "diffusion"]
    unread += [
        f"conditioning.{key}" for key in ("stills", *["shots"] * (kind == "dpo")) if key in recipe.conditioning.active
    ]
    idle = ["lora.text_encoder"]
    if kind != "dpo":
        idle += ["losses.diffusion.weight", *(f"objective.{key}" for key in (*_OF_THE_NOISE, *_OF_THE_LOSS))]
        idle += ["train.attention_gradient"]
    unread += filter(recipe.is_changed, idle)
    refuse(
        (
            not family.has_weights,
            f"{method} improves a trained model, and {name} starts from random weights. Name one.",
        ),
        (
            kind != "dpo" and recipe.objective.kind != "flow",
            f"{method} is for flow models, and {name} has objective.kind={recipe.objective.kind}. Of the "
            "post-training methods, it can take dpo.",
        ),
        *((True, f"{key} cannot be combined with {method}. Remove it.") for key in unread),
        (
            getattr(config, "audio_guidance", None) is not None and not family.audio_encoder,
            f"method.audio_guidance has no effect: {name} has no sound. Remove it.",
        ),
        (
            kind == "nft" and not config.reward,
            f"{method} needs a reward. Set method.reward to text_match, motion or module:function.",
        ),
        (
            kind == "nft" and config.is_changed("text_match_model") and "text_match" not in dict(config.rewards),
            "method.text_match_model has no effect without the text_match reward. Add that, or remove it.",
        ),
    )
    if kind != "dpo" and not any(map(family.serves, few_step_levels(config.steps, recipe.objective.shift))):
        raise ReeltrainError(
            f"With method.steps={config.steps}, no step is below the noise level {family.expert_boundary}, so the "
            "low-noise expert would never run. Raise method.steps, or lower objective.shift."
        )
