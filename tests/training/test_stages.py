"""A run in stages, against plain runs that have each stage's settings."""

import json
import shutil

import pytest
import torch

import reeltrain
from reeltrain import ReeltrainError
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, metrics

# `tiny` here has patches of 2 x 8 x 8, so these stages have 4, 8 and 64 tokens in a clip.
STILLS = "{steps: 2, data: {frames: 1, resolution: 16}, train.batch_size: 5, optimizer.lr: 4e-3}"
SMALL = "{steps: 2, data.frames: 4, data.resolution: 16}"
FULL = "{steps: 2, data.frames: 8, objective.shift: 4}"
STAGES = f"stages=[{STILLS}, {SMALL}, {FULL}]"


def settings(data, *overrides):
    return [
        "model.name=tiny",
        "model.config.patch_size=[2, 8, 8]",
        "model.config.num_attention_heads=1",
        f"data.path={data}",
        "data.resolution=32",
        "data.window=random",
        "data.held_out=0.25",
        "train.batch_size=2",
        "train.precision=fp32",
        "optimizer.lr=1e-3",
        "optimizer.schedule=constant",
        "optimizer.warmup_steps=0",
        "validation.steps=1",
        *overrides,
    ]


def train(data, out, *overrides):
    return reeltrain.train(reeltrain.Recipe.load(None, settings(data, f"out={out}", *overrides)))


