"""diffusers' schedulers: choosing the one that suits an objective, and stepping a batch with it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.objective import Objective
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.path import per_sample
from reeltrain.diffusion.rollout import Streams

_FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
_CLASSES = {
    "euler": "EulerDiscreteScheduler",
    "euler_ancestral": "EulerAncestralDiscreteScheduler",
    "unipc": "UniPCMultistepScheduler",
    "dpm": "DPMSolverMultistepScheduler",
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "lcm": "FlowMatchLCMScheduler",
}
_UNSHIFTED = {"shift": 1.0, "flow_shift": 1.0, "use_dynamic_shifting": False, "shift_terminal": None}


def choose_scheduler(
    objective: ObjectiveConfig,
    process: dict[str, Any],
    own: dict[str, Any],
    choice: str,
    shift: float | None,
    clips: bool,
    *,
    has_sigmas: bool = False,
) -> Any:
    """Returns a scheduler, given the objective's config `process` and the model's `own`. `clips` sets clip_sample.

    If it `has_sigmas`, it will be given its noise levels, and must not move them.
    """
    import diffusers

    is_flow = process.get("prediction_type") == "flow_prediction"
    if is_flow != (
        own.get("_class_name", "").startswith("FlowMatch") or own.get("prediction_type") == "flow_prediction"
    ):
        own = {}
    if not is_flow and (has_sigmas or choice == "lcm"):
        raise ReeltrainError("sampling.sigmas and sampling.scheduler=lcm are for flow objectives. Remove them.")
    if has_sigmas:  # few-step models are distilled for first-order steps
        own = {key: own[key] for key in ("_class_name", "stochastic_sampling") if key in own}
        own = own if own.get("_class_name") in (_FLOW_EULER, _CLASSES["lcm"]) else {}
    flow_shift = shift or own.get("flow_shift") or own.get("shift") or objective.shift
    if choice == "auto" and own:
        name = own["_class_name"]
    else:
        choice = (
            choice if choice != "auto" else "euler" if is_flow else "ddpm" if objective.learned_variance else "ddim"
        )
        name = _FLOW_EULER if is_flow and choice == "euler" else _CLASSES[choice]
        # Both spacings start at the noisiest step. diffusers' default starts later, on an input never seen in training.
        own = {"timestep_spacing": "linspace" if is_flow or choice in ("ddpm", "euler_ancestral") else "trailing"}
    scheduler_class = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if scheduler_class is None:
        raise ReeltrainError(f"The model's scheduler, {name}, is not one of diffusers'. Set sampling.scheduler.")
    settings = own | process | ({"shift": flow_shift, "flow_shift": flow_shift} if is_flow else {})
    if shift:
        settings["use_dynamic_shifting"] = False
    if has_sigmas:
        settings |= _UNSHIFTED
    if clips:
        settings["clip_sample"] = True
    if name != _CLASSES["ddpm"]:
        settings.pop("variance_type", None)
    return scheduler_class(**_accepted(scheduler_class.__init__, settings))


def spread_sigmas(sigmas: Sequence[float], steps: int) -> np.ndarray:
    """Returns `steps` noise levels along the curve that goes through `sigmas` and ends at 0."""
    return np.interp(np.arange(steps) * len(sigmas) / steps, np.arange(len(sigmas) + 1), [*sigmas, 0.0])


class SchedulerSteps:
    """A `Schedule` that steps each clip with its own scheduler and generator, so that no clip depends on its batch."""

    def __init__(
        self,
        objective: Objective,
        scheduler: Any,
        steps: int,
        generators: Sequence[torch.Generator],
        options: Mapping[str, Any],
        audio_time: Callable[[Tensor], Tensor] = lambda time: time,
    ) -> None:
        """`options` go to `set_timesteps`. `audio_time` gives the sound's noise level for the picture's."""
        self._objective, self._generators, self._audio_time = objective, generators, audio_time
        if steps == 1 and scheduler.config.get("shift_terminal"):  # stretching a single time would divide 0 by 0
            scheduler.register_to_config(shift_terminal=None)
        self._renoises = type(scheduler).__name__ == _CLASSES["lcm"]
        if self._renoises:  # the levels that such models are distilled on; diffusers' own end at almost no noise
            options = {"sigmas": spread_sigmas([1.0], steps), **options}
        self._schedulers = [scheduler, *(deepcopy(scheduler) for _ in generators[1:])]
        for each in self._schedulers:
            each.set_timesteps(steps, **_accepted(each.set_timesteps, options))
            if hasattr(each, "set_begin_index"):
                each.set_begin_index(0)
        self.times: Sequence[float] = [n / scheduler.config.num_train_timesteps for n in scheduler.timesteps.tolist()]

    def start(self, noise: Streams) -> Streams:
        return noise[0] * getattr(self._schedulers[0], "init_noise_sigma", 1), *noise[1:]

    def network_input(self, index: int, latents: Streams) -> Streams:
        if not hasattr(self._schedulers[0], "scale_model_input"):
            return latents
        pairs = zip(self._schedulers, latents[0].split(1), strict=True)
        return torch.cat([each.scale_model_input(clip, each.timesteps[index]) for each, clip in pairs]), *latents[1:]

    def step(self, index: int, prediction: Streams, latents: Streams) -> Streams:
        first, noisy = self._schedulers[0], self.network_input(index, latents)[0]
        inputs = self._objective.scheduler_input(prediction[0], noisy, first, index).split(1)
        # Once DDIM has clipped its estimate of the clean clip, the noise must be derived from that estimate.
        clips, stepped = {"use_clipped_model_output": first.config.get("clip_sample", False)}, []
        for each, output, clip, generator in zip(
            self._schedulers, inputs, latents[0].split(1), self._generators, strict=True
        ):
            options = _accepted(each.step, clips | {"generator": generator})
            stepped.append(each.step(output, each.timesteps[index], clip, **options).prev_sample)
        return torch.cat(stepped), *map(partial(self._audio_step, index), prediction[1:], latents[1:])

    def _audio_step(self, index: int, prediction: Tensor, audio: Tensor) -> Tensor:
        """One Euler or renoising step, between the noise levels that the model pairs with the picture's."""
        now, later = (self._audio_time(audio.new_full((len(audio),), t)) for t in [*self.times, 0.0][index : index + 2])
        clean = self._objective.clean_estimate(prediction, audio, now)
        if self._renoises:
            noise = torch.cat([torch.randn(1, *audio.shape[1:], generator=each) for each in self._generators])
            return clean.lerp(noise.to(clean), per_sample(later))
        return audio + per_sample(later - now) * ((audio - clean) / per_sample(now))


def _accepted(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}
