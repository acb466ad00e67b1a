"""The files of the original release and of ComfyUI act like the diffusers folders that they were made from."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import reeltrain
from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.wan import STATISTICS
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.registry import open_family
from tests.families.wan import originals
from tests.families.wan.originals import original_transformer, original_umt5, original_vae, save, stored, to_fp8
from tests.support.models import save_wan, wan_transformer, wan_vae
from tests.support.runs import metrics, settings, train

CPU = torch.device("cpu")
RECIPES = sorted((Path(__file__).parents[3] / "recipes").glob("wan-*-lora.yaml"))
FP8 = {
    "plain": (None, ()),
    "scaled": ("scale_weight", ["scale_input"]),
    "mixed": ("weight_scale", ["input_scale", "comfy_quant"]),
}
VAE_21 = {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
VAE_22 = {
    **VAE_21,
    "z_dim": 48,
    "is_residual": True,
    "decoder_base_dim": 8,
    "patch_size": 2,
    "in_channels": 12,
    "out_channels": 12,
    **STATISTICS[48],
}
IMAGE_TO_VIDEO = {"in_channels": 36, "image_dim": 8, "added_kv_proj_dim": 24}


def family(name, config=None, **model):
    return open_family(
        ModelConfig(name=str(name), config=config or {}, **{key: str(value) for key, value in model.items()})
    )


def prediction(model):
    torch.manual_seed(0)
    config, channels = model.network_config, model.geometry.channels
    noisy, extra = torch.randn(1, config["in_channels"], 2, 4, 4).tensor_split([channels], dim=1)
    inputs = {"text": torch.randn(1, 3, 16), "text_mask": torch.ones(1, 3, dtype=torch.bool)}
    if extra.numel():
        inputs["condition_latents"] = extra
    if config["image_dim"]:
        inputs["image_tokens"] = torch.randn(1, 5, config["image_dim"])
    return load_denoiser(model, torch.float32, CPU)(noisy, torch.tensor([0.9]), Batch(noisy, inputs))


def text(model):
    model.text_encoder.load(CPU)
    return model.text_encoder.encode("a red cat moving left")


def round_trip(model):
    torch.manual_seed(0)
    model.autoencoder.load(CPU)
    latents = model.autoencoder.posterior(torch.rand(3, 5, 16, 16))["mean"]
    return latents, model.autoencoder.decode(latents)


def assert_same(measure, first, second):
    torch.testing.assert_close(measure(first), measure(second), rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def two_experts(tmp_path_factory):
    return save_wan(tmp_path_factory.mktemp("experts"), two_experts=True)


@pytest.mark.parametrize("prefix", ["", "diffusion_model.", "model.diffusion_model."])
@pytest.mark.parametrize(("read", "suffix"), [(original_transformer, "safetensors"), (stored, "pth")])
def test_transformer_file(read, suffix, prefix, wan, tmp_path):
    file = save(tmp_path / f"wan.{suffix}", {prefix + name: value for name, value in read(wan / "transformer").items()})
    alone = family(file, {"num_attention_heads": 2}, vae=wan, text_encoder=wan)
    assert alone.network_config == family(wan).network_config
    assert_same(prediction, alone, family(wan))
    assert_same(prediction, family(wan, transformer=file), family(wan))


def test_shapes_outrank_the_pipeline_and_heads_are_128_wide(wan, tmp_path):
    file = save(tmp_path / "wide.safetensors", wan_transformer(attention_head_dim=128, num_layers=1).state_dict())
    config = family(wan, transformer=file).network_config
    assert (config["num_attention_heads"], config["attention_head_dim"], config["num_layers"]) == (2, 128, 1)
    assert family(wan, transformer=file, partial=True).network_config == family(wan).network_config
    with pytest.raises(ReeltrainError, match=r"model\.config\.num_attention_heads"):
        family(save(tmp_path / "narrow.safetensors", stored(wan / "transformer")))


@pytest.mark.parametrize("kind", FP8)
@pytest.mark.parametrize(
    ("role", "read", "measure"), [("transformer", original_transformer, prediction), ("text_encoder", stored, text)]
)
def test_fp8_files(role, read, measure, kind, wan, tmp_path):
    packed, meant = to_fp8(read(wan / role), *FP8[kind])
    if role == "text_encoder":
        packed["spiece_model"] = torch.zeros(9, dtype=torch.uint8)
    files = save(tmp_path / "fp8.safetensors", packed), save(tmp_path / "meant.safetensors", meant)
    assert_same(measure, *(family(wan, **{role: file}) for file in files))


def test_an_all_in_one_checkpoint_serves_every_role(wan, tmp_path):
    parts = {
        "model.diffusion_model.": original_transformer(wan / "transformer"),
        "text_encoders.umt5xxl.transformer.": stored(wan / "text_encoder"),
        "vae.": original_vae(wan / "vae"),
    }
    tensors = {prefix + name: value for prefix, part in parts.items() for name, value in part.items()}
    file = save(tmp_path / "all.safetensors", tensors)
    model = family(file, {"attention_head_dim": 12}, vae=file, text_encoder=file, tokenizer=wan)
    for measure in (prediction, text, round_trip):
        assert_same(measure, model, family(wan))


@pytest.mark.parametrize(
    ("pipeline", "release", "conditions", "required"),
    [
        ({"vae": VAE_21}, ("Wan2.1_VAE.pth", "t2v"), {"text"}, set()),
        ({"transformer": IMAGE_TO_VIDEO}, ("Wan2.1_VAE.pth", "i2v"), {"text", "first_frame"}, {"text", "first_frame"}),
        (
            {"vae": VAE_22, "transformer": {"in_channels": 48, "out_channels": 48}},
            ("Wan2.2_VAE.pth", "ti2v"),
            {"text", "first_frame"},
            set(),
        ),
    ],
    ids=["t2v", "i2v", "ti2v"],
)
def test_release_folder(pipeline, release, conditions, required, tmp_path):
    folder = save_wan(tmp_path / "diffusers", **pipeline)
    model, expected = family(originals.save_release(tmp_path / "release", folder, *release)), family(folder)
    for measure in (prediction, text, round_trip):
        assert_same(measure, model, expected)
    assert model.geometry == expected.geometry
    assert ("first_frame" in model.conditions) == ("first_frame" in conditions)
    assert model.required_conditions == required
    assert model.pipeline_class == ("WanImageToVideoPipeline" if required else "WanPipeline")
    assert model.scheduler_config()["_class_name"] == "UniPCMultistepScheduler"


def test_the_spelled_out_vae_names_are_those_that_diffusers_converts(tmp_path):
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    wan_vae(**VAE_21).save_pretrained(tmp_path)
    torch.testing.assert_close(convert_wan_vae_to_diffusers(original_vae(tmp_path)), stored(tmp_path))


def test_image_channels_from_scratch(tmp_path):
    folder = save_wan(tmp_path, transformer={"in_channels": 36})
    for model in (family(folder, from_scratch=True, vae="pixels"), family("tiny", {"in_channels": 7})):
        assert (model.network_config["in_channels"], model.output_channels) == (7, 3)
        assert "first_frame" in model.required_conditions
    with pytest.raises(ReeltrainError, match="in_channels is 8 and not 3, or 7"):
        family("tiny", {"in_channels": 8})


def test_experts_of_a_release(two_experts, tmp_path):
    release = originals.save_release(tmp_path / "release", two_experts)
    high, low = family(two_experts), family(two_experts, expert="low")
    assert family(release).time_range == (0.875, 1)
    for model in (family(release, expert="low"), family(release / "low_noise_model")):
        assert model.time_range == (0, 0.875)
        assert_same(prediction, model, low)
        assert_same(prediction, model.other_expert(), high)

    saved = tmp_path / "saved"
    entries = model.save_network(saved, model.pretrained_weights(), torch.float32)
    entries |= model.other_expert().save_unchanged(saved, torch.float32)
    (saved / "model_index.json").write_text(json.dumps(entries))
    assert_same(prediction, family(saved, vae=two_experts, text_encoder=two_experts), high)

    shutil.rmtree(release / "high_noise_model")
    with pytest.raises(ReeltrainError, match="lacks its high-noise expert"):
        family(release)


def test_expert_files_are_known_by_name(two_experts, tmp_path):
    save(tmp_path / "wan_high_noise.safetensors", original_transformer(two_experts / "transformer"))
    file = save(tmp_path / "wan_low_noise.safetensors", original_transformer(two_experts / "transformer_2"))
    alone = family(file, {"num_attention_heads": 2}, vae=two_experts, text_encoder=two_experts)
    for model in (alone, family(two_experts, transformer=file)):
        assert model.time_range == (0, 0.875)
        assert_same(prediction, model.other_expert(), family(two_experts))
    assert family(two_experts, transformer=file, expert="high").time_range == (0.875, 1)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_on_single_files(rank, wan, clips, tmp_path):
    from diffusers import WanPipeline

    file = save(tmp_path / "wan.safetensors", to_fp8(original_transformer(wan / "transformer"), "scale_weight")[0])
    vae = save(tmp_path / "vae.safetensors", original_vae(wan / "vae"))
    umt5 = save(tmp_path / "text" / "umt5.pth", original_umt5(wan / "text_encoder"))
    shutil.copytree(wan / "tokenizer", umt5.parent, dirs_exist_ok=True)
    model = [f"model.vae={vae}", f"model.text_encoder={umt5}", "model.config.num_attention_heads=2"]
    run = train(file, clips, tmp_path / "run", *model, f"lora.rank={rank}", "train.steps=2")

    first, second = (
        reeltrain.load(source, overrides=["train.precision=fp32"]).sample(
            "a cat", steps=2, frames=5, height=16, width=16
        )
        for source in (run, run / "final")
    )
    assert np.abs(first.frames.astype(int) - second.frames).max() <= 1
    if not rank:
        assert_same(text, family(run / "final"), family(wan))
        assert type(WanPipeline.from_pretrained(run / "final").scheduler).__name__ == "UniPCMultistepScheduler"


@pytest.mark.parametrize("role", ["transformer", "text_encoder", "vae"])
def test_unsafe_and_broken_files_are_refused(role, wan, tmp_path):
    with pytest.raises(ReeltrainError, match="could run code"):
        family(wan, **{role: save(tmp_path / "foreign.pth", {"weight": torch.ones(1), "note": Fraction(1, 2)})})
    (tmp_path / "wan.gguf").write_bytes(b"GGUF")
    with pytest.raises(ReeltrainError, match="GGUF file"):
        family(wan, tokenizer=wan, **{role: tmp_path / "wan.gguf"})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"control_adapter.conv.weight": torch.ones(2, 2)}, "camera"),
        ({"casual_audio_encoder.weights": torch.ones(2)}, "S2V"),
        ({"patch_embedding.weight": torch.ones(24, 32, 1, 2, 2)}, "in_channels is 32"),
        ({"blocks.0.ffn.0.weight_scale": torch.ones(40, 3)}, "quantised"),
        ({"blocks.0.ffn.0.weight": torch.ones(40, 24, dtype=torch.int8)}, "quantised"),
    ],
)
def test_other_variants_are_refused(extra, message, wan, tmp_path):
    file = save(tmp_path / "variant.safetensors", original_transformer(wan / "transformer") | extra)
    with pytest.raises(ReeltrainError, match=message):
        prediction(family(file, {"num_attention_heads": 2}, vae=wan, text_encoder=wan))


@pytest.mark.parametrize(("role", "other"), [("text_encoder", "vae"), ("vae", "text_encoder")])
def test_a_file_of_another_model_is_refused(role, other, wan, tmp_path):
    with pytest.raises(ReeltrainError, match=f"holds no {role.replace('_', ' ')}"):
        family(wan, **{role: save(tmp_path / "other.pth", stored(wan / other))})


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda file: file.stem)
def test_recipes_train(recipe, wan, clips, tmp_path):
    small = settings(wan, clips, tmp_path / "run", "data.resolution=32", "train.steps=2")
    assert metrics(reeltrain.train(reeltrain.Recipe.load(recipe, small)), "step") == [1, 2]
