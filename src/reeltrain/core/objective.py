"""What a network is trained to predict. Time runs from 0 (data) to 1 (noise)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from reeltrain.core.batch import Batch, concatenate_padded
from reeltrain.core.rng import Slot
from reeltrain.core.section import Section


class Draw(NamedTuple):
    time: Tensor
    """[B], in fp32."""
    noise: Tensor
    """[B, C, T, H, W]: the noise that the target is made of."""
    perturbation: Tensor | None = None
    """Extra noise that only the network's input gets."""
    audio_time: Tensor | None = None
    """[B]: the sound's own time, if it does not share `time`."""

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Draw":
        optional = (None if part is None else convert(part) for part in (self.perturbation, self.audio_time))
        return Draw(convert(self.time), convert(self.noise), *optional)


def collate_draws(draws: Sequence[Draw]) -> Draw:
    perturbations = [draw.perturbation for draw in draws if draw.perturbation is not None]
    audio_times = [draw.audio_time for draw in draws if draw.audio_time is not None]
    return Draw(
        concatenate_padded([draw.time for draw in draws]),
        concatenate_padded([draw.noise for draw in draws]),
        concatenate_padded(perturbations) if perturbations else None,
        concatenate_padded(audio_times) if audio_times else None,
    )


class Objective(ABC):
    Config: ClassVar[type[Section]] = Section
    """A plug-in's own keys, under `objective.options`."""

    def __init__(self, config: Any = None, family: Any = None) -> None:
        """A plug-in gets an instance of its `Config`, and the model's `Family`."""
        self.config, self.family = config, family

    @abstractmethod
    def draw(self, shape: Sequence[int], slot: Slot) -> Draw:
        """Time and noise for one sample whose latents are `shape`, [1, C, T, H, W]."""

    def draw_for(self, sample: Batch, slot: Slot) -> Draw:
        """`draw` for a batch of one sample, with the time of its sound if that has its own."""
        return self.draw(sample.latents.shape, slot)

    @abstractmethod
    def corrupt(self, clean: Tensor, draw: Draw) -> Tensor: ...

    @abstractmethod
    def loss(self, prediction: Tensor, batch: Batch, noisy: Tensor, draw: Draw) -> Tensor:
        """The weighted, unreduced loss, [B, C, T, H, W]."""

    @abstractmethod
    def clean_estimate(self, prediction: Tensor, noisy: Tensor, time: Tensor) -> Tensor: ...

    @abstractmethod
    def scheduler_config(self) -> dict[str, Any]:
        """The config of a diffusers scheduler for this process."""

    @abstractmethod
    def scheduler_input(self, prediction: Tensor, noisy: Tensor, scheduler: Any, index: int) -> Tensor:
        """Converts the prediction to what that scheduler takes at step `index`."""
