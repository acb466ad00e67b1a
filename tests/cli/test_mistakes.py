"""Slips that would otherwise give a wrong result with no word, or a misleading one."""

import json
import shutil

import pytest

import reeltrain
from tests.support.clips import write_clip
from tests.support.runs import metrics, train


@pytest.fixture(scope="module")
def finished(wan, clips, tmp_path_factory):
    return train(
        wan, clips, tmp_path_factory.mktemp("finished"), "lora.rank=4", "data.held_out=0.2", "sampling.steps=1"
    )


@pytest.fixture
def here(finished, wan, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, name in ((finished, "runs/lora"), (wan, "base"), (clips, "clips")):
        shutil.copytree(source, name)
    return tmp_path


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export runs/lora --out a.safetensors lora.rank=2", "fixed once a LoRA is trained"),
        ("export runs/lora --out a.safetensors --lora-strength nan", "cannot be nan"),
        ("export runs/lora --out a.safetensors model.quantize=int8", "no effect on `export`"),
        ("export runs/lora --out a.safetensors --format model", "--format original"),
        ("export runs/lora --out runs/lora/final/pytorch_lora_weights.safetensors", "belongs to a run"),
        ("export runs/lora/loras/step-4.safetensors --out a.safetensors", "This is a LoRA"),
        ("sample runs/lora --prompt a data.frames=5", "Use --frames"),
        ("sample runs/lora --prompt a --prompt b", "--shot"),
        ("sample runs/lora --prompt a model.config.num_layers=1", "model.config is fixed"),
        ("eval runs/lora data.held_out=0.9", "--data"),
        ("train --model base --data clips --out new", "./base"),
        ("train --model tiny --data clips --out clips", "folder of the data"),
        ("train --model tiny --data clips --out new --steps 5", "steps=..."),
        ("train --model tiny --data clips --out new model.config.patch_size=2", "model.config"),
        ("train --model tiny --data clips --out new model.config.attention_head_dim=7", "model.config"),
        ("plan --device 4090", "no model is named"),
        ("check clips --preview clips", "part of the data"),
    ],
)
def test_it_is_refused(line, message, command):
    code, _, errors = command(*line.split())
    assert code == 1
    assert message in errors


@pytest.mark.parametrize("named", ["runs/lora", "runs/lora/recipe.yaml", "--out runs/lora"])
def test_a_run_that_was_copied_resumes_where_it_now_is(here, finished, named, command):
    assert command("train", *named.split(), "train.steps=5")[0] == 0
    assert (len(metrics(here / "runs/lora")), len(metrics(finished))) == (5, 4)


def test_another_base_is_taken_with_a_warning(here, command):
    command("export", "runs/lora", "--format", "model", "--out", "merged")
    for base, warned in (("./base", False), ("merged", True)):
        code, _, errors = command("sample", "runs/lora", "--prompt", "a", f"model.name={base}")
        assert (code, "does not hold the weights" in errors) == (0, warned)
    assert (
        command(
            "sample",
            "./base",
            "--lora",
            "runs/lora/final",
            "--prompt",
            "a",
            "--steps",
            1,
            "--frames",
            1,
            "--height",
            32,
            "--width",
            32,
        )[0]
        == 0
    )


def test_previews_among_the_clips_do_not_become_clips(here, command):
    command("check", "clips", "--preview", "clips/preview")
    assert (
        len(json.loads(command("check", "clips", "--json")[1])["items"])
        == len(list(here.glob("clips/preview/*.png")))
        == 5
    )


def test_a_shot_ends_where_the_next_begins(tmp_path, command):
    write_clip(tmp_path / "a.mp4", None)
    row = {"path": "a.mp4", "caption": "a", "shots": [{"start_frame": 0}, {"start_frame": 4}]}
    (tmp_path / "a.json").write_text(json.dumps([row]))
    (item,) = json.loads(command("check", tmp_path / "a.json", "--json", "conditioning.shots=true")[1])["items"]
    assert [(shot["start_frame"], shot["end_frame"]) for shot in item["shots"]] == [(0, 4), (4, 9)]


def test_numbers_and_spaces_as_people_type_and_paste_them(tmp_path):
    (tmp_path / "r.yaml").write_text("data:\n\xa0\xa0fps:\xa030000/1001\n\xa0\xa0trigger: a\xa0b\n", encoding="utf-8")
    recipe = reeltrain.Recipe.load(tmp_path / "r.yaml", ["train.steps=1e3"])
    assert (recipe.data.fps, recipe.data.trigger, recipe.train.steps) == (30000 / 1001, "a\xa0b", 1000)


def test_eval_gives_the_runs_own_held_out_loss(finished, command):
    logged = json.loads((finished / "held_out.jsonl").read_text().splitlines()[-1])
    assert json.loads(command("eval", finished, "--json")[1])["by_noise"] == pytest.approx(logged["by_noise"], rel=1e-5)
