"""A method with two networks and two optimizers gets all that a run promises."""

import pytest
import torch

import reeltrain
from reeltrain.training.contract import Contract
from tests.support.jobs import finish
from tests.support.runs import metrics, stored, train

OPPOSED = ["method.class=tests.plugins.unpackaged:Opposed", "method.rival_updates=2"]
MODES = {"lora": ["lora.rank=4", "ema.decay=0.5"], "full": ["lora.rank=0"]}


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.fixture(scope="module")
def contract(mode, wan, tmp_path_factory):
    return Contract(
        [f"model.name={wan}", *OPPOSED, *mode], tmp_path_factory.mktemp("runs"), lambda keys: finish(2, keys)
    )


@pytest.mark.parametrize("check", ["resume", "export", "packing", "meta_device", "plan", "ranks"])
def test_contract(contract, check):
    getattr(contract, f"check_{check}")()


def test_the_other_network_starts_equal_and_leaves_the_default_one_alone(mode, wan, clips, tmp_path):
    plain, both = (train(wan, clips, tmp_path / name, *mode, *keys) for name, keys in (("a", []), ("b", OPPOSED)))
    assert metrics(both, "loss/diffusion") == metrics(plain, "loss")
    weights, expected = stored(both), stored(plain)
    assert weights.keys() == expected.keys() | {f"extra.rival.{name}" for name in expected}
    torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=0)
    moved = [(weights[f"extra.rival.{name}"] - expected[name]).abs().max() for name in expected]
    assert 0 < max(moved) < 12 * 1.01e-4  # Adam moves a weight by about the rate, in each of 8 + 4 updates
    assert stored(both, "ema").keys() == stored(plain, "ema").keys()
    videos = [reeltrain.load(run / "final").sample("a cat", steps=2).frames for run in (plain, both)]
    assert (videos[0] == videos[1]).all()
