"""Folders of videos, and grids."""

import json
import shutil

import av
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import reeltrain
from reeltrain.data.manifests.detect import read_dataset
from reeltrain.sampling.folder import SampleFolder
from reeltrain.sampling.sampler import Video
from tests.formats.test_released_families import STORED, places
from tests.support.clips import write_clip
from tests.support.jobs import finish
from tests.support.runs import train

STILLS = ["--frames", 1, "--height", 32, "--width", 32, "--steps", 2]  # a .png loses nothing
KEYS = ["train.steps=2", "checkpoint.every=1", "optimizer.lr=0.05", "ema.decay=0.5"]


def pixels(file):
    with av.open(str(file)) as reader:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in reader.decode(video=0)]).astype(int)


def manifest(folder):
    return [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]


def stamps(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*-seed*")}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bulk")
    write_clip(folder / "clips" / "a.mp4", "a cat, the red dog", frames=9, size=(16, 16))
    return train("tiny", folder / "clips", folder / "full", *KEYS, "model.config.num_layers=1")


@pytest.fixture(scope="module")
def run(full):
    """A LoRA whose first checkpoint is pruned."""
    keys = [*KEYS, "checkpoint.keep=1", "lora.rank=2", "lora.alpha=6"]
    return train(full / "final", full.parent / "clips", full.parent / "run", *keys)


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\n\nthe red dog: ../left\n")
    return tmp_path / "prompts.txt"


def test_each_seed_of_each_prompt_is_the_video_of_a_single_call(run, prompts, tmp_path, command):
    out, model = tmp_path / "out", reeltrain.load(run)
    size = ["--frames", 5, *STILLS[2:], "train.micro_batch_tokens=1"]
    assert command("sample", run, "--prompts", prompts, "--seed", 5, "--seeds", 2, "--out", out, *size)[:2] == (
        0,
        f"{out}\n",
    )
    rows = manifest(out)
    assert [row["file_name"] for row in rows] == sorted(file.name for file in out.glob("*.mp4"))
    asked = [(text, seed) for text in ("a cat", "the red dog: ../left") for seed in (5, 6)]
    assert [(row["prompt"], row["seed"]) for row in rows] == asked
    for row in rows[1:3]:
        model.sample(row["prompt"], seed=row["seed"], frames=5, height=32, width=32, steps=2).save(tmp_path / "one.mp4")
        assert (out / row["file_name"]).read_bytes() == (tmp_path / "one.mp4").read_bytes()
    listing = read_dataset(out)
    assert ([record.captions for record in listing.records], listing.skipped) == ([(text,) for text, _ in asked], [])


def test_a_folder_is_completed_and_never_overwritten(run, full, prompts, tmp_path, command, monkeypatch):
    out, save = tmp_path / "out", Video.save
    call = ["--prompts", prompts, "--seeds", 2, "--out", out, *STILLS]

    def until_full(video, file):
        if len(stamps(out)) == 3:
            raise OSError(28, "No space left on device")
        save(video, file)

    with monkeypatch.context() as patch:
        patch.setattr(Video, "save", until_full)
        assert command("sample", run, *call)[0] == 1
    before = stamps(out)
    assert [row["file_name"] for row in manifest(out)] == sorted(before)

    (out / ".partial-0123456789ab.png").write_bytes(b"half")
    prompts.write_text("a dog\n" + prompts.read_text())
    moved = shutil.copytree(run, tmp_path / "moved")
    assert "3 videos to make, and 3 made already" in command("sample", moved, *call)[2]
    assert len(manifest(out)) == len(after := stamps(out)) == 6
    assert before.items() < after.items()
    assert not list(out.glob(".partial*"))

    for other, message in [
        ([run, "--guidance", 7], "was made with guidance="),
        ([run, "--no-ema"], "other weights"),
        ([full], "other weights"),
    ]:
        code, _, errors = command("sample", *other, *call)
        assert (code, message in errors) == (1, True), errors
    with SampleFolder(out).locked():
        assert "Another process" in command("sample", run, *call)[2]
    plan = out / "reeltrain-samples.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"version": 2}))
    assert "Upgrade reeltrain" in command("sample", run, *call)[2]
    plan.unlink()
    assert "metadata.jsonl of its own" in command("sample", run, *call)[2]
    assert stamps(out) == after


def test_ranks_share_the_videos(run, prompts, tmp_path, command):
    call = [run, "--prompts", prompts, "--seeds", 3, *STILLS]
    finish(2, [*call, "--out", tmp_path / "two"], command="sample")
    assert command("sample", *call, "--out", tmp_path / "one")[0] == 0
    assert manifest(tmp_path / "two") == manifest(tmp_path / "one")
    names = stamps(tmp_path / "two")
    assert len(names) == 6
    for name in names:
        assert np.abs(pixels(tmp_path / "two" / name) - pixels(tmp_path / "one" / name)).max() <= 1


