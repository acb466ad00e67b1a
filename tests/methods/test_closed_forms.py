"""Each loss on Gaussian data with a linear network, where the right answer has a formula."""

import math
from contextlib import nullcontext
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from reeltrain.core.batch import Batch
from reeltrain.core.objective import collate_draws
from reeltrain.core.rng import Slot
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.flow import RectifiedFlow
from reeltrain.methods.dmd import Dmd
from reeltrain.methods.dpo import Dpo
from reeltrain.methods.flows import with_samples
from reeltrain.methods.method import summed
from reeltrain.methods.nft import Nft

MEAN, SPREAD, SHAPE, COUNT = 0.5, 0.6, (1, 1, 1, 16, 32), 8


def posterior(noisy, time, mean, spread):
    """The expected clean value of N(mean, spread²), given a noisy one."""
    gain = (1 - time) * spread**2 / ((1 - time) ** 2 * spread**2 + time**2)
    return mean + gain * (noisy - (1 - time) * mean)


class Gaussian(nn.Module):
    """Denoises N(MEAN, SPREAD²), or N(0, SPREAD²) for the label 0. Each of `levels` adds a linear term of its own."""

    has_adapters, blocks = False, ()
    family = SimpleNamespace(serves=lambda time: True, expert=None)

    def __init__(self, levels):
        super().__init__()
        self.levels = torch.tensor(levels)
        self.mean, self.spread = nn.Parameter(torch.tensor(MEAN)), nn.Parameter(torch.tensor(SPREAD))
        self.slope, self.offset = (nn.Parameter(torch.zeros(len(levels))) for _ in range(2))

    def forward(self, noisy, time, batch):
        own = torch.isclose(time[:, None], self.levels).float()
        slope, offset, time, label = (
            value.view(-1, 1, 1, 1, 1) for value in (own @ self.slope, own @ self.offset, time, batch.inputs["label"])
        )
        return posterior(noisy, time, self.mean * label, self.spread) + slope * noisy + offset

    def copy(self):
        return deepcopy(self)

    def frozen(self):
        return self.requires_grad_(False)

    def using(self, adapter):
        return nullcontext()


def build(kind, levels=(1.0,), time_range=(0.0, 1.0), **keys):
    objective = RectifiedFlow(ObjectiveConfig(prediction="clean", time_range=time_range, stratify=True))
    return kind(kind.Config(**keys), Gaussian(levels), objective, {})


def batch_at(method, step, mean=MEAN):
    slots = tuple(Slot(0, step, index, COUNT) for index in range(COUNT))
    clips = mean + SPREAD * torch.randn(COUNT, *SHAPE[1:], generator=torch.Generator().manual_seed(step))
    labels = {"label": torch.ones(COUNT)}, {"negative label": torch.zeros(COUNT)}
    batch = Batch(clips, labels[0], ids=tuple(range(COUNT)), targets=labels[1], slots=slots)
    return batch, collate_draws([method.objective.draw(SHAPE, slot) for slot in slots])


def generated(method, batch):
    with torch.no_grad():
        return method.generate(batch, lambda _: method.sampling_network)


def fit(method, steps, rate, prepare=lambda batch: batch, only=lambda name: True):
    weights = {net: [w for name, w in own.items() if only(name)] for net, own in method.optimizers().items()}
    optimizers = {net: torch.optim.Adam(own, betas=(0.5, 0.99)) for net, own in weights.items()}
    for step in range(1, steps + 1):
        batch, draw = batch_at(method, step)
        batch = prepare(batch)
        for phase in method.phases(step):
            method.zero_grad()
            for part in phase.parts:
                summed(method(batch, draw, part)).mean().backward()
            optimizers[phase.network].param_groups[0]["lr"] = rate * (1 - step / (steps + 1))
            optimizers[phase.network].step()
        method.after_step(step)


@pytest.mark.parametrize("guidance", [1, 2])
def test_dmd_makes_the_guided_teachers_distribution_in_one_step(guidance):
    method = build(Dmd, time_range=(0.02, 0.98), steps=1, guidance=guidance, critic_updates=3)
    with torch.no_grad():
        method.denoiser.slope.fill_(0.1)  # from exactly 0, either sign would do
    fit(method, 120, 0.03, lambda batch: with_samples(batch, generated(method, batch)))
    [(sample,)] = generated(method, batch_at(method, 999)[0])
    assert sample.mean().item() == pytest.approx(guidance * MEAN, abs=0.04)
    assert sample.std().item() == pytest.approx(SPREAD, abs=0.04)