@pytest.fixture
def printed(command):
    def run(*arguments):
        code, out, err = command(*arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for number in range(4):
        write_clip(folder / f"{number}.mp4", f"clip {number}", frames=24, seed=number)
    return folder


def listed(file):
    return {json.loads(line)["path"] for line in file.read_text().splitlines()}


@pytest.fixture(scope="module")
def staged(clips, tmp_path_factory):
    return train(clips, tmp_path_factory.mktemp("staged") / "run", STAGES)


def test_each_stage_has_its_size_batch_and_rate(staged):
    rows = metrics(staged)
    assert [row["stage"] for row in rows] == [1, 1, 2, 2, 3, 3]
    assert [round(row["tokens_per_second"] * row["step_seconds"]) for row in rows] == [20, 20, 16, 16, 128, 128]
    assert metrics(staged, "lr") == pytest.approx([4e-3] * 2 + [1e-3] * 4)
    assert RunFolder(staged).steps() == [2, 4, 6]


def test_the_first_stage_is_a_plain_run_with_the_shift_of_its_size(clips, staged, tmp_path):
    shift = 4 * (4 / 64) ** 0.5
    keys = ["data.frames=1", "data.resolution=16", "train.batch_size=5", "optimizer.lr=4e-3", "train.steps=2"]
    plain = train(clips, tmp_path / "plain", *keys, f"objective.shift={shift}")
    assert metrics(plain, "loss") == metrics(staged, "loss")[:2]
    ours, theirs = (Checkpoint.open(RunFolder(run).checkpoint_path(2)).group("weights") for run in (staged, plain))
    torch.testing.assert_close(dict(ours.items()), dict(theirs.items()), rtol=0, atol=0)


def test_it_resumes_within_a_stage_and_between_two(clips, staged, tmp_path, caplog):
    for steps in (1, 4, 6):
        run = train(clips, tmp_path / "run", STAGES, f"train.steps={steps}")
    assert_same_run(run, staged)
    assert "train.steps ends the run at step 4, before its stages end" in caplog.text


def test_what_lies_ahead_may_be_planned_anew_but_not_what_is_past(clips, staged, tmp_path):
    other = SMALL.replace("steps: 2", "steps: 9, train.batch_size: 7")
    run = train(clips, tmp_path / "run", f"stages=[{STILLS}, {other}, {FULL}]", "train.steps=2")
    for stages, message in [
        (f"{STILLS.replace('steps: 2', 'steps: 1')}, {SMALL}, {FULL}", "stage 1, steps: 2 -> 1"),
        (f"{STILLS.replace('size: 5', 'size: 6')}, {SMALL}, {FULL}", "stage 1, train.batch_size: 5 -> 6"),
        (f"{STILLS.replace('16', '24')}, {SMALL}, {FULL}", "stage 1, data.resolution: 16 -> 24"),
        (f"{STILLS}, {FULL}", "the number of stages: 3 -> 2"),
    ]:
        with pytest.raises(ReeltrainError, match=message):
            train(clips, run, f"stages=[{stages}]")
    assert_same_run(train(clips, run, STAGES), staged)


def test_its_own_recipe_extends_the_last_stage(staged, tmp_path):
    run = shutil.copytree(staged, tmp_path / "run")
    reeltrain.train(reeltrain.Recipe.load(run / "recipe.yaml", [f"out={run}", "train.steps=7"]))
    assert metrics(run, "stage") == [1, 1, 2, 2, 3, 3, 3]


def test_the_finished_model_is_that_of_the_last_stage(staged, printed):
    for source in (staged, staged / "final"):
        assert reeltrain.load(source).sample("a clip", steps=1).frames.shape == (8, 32, 32, 3)
    assert json.loads((staged / "final/scheduler/scheduler_config.json").read_text())["shift"] == 4
    scored = json.loads((staged / "held_out.jsonl").read_text().splitlines()[-1])
    assert printed("eval", staged)["loss"] == pytest.approx(scored["loss"], rel=1e-5)


def test_a_stage_with_other_data_never_trains_on_a_held_out_video(clips, printed, tmp_path):
    copy = shutil.copytree(clips, tmp_path / "copy")
    stages = f"stages=[{{steps: 1, data.path: '{copy}'}}, {{steps: 1, data.limit: 3}}]"
    run = train(clips, tmp_path / "run", stages)
    report = printed("check", *settings(clips, stages))
    held_out = {item["path"].removeprefix(f"{clips}/") for item in report["items"] if item["split"] == "held_out"}
    assert held_out
    assert listed(run / "stages/1/items.jsonl") == {file.name for file in clips.glob("*.mp4")} - held_out

    edited = min(listed(run / "stages/1/items.jsonl"))
    (copy / edited).with_suffix(".txt").write_text("another caption")
    with pytest.raises(ReeltrainError, match=f"stage 1: 1 edited.*{edited}"):
        train(clips, run, stages, "train.steps=3")


def test_plan_counts_every_stage(clips, printed):
    plan = printed("plan", *settings(clips, STAGES))
    assert (plan["steps"], plan["largest"]["tokens"]) == (6, 64)
    assert plan["tokens_per_step"] == pytest.approx((20 + 16 + 128) / 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["stages=[{steps: 1, lora.rank: 4}]"], "a stage cannot set lora.rank"),
        (["stages=[{steps: 1, data.held_out: 0.5}]"], "a stage cannot set data.held_out"),
        (["stages=[{steps: 1}, {steps: 1, data.frame: 4}]"], "stage 2: data.frame is not a recipe key.*data.frames"),
        (["stages=[{steps: 1, data.frames: 0}]"], "stage 1: data.frames cannot be"),
        (["stages=[{data.frames: 1}, {steps: 1}]"], "stage 1 has no length"),
        (["stages=[{steps: 1}]", "train.epochs=2"], "train.epochs cannot be combined with stages"),
        (["stages=[{steps: 1, data.path: nowhere}]"], "nowhere does not exist"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(clips, tmp_path, keys, message):
    with pytest.raises(ReeltrainError, match=message):
        train(clips, tmp_path / "run", *keys)
    assert not (tmp_path / "run").exists()


def test_each_dataset_has_its_own_frames_and_resolution(clips, printed, tmp_path):
    def more(frames):
        return f"data.more=[{{path: '{clips}', frames: {frames}, resolution: [16, 48]}}]"

    keys = ["data.frames=8", "data.held_out=0", "data.resolution=null", "data.max_pixels=256"]
    report = printed("check", *settings(clips, more(4), *keys))
    assert {(b["frames"], b["height"], b["width"]) for b in report["buckets"]} == {(8, 16, 16), (4, 16, 48)}
    run = train(clips, tmp_path / "run", more(4), *keys, "train.steps=1")
    with pytest.raises(ReeltrainError, match=r"The data of .* has changed"):
        train(clips, run, more(2), *keys, "train.steps=2")
