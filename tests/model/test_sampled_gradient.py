"""The sampled backward pass of attention, against the formula in float64."""

from contextlib import contextmanager
from itertools import product

import pytest
import torch
from torch import nn

from reeltrain.model.attention import attention, in_parts
from reeltrain.model.sampled import backward, choice
from reeltrain.model.sampled.sampler import SHARES, AttentionSampler
from reeltrain.model.sampled.shares import MOST_VARIANCE, Measurement, smallest_shares
from tests.model.test_gpu_kernels import by_formula


class Layer(nn.Module):
    """Its attention is sharp enough that some blocks matter more than others."""

    def __init__(self, bias=None):
        super().__init__()
        self.project, self.bias = nn.Linear(16, 48, dtype=torch.float64), bias

    def forward(self, x, attend=attention):
        query, key, value = self.project(x).unflatten(2, (3, 2, 8)).unbind(2)
        return x + attend(3 * query, key + 2 * query + 1, 3 * value, bias=self.bias)


def formula(query, key, value, bias):
    return by_formula(query, key, value, 0 if bias is None else bias)


def gradients(layers, x, attend=attention):
    for layer in layers:
        x = layer(x, attend)
    return torch.autograd.grad(x.sin().sum(), [layer.project.weight for layer in layers])


def flat(parts):
    return torch.cat([part.flatten() for part in parts])


@contextmanager
def sampling(layers, share):
    sampler = AttentionSampler(len(layers), always=True)
    sampler.shares = [share] * len(layers)
    with sampler.installed(layers):
        yield sampler


def hidden_keys(rows, tokens):
    bias = torch.zeros(rows, 1, 1, tokens, dtype=torch.float64)
    bias[0, ..., -40:], bias[..., 3] = -torch.inf, 2.5
    return bias


