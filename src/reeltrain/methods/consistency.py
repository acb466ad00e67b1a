"""Phased consistency distillation (Wang et al. 2024, "Phased Consistency Models").

The noise levels are cut into one phase for each step. From anywhere in a phase, the student learns to jump to where
the guided teacher's small steps would arrive at its end.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from reeltrain.core.batch import Batch
from reeltrain.core.objective import Draw
from reeltrain.diffusion.times import few_step_levels
from reeltrain.families.family import Family
from reeltrain.methods.config import ConsistencyConfig
from reeltrain.methods.flows import FlowMethod, batches_of, differences
from reeltrain.methods.method import Phase, Terms
from reeltrain.model.names import DEFAULT

_BELOW = 1e-3  # a level that equals the boundary belongs to the high-noise expert


def phase_edges(steps: int, shift: float, family: Family) -> list[float]:
    """Returns the noise level of each step. One is moved to where two experts meet, so that no phase needs both."""
    levels = few_step_levels(steps, shift)
    if family.expert and (lower := [level for level in levels if level < family.expert_boundary]):
        levels[levels.index(lower[0])] = max(family.expert_boundary - _BELOW, lower[0])
    return levels


class Consistency(FlowMethod):
    Config = ConsistencyConfig

    @property
    def steps_in_phase(self) -> int:
        return math.ceil(self.config.teacher_steps / self.config.steps)

    @cached_property
    def grid(self) -> list[float]:
        """The teacher's noise levels in this network's phases, rising."""
        family = self.denoiser.family
        edges = [*phase_edges(self.config.steps, self.objective.config.shift, family), 0.0]
        own = [(low, high) for high, low in pairwise(edges) if family.serves(high)][::-1]
        inner = (np.linspace(low, high, self.steps_in_phase + 1)[1:].tolist() for low, high in own)
        return [own[0][0], *(level for phase in inner for level in phase)]

    def phases(self, step: int) -> Sequence[Phase]:
        return [Phase(DEFAULT, self.held_out_loss)]

    def held_out_loss(self, batch: Batch, draw: Draw) -> Terms:
        grid, size = torch.tensor(self.grid, dtype=torch.float32).to(draw.time.device), self.steps_in_phase
        index = torch.searchsorted(grid, draw.time).clamp(1, len(grid) - 1)
        time, later, edge = grid[index], grid[index - 1], grid[(index - 1) // size * size]
        noise = draw.noise, *([batch.audio.targets["noise"]] if batch.audio else [])
        noisy = self.noised(tuple(own.latents for own in batches_of(batch)), noise, time, batch)
        with torch.no_grad():
            target = self.stepped(noisy, self.guided(None, noisy, time, batch), time, later, batch)
            if size > 1:  # at the edge this jump has no length, which anchors the others
                target = self.stepped(target, self.clean(DEFAULT, target, later, batch), later, edge, batch)
        jumped, huber = (
            self.stepped(noisy, self.clean(DEFAULT, noisy, time, batch), time, edge, batch),
            self.config.huber,
        )
        errors = ((error.square() + huber**2).sqrt() - huber for error in differences(jumped, target))
        return {"consistency": self.mean(errors, batch)}
