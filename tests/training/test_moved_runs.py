"""A run folder that has moved, with or without its data and its model."""

import json
import shutil

import pytest

from reeltrain.runs.folder import RunFolder
from reeltrain.runs.moving import relocated
from tests.support.detectors import save_dino
from tests.support.runs import metrics, train

SAMPLING = ["--prompt", "a cat", "--steps", 1, "--frames", 5, "--out"]


@pytest.fixture(scope="module")
def gone(wan, clips, tmp_path_factory):
    """A project of two steps whose first place no longer exists. Tests must not change it."""
    old = tmp_path_factory.mktemp("projects") / "old"
    model, data = shutil.copytree(wan, old / "models/wan"), shutil.copytree(clips, old / "clips")
    keys = ["lora.rank=2", "train.steps=2", "checkpoint.every=1", "data.held_out=0.2", f"cache.dir={old / 'cache'}"]
    train(model, data, old / "runs/cat", *keys, f"model.vae={model / 'vae'}")
    return old.rename(old.with_name("kept"))


def test_a_project_moves_as_a_whole(gone, tmp_path, command):
    run = shutil.copytree(gone, tmp_path / "new") / "runs/cat"
    for source in ("best", "final"):
        code, _, errors = command("export", run / source, "--out", tmp_path / f"{source}.safetensors")
        assert code == 0, errors
    code, printed, errors = command("eval", run, "--json")
    assert code == 0, errors
    stored_loss = json.loads((run / "held_out.jsonl").read_text().splitlines()[-1])["loss"]
    assert json.loads(printed)["loss"] == pytest.approx(stored_loss, rel=1e-6)  # `eval` packs the clips differently
    scoring = ["--features", save_dino(tmp_path / "dino"), "--count", 2, "--frames", 2, "sampling.steps=1", "--json"]
    code, printed, errors = command("score", run, gone / "clips", *scoring)
    assert code == 0, errors
    assert json.loads(printed)["training"]["path"] == str(tmp_path / "new/clips")
    code, _, errors = command("train", run, "train.steps=3")
    assert code == 0, errors
    assert metrics(run)[:2] == metrics(gone / "runs/cat")
    assert RunFolder(run).read_recipe()["cache"]["dir"] == str(tmp_path / "new/cache")
    assert not gone.with_name("old").exists()


def test_a_run_moves_alone_and_remembers_the_paths_that_it_is_given(gone, tmp_path, command):
    run = shutil.copytree(gone / "runs/cat", tmp_path / "cat")
    code, _, errors = command("sample", run, *SAMPLING, tmp_path / "a.mp4")
    assert (code, f"model.name: {gone.with_name('old')}/models/wan does not exist" in errors) == (1, True), errors
    model = shutil.copytree(gone / "models/wan", tmp_path / "downloads/wan")
    assert command("sample", run, f"model.name={model}", *SAMPLING, tmp_path / "a.mp4")[0] == 0
    code, _, errors = command("train", run, f"model.name={model}", f"data.path={gone / 'clips'}", "train.steps=3")
    assert code == 0, errors
    assert command("sample", run / "checkpoints/step-00000002", *SAMPLING, tmp_path / "b.mp4")[0] == 0
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    assert not gone.with_name("old").exists()


@pytest.mark.parametrize("old", ["/gone/project/", "D:\\project\\"])
def test_paths_follow_a_run_from_any_system_and_text_stays(old, tmp_path):
    for name in ("runs/cat/first.png", "clips/0.tar", "runs/before/reeltrain-run.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def recipe(root):
        prompts = [{"prompt": "/imagine a cat", "image": f"{root}runs/cat/first.png"}]
        data = {"path": f"{root}clips/{{0..9}}.tar", "more": [{"path": f"{old}lost"}, {"path": "s3://b/clips"}]}
        return {"data": data, "validation": {"prompts": prompts}, "train": {"start_from": f"{root}runs/before/best"}}

    stored = recipe(old) | {"out": f"{old}runs/cat", "cache": {"dir": f"{old}cache"}}
    assert relocated(stored, tmp_path / "runs/cat") == recipe(f"{tmp_path}/") | {"out": stored["out"], "cache": {}}
