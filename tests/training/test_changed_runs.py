"""Runs that are extended, moved or given other data and prompts."""

import json
import math
import re
import shutil

import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.runs.folder import RunFolder
from reeltrain.training.stopping import Stopped
from tests.support.clips import write_clip
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, metrics, train

SMALL = ["train.batch_size=2", "data.resolution=16"]


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def data(tmp_path):
    for seed in range(4):
        write_clip(tmp_path / f"clips/{seed}.mp4", f"clip {seed}", seed=seed)
    return tmp_path / "clips"


def test_a_finished_decay_that_is_extended_gets_a_new_one(data, tmp_path, command):
    run, keys = tmp_path / "run", [*SMALL, "optimizer.schedule=cosine", "optimizer.lr=1e-3"]
    train("tiny", data, run, *keys)
    with pytest.raises(Stopped):
        train(
            "tiny", data, shutil.copytree(run, tmp_path / "stopped"), *keys, "train.steps=7", "train.max_minutes=1e-9"
        )
    _, _, log = command("train", run, "train.steps=7")
    assert "a new decay ends at step 7" in log
    expected = [1e-3 * (1 + math.cos(math.pi * step / length)) / 2 for length in (4, 3) for step in range(length)]
    assert metrics(run, "lr") == pytest.approx(expected)
    assert_same_run(train("tiny", data, tmp_path / "stopped", *keys, "train.steps=7"), run)
    assert metrics(train("tiny", data, run, *keys, "train.steps=9"), "lr") == pytest.approx([*expected, 1e-3, 5e-4])


def test_final_exists_only_while_the_run_is_finished(data, tmp_path):
    run = train("tiny", data, tmp_path / "run", *SMALL)
    with pytest.raises(Stopped):
        train("tiny", data, run, *SMALL, "train.steps=6", "train.max_minutes=1e-9")
    assert not (run / "final").exists()
    assert json.loads((run / "final-earlier/reeltrain.json").read_text())["step"] == 4
    train("tiny", data, run, *SMALL, "train.steps=6")
    assert json.loads((run / "final/reeltrain.json").read_text())["step"] == 6
    assert not (run / "final-earlier").exists()


@pytest.mark.parametrize("lost", ["index", "checkpoints"])
def test_a_run_that_has_lost_its_only_checkpoint_does_not_start_again(data, lost, tmp_path):
    run = train("tiny", data, tmp_path / "run", *SMALL)
    shutil.rmtree(run / "final")
    (run / "checkpoints/step-00000004/index.json").unlink() if lost == "index" else shutil.rmtree(run / "checkpoints")
    with pytest.raises(ReeltrainError, match=r"index\.json cannot be read|no checkpoint"):
        train("tiny", data, run, *SMALL, "train.steps=1")
    assert metrics(run, "step") == [1, 2, 3, 4]


def test_held_out_items_stay_when_data_is_added_and_the_curve_restarts_when_they_change(data, tmp_path, caplog):
    run, keys = tmp_path / "run", [*SMALL, "data.held_out=0.25", "data.allow_changes=true"]
    train("tiny", data, run, *keys, "train.steps=1")
    [held] = {f"{seed}.mp4" for seed in range(4)} - {row["path"] for row in rows(run / "items.jsonl")}
    for seed in range(4, 12):
        write_clip(data / f"{seed}.mp4", seed=seed)
    train("tiny", data, run, *keys, "train.steps=2")
    assert {row["path"] for row in rows(run / "items.jsonl")} == {f"{seed}.mp4" for seed in range(12)} - {held}
    assert [row["step"] for row in rows(run / "held_out.jsonl")] == [0, 1, 2]
    (data / held).with_suffix(".txt").write_text("another caption")
    train("tiny", data, run, *keys, "train.steps=3")
    assert "their curve starts again" in caplog.text
    assert [row["step"] for row in rows(run / "held_out.jsonl")] == [2, 3]
    assert len(rows(run / "held_out-until-2.jsonl")) == 3


def test_a_file_that_was_skipped_stays_out_until_changes_are_allowed(data, tmp_path, caplog):
    (data / "3.txt").unlink()
    unbroken, run = (
        train("tiny", data, tmp_path / "a", *SMALL),
        train("tiny", data, tmp_path / "b", *SMALL, "train.steps=2"),
    )
    (data / "3.txt").write_text("now it has one")
    assert_same_run(train("tiny", data, run, *SMALL), unbroken)
    assert "data.allow_changes=true to train on it too" in caplog.text
    assert len(rows(train("tiny", data, run, *SMALL, "train.steps=5", "data.allow_changes=true") / "items.jsonl")) == 4


