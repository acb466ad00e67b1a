from reeltrain.core.section import Count, MayChange, Positive, Section


class ParallelConfig(Section):
    """How several GPUs share the work. These change results only by rounding."""

    shard: MayChange[Count] = 1
    """FSDP: how many GPUs share one copy of the weights, gradients and optimizer state."""
    sequence: MayChange[Count] = 1
    """Sequence parallelism: how many GPUs share the tokens of one clip."""
    keep_gathered: MayChange[bool] = False
    """Keep sharded weights gathered from the forward pass to the backward one: ZeRO-2 rather than ZeRO-3."""
    offload_optimizer: MayChange[bool] = False
    """Keep trained weights, gradients and optimizer state in RAM, and update them on the CPU."""
    timeout_minutes: MayChange[Positive] = 30.0
    """A step that takes longer is a hang: every rank writes its stack to its log, and the job ends."""

    def replicates(self, ranks: int) -> bool:
        """Whether every rank holds the whole model, so that DDP averages the gradients."""
        return ranks > 1 and not self.sharded

    @property
    def sharded(self) -> bool:
        return self.shard > 1 or self.offload_optimizer
