"""Training from a ComfyUI user's model folder, with the file names that they have."""

import logging
import shutil

import numpy as np
import pytest
import torch
import yaml

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.config import ModelConfig
from reeltrain.families.source import ModelSource
from reeltrain.families.wan.experts import chosen_transformer
from tests.families.wan.originals import original_transformer, original_vae, renamed, save, stored, to_fp8
from tests.families.wan.test_single_files import assert_same, family, prediction
from tests.support.files import released_shapes, save_gguf, save_sparse
from tests.support.models import save_wan
from tests.support.runs import metrics, train

HEADS = {"num_attention_heads": 2}
LLAMA_CPP_NAMES = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    "encoder.block": "enc.blk",
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.SelfAttention.": "attn_",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.layer_norm": "ffn_norm",
    "layer.1.DenseReluDense.wi_0": "ffn_gate",
    "layer.1.DenseReluDense.wi_1": "ffn_up",
    "layer.1.DenseReluDense.wo": "ffn_down",
}
PAIRS = [
    ("Wan2_2-T2V-A14B_HIGH_fp8_e4m3fn_scaled_KJ", "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ"),
    ("HighNoise/Wan2.2-T2V-A14B-HighNoise-Q4_K_M", "LowNoise/Wan2.2-T2V-A14B-LowNoise-Q4_K_M"),
    ("mix_t2vHighV20", "mix_t2vLowV20"),
    ("high_noise_model/model", "low_noise_model/model"),
]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return save_wan(tmp_path_factory.mktemp("pair"), two_experts=True)


def comfyui(models, pipeline):
    """The VAE and the text encoder, among files of other models."""
    save(models / "vae/wan_2.1_vae.safetensors", original_vae(pipeline / "vae"))
    save(models / "vae/ae.safetensors", stored(pipeline / "transformer"))
    (models / "vae/wan_unfinished.safetensors").write_bytes(b"\0" * 20)
    save(models / "text_encoders/umt5_xxl_fp16.safetensors", stored(pipeline / "text_encoder"))
    shutil.copytree(pipeline / "tokenizer", models / "text_encoders/tokenizer")
    return models / "diffusion_models"


def save_pair(folder, pipeline, names):
    parts = zip(names, ("transformer", "transformer_2"), strict=False)
    return [save(folder / f"{name}.safetensors", original_transformer(pipeline / part)) for name, part in parts]


@pytest.mark.parametrize("form", ["fp8", "gguf"])
def test_a_folder_trains_offline_and_samples_as_diffusers_folder_does(form, clips, tmp_path, caplog):
    caplog.set_level(logging.INFO, "reeltrain")
    folder = save_wan(tmp_path / "wan", transformer={"attention_head_dim": 16, "ffn_dim": 64, "text_dim": 32})
    place, tensors = comfyui(tmp_path / "models", folder), original_transformer(folder / "transformer")
    text = tmp_path / "models/text_encoders/umt5_xxl_fp16.safetensors"
    if form == "fp8":
        file = save(place / "Wan/wan2.1_t2v_fp8_scaled.safetensors", to_fp8(tensors, "scale_weight")[0])
    else:
        save_gguf(file := place / "wan2.1-t2v-Q8_0.gguf", tensors)
        text.unlink()
        encoder = {name: tensor for name, tensor in stored(folder / "text_encoder").items() if "embed_" not in name}
        save_gguf(text := text.with_name("umt5-Q8_0.gguf"), renamed(encoder, LLAMA_CPP_NAMES), "t5encoder")

    keys = ["train.steps=2", "sampling.shift=3", "sampling.negative_prompt=''"]
    run = train(file, clips, tmp_path / "run", "model.config.num_attention_heads=2", *keys)
    assert f"Taking {text} as model.text_encoder" in caplog.text
    assert "wan_2.1_vae.safetensors as model.vae" in caplog.text
    expected = train(folder, clips, tmp_path / "expected", *keys)
    assert metrics(run, "loss") == pytest.approx(metrics(expected, "loss"), rel=5e-3)
    ours, theirs = (reeltrain.load(r).sample("a cat", steps=2, frames=5, height=16, width=16) for r in (run, expected))
    assert np.abs(ours.frames.astype(int) - theirs.frames).mean() < 1

    save(tmp_path / "models/vae/wan2.1_t2v_vae.safetensors", original_vae(save_wan(tmp_path / "other", 1) / "vae"))
    train(file, clips, run, "model.config.num_attention_heads=2", *keys, "train.steps=3")
    assert yaml.safe_load((run / "recipe.yaml").read_text())["model"]["vae"].endswith("wan_2.1_vae.safetensors")


@pytest.mark.parametrize("names", PAIRS, ids=lambda names: names[1])
def test_experts_are_known_by_name(names, pair, tmp_path):
    high, low = save_pair(comfyui(tmp_path, pair), pair, names)
    model = family(low, HEADS)
    assert (model.time_range, model.other_expert().location.path) == ((0, 0.875), high)
    assert family(low, HEADS, expert="both").expert_keys("high") == {"expert": "high", "name": str(high)}