def test_each_video_keeps_the_title_of_its_own_prompt(data, tmp_path):
    def gallery(run):
        index = re.search(r'id="gallery".*?<script[^>]*>(.*?)</script>', (run / "report.html").read_text(), re.DOTALL)
        return json.loads(index[1])

    run, keys = tmp_path / "run", [*SMALL, "validation.steps=1"]
    train("tiny", data, run, *keys, "validation.prompts=a cat", "train.steps=1")
    before = (run / "samples/step-00000001-0.mp4").read_bytes()
    train("tiny", data, run, *keys, "validation.prompts=['a dog', 'a fish']", "train.steps=2")
    assert {row["title"]: sorted(row["mp4"]) for row in gallery(run)["prompts"]} == {
        "a cat": [0, 1],
        "a dog": [2],
        "a fish": [1, 2],
    }
    assert (run / "samples/step-00000001-0.mp4").read_bytes() == before
    second = train("tiny", data, tmp_path / "second", *keys, "validation.prompts=a cat", f"train.start_from={run}")
    assert (gallery(run)["start"], gallery(second)["start"]) == ("Untrained", "Start")
    assert "Untrained<" not in (second / "report.html").read_text()


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copy], ids=["with dates", "without"])
def test_trusted_data_may_move_but_not_change(data, copy, tmp_path):
    listed = [
        {"path": f"{n}.mp4", "text": "a", "width": 32, "height": 32, "fps": 16, "num_frames": 9} for n in range(4)
    ]
    (data / "list.json").write_text(json.dumps(listed))
    keys = [*SMALL, "data.trust_manifest=true", "data.frames=3", "data.window=random", "data.held_out=0.25"]
    unbroken = train("tiny", data / "list.json", tmp_path / "unbroken", *keys, "train.steps=6")
    run = train("tiny", data / "list.json", tmp_path / "run", *keys, "train.steps=2")
    for steps in (4, 6):
        moved = shutil.copytree(data, tmp_path / f"moved-{steps}", copy_function=copy)
        train("tiny", moved / "list.json", run, *keys, f"train.steps={steps}")
    assert_same_run(run, unbroken)
    write_clip(moved / (name := rows(run / "items.jsonl")[0]["place"][2:]), seed=9)
    with pytest.raises(ReeltrainError, match=rf"changed since step 6:\n  1 edited.*: {name}\n"):
        train("tiny", moved / "list.json", run, *keys, "train.steps=7")


@pytest.mark.parametrize("key", ["train.start_from", "lora.init_from"])
def test_what_a_run_started_from_may_move_but_not_change(wan, clips, key, tmp_path):
    inside = "loras/step-1.safetensors" if key == "lora.init_from" else ""
    for seed in (0, 1):
        train(wan, clips, tmp_path / f"start-{seed}", "lora.rank=2", "train.steps=1", f"train.seed={seed}")
    run = train(wan, clips, tmp_path / "run", "lora.rank=2", f"{key}={tmp_path / 'start-0' / inside}", "train.steps=1")
    (tmp_path / "start-0").rename(tmp_path / "moved")
    with pytest.raises(ReeltrainError, match=f"would corrupt it:\n  {key}"):
        train(wan, clips, run, "lora.rank=2", f"{key}={tmp_path / 'start-1' / inside}")
    assert len(metrics(train(wan, clips, run, "lora.rank=2", f"{key}={tmp_path / 'moved' / inside}"))) == 4


@pytest.mark.parametrize("inside", ["", "final"])
def test_other_weights_at_the_base_models_path_get_a_warning(clips, inside, tmp_path, command):
    run = train(save_wan(tmp_path / "base"), clips, tmp_path / "run", "train.steps=1")
    uses = [
        ["sample", "--prompt", "a", "--steps", 1, "--out", tmp_path / "a.mp4"],
        ["export", "--out", tmp_path / "a.safetensors"],
    ]
    assert "does not hold" not in "".join(command(name, run / inside, *rest)[2] for name, *rest in uses)
    save_wan(tmp_path / "base", seed=1)
    for name, *rest in uses:
        assert "does not hold the weights" in command(name, run / inside, *rest)[2]


def test_resuming_from_the_folder_leaves_the_first_commands_defaults_settled(data, tmp_path, command):
    run = train("tiny", data, tmp_path / "run", *SMALL, "train.steps=1")
    assert command("train", run, "train.steps=2")[0] == 0
    assert "sampling.guidance" not in RunFolder(run).newest().index["run"]["given"]


def test_a_wrong_manifest_row_is_not_held_against_its_clip(data, tmp_path):
    def skipped(frames, out):
        listed = [
            {"path": f"{n}.mp4", "text": "a", "width": 32, "height": 32, "fps": 16, "num_frames": 9} for n in (0, 1)
        ]
        (data / "list.json").write_text(json.dumps([listed[0], listed[1] | {"num_frames": frames}]))
        keys = [*SMALL, "data.trust_manifest=true", "data.frames=20", "data.fps=16", "train.steps=1"]
        return len(rows(train("tiny", data / "list.json", tmp_path / out, *keys) / "skipped.jsonl"))

    assert (skipped(20, "wrong"), skipped(9, "corrected")) == (1, 0)


@pytest.mark.parametrize("event", ["copied", "replaced"])
def test_a_clip_that_changes_while_the_cache_fills_poisons_nothing(data, event, tmp_path, monkeypatch):
    from reeltrain.training.data import TrainingData

    keys, whole, rounds = [*SMALL, f"cache.dir={tmp_path / 'cache'}"], (data / "0.mp4").read_bytes(), []
    fill_cache = TrainingData.fill_cache

    def change_and_fill(*arguments):
        rounds.append(None)
        if len(rounds) == 1:
            (data / "0.mp4").write_bytes(whole[:600] if event == "copied" else (data / "1.mp4").read_bytes())
        return fill_cache(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingData, "fill_cache", change_and_fill)
        train("tiny", data, tmp_path / "changed", *keys, "train.steps=2")
    (data / "0.mp4").write_bytes(whole)
    assert len(rounds) == 2
    assert_same_run(train("tiny", data, tmp_path / "a", *keys), train("tiny", data, tmp_path / "b", *SMALL))
