"""Stopping and going on, in one process."""

import json
import os
import shutil

import pytest
import torch

import reeltrain
from reeltrain import ReeltrainError
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, metrics, stored, train

# Five items at two a step: step 5 ends an epoch, and step 3 does not.
OPTIONS = ["train.batch_size=2", "train.steps=8", "ema.decay=0.9", "lora.rank=4", "optimizer.lr=1e-2", "data.flip=true"]


@pytest.fixture(scope="module")
def unbroken(wan, clips, tmp_path_factory):
    return train(
        wan, clips, tmp_path_factory.mktemp("unbroken"), *OPTIONS, "checkpoint.every=2", "checkpoint.keep=null"
    )


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


@pytest.mark.parametrize("stop", [1, 3, 5])
def test_raising_the_steps_continues_exactly(wan, clips, unbroken, tmp_path, stop):
    train(wan, clips, tmp_path, *OPTIONS, f"train.steps={stop}")
    assert_same_run(train(wan, clips, tmp_path, *OPTIONS, "data.workers=0"), unbroken)


def test_a_finished_run_repeats_nothing(wan, clips, run):
    before = (run / "metrics.jsonl").read_bytes()
    shutil.rmtree(run / "final")
    train(wan, clips, run, *OPTIONS)
    assert (run / "metrics.jsonl").read_bytes() == before
    assert (run / "final/pytorch_lora_weights.safetensors").exists()


def test_the_resolved_recipe_resumes_and_repeats_the_run(unbroken, run, tmp_path):
    again = reeltrain.train(reeltrain.Recipe.load(run / "recipe.yaml", [f"out={tmp_path / 'again'}"]))
    assert_same_run(again, unbroken)
    reeltrain.train(reeltrain.Recipe.load(run / "recipe.yaml", [f"out={run}", "train.steps=9"]))
    assert metrics(run, "step") == list(range(1, 10))


def test_a_decay_keeps_its_first_horizon(wan, clips, tmp_path):
    for steps in (4, 6):
        train(wan, clips, tmp_path, "optimizer.schedule=linear", "optimizer.final_lr_ratio=0.2", f"train.steps={steps}")
    assert metrics(tmp_path, "lr") == pytest.approx([1e-4, 0.8e-4, 0.6e-4, 0.4e-4, 0.2e-4, 0.2e-4])


@pytest.mark.parametrize(
    "change",
    ["lora.rank=8", "train.seed=1", "train.batch_size=4", "objective.shift=2", "ema.decay=0", "optimizer.name=muon"],
)
def test_a_corrupting_change_is_refused_and_nothing_is_touched(wan, clips, run, change):
    before = {name: (run / name).read_bytes() for name in ("recipe.yaml", "metrics.jsonl")}
    with pytest.raises(ReeltrainError, match=rf"(?s){change.partition('=')[0]}: .* -> .*train.start_from"):
        train(wan, clips, run, *OPTIONS, "train.steps=9", change)
    assert before == {name: (run / name).read_bytes() for name in before}


def test_a_harmless_change_is_named_and_takes_effect(wan, clips, run, caplog):
    train(wan, clips, run, *OPTIONS, "train.steps=9", "optimizer.lr=0.5")
    assert "optimizer.lr: 0.01 -> 0.5" in caplog.text
    assert metrics(run, "lr")[-2:] == [0.01, 0.5]


def test_fewer_steps_than_done_are_refused(wan, clips, run):
    with pytest.raises(ReeltrainError, match="already at step 8"):
        train(wan, clips, run, *OPTIONS, "train.steps=3")


def test_model_and_data_may_move_but_not_change(wan, clips, unbroken, tmp_path):
    run = train(wan, clips, tmp_path / "run", *OPTIONS, "train.steps=3")
    model, data = shutil.copytree(wan, tmp_path / "model"), shutil.copytree(clips, tmp_path / "data")
    assert_same_run(train(model, data, run, *OPTIONS), unbroken)

    (data / "0.txt").write_text("another caption")
    (data / "1.mp4").unlink()
    write_clip(data / "new.mp4", seed=9)
    with pytest.raises(ReeltrainError, match=r"(?s)added: new.mp4.*removed.*: 1.mp4.*edited.*: 0.mp4.*allow_changes"):
        train(model, data, run, *OPTIONS, "train.steps=9")
    train(model, data, run, *OPTIONS, "train.steps=9", "data.allow_changes=true")
    with pytest.raises(ReeltrainError, match=r"data.frames: 9 -> 5"):
        train(model, data, run, *OPTIONS, "train.steps=10", "data.frames=5")

    weights = model / "transformer/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ReeltrainError, match="its transformer differs"):
        train(model, data, run, *OPTIONS, "train.steps=10")


