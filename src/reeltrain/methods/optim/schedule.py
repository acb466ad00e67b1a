"""Learning rate, clipping and averaging as pure functions of the step, which counts updates from 1."""

import math

from reeltrain.methods.optim.config import EmaConfig, OptimizerConfig

_SPIKE_RATIO = 5.0
_STRONGEST_DAMPING = 10.0


def lr_factor(config: OptimizerConfig, step: int) -> float:
    """The share of the peak rate. The first update is not wasted at zero, and neither is the last."""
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
    """What a gradient of this norm is multiplied by."""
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
