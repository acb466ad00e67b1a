"""Reward tuning (Zheng et al. 2025, "DiffusionNFT: Online Diffusion Reinforcement with Forward Process").

A lagging copy of the model makes a group of videos for each prompt. The model then moves towards denoising those that
earned more than their group, and away from the others.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.objective import Draw
from reeltrain.diffusion.rollout import Streams
from reeltrain.diffusion.times import few_step_levels
from reeltrain.methods.config import NftConfig
from reeltrain.methods.flows import ByNoiseLevel, RolloutMethod, differences, error_scale, filled, sample_of
from reeltrain.methods.method import MEASURE, Phase, Terms
from reeltrain.model.names import DEFAULT

OLD = "old"
_MOST_ADVANTAGE, _ROUNDING = 5.0, 1e-6
_LAG_PER_STEP, _MOST_LAG = 0.001, 0.5


class Nft(RolloutMethod):
    Config = NftConfig
    networks = (DEFAULT, OLD)

    @property
    def sample_count(self) -> int:
        return self.config.group_size

    def sampling_network(self, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        return self.predict(noisy, time, batch, OLD)

    def generate(self, batch: Batch, by_level: ByNoiseLevel) -> list[Streams]:
        levels, samples = [*few_step_levels(self.config.steps, self.objective.config.shift), 0.0], []
        for number in range(self.sample_count):
            latents = self.noise(batch, f"rollout {number}")
            for level, later in pairwise(levels):
                clean = self.guided(by_level(level), latents, time := filled(batch, level), batch)
                latents = self.stepped(latents, clean, time, filled(batch, later), batch)
            samples.append(latents)
        return samples

    def with_rewards(self, batch: Batch, rewards: np.ndarray) -> Batch:
        """`rewards` are those of the whole step, [slots, rewards, group]. Their scales do not matter."""
        centred = rewards - rewards.mean(2, keepdims=True)
        spread = centred.std((0, 2), keepdims=True)
        is_varied = spread > _ROUNDING * np.abs(rewards).max((0, 2), keepdims=True)
        weights = np.array([reward.weight for reward in self.config.rewards])
        advantages = np.einsum("srg,r->sg", centred / np.where(is_varied, spread, np.inf), weights)
        own = {"advantages": advantages / (np.linalg.norm(weights) or 1), "rewards": rewards.mean(2)}
        rows = {name: torch.from_numpy(values[list(batch.ids)]).to(batch.latents) for name, values in own.items()}
        return batch.with_targets(**rows)

    def for_trial(self, batch: Batch) -> Batch:
        zeros = partial(batch.latents.new_zeros, len(batch.latents))
        return (
            super()
            .for_trial(batch)
            .with_targets(advantages=zeros(self.sample_count), rewards=zeros(len(self.config.reward)))
        )

    def phases(self, step: int) -> Sequence[Phase]:
        draws = product(range(self.sample_count), range(self.config.noise_levels))
        first, *more = (partial(self._terms, *each) for each in draws)
        return [Phase(DEFAULT, first, tuple(more))]

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        weights, lag = self.optimizers(), min(_LAG_PER_STEP * step, _MOST_LAG)
        for old, new in zip(weights[OLD].values(), weights[DEFAULT].values(), strict=True):
            old.lerp_(new, 1 - lag)

    def _terms(self, number: int, repeat: int, batch: Batch, draw: Draw) -> Terms:
        config, sample = self.config, sample_of(batch, number)
        time = self.time(batch, f"level {repeat}")  # one for the whole group, so that only the rewards differ
        noisy = self.noised(sample, self.noise(batch, f"sample {number} {repeat}"), time, batch)
        old = self.clean(OLD, noisy, time, batch)
        base = self.clean(None, noisy, time, batch) if config.kl else None
        new = self.clean(DEFAULT, noisy, time, batch)

        def error(beta: float) -> Tensor:
            errors = differences(tuple(start.lerp(end, beta) for start, end in zip(old, new, strict=True)), sample)
            return self.mean(map(torch.div, map(torch.square, errors), error_scale(errors, batch)), batch)

        good = (batch.targets["advantages"][:, number] / _MOST_ADVANTAGE).clamp(-1, 1) / 2 + 0.5
        terms = {"nft": _MOST_ADVANTAGE / config.beta * error(-config.beta).lerp(error(config.beta), good)}
        if base:
            terms["kl"] = config.kl * self.mean(map(torch.square, differences(new, base)), batch)
        rewards = zip(config.rewards, batch.targets["rewards"].unbind(1), strict=True)
        return terms | {f"{MEASURE}reward/{reward.name}": values for reward, values in rewards}
