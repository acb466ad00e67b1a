"""The objective that a diffusers scheduler's config implies."""

from collections.abc import Mapping
from typing import Any

from reeltrain.diffusion.config import PREDICTIONS, SCHEDULES
from reeltrain.errors import ReeltrainError


def scheduler_objective(config: Mapping[str, Any], model: str, *, has_variance: bool) -> dict[str, Any]:
    """The `objective` section. What the config leaves out has diffusers' default."""
    if config.get("_class_name", "").startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction":
        return {"kind": "flow", "prediction": "velocity"}
    prediction, schedule = config.get("prediction_type", "epsilon"), config.get("beta_schedule", "linear")
    for key, usable in (
        ("prediction_type", prediction in PREDICTIONS),
        ("beta_schedule", schedule in SCHEDULES),
        ("trained_betas", config.get("trained_betas") is None),
    ):
        if not usable:
            raise ReeltrainError(
                f"{model}: {key} in scheduler/scheduler_config.json describes a process that cannot be trained. "
                "Restore the model's own scheduler."
            )
    return {
        "kind": "ddpm",
        "prediction": PREDICTIONS[prediction],
        "timesteps": config.get("num_train_timesteps", 1000),
        "beta_schedule": SCHEDULES[schedule],
        "beta_range": [config.get("beta_start", 1e-4), config.get("beta_end", 0.02)],
        "zero_terminal_snr": config.get("rescale_betas_zero_snr", False),
        "learned_variance": has_variance and config.get("variance_type") == "learned_range",
    }
