"""The diffusers scheduler that suits an objective."""

import inspect
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import UNIT
from reeltrain.diffusion.objectives import build_objective
from reeltrain.families.family import Family
from reeltrain.recipe.schema import Recipe

_FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
_CLASSES = {
    "euler": "EulerDiscreteScheduler",
    "euler_ancestral": "EulerAncestralDiscreteScheduler",
    "unipc": "UniPCMultistepScheduler",
    "dpm": "DPMSolverMultistepScheduler",
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
}


def build_scheduler(recipe: Recipe, family: Family) -> Any:
    import diffusers

    objective, choice = recipe.objective, recipe.sampling.scheduler
    process = build_objective(objective, family).scheduler_config()
    is_flow = process.get("prediction_type") == "flow_prediction"
    own = family.scheduler_config()
    if is_flow != (
        own.get("_class_name", "").startswith("FlowMatch") or own.get("prediction_type") == "flow_prediction"
    ):
        own = {}
    shift = recipe.sampling.shift or own.get("flow_shift") or own.get("shift") or objective.shift
    if choice == "auto" and own:
        name = own["_class_name"]
    else:
        choice = (
            choice if choice != "auto" else "euler" if is_flow else "ddpm" if objective.learned_variance else "ddim"
        )
        name = _FLOW_EULER if is_flow and choice == "euler" else _CLASSES[choice]
        # Both start from the last step of the schedule. The default spacing starts earlier, on a clip it never saw.
        own = {"timestep_spacing": "linspace" if is_flow or choice in ("ddpm", "euler_ancestral") else "trailing"}
    scheduler_class = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if scheduler_class is None:
        raise ReeltrainError(f"The model's scheduler, {name}, is not one of diffusers'. Set sampling.scheduler.")
    settings = own | process | ({"shift": shift, "flow_shift": shift} if is_flow else {})
    if recipe.sampling.shift:
        settings["use_dynamic_shifting"] = False
    if family.geometry.stride == UNIT:  # pixels have a known range, and latents do not
        settings["clip_sample"] = True
    if name != _CLASSES["ddpm"]:
        settings.pop("variance_type", None)
    accepted = inspect.signature(scheduler_class.__init__).parameters
    return scheduler_class(**{key: value for key, value in settings.items() if key in accepted})