def flip_a_byte(checkpoint):
    file = next(checkpoint.glob("optimizer-*"))
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


def edit_the_index(checkpoint):
    index = json.loads((checkpoint / "index.json").read_text())
    (checkpoint / "index.json").write_text(json.dumps(index | {"step": 7}))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        edit_the_index,
        lambda checkpoint: next(checkpoint.glob("weights-*")).unlink(),
        lambda checkpoint: os.truncate(checkpoint / "index.json", 50),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(wan, clips, unbroken, run, caplog, damage):
    damage(run / "checkpoints/step-00000008")
    assert_same_run(train(wan, clips, run, *OPTIONS), unbroken)
    assert "is damaged" in caplog.text
    assert "Using step 6" in caplog.text
    assert (run / "checkpoints/step-00000008.damaged-1").is_dir()


def test_a_run_with_only_damaged_checkpoints_does_not_restart(wan, clips, run):
    for checkpoint in (run / "checkpoints").iterdir():
        flip_a_byte(checkpoint)
    with pytest.raises(ReeltrainError, match="fails its checksum"):
        train(wan, clips, run, *OPTIONS)
    assert len(metrics(run)) == 8


def test_a_finished_run_without_checkpoints_is_kept_and_still_samples(wan, clips, run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(ReeltrainError, match="would overwrite its final"):
        train(wan, clips, run, *OPTIONS)
    assert reeltrain.load(run).sample("a cat", steps=1).frames.shape == (9, 32, 32, 3)


def test_only_complete_checkpoints_count_and_strays_are_left_alone(wan, clips, run):
    strays = [run / "checkpoints" / name for name in ("step-00000099", "step-00000001", "mine")]
    for stray in strays:
        stray.mkdir()
        (stray / "notes.txt").write_text("keep")
    with open(run / "metrics.jsonl", "a") as file:
        file.write('{"step": 9, "loss": 1}\n{"step": 10, "lo')
    train(wan, clips, run, *OPTIONS, "train.steps=10", "checkpoint.every=1", "checkpoint.keep=2")
    assert RunFolder(run).steps() == [9, 10]
    assert all((stray / "notes.txt").exists() for stray in strays)
    assert metrics(run, "step") == list(range(1, 11))
    assert {file.name for file in (run / "loras").iterdir()} == {f"step-{n}.safetensors" for n in (2, 4, 6, 8, 9, 10)}


def test_a_newer_format_is_refused(wan, clips, run):
    index = run / "checkpoints/step-00000008/index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 99}))
    with pytest.raises(ReeltrainError, match="Upgrade reeltrain"):
        train(wan, clips, run, *OPTIONS)


def test_saves_by_epochs_and_by_minutes(wan, clips, tmp_path):
    options = ["train.steps=null", "train.epochs=3", "train.batch_size=2", "checkpoint.keep=null"]
    assert RunFolder(train(wan, clips, tmp_path / "a", *options, "checkpoint.every_epochs=1")).steps() == [3, 5, 8]
    assert RunFolder(
        train(wan, clips, tmp_path / "b", "checkpoint.keep=9", "checkpoint.every_minutes=1e-9")
    ).steps() == [1, 2, 3, 4]


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_new_run_starts_from_a_named_checkpoint(wan, clips, unbroken, tmp_path, with_optimizer):
    start = unbroken / "checkpoints/step-00000004"
    options = [f"train.start_from={start}", f"train.start_with_optimizer={with_optimizer}", "optimizer.lr=1e-12"]
    run = train(wan, clips, tmp_path, *OPTIONS, *options, "train.steps=1")
    torch.testing.assert_close(stored(run), dict(Checkpoint.open(start).group("weights")))
    counts = {value.item() for name, value in stored(run, "optimizer").items() if name.endswith("/step")}
    assert counts == {5 if with_optimizer else 1}
    assert metrics(run, "step") == [1]


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [
        ("", "lora.rank=2", "lora.rank=4"),
        ("", "lora.alpha=1", "lora.alpha=4"),
        ("checkpoints/step-00000005", "lora.rank=4", "step-00000004"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(wan, clips, unbroken, tmp_path, start, change, message):
    with pytest.raises(ReeltrainError, match=message):
        train(wan, clips, tmp_path, *OPTIONS, f"train.start_from={unbroken / start}", change)


def test_a_folder_of_the_users_is_not_overwritten(wan, clips, tmp_path):
    (tmp_path / "recipe.yaml").write_text("# mine")
    with pytest.raises(ReeltrainError, match=r"would overwrite its recipe.yaml"):
        train(wan, clips, tmp_path)
