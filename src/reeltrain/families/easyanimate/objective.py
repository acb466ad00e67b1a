"""The objective that a pretrained model's scheduler config describes."""

from collections.abc import Mapping
from typing import Any

from reeltrain.errors import ReeltrainError

_OUTLIER_CUT = 50.0
_PREDICTIONS = {"epsilon": "noise", "v_prediction": "velocity", "sample": "clean"}
_SCHEDULES = {"linear": "linear", "scaled_linear": "scaled_linear", "squaredcos_cap_v2": "cosine"}


def objective_defaults(scheduler: Mapping[str, Any], model: str, *, is_v5: bool) -> dict[str, Any]:
    if not is_v5 or scheduler.get("_class_name", "").startswith("FlowMatch"):
        # The original draws from the scheduler's table of sigmas, which a dynamic shift leaves as it is.
        shift = 1.0 if scheduler.get("use_dynamic_shifting") else scheduler.get("shift", 1.0)
        return {"kind": "flow", "shift": shift, "outlier_cut": _OUTLIER_CUT}
    prediction = _PREDICTIONS.get(scheduler.get("prediction_type", "epsilon"))
    schedule = _SCHEDULES.get(scheduler.get("beta_schedule", "linear"))
    if not (scheduler and prediction and schedule) or scheduler.get("trained_betas"):
        raise ReeltrainError(
            f"{model} has no scheduler/scheduler_config.json with a known noise schedule, which V5 needs. "
            "Name the whole released model as model.name, and other weights as model.transformer."
        )
    return {
        "kind": "ddpm",
        "prediction": prediction,
        "timesteps": scheduler.get("num_train_timesteps", 1000),
        "beta_schedule": schedule,
        "beta_range": [scheduler.get("beta_start", 1e-4), scheduler.get("beta_end", 0.02)],
        "zero_terminal_snr": scheduler.get("rescale_betas_zero_snr", False),
        "outlier_cut": _OUTLIER_CUT,
    }