def test_keys_name_the_experts_of_files_whose_names_do_not(pair, tmp_path):
    first, second = save_pair(comfyui(tmp_path, pair), pair, ["high_heels", "slow_motion"])
    assert family(first, HEADS).expert is None
    model = family(second, HEADS, expert="low", other_transformer=first)
    assert_same(prediction, model, family(pair, expert="low"))
    assert_same(prediction, model.other_expert(), family(pair))
    keys = family(first, HEADS, expert="both", other_transformer=second).expert_keys("low")
    assert keys == {"expert": "low", "name": str(second), "other_transformer": str(first)}


@pytest.mark.parametrize("key", ["model.expert=both", "validation.prompts=[a cat]"])
def test_a_missing_expert_is_known_before_anything_is_encoded(key, pair, clips, tmp_path):
    [high] = save_pair(comfyui(tmp_path, pair), pair, PAIRS[0][:1])
    with pytest.raises(ReeltrainError, match=r"low-noise expert that goes with .* model\.other_transformer"):
        train(high, clips, tmp_path / "run", "model.config.num_attention_heads=2", f"cache.dir={tmp_path}/cache", key)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_a_run_that_took_an_expert_for_a_whole_model_goes_on_so(pair, clips, tmp_path):
    [file] = save_pair(comfyui(tmp_path, pair), pair, ["wan"])
    keys = ["model.config.num_attention_heads=2", "train.steps=2"]
    unbroken, run = (
        train(file, clips, tmp_path / "a", *keys),
        train(file, clips, tmp_path / "b", *keys, "train.steps=1"),
    )
    file = file.rename(file.with_stem("wan-LOW_fp8"))  # 0.1.0 did not know this name
    assert metrics(train(file, clips, run, *keys), "loss") == metrics(unbroken, "loss")
    fresh = train(file, clips, tmp_path / "c", *keys, "model.expert=null")
    assert yaml.safe_load((fresh / "recipe.yaml").read_text())["objective"]["time_range"] == [0, 0.875]


def test_stock_files_go_before_fine_tunes_and_other_models_checkpoints(pair, tmp_path):
    [file] = save_pair(comfyui(tmp_path, pair), pair, ["wan2.1_t2v"])
    text, vae = tmp_path / "text_encoders/umt5_xxl_fp16.safetensors", tmp_path / "vae/wan_2.1_vae.safetensors"
    shutil.copy(vae, vae.with_stem("Wan2.1_T2V_VAE_sharper"))
    bundled = {f"text_encoders.umt5xxl.transformer.{name}": w for name, w in stored(pair / "text_encoder").items()}
    save(tmp_path / "checkpoints/wan2.2-rapid-aio.safetensors", bundled)
    model = family(file, HEADS)
    assert (model.text_encoder.location.path, model.autoencoder.location.path) == (text, vae)


def test_a_text_encoder_with_block_scales_is_not_read_without_them(pair, tmp_path):
    [file] = save_pair(comfyui(tmp_path, pair), pair, ["wan"])
    scale = {"encoder.block.0.layer.0.SelfAttention.q.weight_scale_inv": torch.ones(1, 1)}
    text = save(tmp_path / "umt5_fp8.safetensors", stored(pair / "text_encoder") | scale)
    with pytest.raises(ReeltrainError, match="weight_scale_inv"):
        family(file, HEADS, text_encoder=text)


@pytest.mark.parametrize(
    ("name", "is_distilled"),
    [
        ("wan_4steps_14B", True),
        ("wan-4-step", True),
        ("wan_StepDistill", True),
        ("cat_v4_step1000", False),
        ("epoch4-step-500", False),
        ("wan_undistilled", False),
        ("wan_de-distilled", False),
    ],
)
def test_a_name_tells_a_distilled_model(name, is_distilled, pair, tmp_path):
    [file] = save_pair(comfyui(tmp_path, pair), pair, [name])
    assert family(file, HEADS).distilled == is_distilled


@pytest.mark.parametrize("release", ["Wan2.1-T2V-1.3B", "Wan2.2-TI2V-5B", "Wan2.1-FLF2V-14B-720P", "Wan2.1-T2V-14B"])
def test_a_bare_word_makes_an_expert_only_of_a_model_that_has_two(release, tmp_path):
    file = save_sparse(tmp_path / "mix_high_720p.safetensors", released_shapes(f"{release}.transformer"))
    expected = "high" if release == "Wan2.1-T2V-14B" else None
    assert chosen_transformer(ModelSource(ModelConfig(name=str(file)), ())).expert == expected


def test_a_wan_22_file_that_names_no_expert_gets_a_warning(pair, tmp_path, caplog):
    [file] = save_pair(comfyui(tmp_path, pair), pair, ["Wan2.2_Remix_t2v_14b_high_lighting"])
    assert family(file, HEADS).expert is None
    assert "is taken as a whole model" in caplog.text
