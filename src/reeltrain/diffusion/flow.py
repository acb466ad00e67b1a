"""Rectified flow (Liu et al. 2022): a straight line from the clip to noise."""

from functools import cached_property
from typing import Any

from torch import Tensor

from reeltrain.diffusion import times
from reeltrain.diffusion.path import GaussianPath, per_sample


class RectifiedFlow(GaussianPath):
    def coefficients(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return per_sample(1 - time), per_sample(time)

    def velocity_mix(self, time: Tensor) -> tuple[float, float]:
        return -1.0, 1.0

    def weight(self, time: Tensor) -> Tensor | float:
        match self.config.weighting:
            case "sigma_sqrt":
                return per_sample(times.sigma_sqrt_weight(time))
            case "cosmap":
                return per_sample(times.cosmap_weight(time))
            case "bell":
                return per_sample(times.bell(time) / self._mean_bell)
        return super().weight(time)

    @cached_property
    def _mean_bell(self) -> float:
        return times.mean_bell(self.config.shift)

    def prediction_for(self, clean: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        return clean if self.config.prediction == "clean" else (noisy - clean) / per_sample(time)

    def scheduler_config(self) -> dict[str, Any]:
        return {"prediction_type": "flow_prediction", "use_flow_sigmas": True}

    def scheduler_input(self, prediction: Tensor, noisy: Tensor, scheduler: Any, index: int) -> Tensor:
        prediction = prediction[:, : noisy.shape[1]]
        if self.config.prediction == "velocity":
            return prediction
        return (noisy - prediction) / scheduler.sigmas[index]