def test_dpo_starts_at_log_2_and_then_follows_its_formula():
    method, shift = build(Dpo, beta=3), 0.2
    method.diffusion_weight = 0
    (chosen, draw), (rejected, _) = batch_at(method, 1, mean=1.0), batch_at(method, 2, mean=0.0)
    pair, [phase] = Batch(**vars(chosen) | {"rejected": rejected}), method.phases(1)
    torch.testing.assert_close(method(pair, draw, phase)["dpo"], torch.full((COUNT,), math.log(2)))

    def gain(clips):
        time = draw.time.view(-1, 1, 1, 1, 1)
        errors = [posterior(clips.lerp(draw.noise, time), time, mean, SPREAD) - clips for mean in (MEAN, MEAN + shift)]
        return (errors[0].square() - errors[1].square()).mean((1, 2, 3, 4))

    with torch.no_grad():
        method.denoiser.mean += shift
    terms, gains = method(pair, draw, phase), (gain(chosen.latents), gain(rejected.latents))
    torch.testing.assert_close(terms["dpo"], torch.log1p(torch.exp(-3 / 2 * (gains[0] - gains[1]))))
    torch.testing.assert_close((terms["measure/chosen_gain"], terms["measure/rejected_gain"]), gains)
    assert terms["dpo"].mean() < math.log(2)


@pytest.mark.parametrize("beta", [0.1, 1.0])
def test_nfts_first_gradient_is_the_advantage_times_that_of_the_error(beta):
    method = build(Nft, reward="motion", group_size=2, noise_levels=1, beta=beta, kl=0)
    batch, draw = batch_at(method, 1)
    rewards = np.tile([[[3.0, 1.0]]], (COUNT, 1, 1))  # an advantage of 1 for the first video
    batch = method.with_rewards(with_samples(batch, [(batch.latents + 1,), (batch.latents,)]), rewards)
    summed(method(batch, draw, method.phases(1)[0])).sum().backward()

    mean, time = torch.tensor(MEAN, requires_grad=True), method.time(batch, "level 0").view(-1, 1, 1, 1, 1)
    noisy = (batch.latents + 1).lerp(method.noise(batch, "sample 0 0")[0], time)
    error = (posterior(noisy, time, mean, SPREAD) - batch.latents - 1).flatten(1)
    (error.square().mean(1) / error.detach().abs().mean(1)).sum().backward()
    torch.testing.assert_close(method.denoiser.mean.grad, mean.grad, rtol=1e-3, atol=0)


def test_the_scale_of_a_reward_does_not_matter_and_its_weight_does():
    method, rewards = build(Nft, reward=["motion", "a:b:-3"]), np.random.default_rng(0).normal(size=(COUNT, 2, 8))
    batch = batch_at(method, 1)[0]
    plain, scaled = (method.with_rewards(batch, own).targets["advantages"] for own in (rewards, rewards * [[500], [1]]))
    centred = rewards - rewards.mean(2, keepdims=True)
    expected = (centred[:, 0] / centred[:, 0].std() - 3 * centred[:, 1] / centred[:, 1].std()) / math.sqrt(10)
    torch.testing.assert_close((plain, scaled), (torch.tensor(expected).float(),) * 2, atol=1e-3, rtol=0)
    assert not method.with_rewards(batch, np.full_like(rewards, 0.1)).targets["advantages"].any()


@pytest.mark.parametrize("sign", [1, -1])
def test_nft_moves_its_samples_towards_the_reward(sign):
    method = build(Nft, reward="motion", group_size=4, steps=4, noise_levels=1)

    def prepare(batch):
        batch = with_samples(batch, generated(method, batch))
        return method.with_rewards(batch, sign * batch.targets["samples"].flatten(2).mean(2)[:, None].numpy())

    fit(method, 20, 0.05, prepare, only=lambda name: name.endswith("mean"))
    assert sign * (generated(method, batch_at(method, 999)[0])[0][0].mean() - MEAN) > 0.2
