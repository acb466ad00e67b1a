"""No command writes over what it, or the run that it names, reads."""

import shutil
from pathlib import Path

import av
import pytest
from PIL import Image

from reeltrain.core.files import file_digest
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.support.runs import train

SMALL = ["--frames", "5", "--height", "16", "--width", "16", "--steps", "1"]


@pytest.fixture(scope="module")
def home(wan, tmp_path_factory):
    """A run in two stages. Its model links to a weights file, and its manifest names footage beside its folder."""
    home = tmp_path_factory.mktemp("home")
    weights = shutil.copytree(wan, home / "base") / "transformer/diffusion_pytorch_model.safetensors"
    weights.symlink_to(weights.rename(home / "blob.safetensors"))
    for name in ("footage/a.mp4", "footage/dropped.mp4", "early/b.mp4", "masks/a.png", "first.png"):
        write_clip(home / name, frames=5, size=(16, 16))
    (home / "datasets/cat/.prepare").mkdir(parents=True)
    (home / "datasets/cat/metadata.csv").write_text(
        "path,caption,left_out\n../../footage/a.mp4,a cat,\n../../footage/dropped.mp4,a cat,blurred\n"
    )
    (home / "door").symlink_to(home / "footage")
    stages = f"stages=[{{steps: 1, data: {{path: {home / 'early'}, mask_folder: null}}}}, {{steps: 1}}]"
    keys = ["lora.rank=2", "train.steps=2", "train.batch_size=1", f"data.mask_folder={home / 'masks'}", stages]
    run = train(home / "base", home / "datasets/cat", home / "runs/cat", *keys)
    shutil.copy(run / "loras/step-2.safetensors", home / "frozen.safetensors")
    return home


def contents(folder):
    return {file: file_digest(file) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export runs/cat --out base/transformer/diffusion_pytorch_model.safetensors", "read as the base model"),
        ("export runs/cat --format original --out blob.safetensors", "read as the base model"),
        ("export runs/cat/final --out runs/../base/vae/diffusion_pytorch_model.safetensors", "read as the base model"),
        ("export runs/cat model.loras=frozen.safetensors --out frozen.safetensors", "read as model.loras"),
        ("export ./base --lora frozen.safetensors --out frozen.safetensors", "read as --lora"),
        ("export ./base --lora frozen.safetensors --out runs/cat/loras/step-2.safetensors", "belongs to a run"),
        ("sample runs/cat --prompt a --image first.png --out first.png", "read as --image"),
        ("sample ./base --prompt a --control door/a.mp4 --out footage/a.mp4", "read as --control"),
        ("sample runs/cat --prompt a --out door/a.mp4", "read as data.path"),
        ("sample runs/cat --prompt a --out footage/dropped.mp4", "read as data.path"),
        ("sample runs/cat --prompt a --out masks/a.png", "read as data.mask_folder"),
        ("sample runs/cat/final --prompt a --out early/b.mp4", "read as data.path"),
        ("sample runs/cat --prompt a --seeds 2 --out door", "part of the data"),
        ("score runs/cat early --out footage", "part of the data"),
        ("check datasets/cat --preview footage", "part of the data"),
        ("compare runs/cat runs/other --out runs/cat/report.html", "belongs to a run"),
        ("train --model tiny --data early --out runs", "holds the run runs/cat"),
        ("train --model tiny --data early --out datasets/cat", "is a dataset"),
        ("train --model tiny --data datasets/cat --out door", "a.mp4, which is read as data.path"),
        ("demo --out runs", "holds the run runs/cat"),
    ],
)
def test_it_is_refused_and_nothing_changes(home, line, message, command, monkeypatch):
    monkeypatch.chdir(home)
    before = contents(home)
    code, _, errors = command(*line.split())
    assert (code, contents(home)) == (1, before)
    assert message in " ".join(errors.split())


def test_an_earlier_export_is_replaced(home, command, tmp_path):
    (file := tmp_path / "cat.safetensors").write_text("earlier")
    assert command("export", home / "runs/cat", "--out", file)[0] == 0
    assert file.stat().st_size > 1000


def test_a_run_that_holds_other_runs_still_resumes(home, command, tmp_path):
    run = shutil.copytree(home / "runs/cat", tmp_path / "runs")
    RunFolder(run / "other").mark()
    assert command("train", run)[0] == 0


def test_each_sample_takes_a_new_name_and_holds_its_prompt_and_seed(home, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = {"sample.mp4": {"prompt": "a cat", "seed": "3"}, "sample-2.mp4": {"prompt": '猫; "x"=1', "seed": "4"}}
    for name, tags in asked.items():
        assert (
            command("sample", home / "base", "--prompt", tags["prompt"], "--seed", tags["seed"], *SMALL)[1]
            == f"{name}\n"
        )
    for name, tags in asked.items():
        with av.open(name) as video:
            assert tags.items() <= video.metadata.items()
    for name in ("a.png", "a.gif"):
        command("sample", home / "base", "--prompt", "猫", "--out", name, *SMALL)
    with Image.open(Path("a.png")) as sheet, Image.open(Path("a.gif")) as moving:
        assert (sheet.text, moving.info["comment"].decode()) == ({"prompt": "猫", "seed": "0"}, "prompt: 猫\nseed: 0")
