"""8-bit arithmetic, and the choice of an attention kernel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.model.compat import convert_tensors, int8_product
from reeltrain.model.quantised import EightBitLinear, placing
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, metrics, stored, train

CPU = torch.device("cpu")


def layers(inputs, outputs, format_name):
    torch.manual_seed(0)
    exact = nn.Linear(inputs, outputs).requires_grad_(False)
    layer = EightBitLinear(exact, format_name)
    convert_tensors(layer, placing(CPU))
    layer.fill(exact.weight)
    return exact, layer


def both_passes(layer, x, gradient):
    output = layer(x := x.clone().requires_grad_())
    return output, *torch.autograd.grad(output, x, gradient.type_as(output))


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("format_name", "vnni", "limit"), [("int8", True, 0.02), ("int8", False, 0.03), ("fp8", True, 0.07)]
)
@given(st.integers(1, 40), st.sampled_from([(16, 48), (64, 32), (80, 128)]))
def test_both_passes_are_close_and_each_token_stands_alone(format_name, vnni, limit, tokens, sides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)  # without it, inputs have 7 bits
        check_both_passes(*layers(*sides, format_name), limit, tokens, sides)


def check_both_passes(exact, layer, limit, tokens, sides):
    x, gradient = (torch.randn(2, tokens, side) * torch.logspace(-3, 3, 2)[:, None, None] for side in sides)
    found = both_passes(layer, x, gradient)
    for ours, expected, alone in zip(
        found, both_passes(exact, x, gradient), both_passes(layer, x[:1], gradient[:1]), strict=True
    ):
        assert 0 < error(ours[1], expected[1]) < limit
        assert error(ours[0], expected[0]) < limit
        assert error(ours[:1], alone) < limit / 4
    assert error(layer.dequantised(torch.float32), exact.weight) < limit


@pytest.mark.parametrize("vnni", [False, True])
def test_the_largest_int8_sums_are_exact(vnni, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    exact, layer = layers(256, 64, "int8")
    rows, columns = (torch.randint(-1, 2, (32, 256)) * int(largest) for largest in (layer.largest_input, 127))
    assert torch.equal(int8_product(rows.char(), columns.char().T).long(), rows @ columns.T)
    x = torch.randn(32, 256)
    assert error(layer(x), exact(x)) < (0.012 if vnni else 0.018)


def test_an_outlier_does_not_drown_the_other_channels():
    exact, layer = layers(128, 128, "int8")
    x, gradient = torch.randn(2, 32, 128)
    x[:, 0], gradient[:, 0] = 200, 200
    rotated = both_passes(layer, x, gradient)
    layer.rotates = False
    layer.fill(exact.weight)
    for ours, plain, expected in zip(
        rotated, both_passes(layer, x, gradient), both_passes(exact, x, gradient), strict=True
    ):
        assert error(ours, expected) < error(plain, expected) / 2


@pytest.mark.parametrize("format_name", ["int8", "fp8"])
def test_fp16_does_not_overflow_in_the_sums(format_name):
    exact, layer = layers(128, 64, format_name)
    x, gradient = torch.randn(3, 128) * 100, torch.randn(3, 64) * 1e-3
    for found, expected in zip(both_passes(layer, x.half(), gradient), both_passes(exact, x, gradient), strict=True):
        assert error(found, expected) < 0.07


@pytest.mark.parametrize(("format_name", "kind"), [("int8", "dora"), ("fp8", "lora")])
def test_a_lora_learns_the_same_thing_and_resumes(format_name, kind, clips, tmp_path):
    model = save_wan(tmp_path / "model", transformer={"attention_head_dim": 32, "ffn_dim": 72})
    keys = ["train.steps=2", "optimizer.lr=1e-2", "lora.rank=4", f"lora.kind={kind}"]
    plain, keys = train(model, clips, tmp_path / "plain", *keys), [*keys, f"train.matmul={format_name}"]
    run = train(model, clips, tmp_path / "run", *keys)
    assert metrics(run, "loss") != metrics(plain, "loss")
    assert metrics(run, "loss") == pytest.approx(metrics(plain, "loss"), rel=0.03)
    ours, expected = (
        torch.cat([t.flatten() for n, t in stored(each, "optimizer").items() if n.endswith("B.weight/exp_avg")])
        for each in (run, plain)
    )
    assert torch.cosine_similarity(ours, expected, dim=0) > 0.98
    train(model, clips, tmp_path / "resumed", *keys, "train.steps=1")
    assert_same_run(run, train(model, clips, tmp_path / "resumed", *keys, "train.swap_blocks=2", "train.recompute=all"))
    assert reeltrain.load(run / "final").sample("a", steps=1, frames=1).frames.std() > 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("train.matmul=int8 lora.rank=0", "train.matmul is for frozen weights"),
        ("train.matmul=int8 model.quantize=nf4", "in another"),
        ("train.attention=flash3 train.device=cpu", "needs an H100"),
    ],
)
def test_what_cannot_work_is_refused(keys, message, wan, clips, tmp_path):
    with pytest.raises(ReeltrainError, match=message):
        train(wan, clips, tmp_path, *keys.split())
