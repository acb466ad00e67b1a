"""What import prints trains small models, which lie where the samples say."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from reeltrain.core.files import read_json
from reeltrain.families.easyanimate.family import to_original
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import nest
from tests.families.easyanimate.models import save_v51
from tests.families.hunyuan.models import NETWORK, save_hunyuan
from tests.families.latte import models as latte
from tests.families.ltx.models import save_ltx
from tests.families.older_easyanimate import models as older
from tests.families.opensora import small as opensora
from tests.families.wan.originals import original_transformer, original_umt5, original_vae, save, save_release
from tests.families.wan_control.models import save_fun, save_vace
from tests.migrate.setups import SAMPLES, imported
from tests.support.clips import write_clip
from tests.support.models import save_wan, save_wan_i2v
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

    def run(sample, *overrides, flags="", changes=()):
        text = Path(sample).read_text(encoding="utf-8").rstrip()
        for old, new in dict(changes).items():
            text = text.replace(old, new)
        Path(sample).write_text(f"{text} {flags}", encoding="utf-8")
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


def control_video(command):
    return Path(json.loads(command("check", "recipe.yaml", "--json")[1])["items"][0]["paired"]["control"])


def test_open_sora_plan(train):
    opensora.save_transformer(Path("models/9x32"), in_channels=4, caption_channels=16)
    opensora.save_vae(Path("models/vae"))
    opensora.save_text_encoder(Path("models/mt5"))
    write_rows("rows.json", "path", "cap")
    Path("data.txt").write_text("clips,rows.json")
    out = train("opensora.sh", "parallel.shard=1", "parallel.keep_gathered=false")  # one process here
    assert metrics(out, "lr") == [2e-5, 2e-5]
    assert stored(out, "ema")
    flags = "--enable_lora --rank 2 --output_dir lora --enable_tiling --tile_overlap_factor 0.0"
    weights = stored(train("opensora.sh", "parallel.shard=1", "parallel.keep_gathered=false", flags=flags))
    layers = {name.split(".lora_")[0].split(".", 3)[3] for name in weights}
    assert layers == {f"attn{n}.to_{layer}" for n in (1, 2) for layer in ("q", "k", "v", "out.0")}


def test_easyanimate(train):
    save_v51(Path("models/small-InP"), in_channels=9)
    write_rows("metadata.json", "file_path", "text", type="video")
    out = train("easyanimate.sh")
    assert metrics(out, "step") == [1, 2]
    assert any("norm1.linear.lora_A" in name for name in stored(out))


def test_easyanimate_trains_the_weights_that_have_the_text_in_their_original_names(train):
    save_v51(Path("models/small-InP"), in_channels=9)
    write_rows("metadata.json", "file_path", "text", type="video")
    texts = ["blocks.0.attn1", "0.attn2.to_k", "proj_o"]
    out = train("easyanimate.sh", flags=f"--trainable_modules {' '.join(texts)}", changes={"train_lora": "train"})
    names = load_file("models/small-InP/transformer/diffusion_pytorch_model.safetensors")
    expected = {name for name in map(to_original, names) if any(text in name for text in texts)}
    assert {to_original(name.removeprefix("transformer.")) for name in stored(out)} == expected
    assert len(expected) > 10


def test_easyanimate_v1_with_its_motion_file_and_yaml(train):
    older.save_v1(Path("models/PixArt-small"))
    write_rows("metadata.json", "file_path", "text", type="video")
    recipe = Recipe.load(train("easyanimate-v1.sh") / "recipe.yaml")
    assert resolve(recipe).family.config.motion(0).num_attention_heads == 4
    assert (recipe.data.frames, recipe.objective.weighting) == (4, "clean_at_low_noise")
    assert recipe.objective.learned_variance


def test_easyanimate_v4_trains_its_weights(train):
    older.save_v4(Path("models/EasyAnimateV4-InP"))
    write_rows("metadata.json", "file_path", "text", type="video")
    changes = {"small-InP": "EasyAnimateV4-InP", "v5.1": "v4", '--loss_type="flow"': "--not_sigma_loss"}
    flags = "--trainable_modules blocks.0.attn1 --max_train_steps 1"
    out = train("easyanimate.sh", flags=flags, changes=changes | {"train_lora": "train"})
    assert {name.split(".")[4] for name in stored(out)} == {"to_q", "to_k", "to_v", "to_out", "norm_q", "norm_k"}


def test_udit_from_a_checkpoint(train):
    opensora.save_udit(Path("models/9x32"), in_channels=4, caption_channels=16)
    opensora.save_vae(Path("models/vae"))
    opensora.save_text_encoder(Path("models/mt5"))
    write_rows("rows.json", "path", "cap")
    Path("data.txt").write_text("clips,rows.json")
    flags, changes = "--downsampler k33_s22 --max_train_steps 1", {"OpenSoraT2V-ROPE-L": "UDiTT2V-S"}
    out = train("opensora.sh", "parallel.shard=1", "parallel.keep_gathered=false", flags=flags, changes=changes)
    assert set(load_file(out / "final/transformer" / opensora.WEIGHTS)) == set(
        load_file(f"models/9x32/{opensora.WEIGHTS}")
    )


def test_videox_fun(train, wan):
    save_release(Path("models/Wan2.1-T2V"), wan)
    write_rows("metadata.json", "file_path", "text", type="video")
    changes = {"small-InP": "Wan2.1-T2V", '--train_mode="inpaint" --loss_type="flow"': "--use_peft_lora"}
    out = train("easyanimate.sh", SMALL_HEADS, flags="--target_name q,ffn.2", changes=changes)
    assert {name.split(".lora")[0].rpartition(".")[2] for name in stored(out)} == {"to_q", "2"}


def test_videox_fun_distils_from_rows_of_text(train, wan):
    save_release(Path("models/Wan2.1-T2V"), wan)
    Path("metadata.json").write_text('[{"text": "a cat", "type": "video"}, {"text": "a dog", "type": "video"}]')
    changes = {
        "small-InP": "Wan2.1-T2V",
        "train_lora": "wan2.1/train_distill_lora",
        '"inpaint" --loss_type="flow"': "normal",
    }
    flags = "--max_train_steps 4 --gen_update_interval 2 --denoising_step_indices_list 1000 500 --motion_sub_loss"
    out = train("easyanimate.sh", SMALL_HEADS, flags=flags, changes=changes)
    assert metrics(out, "step") == [1, 2]
    assert Recipe.load(out / "recipe.yaml").sampling.sigmas == pytest.approx([1, 5 / 6])


@pytest.mark.parametrize("flags", ["--boundary_type high --trainable_modules .", "--boundary_type low --rank 4"])
def test_videox_fun_distils_either_expert(tmp_path, flags):
    model = save_wan(tmp_path / "Wan2.2-T2V-A14B", two_experts=True)
    command = f"python train_distill.py --pretrained_model_name_or_path {model} --train_data_meta rows.json {flags}"
    keys, _ = imported(tmp_path, f"{command} --train_text_encoder --noise_offset 0.1 --weighting_scheme cosmap")
    recipe = resolve(Recipe.from_dict(nest(keys))).recipe
    assert recipe.model.expert == flags.split()[1]
    assert recipe.sampling.sigmas == pytest.approx([1, 0.9375, 5 / 6, 0.625])


def test_diffsynth(train, wan):
    save_release(Path("models/Wan"), wan)
    Path("metadata.csv").write_text("video,prompt\n0.mp4,a cat\n1.mp4,a dog\n")
    out = train("diffsynth.sh", SMALL_HEADS)
    assert metrics(out, "step") == [1, 2]
    assert {name.split(".lora")[0].rpartition(".")[2] for name in stored(out)} == {"to_q", "to_v", "proj"}
    # At a rate of almost 0, the second run ends with the LoRA that it was given.
    (file,) = (out / "final").glob("*.safetensors")
    flags = f"--resume_from_checkpoint {file} --learning_rate 1e-12 --output_path again"
    torch.testing.assert_close(stored(train("diffsynth.sh", SMALL_HEADS, flags=flags)), stored(out))


@pytest.mark.parametrize(("part", "blocks"), [("vace", "vace_blocks"), ("dit", "blocks")])
def test_diffsynth_with_vace(train, command, part, blocks):
    save_vace(Path("models/Wan2.1-VACE"), 1, [0])
    Path("metadata.csv").write_text("video,prompt,vace_video\n0.mp4,a cat,1.mp4\n")
    flags = f"--model_id_with_origin_paths Wan2.1-VACE:* --lora_base_model {part} --extra_inputs vace_video"
    out = train("diffsynth.sh", flags=flags)
    assert {name.split(".")[1] for name in stored(out)} == {blocks}
    assert control_video(command).name == "1.mp4"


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


@pytest.fixture
def captioned(train):
    for seed in range(2):
        Path(f"clips/{seed}.txt").write_text("a red [trigger]")
    write_clip(Path("stills/0.png"), "a kite")


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_musubi_trains_both_experts_from_a_pair_of_comfyui_files(train, captioned, command):
    source = save_wan(Path("source"), two_experts=True)
    for expert, folder in (("high", "transformer"), ("low", "transformer_2")):
        save(Path(f"models/t2v_{expert}_noise.safetensors"), original_transformer(source / folder))
    save(Path("models/wan_vae.safetensors"), original_vae(source / "vae"))
    save(Path("models/umt5.pth"), original_umt5(source / "text_encoder"))
    shutil.copytree(source / "tokenizer", "models/tokenizer")
    Path("recipe.yaml").write_text(command("import", "musubi.sh")[1], encoding="utf-8")
    code, _, messages = command("train", "recipe.yaml", SMALL_HEADS, "validation.prompts=[]")
    assert code == 0, messages
    out = Path("loras/kite")
    for expert in ("high", "low"):
        assert Recipe.load(out / expert / "recipe.yaml").model.name.endswith(f"t2v_{expert}_noise.safetensors")
        assert metrics(out / expert, "grad_norm")[0] > 0
        assert (out / f"final/{expert}_noise.safetensors").exists()
    shapes = {(row["frames"], row["height"], row["width"]): row["clips"] for row in rows_of(out / "high/buckets.jsonl")}
    assert shapes == {(9, 32, 48): 2, (5, 32, 48): 2, (1, 32, 32): 1}
    assert command("train", out)[0] == 0


def test_diffusion_pipe_with_a_release_that_lacks_its_transformers(train, captioned):
    source = save_wan(Path("source"), two_experts=True)
    for file in list(save_release(Path("models/Wan2.2-T2V-A14B"), source).glob("*_noise_model/diffusion*")):
        file.unlink()
    save(Path("models/wan_LOW.safetensors"), original_transformer(source / "transformer_2"))
    out = train("pipe.toml")
    assert metrics(out, "step") == [1, 2]  # two clips at two sizes, two to an update
    assert Recipe.load(out / "recipe.yaml").objective.time_range == (0.2, 0.875)
    assert {row["captions"][0] for row in rows_of(out / "items.jsonl")} == {"a red kite"}


def test_musubi_with_fun_control(train, captioned, command):
    model = save_fun(Path("models"), "2.1").rename("models/Wan2.1-Fun-Control")
    shutil.copytree("clips", "depth")
    Path("data.toml").write_text(
        "[[datasets]]\nvideo_directory = 'clips'\ncontrol_directory = 'depth'\ntarget_frames = [5]\nresolution = 32"
    )
    Path("fun.sh").write_text(
        f"python wan_train_network.py --task t2v-1.3B-FC --dit {model}/diffusion_pytorch_model.safetensors "
        "--dataset_config data.toml --max_train_steps 1 --output_dir out"
    )
    out = train("fun.sh")
    assert control_video(command).parent.name == "depth"
    assert not Recipe.load(out / "recipe.yaml").conditioning.first_frame


def test_diffusion_pipe_with_a_comfyui_file_of_hunyuan_video(train, captioned, command):
    folder = save_hunyuan(Path("source"), "t2v")
    assert command("export", folder, "--format", "original", "--precision", "fp32", "--out", "hv.safetensors")[0] == 0
    Path("hv.toml").write_text(
        "output_dir = 'out'\ndataset = 'pipe-data.toml'\nmax_steps = 1\n[model]\ntype = 'hunyuan_video_15'\n"
        "diffusion_model = 'hv.safetensors'\nvae = 'vae.safetensors'\nshift = 3\n"
        "text_encoders = [{paths = ['qwen.safetensors', 'byt5.safetensors'], type = 'hunyuan_video_15'}]\n"
        "[adapter]\ntype = 'lora'\nrank = 2\n[optimizer]\nlr = 1e-4"
    )
    keys = [f"model.{role}={folder}" for role in ("vae", "text_encoder", "text_encoder_2")]
    out = train("hv.toml", *keys, *(f"model.config.{key}={json.dumps(value)}" for key, value in NETWORK.items()))
    assert Recipe.load(out / "recipe.yaml").objective.shift == 3
    assert all("double_blocks" in name for name in load_file(out / "loras/step-1.safetensors"))


def test_diffusion_pipe_with_ltx_video_in_full(train, captioned):
    save_ltx(Path("models/LTX-Video"))
    Path("ltx.toml").write_text(
        "output_dir = 'out'\ndataset = 'pipe-data.toml'\nmax_steps = 1\n"
        "[model]\ntype = 'ltx-video'\ndiffusers_path = 'models/LTX-Video'\n[optimizer]\nlr = 1e-5"
    )
    assert not any("lora" in name for name in stored(train("ltx.toml", "data.min_frames=1")))


def test_ai_toolkit_with_a_first_frame_and_a_full_rank_lokr(train, captioned):
    save_wan_i2v(Path("models/Wan2.2-TI2V-5B"), "ti2v")
    out = train("toolkit.yaml", changes={"type: lora": "type: lokr"})
    assert {name.rpartition(".")[2] for name in stored(out)} == {"lokr_w1", "lokr_w2"}
    assert read_json(out / "samples/prompts.json")["titles"] == ["k1te in the wind"]
    assert Recipe.load(out / "recipe.yaml").conditioning.first_frame
