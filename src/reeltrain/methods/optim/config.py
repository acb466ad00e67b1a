"""The optimizer and EMA settings, and their schedules as pure functions of the step, which counts from 1."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from reeltrain.core.section import Count, Decay, MayChange, Natural, NonNegative, OnResume, Positive, Section, Share

DECAYING = ("linear", "cosine", "cosine_restarts", "polynomial")


class OptimizerConfig(Section):
    """The update rule, its learning rate over time, and gradient clipping."""

    name: Literal["adamw", "adamw_8bit", "prodigy", "came", "muon"] = "adamw"
    """Muon updates the matrices inside the blocks and leaves the rest to AdamW, at the same rate."""
    lr: MayChange[Positive] = 1e-4
    """The peak learning rate. The default is 1e-5 for a full fine-tune, and 1 for Prodigy."""
    text_encoder_lr: MayChange[Positive | None] = None
    """The peak rate of the text encoder's LoRA. The default is half of `lr`."""
    scale_lr: MayChange[Literal["none", "linear", "sqrt"]] = "none"
    """Multiply the rates by the batch size, or by its square root."""
    betas: MayChange[tuple[Decay, Decay]] = (0.9, 0.999)
    """Decay of the first and second moments."""
    beta3: MayChange[Decay | None] = None
    """CAME's decay of instability (0.9999 if unset), or Prodigy's of its step estimate."""
    eps: MayChange[Positive] = 1e-8
    """Added to the denominator of the update."""
    weight_decay: MayChange[NonNegative] = 0.01
    """Decoupled weight decay."""
    text_encoder_weight_decay: MayChange[NonNegative | None] = None
    """Weight decay of the text encoder's LoRA. The default is `weight_decay`."""
    decouple: MayChange[bool] = True
    """Prodigy: decay weights as AdamW does."""
    bias_correction: MayChange[bool] = True
    """Prodigy: correct the moments' bias as Adam does."""
    safeguard_warmup: MayChange[bool] = True
    """Prodigy: keep the warm-up out of the step estimate."""
    schedule: MayChange[Literal["constant", "linear", "cosine", "cosine_restarts", "polynomial"]] = "constant"
    """The learning rate scheduler: how the rate falls after the warm-up."""
    warmup_steps: MayChange[Natural] = 20
    """Updates over which the rate rises linearly to its peak."""
    decay_steps: MayChange[Count | None] = None
    """The step at which the decay ends. The default is the run's length at its first start, and then stays."""
    further_decays: MayChange[list[tuple[Count, Count]]] = Field(default=[])
    """The start and end step of each later decay. Extending a run whose learning rate has reached 0 adds one."""
    final_lr_ratio: MayChange[Share] = 0.0
    """The rate at the end of the decay, as a share of the peak."""
    cycles: MayChange[Count] = 1
    """How many times the cosine falls."""
    power: MayChange[Positive] = 1.0
    """Exponent of the polynomial decay."""
    clip_norm: MayChange[Positive | None] = 1.0
    """The largest gradient norm; null turns clipping off."""
    clip_start_step: MayChange[Natural] = 0
    """Clip only after this many updates."""
    clip_initial_ratio: MayChange[Annotated[float, Field(ge=1)]] = 1.0
    """The limit starts at this multiple of `clip_norm` and falls to it over `clip_decay_steps`."""
    clip_decay_steps: MayChange[Count] = 1000
    """Updates over which the limit falls, and after which spikes are damped."""
    clip_damp_spikes: MayChange[bool] = False
    """Shrink a gradient that is q > 5 times the limit to the limit / min(q, 10)."""

    only_with: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {
        "beta3": ("name", ("came", "prodigy")),
        "eps": ("name", ("adamw", "adamw_8bit", "prodigy", "muon")),
        "decouple": ("name", ("prodigy",)),
        "bias_correction": ("name", ("prodigy",)),
        "safeguard_warmup": ("name", ("prodigy",)),
        "decay_steps": ("schedule", DECAYING),
        "further_decays": ("schedule", DECAYING),
        "final_lr_ratio": ("schedule", DECAYING),
        "cycles": ("schedule", ("cosine_restarts",)),
        "power": ("schedule", ("polynomial",)),
    }


class EmaConfig(Section):
    """An exponential moving average of the trained weights, which samples and `final/` then use."""

    decay: Annotated[Decay, OnResume.WHILE_ON] = 0.0
    """The share of the average that each update keeps; 0 turns the average off."""
    start_step: MayChange[Natural] = 0
    """The average equals the weights up to this step."""
    warmup: MayChange[bool] = True
    """Cap the decay at (1 + n) / (10 + n) after n updates, so that early weights fade quickly."""
    on_host: MayChange[bool] = False
    """Keep the average in host memory, at the cost of copying the weights there at each update."""


_SPIKE_RATIO = 5.0
_STRONGEST_DAMPING = 10.0


def lr_factor(config: OptimizerConfig, step: int) -> float:
    """Returns the share of the peak learning rate. Neither the first nor the last update gets 0."""
    warmup, length = config.warmup_steps, config.decay_steps
    if begun := [(start, end) for start, end in config.further_decays if start < step]:
        start, end = begun[-1]
        step, length = step - start, end - start
        warmup = min(warmup, length // 2)
    if step <= warmup:
        return step / warmup
    if config.schedule == "constant" or length is None:
        return 1.0
    done = (step - 1 - warmup) / max(length - warmup, 1)
    if done >= 1:
        left = 0.0
    elif config.schedule in ("linear", "polynomial"):
        left = (1 - done) ** config.power
    else:
        left = 0.5 * (1 + math.cos(math.pi * (done * config.cycles % 1)))
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * left


def batch_lr_scale(config: OptimizerConfig, batch_size: int) -> float:
    return {"none": 1.0, "linear": float(batch_size), "sqrt": math.sqrt(batch_size)}[config.scale_lr]


def clip_factor(config: OptimizerConfig, step: int, norm: float) -> float:
    if config.clip_norm is None or step <= config.clip_start_step:
        return 1.0
    left = max(1 - (step - 1) / config.clip_decay_steps, 0.0)
    limit = config.clip_norm * (1 + (config.clip_initial_ratio - 1) * left)
    if config.clip_damp_spikes and left == 0 and norm > _SPIKE_RATIO * limit:
        limit /= min(norm / limit, _STRONGEST_DAMPING)
    return min(limit / (norm + 1e-6), 1.0)


def ema_decay(config: EmaConfig, step: int) -> float:
    updates = step - config.start_step
    if updates <= 0:
        return 0.0
    return min(config.decay, (1 + updates) / (10 + updates)) if config.warmup else config.decay
