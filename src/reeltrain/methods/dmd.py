"""Distribution matching distillation without a GAN (Yin et al. 2024, "Improved Distribution Matching Distillation").

The student's samples move along the difference between two scores: the guided teacher's, and that of a critic which
keeps learning the student's samples.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch

from reeltrain.core.batch import Batch
from reeltrain.core.objective import Draw
from reeltrain.diffusion.rollout import Streams
from reeltrain.diffusion.times import few_step_levels
from reeltrain.methods.config import DmdConfig
from reeltrain.methods.flows import ByNoiseLevel, RolloutMethod, differences, error_scale, filled, sample_of
from reeltrain.methods.method import Phase, Terms
from reeltrain.model.names import DEFAULT

CRITIC = "critic"


class Dmd(RolloutMethod):
    """One rollout serves a whole step, since it passes through every level. The authors make one for each update."""

    Config = DmdConfig
    networks = (DEFAULT, CRITIC)

    @cached_property
    def sigmas(self) -> list[float]:
        return few_step_levels(self.config.steps, self.objective.config.shift)

    @cached_property
    def exits(self) -> list[int]:
        """The denoising steps that this network serves: all, or an expert's."""
        return [number for number, level in enumerate(self.sigmas) if self.denoiser.family.serves(level)]

    @property
    def sample_count(self) -> int:
        return self.exits[-1] + 1

    def lr_scale(self, network: str) -> float:
        return self.config.critic_lr_ratio if network == CRITIC else 1.0

    def generate(self, batch: Batch, by_level: ByNoiseLevel) -> list[Streams]:
        """Returns the clean estimate of each denoising step."""
        samples: list[Streams] = []
        for number, level in enumerate(self.sigmas[: self.sample_count]):
            noisy = self._input(batch, number, samples[-1] if samples else None)
            samples.append(self.clean(by_level(level), noisy, filled(batch, level), batch))
        return samples

    def phases(self, step: int) -> Sequence[Phase]:
        """The student goes first, so that it is judged on samples that the critic has not been fitted to."""
        exits, count = self.exits, self.config.critic_updates
        critics = (partial(self._critic_loss, exits[(step * count + n) % len(exits)], n) for n in range(count))
        student = partial(self._student_loss, exits[(step - 1) % len(exits)])
        return [Phase(DEFAULT, student), *(Phase(CRITIC, losses) for losses in critics)]

    def _input(self, batch: Batch, number: int, earlier: Streams | None) -> Streams:
        noise = self.noise(batch, f"rollout {number}")
        return self.noised(earlier, noise, filled(batch, self.sigmas[number]), batch) if earlier else noise

    def _student_loss(self, number: int, batch: Batch, draw: Draw) -> Terms:
        sample = sample_of(batch, number)
        noisy = self.noised(sample, self.noise(batch, "student"), draw.time, batch)
        real, fake = self.guided(None, noisy, draw.time, batch), self.clean(CRITIC, noisy, draw.time, batch)
        directions = map(torch.div, differences(fake, real), error_scale(differences(sample, real), batch))
        # The same pass as in the rollout, now with a gradient. It comes last, so that no other runs beside its graph.
        start = self._input(batch, number, sample_of(batch, number - 1) if number else None)
        made = self.clean(DEFAULT, start, filled(batch, self.sigmas[number]), batch)
        errors = ((own - own.detach() + direction).square() for own, direction in zip(made, directions, strict=True))
        return {"dmd": self.mean(errors, batch) / 2}

    def _critic_loss(self, number: int, update: int, batch: Batch, draw: Draw) -> Terms:
        sample, noise = sample_of(batch, number), self.noise(batch, f"critic {update}")
        audio = batch.audio and replace(batch.audio, latents=sample[1]).with_targets(noise=noise[1])
        draw = Draw(self.time(batch, f"critic {update}"), noise[0])
        terms, _ = self.diffusion_loss(self.noised_pass(replace(batch, latents=sample[0], audio=audio), draw))
        return {CRITIC: torch.stack(list(terms.values())).sum(0)}
