"""The update after the last backward pass: unscaling, clipping, the optimizer step and the EMA."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.methods.optim.config import EmaConfig, OptimizerConfig, clip_factor, ema_decay, lr_factor
from reeltrain.methods.optim.optimizers import OptimizerState, build_optimizers, load_optimizer_state, optimizer_state
from reeltrain.model.compat import lerp_all, multiply_all, zero_all

_INITIAL_SCALE = 2.0**12
_GROW_AFTER = 500


@dataclass
class LossScale:
    """Dynamic loss scaling, which keeps fp16 gradients from underflowing.

    torch's GradScaler costs a second host sync and pass over the gradients. This class finds overflow in the gradient
    norm, and unscales in the multiplication that clips.
    """

    enabled: bool
    scale: float = _INITIAL_SCALE
    good_steps: int = 0

    @property
    def factor(self) -> float:
        return self.scale if self.enabled else 1.0

    def record(self, finite: bool) -> None:
        if not self.enabled:
            return
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.scale = max(self.scale / 2, 1.0)
        elif self.good_steps == _GROW_AFTER:
            self.scale, self.good_steps = self.scale * 2, 0


class NormsByLayer(NamedTuple):
    gradients: dict[str, float]
    """Norms before clipping."""
    weights: dict[str, float]


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    """Returns the total norm, across ranks if the tensors are sharded."""
    norm = nn.utils.get_total_norm(tensors)
    return getattr(norm, "full_tensor", lambda: norm)()


class Optimization:
    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        block_matrices: Collection[str],
        config: OptimizerConfig,
        ema: EmaConfig,
        *,
        scale_loss: bool,
        keep_gradients: bool = False,
    ) -> None:
        """`keep_gradients` zeroes gradients in place: DDP's are views of its buckets, and would be allocated twice."""
        self._keep_gradients = keep_gradients
        self.weights = dict(weights)
        self.average: dict[str, Tensor] = {
            name: weight.detach().to("cpu", copy=True) if ema.on_host else weight.detach().clone()
            for name, weight in weights.items()
            if ema.decay
        }
        self.loss_scale = LossScale(scale_loss)
        self._config = config
        self._ema = ema
        self._optimizers = build_optimizers(config, weights, block_matrices)
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._peak_rates = [group["lr"] for group in self._groups]
        self.lr_scale = 1.0
        """The learning rate factor of the current stage and its batch size."""

    def rate(self, step: int) -> float:
        return self._peak_rates[0] * self.lr_scale * lr_factor(self._config, step)

    def gradient_norm(self) -> Tensor:
        """Returns the unscaled gradient norm, on the device."""
        return _norm(self._gradients()) / self.loss_scale.factor

    @torch.no_grad()
    def layer_norms(self) -> NormsByLayer:
        layers: dict[str, list[nn.Parameter]] = {}
        for name, weight in self.weights.items():
            layers.setdefault(name.removesuffix(".weight").removesuffix(".bias"), []).append(weight)
        gradients = [_norm([w.grad for w in layer if w.grad is not None]) for layer in layers.values()]
        weights = [_norm(layer) for layer in layers.values()]
        return NormsByLayer(
            dict(zip(layers, (torch.stack(gradients) / self.loss_scale.factor).tolist(), strict=True)),
            dict(zip(layers, torch.stack(weights).tolist(), strict=True)),
        )

    @torch.no_grad()
    def apply(self, step: int, norm: float) -> None:
        if (factor := clip_factor(self._config, step, norm) / self.loss_scale.factor) != 1:
            multiply_all(self._gradients(), factor)
        for group, peak in zip(self._groups, self._peak_rates, strict=True):
            group["lr"] = peak * self.lr_scale * lr_factor(self._config, step)
        for optimizer in self._optimizers:
            optimizer.step()
        if self._ema.on_host:
            for name, average in self.average.items():
                average.lerp_(self.weights[name].cpu(), 1 - ema_decay(self._ema, step))
        elif self.average:
            averages, weights = list(self.average.values()), [weight.detach() for weight in self.weights.values()]
            lerp_all(averages, weights, 1 - ema_decay(self._ema, step))
        self._end(finite=True)

    def skip(self) -> None:
        self._end(finite=False)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swaps the EMA weights into the model, if there are any."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state(self) -> OptimizerState:
        return optimizer_state(self._optimizers, self.weights)

    def load_state(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        load_optimizer_state(self._optimizers, self.weights, tensors, values)

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def _end(self, *, finite: bool) -> None:
        self.loss_scale.record(finite)
        if self._keep_gradients:
            zero_all(self._gradients())
            return
        for weight in self.weights.values():
            weight.grad = None

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self.average.items():
            raw = self.weights[name].clone()
            self.weights[name].copy_(average)
            average.copy_(raw)
