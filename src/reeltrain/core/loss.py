"""Terms of the loss beside the diffusion loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from reeltrain.core.batch import Batch, Prediction, streams
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.objective import Draw, Objective
from reeltrain.core.section import Section


@dataclass(frozen=True)
class Pass:
    """One micro-batch, after the network has run on it."""

    batch: Batch
    draw: Draw
    noisy: Tensor
    objective: Objective
    prediction: Tensor
    hidden: Mapping[int, Any]
    """The output of each block in a loss's `taps`."""
    _denoiser: Callable[..., Prediction]
    audio: "Pass | None" = None
    """The same pass for the second stream of a model with sound."""

    @property
    def streams(self) -> tuple["Pass", ...]:
        return (self, self.audio) if self.audio else (self,)

    def predict(self, noisy: Tensor, time: Tensor, batch: Batch, *, adapters: bool = True) -> Tensor:
        """Runs another forward pass. With `adapters=False` it is the frozen base model's, with no gradient.

        Sharded ranks gather weights together, so call it equally often for every micro-batch.
        """
        return streams(self._denoiser(noisy, time, batch, adapters=adapters))[0]

    def predict_streams(self, batch: Batch, *, adapters: bool = True) -> tuple[Tensor, ...]:
        """`predict` at this pass's noise, for each of its `streams`."""
        return streams(self._denoiser(self.noisy, self.draw.time, batch, adapters=adapters))


class Loss(nn.Module):
    """A term that is added to the diffusion loss unweighted, and logged as `loss/NAME`.

    Its own weights are trained and checkpointed, and left out of exports. While it is being made, torch's generator is
    seeded from `train.seed` and its name, so ordinary layers start the same on every rank.
    """

    Config: ClassVar[type[Section]] = Section
    """The loss's recipe keys, under `losses.NAME`."""
    taps: Sequence[int] = ()
    """The indices of the blocks whose outputs `Pass.hidden` must hold. Negative ones count from the end."""

    def __init__(self, config: Any = None, family: Any = None) -> None:
        """Takes an instance of `Config`, and the model's `Family`."""
        super().__init__()
        self.config, self.family = config, family

    def conditionings(self) -> Sequence[Conditioning]:
        """Returns the conditionings that fill `Batch.targets` for this loss. Sampling does not run them."""
        return ()

    def forward(self, step: Pass) -> Tensor:
        """Returns the loss of each sample, [B], independent of the others. Every trained weight must take part."""
        raise NotImplementedError

    def revise(self, step: Pass) -> Sequence[Tensor] | None:
        """An alternative to `forward`: returns predictions for the diffusion loss to score, one for each stream."""
        return None