def test_a_grid_shows_each_save_at_each_strength(run, full, tmp_path, command):
    assert not (run / "checkpoints" / "step-00000001").exists()
    grid = ["--checkpoints", "all", "--strengths", "0,0.5"]
    assert command("sample", run, "--prompt", "a cat", *grid, "--out", tmp_path, *STILLS)[0] == 0
    cells = {folder.name: pixels(folder / "00000-a-cat-seed0.png") for folder in sorted(tmp_path.glob("step-*"))}
    assert len(cells) == 4
    for name, model, strength in [
        ("step-1_strength-0", reeltrain.load(run), 0),
        (
            "step-1_strength-0.5",
            reeltrain.load(
                full / "final", lora=run / "loras" / "step-1.safetensors", overrides=["train.precision=fp32"]
            ),
            0.5,
        ),
        ("step-2_strength-0.5", reeltrain.load(run), 0.5),
    ]:
        alone = model.sample("a cat", frames=1, height=32, width=32, steps=2, lora_strength=strength).frames
        near = [other for other, cell in cells.items() if np.abs(cell - alone).max() <= 1]
        assert near == ([name, "step-2_strength-0"] if strength == 0 else [name])
    [picture] = pixels(tmp_path / "grid-00000-a-cat-seed0.png")
    for number, name in enumerate(f"step-{step}_strength-{strength}" for step in (1, 2) for strength in (0, 0.5)):
        top, left = 20 + number // 2 * 148, 4 + number % 2 * 132
        assert np.array_equal(picture[top : top + 128 : 4, left : left + 128 : 4], cells[name][0])


def test_a_full_models_checkpoints_are_rows_too(full, tmp_path, command):
    assert command("sample", full, "--prompt", "a", "--checkpoints", "1,2", "--out", tmp_path, *STILLS)[0] == 0
    alone = (
        reeltrain.load(full / "checkpoints/step-00000001").sample("a", frames=1, height=32, width=32, steps=2).frames
    )
    first, second = (pixels(tmp_path / f"step-{step}" / "00000-a-seed0.png") for step in (1, 2))
    assert np.abs(first - alone).max() <= 1 < np.abs(second - alone).max()


def test_all_labels_or_a_file_of_them(tmp_path, command):
    call = [STORED / "latte", "--steps", 1, *(key for key in places("latte") if key.startswith("model."))]
    assert command("sample", *call, "--all-labels", "--out", tmp_path / "all")[0] == 0
    classes = sorted(folder.name for folder in (STORED / "classes").iterdir())
    assert [row["label"] for row in manifest(tmp_path / "all")] == classes
    (tmp_path / "labels.txt").write_text(classes[-1])
    assert (
        "1 made already" in command("sample", *call, "--prompts", tmp_path / "labels.txt", "--out", tmp_path / "all")[2]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--prompts late.csv", "late.csv, line 3: steps cannot be 0"),
        ("--prompt a --seeds 2 --out a.mp4", "Name a folder"),
        ("--prompt a --prompts late.csv", "Keep one"),
        ("--prompt a --seeds 100000000", "at most 100,000"),
        ("--all-labels", "no classes"),
        ("--prompt a --checkpoints 7", "only these steps: 1, 2"),
        ("--prompt a --checkpoints 1 --no-ema", "only these steps: 2"),
        ("--prompt a --strengths 1,nan", "--strengths cannot be"),
        ("--prompt a --strengths 0,1 --lora-strength 1", "Keep one"),
        ("--prompt a --seeds 1 --control late.csv", "cannot take a control video"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(run, options, message, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "late.csv").write_text("prompt,steps\na cat,1\na dog,0\n")
    code, _, errors = command("sample", run, *options.split())
    assert (code, message in errors.replace("sampling.", "")) == (1, True), errors
    assert [file.name for file in tmp_path.iterdir()] == ["late.csv"]


def test_videos_are_made_again_with_other_encoders_or_precision_and_the_old_ones_stay(wan, tmp_path, command):
    model, out = shutil.copytree(wan, tmp_path / "model"), tmp_path / "out"
    (tmp_path / "prompts.txt").write_text("a cat")

    def sample(precision="fp32"):
        call = [model, "--prompts", tmp_path / "prompts.txt", "--out", out, *STILLS, f"train.precision={precision}"]
        code, _, errors = command("sample", *call)
        assert code == 0, errors
        return errors, (out / "00000-a-cat-seed0.png").read_bytes()

    _, before = sample()
    assert "0 videos to make" in sample()[0]
    for number, (part, name) in enumerate([("vae", "VAE"), ("text_encoder", "text encoder"), (None, "precision")], 1):
        for file in (model / part).glob("*.safetensors") if part else ():
            save_file({key: 1.5 * value for key, value in load_file(file).items()}, file, {"format": "pt"})
        errors, now = sample("fp32" if part else "bf16")
        assert f"The {name} changed" in errors
        assert (out / f"earlier-{number}" / "00000-a-cat-seed0.png").read_bytes() == before != now
        before = now
    assert len(read_dataset(out).records) == 1
