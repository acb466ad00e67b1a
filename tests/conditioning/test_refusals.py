import shutil

import pytest

from tests.families.easyanimate.models import save_v51


@pytest.fixture(scope="module")
def without_weights(wan, tmp_path_factory):
    """Only configs are left, so any attempt to load weights would fail differently."""
    folder = tmp_path_factory.mktemp("bare")
    models = {"wan": shutil.copytree(wan, folder / "wan"), "easyanimate": save_v51(folder / "easyanimate")}
    for file in folder.rglob("*.safetensors"):
        file.unlink()
    return models


@pytest.mark.parametrize(
    ("model", "condition", "able"),
    [
        ("wan", "inpaint", "EasyAnimate"),
        ("wan", "stills", "Latte"),
        ("wan", "first_frame", "I2V"),
        ("wan", "label", "Latte"),
        ("easyanimate", "references", "Wan"),
        ("easyanimate", "shots", "Wan"),
    ],
)
def test_a_condition_that_a_model_cannot_take(without_weights, model, condition, able, clips, command, tmp_path):
    places = ["--model", without_weights[model], "--data", clips, "--out", tmp_path / "run"]
    code, _, message = command("train", *places, f"conditioning.{condition}=true")
    assert code == 1
    assert f"conditioning.{condition}" in message
    assert able in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [(["--image"], "I2V"), (["--reference"], "conditioning.references"), (["--video", "--mask"], "EasyAnimate")],
)
def test_a_request_that_a_model_cannot_follow(without_weights, flags, remedy, clips, command, tmp_path):
    given = [word for flag in flags for word in (flag, clips / "4.png")]
    code, _, message = command("sample", without_weights["wan"], "--prompt", "a", *given, "--out", tmp_path / "a.mp4")
    assert code == 1
    assert remedy in message
