"""What a launcher and its configs say about a run."""

from dataclasses import dataclass


@dataclass
class Job:
    """None is what they leave open."""

    ranks: int | None = None
    zero_stage: int = 0
    shard_group: int | None = None
    """Ranks that share one copy of the state, where that is not all of them."""
    offloads_optimizer: bool = False
    precision: str | None = None
    accumulation: int | None = None
    clip_norm: float | None = None
    compiles: bool = False
    cpu_only: bool = False
