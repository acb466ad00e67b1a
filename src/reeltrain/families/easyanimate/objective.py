"""The objective that a pretrained model's scheduler config describes."""

from collections.abc import Mapping
from typing import Any

from reeltrain.errors import ReeltrainError
from reeltrain.families.scheduler_objective import scheduler_objective

_OUTLIER_CUT = 50.0


def objective_defaults(scheduler: Mapping[str, Any], model: str, *, is_v5: bool) -> dict[str, Any]:
    if not is_v5 or scheduler.get("_class_name", "").startswith("FlowMatch"):
        # The original draws from the scheduler's table of sigmas, which a dynamic shift leaves as it is.
        shift = 1.0 if scheduler.get("use_dynamic_shifting") else scheduler.get("shift", 1.0)
        return {"kind": "flow", "shift": shift, "outlier_cut": _OUTLIER_CUT}
    if not scheduler or scheduler.get("prediction_type") == "flow_prediction":
        raise ReeltrainError(
            f"{model} has no scheduler/scheduler_config.json with a known noise schedule, which V5 needs. "
            "Name the whole released model as model.name, and other weights as model.transformer."
        )
    return scheduler_objective(scheduler, model, has_variance=False) | {"outlier_cut": _OUTLIER_CUT}
