"""From requests to videos."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltrain.api.batch import Batch
from reeltrain.api.encoder import to_bytes
from reeltrain.api.example import Example
from reeltrain.api.objective import Objective
from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import Denoiser
from reeltrain.families.family import Family
from reeltrain.media.write import write_video

Predict = Callable[[Tensor, float, Batch], Tensor]
"""The network's output for a noisy clip, at a time in [0, 1]."""


@torch.no_grad()
def denoise(
    predict: Predict,
    objective: Objective,
    scheduler: Any,
    branches: Sequence[tuple[float, Batch]],
    steps: int,
    seed: int,
    after_step: Callable[[], object] = lambda: None,
) -> Tensor:
    """`terms` are guidance weights with their conditions, the wanted one first."""
    wanted = branches[0][1]
    channels, device = wanted.latents.shape[1], wanted.latents.device
    # Drawn on the CPU, as diffusers' pipelines do with a CPU generator, so that a seed means one video anywhere.
    generator = torch.Generator().manual_seed(seed)
    scheduler.set_timesteps(steps, device=device)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    # Once DDIM has clipped its estimate of the clean clip, the noise must be worked out anew from it.
    options = {"generator": generator, "use_clipped_model_output": scheduler.config.get("clip_sample", False)}
    extras = {name: value for name, value in options.items() if name in inspect.signature(scheduler.step).parameters}
    latents = torch.randn(wanted.latents.shape, generator=generator).to(device) * getattr(
        scheduler, "init_noise_sigma", 1
    )

    for index, (timestep, number) in enumerate(zip(scheduler.timesteps, scheduler.timesteps.tolist(), strict=True)):
        noisy = scheduler.scale_model_input(latents, timestep) if hasattr(scheduler, "scale_model_input") else latents
        time = number / scheduler.config.num_train_timesteps
        outputs = [predict(batch.restore_given(noisy), time, batch) for _, batch in branches]
        guided = sum(weight * output[:, :channels] for (weight, _), output in zip(branches, outputs, strict=True))
        prediction = torch.cat([torch.as_tensor(guided), outputs[0][:, channels:]], dim=1)  # a variance is not guided
        step_input = objective.scheduler_input(prediction, noisy, scheduler, index)
        latents = scheduler.step(step_input, timestep, latents, **extras).prev_sample
        after_step()
    return wanted.restore_given(latents)


def predictor(own: Denoiser, device: torch.device, other: Denoiser | None = None) -> Predict:
    """The other expert is the model's stock one, unless it is given. Its blocks only visit the device, one by one.

    `own` never moves: that would need host memory for both, and would detach its weights from DDP.
    """
    low, high = own.family.time_range

    def predict(noisy: Tensor, time: float, batch: Batch) -> Tensor:
        nonlocal other
        expert = own
        if not (low <= time < high or time >= high == 1):
            if other is None and (family := own.family.other_expert()):
                other = Denoiser.frozen(family, own.dtype, device, swap=True)
            expert = other or own
        return expert(noisy, torch.full((len(noisy),), time, device=noisy.device), batch)

    return predict


@dataclass(frozen=True, eq=False)
class Video:
    frames: np.ndarray
    """[frames, height, width, 3], RGB in uint8."""
    fps: float

    def save(self, path: str | Path) -> None:
        """Write an .mp4, a .gif, or a .png contact sheet."""
        write_video(Path(path), self.frames, self.fps)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.frames, dtype=dtype, copy=copy)


def decode_frames(family: Family, latents: Tensor, example: Example) -> np.ndarray:
    """Shot by shot, and without the references that follow them. The autoencoder must be loaded."""
    lengths = [family.geometry.latent_shape(part.shape).frames for part in example.parts]
    shots = latents[0, :, : sum(lengths)].split(lengths, dim=1)
    pixels = torch.cat([family.autoencoder.decode(shot).cpu() for shot in shots], dim=1)
    if not pixels.isfinite().all():
        raise ReeltrainError("The sample holds NaN. Try train.precision=bf16 or fp32, and model.vae_precision=fp32.")
    return to_bytes(pixels).numpy()


def side_by_side(clips: list[np.ndarray]) -> np.ndarray:
    """Clips of one size, of which a still stays in view throughout."""
    shape = max(clip.shape for clip in clips)
    gap = np.full((*shape[:2], 2 * max(shape[2] // 128, 1), 3), 128, np.uint8)
    return np.concatenate([part for clip in clips for part in (gap, np.broadcast_to(clip, shape))][1:], axis=2)
