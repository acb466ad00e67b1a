"""Dynamic loss scaling, which keeps fp16 gradients from underflowing.

torch's GradScaler would cost a second host sync and pass over the gradients. This one rides on the gradient norm,
which the update reads anyway, and its factor is undone by the multiplication that clips.
"""

from dataclasses import dataclass

_INITIAL = 2.0**12
_GROW_AFTER = 500


@dataclass
class LossScale:
    enabled: bool
    scale: float = _INITIAL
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
