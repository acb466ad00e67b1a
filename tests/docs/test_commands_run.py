"""The commands of each task page, in order, with small models in place of the released ones."""

import json
import shutil

import pytest

import reeltrain
from tests.docs.pages import blocks, commands
from tests.families.easyanimate.models import save_v51
from tests.families.latte.models import save_vae
from tests.families.ltx2.models import save_ltx2
from tests.families.minimax.models import save_minimax
from tests.families.wan_control.models import save_vace
from tests.prepare.reels import scene, write
from tests.support.clips import write_clip
from tests.support.loras import speed_up
from tests.support.models import save_wan_i2v

PAGES = "README first-lora data training resuming sampling tasks ltx minimax-h3 small-cards prepare post-training"
SMALL = ["train.steps=2", "train.precision=fp32", "validation.steps=1", "sampling.steps=1", "data.frames=9"]
SMALL += ["data.resolution=32", "train.batch_size=2"]
ONE_LAYER = {"small": ["model.config.num_layers=1", "model.vae=pixels"]}


@pytest.fixture(scope="module")
def stand_ins(wan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    latte = ["model.config.depth=2", "model.config.hidden_size=16", "model.config.num_heads=2"]
    shutil.copytree(save_minimax(folder / "h3") / "transformer", folder / "h3/transformer_ref")
    return {
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": wan,
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": save_wan_i2v(folder / "i2v", "clip"),
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers": save_wan_i2v(folder / "ti2v", "ti2v"),
        "alibaba-pai/EasyAnimateV5.1-7b-zh-InP-diffusers": save_v51(folder / "inpaint", in_channels=9),
        "Wan-AI/Wan2.1-VACE-1.3B-diffusers": save_vace(folder / "vace", 1, [0]),
        "Lightricks/LTX-2": [save_ltx2(folder / "ltx-2"), "model.text_length=16"],
        "MiniMaxAI/MiniMax-H3": folder / "h3",
        "google/flan-t5-small": wan,
        "latte-xl/2": ["latte-xl/2", *latte, "model.config.input_size=8", f"model.vae={save_vae(folder / 'vae')}"],
    }


@pytest.fixture
def users_folder(wan, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(clips, "clips")
    names = "first.png last.png mask.png scene.mp4 classes/a/0.mp4 classes/b/0.mp4 stills/a/0.png stills/b/0.png"
    for seed, name in enumerate([*names.split(), "depth/0.mp4"]):
        write_clip(tmp_path / name, None, seed=seed)
    # With a caption, so that the captioner, which tests/prepare runs, is not loaded for every page.
    write(tmp_path / "raw/scene.mp4", scene(1, 30, (64, 48))).with_suffix(".txt").write_text("a cat")
    shots = [{"end_frame": 4, "caption": "a cat"}, {"start_frame": 4, "caption": "a dog"}]
    row = {"path": "scene.mp4", "caption": "a cat", "references": ["first.png"], "shots": shots}
    (tmp_path / "clips.json").write_text(json.dumps([row]))
    speed_up(tmp_path / "lightx2v.safetensors")
    (tmp_path / "prompts.txt").write_text("a cat surfing\n")
    recipe = {"model": {"name": str(wan)}, "data": {"path": "clips", "frames": 9}, "validation": {"steps": 1}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"out": "runs/recipe"}))


def shrunk(words, stand_ins):
    name, *rest = words
    for released, small in stand_ins.items():
        rest = [word if isinstance(small, list) else word.replace(released, str(small)) for word in rest]
    if name == "train" and rest[0].startswith("recipes/"):
        model = stand_ins[reeltrain.Recipe.load(rest[0]).model.name]
        model, *keys = model if isinstance(model, list) else [model]
        rest += [f"model.name={model}", *keys]
    if name == "train":
        rest += SMALL + ONE_LAYER.get(rest[1], [])
    if name == "sample":
        rest += ["--height", 32, "--width", 32, *([] if "--steps" in rest else ["--steps", 1])]
    return [name, *rest]


@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", PAGES.split())
def test_the_commands_run(page, stand_ins, command):
    listed = [words for words in commands(f"{page}.md") if words[0] != "ui"]
    assert listed
    for words in listed:
        code, _, errors = command(*shrunk(words, stand_ins))
        assert code == 0, (words, errors)


@pytest.mark.slow
@pytest.mark.usefixtures("users_folder")
def test_a_lora_comes_home_from_a_rented_machine(stand_ins, s3, tmp_path, command):
    for words in commands("renting.md"):
        code, _, errors = command(*shrunk([word.replace("s3://my-bucket", s3.url) for word in words], stand_ins))
        assert code == 0, (words, errors)
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
    assert (tmp_path / "cat.safetensors").exists()


@pytest.mark.usefixtures("users_folder")
def test_the_python_example_runs(tmp_path, capsys):
    exec(blocks("python.md", "python")[0], {})
    assert capsys.readouterr().out.startswith("(9, 32, 32, 3)")
    assert (tmp_path / "cat.mp4").exists()
