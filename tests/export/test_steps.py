"""A run's earlier saves, the LoRA under study, and the frozen LoRAs under a run."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import RunFolder
from reeltrain.sampling.grid import at_steps
from tests.support.loras import Q, exported, plain_lora, random, weights_of
from tests.support.runs import assert_same_run, train

RUN = ["train.steps=2", "checkpoint.every=1", "optimizer.lr=0.05", "data.frames=1", "lora.rank=2", "lora.alpha=6"]


def merged(model, strength=1.0):
    return {name.removeprefix("transformer."): weight for name, weight in model.merged(strength)[1].items()}


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
def test_a_pruned_step_has_its_checkpoints_weights(wan, clips, tmp_path, command, kind):
    run = train(wan, clips, tmp_path / "run", *RUN, f"lora.kind={kind}", "ema.decay=0.5")
    checkpoint = shutil.move(RunFolder(run).checkpoint_path(1), tmp_path / "pruned")
    expected, newest = TrainedModel.open(checkpoint), TrainedModel.open(run)

    assert command("export", run, "--step", 1, "--out", tmp_path / "one.safetensors")[0] == 0
    assert_close(merged(TrainedModel.open(wan, lora=tmp_path / "one.safetensors")), merged(expected))
    assert not merged(expected)[Q].allclose(merged(newest)[Q])

    [in_grid] = at_steps(newest, run, [1], None)
    layers = [each.load(torch.device("cpu"), torch.float32).transformer.blocks[0].ffn for each in (in_grid, expected)]
    assert_close(*(layer(random(3, 24)) for layer in layers))


@pytest.fixture(scope="module")
def stacked(wan, clips, tmp_path_factory):
    """A DoRA on top of a frozen LoRA."""
    folder = tmp_path_factory.mktemp("stacked")
    plain_lora(folder / "style.safetensors")
    return train(wan, clips, folder / "run", *RUN, "lora.kind=dora", f"model.loras={folder / 'style.safetensors'}:0.5")


@pytest.mark.parametrize(
    ("inside", "options", "message"),
    [("", ["--step", 3], "only these steps: 1, 2"), ("final", ["--step", 1], "--step needs a run's folder")],
)
def test_a_step_that_is_not_there_is_refused(stacked, tmp_path, command, inside, options, message):
    code, _, errors = command("export", stacked / inside, *options, "--out", tmp_path / "a.safetensors")
    assert code
    assert message in errors


@pytest.mark.parametrize("inside", ["", "final", "loras/step-2.safetensors"])
def test_frozen_loras_come_along_with_the_lora_that_is_continued(stacked, wan, clips, tmp_path, inside):
    keys = [f"lora.init_from={stacked / inside}", "optimizer.lr=1e-12", "data.frames=1", "train.steps=1"]
    run = train(wan, clips, tmp_path / "run", *keys)
    assert_close(merged(TrainedModel.open(run)), merged(TrainedModel.open(stacked)))
    if not inside:
        assert_same_run(*(train(wan, clips, out, *keys, "train.steps=2") for out in (run, tmp_path / "straight")))


def test_the_advice_for_a_dora_on_frozen_loras_is_true(stacked, wan, tmp_path, command):
    file, style = tmp_path / "dora.safetensors", f"{stacked.parent / 'style.safetensors'}:0.5"
    assert "merged into the model first, as model.loras does" in command("export", stacked, "--out", file)[2]
    assert_close(
        exported(command, tmp_path, wan, "--lora", file, f"model.loras={style}"), exported(command, tmp_path, stacked)
    )
    beside = command("export", wan, "--lora", style, "--lora", file, "--out", tmp_path / "both.safetensors")
    assert "Give those as model.loras" in beside[2]


def test_strengths_scale_only_the_lora_under_study(stacked, wan, tmp_path, command):
    mine, fast = tmp_path / "mine.safetensors", tmp_path / "fast.safetensors"
    deltas = plain_lora(mine, seed=1), plain_lora(fast, seed=2)
    for loras in ([mine, fast], [f"{fast}:1", mine]):
        found = merged(TrainedModel.open(wan, lora=loras).as_study(), 0.25)[Q]
        assert_close(found, weights_of(wan)[Q] + 0.25 * deltas[0] + deltas[1])

    options = ["--lora", fast, "--prompt", "a cat", "--frames", 1, "--height", 16, "--width", 16, "--steps", 2]
    assert command("sample", stacked, *options, "--strengths", "0,1", "--out", tmp_path / "grid")[0] == 0
    without = [f"model.loras={stacked.parent / 'style.safetensors'}:0.5", "train.precision=fp32"]
    assert command("sample", wan, *without, *options, "--out", tmp_path / "base.png")[0] == 0
    [cell] = (tmp_path / "grid/strength-0").glob("*.png")
    assert cell.read_bytes() == (tmp_path / "base.png").read_bytes()
