import json
import os
import re
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from reeltrain.data.media.read import probe
from reeltrain.data.media.source import Source
from tests.support.clips import write_clip
from tests.support.hub import COMMIT, serving
from tests.support.runs import QUICK, cli, metrics, train


def test_help_does_not_wait_for_heavy_libraries():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "reeltrain", "train", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--model" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "diffusers", "av"}


def test_flags_override_the_recipe_and_settings_override_both(command, wan, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text("model: {name: tiny}\nout: elsewhere\ntrain: {steps: 9}\n")
    assert command("train", "recipe.yaml", "--model", wan, "--data", clips, "--out", "a run", *QUICK)[0] == 0
    assert metrics(tmp_path / "a run", "step") == [1, 2, 3, 4]


@pytest.fixture
def places(wan, clips, tmp_path):
    """The model has no weights, so any mistake that is reported was found before they were needed."""
    shutil.copytree(wan, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(clips, tmp_path / "clips")
    (tmp_path / "empty").mkdir()
    write_clip(tmp_path / "bare/a.mp4", None)
    (tmp_path / "other/transformer").mkdir(parents=True)
    (tmp_path / "other/transformer/config.json").write_text(json.dumps({"_class_name": "FluxTransformer2DModel"}))
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data absent", "data.path: absent does not exist"),
        ("--data empty", "empty"),
        ("--data bare", "a.mp4: it has no caption"),
        ("--model tinny", "Did you mean tiny?"),
        ("--model ./absent/model", "does not exist"),
        ("--model other", "FluxTransformer2DModel, which is not supported"),
        ("--model empty", "holds no model"),
        ("--out clips/0.txt", "is a file"),
        ("lora.rnak=4", "Did you mean lora.rank?"),
        ("absent.yaml", "absent.yaml is not a file"),
        ("train.device=cuda:7", "evice"),
        ("parallel.shard=2", "torchrun"),
        ("", "holds no weights"),
    ],
)
def test_a_mistake_gives_one_message(command, places, monkeypatch, arguments, message):
    monkeypatch.chdir(places)
    usual = [flag for flag in ("--model model", "--data clips", "--out run") if flag.split()[0] not in arguments]
    code, _, err = command("train", *" ".join([*usual, arguments]).split())
    assert code == 1
    assert message in err
    assert err.count("Error: ") == 1
    assert not arguments or not (places / "run").exists()


def test_an_unreachable_hub_gives_one_message(clips, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "hub"),
        }
        result = cli("train", "--model", "someone/model", "--data", clips, "--out", tmp_path / "run", env=environment)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: model.name: someone/model is not a local path")
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.slow
def test_a_hub_model_is_fetched_pinned_and_usable_offline(wan, clips, tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_XET": "1"}
    arguments = ["train", "--model", "someone/model", "--data", clips, "--out", tmp_path / "run", *QUICK]
    with serving("someone/model", wan) as address:
        result = cli(*arguments, "train.steps=2", env=environment | {"HF_ENDPOINT": address})
    assert result.returncode == 0, result.stderr
    assert f"revision: {COMMIT}" in (tmp_path / "run/recipe.yaml").read_text()
    result = cli(*arguments, env=environment | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr
    assert metrics(tmp_path / "run", "loss") == metrics(train(wan, clips, tmp_path / "local"), "loss")


@pytest.fixture(scope="module")
def run(wan, clips, tmp_path_factory):
    return train(
        wan, clips, tmp_path_factory.mktemp("run"), "optimizer.lr=0.05", "checkpoint.every=2", "sampling.steps=2"
    )


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.mp4", "", (9, 32, 32)),
        ("a.gif", "--frames 5 --width 48", (5, 32, 48)),
        ("a.png", "--frames 1 --height 16", (1, 16, 32)),
        ("a.mp4", "--frames 7 --height 40", (5, 32, 32)),
    ],
)
def test_sample_writes_each_format_at_the_trained_or_asked_size(command, run, tmp_path, name, options, expected):
    assert command("sample", run, "--prompt", "a cat", "--out", tmp_path / "new" / name, *options.split())[0] == 0
    info = probe(Source(str(tmp_path / "new" / name)))
    assert (info.frames, info.height, info.width) == expected


def test_sample_sources_seeds_and_strength(command, wan, run, tmp_path):
    def sheet(source, *options):
        size = ["--frames", 5, "--height", 32, "--width", 32, "--steps", 2, "train.precision=fp32"]
        assert command("sample", source, "--prompt", "a cat", "--out", tmp_path / "a.png", *size, *options)[0] == 0
        return np.asarray(Image.open(tmp_path / "a.png")).astype(int)

    newest = sheet(run)
    assert np.array_equal(newest, sheet(run / "checkpoints/step-00000004"))
    assert np.abs(sheet(wan) - sheet(run, "--lora-strength", 0)).max() <= 1
    for other in (sheet(run, "--seed", 1), sheet(run / "checkpoints/step-00000002"), sheet(wan)):
        assert np.abs(newest - other).max() > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs a prompt"),
        ("--prompt a --out a.avi", ".mp4"),
        ("--prompt a --ema", "no EMA weights"),
        ("--prompt a --label 1", "no classes"),
        ("--prompt a --steps 0", "sampling.steps"),
    ],
)
def test_sample_mistakes(command, run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    code, _, err = command("sample", run, *options.split())
    assert (code, message in err) == (1, True), err


def test_help_shows_no_python_types(command):
    for name in ("train", "sample", "prepare", "check", "plan", "compare", "export", "score", "doctor"):
        text = command(name, "--help")[1]
        assert re.findall(r"<[a-z]|\{[a-zA-Z]|x[<>]=", text) == [], name
    assert "--seeds N" in command("sample", "--help")[1]
