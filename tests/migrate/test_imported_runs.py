"""What import prints trains small models, which lie where the samples say."""

import json
import math
import shutil
from pathlib import Path

import pytest

from reeltrain.recipe.schema import Recipe
from tests.families.easyanimate.models import save_v51
from tests.families.latte import models as latte
from tests.families.opensora import small as opensora
from tests.families.wan.originals import save_release
from tests.migrate.setups import SAMPLES
from tests.support.clips import write_clip
from tests.support.models import save_wan_i2v
from tests.support.runs import metrics, stored

SMALL_LATTE = ["model.config.depth=2", "model.config.hidden_size=24"]
STRIDE_8 = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
STRIDE_8 |= {"block_out_channels": [4] * 4}
SMALL_HEADS = "model.config.num_attention_heads=2"


@pytest.fixture
def train(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    for seed in range(2):
        write_clip(Path(f"clips/{seed}.mp4"), None, frames=12, seed=seed)

    def run(sample, *overrides):
        code, recipe, notes = command("import", sample)
        assert code == 0, notes
        Path("recipe.yaml").write_text(recipe, encoding="utf-8")
        code, _, messages = command("train", "recipe.yaml", *overrides)
        assert code == 0, messages
        out = Recipe.load("recipe.yaml").out
        assert all(math.isfinite(norm) and norm > 0 for norm in metrics(out, "grad_norm"))
        assert any((out / "final").iterdir())
        return out

    return run


def write_rows(name, path_key, caption_key, folder="", **more):
    rows = [{path_key: f"{folder}{seed}.mp4", caption_key: "a red square", **more} for seed in range(2)]
    Path(name).write_text("\n".join(map(json.dumps, rows)) if name.endswith("l") else json.dumps(rows))


def test_open_sora_plan(train):
    opensora.save_transformer(Path("models/9x32"), in_channels=4, caption_channels=16)
    opensora.save_vae(Path("models/vae"))
    opensora.save_text_encoder(Path("models/mt5"))
    write_rows("rows.json", "path", "cap")
    Path("data.txt").write_text("clips,rows.json")
    out = train("opensora.sh", "parallel.shard=1", "parallel.keep_gathered=false")  # one process here
    assert metrics(out, "lr") == [2e-5, 2e-5]
    assert stored(out, "ema")


def test_easyanimate(train):
    save_v51(Path("models/small-InP"), in_channels=9)
    write_rows("metadata.json", "file_path", "text", type="video")
    out = train("easyanimate.sh")
    assert metrics(out, "step") == [1, 2]
    assert any("norm1.linear.lora_A" in name for name in stored(out))


def test_diffsynth(train, wan):
    save_release(Path("models/Wan"), wan)
    Path("metadata.csv").write_text("video,prompt\n0.mp4,a cat\n1.mp4,a dog\n")
    out = train("diffsynth.sh", SMALL_HEADS)
    assert metrics(out, "step") == [1, 2]
    assert {name.split(".lora")[0].rpartition(".")[2] for name in stored(out)} == {"to_q", "to_v", "proj"}


def test_multiview(train):
    save_wan_i2v(Path("models/Wan2.2-TI2V-5B"), "ti2v")
    box = {"left": 2, "top": 2, "width": 20, "height": 20, "prob": 1}
    faces = [[{"detect": box, "angle": {"yaw": yaw, "pitch": 0, "roll": 0}}] for yaw in (-40, 40)]
    write_rows("faces.jsonl", "disk_path", "text", "clips/", facedetect_v1=faces, facedetect_v1_frame_index=[0, 5])
    out = train("multiview.yaml", "conditioning.references.face_side=8")
    assert metrics(out, "step") == [1]  # the other video is held out
    assert list((out / "samples").rglob("*.mp4"))


def test_latte_with_classes_and_listed_stills(train):
    latte.save_vae(Path("models/sd-vae-ft-mse"), **STRIDE_8)
    for seed, name in enumerate(["Archery", "Bowling"]):
        write_clip(Path(f"classes/{name}/v_{name}_g01_c01.mp4"), None, seed=seed)
        write_clip(Path(f"stills/v_{name}_g01_c01/000001.png"), None, seed=seed)
    Path("stills.txt").write_text("v_Archery_g01_c01/000001.png\nv_Bowling_g01_c01/000001.png\n")
    out = train("latte.yaml", *SMALL_LATTE)
    assert [weight.shape for name, weight in stored(out).items() if "y_embedder" in name] == [(3, 24)]


def test_latte_with_stills_from_frame_folders(train):
    latte.save_vae(Path("models/vae"), **STRIDE_8)
    for frame in range(4):
        write_clip(Path(f"sky/day/c/c_frames_{frame:08d}.png"), None, seed=frame)
    keys = {"dataset": "sky_img", "data_path": "sky", "pretrained_model_path": "models", "results_dir": "out"}
    keys |= {"model": "LatteIMG-S/2", "image_size": 32, "frame_interval": 1, "use_image_num": 2, "max_train_steps": 1}
    Path("sky.yaml").write_text("\n".join(f"{key}: {value}" for key, value in keys.items()))
    assert metrics(train("sky.yaml", *SMALL_LATTE), "step") == [1]
