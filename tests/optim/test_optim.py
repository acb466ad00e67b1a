import pytest
import torch
from diffusers.optimization import get_scheduler

from reeltrain.methods.optim.config import OptimizerConfig, clip_factor, lr_factor
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, metrics, stored, train


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine_restarts", "cycles": 3}, "cosine_with_restarts", {"num_cycles": 3}),
        ({"schedule": "polynomial", "power": 2}, "polynomial", {"power": 2}),
    ],
)
def test_schedules_match_diffusers_after_a_warm_up_that_wastes_no_step(ours, name, options):
    config = OptimizerConfig(warmup_steps=4, decay_steps=20, **ours)
    stock = get_scheduler(
        name, torch.optim.SGD([torch.zeros(1)], lr=1), num_warmup_steps=4, num_training_steps=20, **options
    )
    expected = [0.25, 0.5, 0.75, 1] + [stock.lr_lambdas[0](done) for done in range(4, 21)]
    assert [lr_factor(config, step) for step in range(1, 22)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "step", "norm", "clipped"),
    [
        ({}, 1, 0.5, 0.5),
        ({}, 1, 30, 1),
        ({"clip_norm": None}, 1, 30, 30),
        ({"clip_start_step": 10}, 10, 30, 30),
        ({"clip_start_step": 10}, 11, 30, 1),
        ({"clip_initial_ratio": 5}, 1, 30, 5),
        ({"clip_initial_ratio": 5, "clip_damp_spikes": True}, 501, 30, 3),
        ({"clip_damp_spikes": True}, 1001, 4, 1),
        ({"clip_damp_spikes": True}, 1001, 8, 1 / 8),
        ({"clip_damp_spikes": True}, 1001, 30, 1 / 10),
    ],
)
def test_clipping(keys, step, norm, clipped):
    assert norm * clip_factor(OptimizerConfig(**keys), step, norm) == pytest.approx(clipped, rel=1e-5)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its feed-forward layers are large enough to get 8-bit state."""
    return save_wan(tmp_path_factory.mktemp("wide"), transformer={"ffn_dim": 256, "num_layers": 1})


@pytest.mark.parametrize(
    ("name", "lr", "state"),
    [
        ("adamw", 1e-2, "exp_avg"),
        ("adamw_8bit", 1e-2, "absmax1"),
        ("prodigy", 5, "p0"),
        ("came", 3e-3, "exp_avg_res_row"),
        ("muon", 1e-2, "momentum_buffer"),
    ],
)
def test_each_optimizer_learns_and_resumes_exactly(wide, clips, tmp_path, name, lr, state):
    options = [f"optimizer.name={name}", f"optimizer.lr={lr}", "lora.rank=0", "objective.prediction=clean"]
    options += ["optimizer.schedule=cosine", "optimizer.decay_steps=100", "ema.decay=0.9", "train.steps=40"]
    unbroken = train(wide, clips / "0.mp4", tmp_path / "unbroken", *options)
    train(wide, clips / "0.mp4", tmp_path / "resumed", *options, "train.steps=17")
    assert_same_run(train(wide, clips / "0.mp4", tmp_path / "resumed", *options), unbroken)
    assert any(key.endswith(f"/{state}") for key in stored(unbroken, "optimizer"))
    assert metrics(unbroken, "loss")[-1] < 0.8 * metrics(unbroken, "loss")[0]