@pytest.mark.parametrize("share", [1, 1 - 1e-12], ids=["by torch's kernel", "by blocks"])
@pytest.mark.parametrize(("tokens", "biased"), [(128, False), (171, True), (20, False)])
def test_all_blocks_together_are_the_exact_gradient(share, tokens, biased, monkeypatch):
    monkeypatch.setattr(backward, "VALUES_AT_ONCE", tokens * 8)  # a head at a time
    torch.manual_seed(tokens)
    layers, x = [Layer(hidden_keys(2, tokens) if biased else None)], torch.randn(2, tokens, 16, dtype=torch.float64)
    with sampling(layers, share) as sampler:
        sampler.begin_pass([(0,), (1,)])
        found = gradients(layers, x)
    torch.testing.assert_close(found, gradients(layers, x, formula), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_mean_converges_on_the_exact_gradient_as_one_over_the_root_of_n():
    torch.manual_seed(0)
    layers, x = [Layer(hidden_keys(1, 150)) for _ in range(2)], torch.randn(1, 150, 16, dtype=torch.float64)
    exact, draws = flat(gradients(layers, x, formula)), []
    with sampling(layers, 0.3) as sampler:
        for seed in range(256):
            sampler.begin_pass([(seed,)])
            draws.append(flat(gradients(layers, x)) - exact)
    errors = {
        n: torch.stack(draws).unflatten(0, (-1, n)).mean(1).square().sum(1).mean().sqrt().item() for n in (1, 16, 256)
    }
    assert errors[1] > 0.1 * exact.norm()
    assert errors[16] * 4 == pytest.approx(errors[1], rel=0.25)
    assert errors[256] * 16 == pytest.approx(errors[1], rel=0.5)


def test_a_sample_draws_the_same_blocks_beside_others():
    torch.manual_seed(0)
    layers, x = [Layer()], torch.randn(2, 200, 16, dtype=torch.float64)

    def of(*rows):
        sampler.begin_pass([(row,) for row in rows])
        return flat(gradients(layers, x[list(rows)]))

    with sampling(layers, 0.3) as sampler:
        torch.testing.assert_close(of(0, 1), of(0) + of(1))


@pytest.mark.parametrize("seed", range(5))
def test_probabilities_follow_the_scores_and_each_weight_has_the_mean_one(seed):
    torch.manual_seed(seed)
    scores, share = (3 * torch.randn(3, 12, 12)).exp() * 10.0 ** (seed * 5 - 12), 0.05 + 0.2 * seed
    chances = choice.probabilities(scores, share)
    assert chances.mean((1, 2)).tolist() == pytest.approx([share] * 3, rel=1e-4)
    for own, of_head in zip(chances, scores, strict=True):
        ratios = (own / of_head)[own < 1]
        assert ratios.max() < 1.001 * ratios.min()
        assert (of_head[own == 1] * ratios.max() >= 0.999).all()
    offsets = (torch.arange(400) + 0.5) / 400
    drawn = torch.stack([choice.draw(chances, offset.expand(12)) for offset in offsets])
    assert ((drawn.mean(0) - 1).abs() * chances).max() < 1 / 300


def test_ordering_gathers_the_attention_of_scattered_groups_in_few_blocks():
    torch.manual_seed(0)
    group = torch.randperm(512) % 16
    query, key = (2 * torch.randn(16, 32))[group] + 0.2 * torch.randn(2, 1, 512, 32)
    orders = choice.similar_together(query, key, 16)
    assert all(sorted(order[0].tolist()) == list(range(512)) for order in orders)

    def mass_in_a_quarter(rows, columns):
        weights = (query[0, rows] @ key[0, columns].T / 32**0.5).softmax(1)
        return weights.view(16, 32, 16, 32).sum((1, 3)).flatten().topk(64).values.sum() / 512

    assert mass_in_a_quarter(orders[0][0], orders[1][0]) > 0.95 > 0.5 > mass_in_a_quarter(*[slice(None)] * 2)


def test_the_shares_are_the_smallest_that_keep_the_budget():
    ladder = [*SHARES, 1.0]
    errors = torch.tensor([[scale * (1 / share - 1) for share in ladder] for scale in (0.001, 0.01, 0.04)]).double()
    shares, total = smallest_shares(errors, 0.12)
    every = (
        sum(ladder[n] for n in picks)
        for picks in product(range(len(ladder)), repeat=3)
        if sum(float(errors[layer, n]) for layer, n in enumerate(picks)) <= total + 1e-12
    )
    assert 0.09 < total <= 0.12
    assert sum(shares) == pytest.approx(min(every))
    assert shares == sorted(shares)


@pytest.mark.slow
def test_chosen_shares_keep_the_variance_under_a_tenth_where_one_small_share_does_not():
    torch.manual_seed(0)
    layers, clips = [Layer() for _ in range(3)], torch.randn(8, 1, 1024, 16, dtype=torch.float64)

    def gradient(number):
        sampler.begin_pass([(number,)])
        return [part.flatten() for part in gradients(layers, clips[number])]

    def added_on_other_clips(shares):
        sampler.shares = shares
        return (torch.stack([flat(gradient(n)) for n in range(4, 8)]) - exact).square().sum(1).mean() / exact.var(
            0
        ).sum()

    exact = torch.stack([flat(gradients(layers, clip, formula)) for clip in clips[4:]])
    with sampling(layers, 1) as sampler:
        measurement = Measurement(sampler, gradient, 4, torch.device("cpu"))
        shares, _ = measurement.choose(lambda share: True)
        assert min(shares) < 1
        assert added_on_other_clips(shares) < MOST_VARIANCE < added_on_other_clips([0.04] * 3)
        assert measurement.choose(lambda share: False).shares == [1, 1, 1]


@pytest.mark.parametrize(("rows", "tokens"), [(1, 3), (2, 40), (1, 6145), (2, 8192)])
def test_cross_attention_in_parts_equals_the_formula(rows, tokens):
    torch.manual_seed(0)
    parts = [torch.randn(rows, length, 2, 8, dtype=torch.float64, requires_grad=True) for length in (tokens, 5, 5)]
    outputs = in_parts(*parts, 8**-0.5).flatten(2), by_formula(*parts, 0)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), parts) for output in outputs))
