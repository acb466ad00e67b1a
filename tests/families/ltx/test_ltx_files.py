"""LTX-Video from ComfyUI's folders, and the single-file VAEs of every LTX release."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ltx2_vae_to_diffusers, convert_ltx_vae_checkpoint_to_diffusers

import reeltrain
from reeltrain.encoders.ltx_files import ltx_vae_file
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.reading import Weights
from reeltrain.results.trained import TrainedModel
from tests.families.ltx.files import PREFIX, original_vae, renamed, save, tensors_of
from tests.families.ltx.models import save_ltx
from tests.support.runs import metrics, shared, train

# The VAE configs of diffusers' scripts/convert_ltx_to_diffusers.py. That of 0.9.0 is the class's default.
TIMED = {"decoder_block_out_channels": [256, 512, 1024], "decoder_spatio_temporal_scaling": [True] * 3}
TIMED |= {"upsample_residual": [True] * 3, "upsample_factor": [2] * 3, "timestep_conditioning": True}
FIRST_VAES = {
    "0.9.0": {},
    "0.9.1": TIMED | {"decoder_layers_per_block": [5, 6, 7, 8], "decoder_inject_noise": [True, True, True, False]},
    "0.9.5": TIMED
    | {"block_out_channels": [128, 256, 512, 1024, 2048], "down_block_types": ["LTXVideo095DownBlock3D"] * 4}
    | {"layers_per_block": [4, 6, 6, 2, 2], "decoder_layers_per_block": [5] * 4, "decoder_inject_noise": [False] * 4}
    | {"downsample_type": ["spatial", "temporal", "spatiotemporal", "spatiotemporal"]}
    | {"spatio_temporal_scaling": [True] * 4, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8},
}


def without_data(tensors, name="file.safetensors"):
    """A file at its released size, with no header."""
    return Location(Path(name), component=Component({}, Weights.of(tensors)))


def released_config(version, part):
    return json.loads(shared(f"released/configs/LTX-{version}-Diffusers/{part}/config.json").read_text())


def plain(config):
    return json.loads(json.dumps({key: value for key, value in config.items() if not key.startswith("_")}))


@pytest.mark.parametrize("version", [*FIRST_VAES, "2.0", "2.3"])
def test_a_released_vae_is_rebuilt_from_its_shapes(version):
    kind = diffusers.AutoencoderKLLTXVideo if version in FIRST_VAES else diffusers.AutoencoderKLLTX2Video
    with torch.device("meta"):
        released = kind.from_config(FIRST_VAES[version] if version in FIRST_VAES else released_config(version, "vae"))
    own = released.state_dict()
    tensors = {f"vae.{name}": tensor for name, tensor in original_vae(own).items()}
    if version != "2.3":  # which diffusers does not convert
        convert = convert_ltx2_vae_to_diffusers if version == "2.0" else convert_ltx_vae_checkpoint_to_diffusers
        assert convert(dict(tensors)).keys() == own.keys()
    config, weights = ltx_vae_file(without_data(tensors))
    assert weights.shapes == {name: tensor.shape for name, tensor in own.items()}
    with torch.device("meta"):
        assert plain(getattr(diffusers, config["_class_name"]).from_config(config).config) == plain(released.config)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_ltx(tmp_path_factory.mktemp("ltx"), "gated-gelu", scaling_factor=1.0)
    scheduler = folder / "scheduler/scheduler_config.json"
    lengths = {"base_image_seq_len": 1024, "max_image_seq_len": 4096}
    scheduler.write_text(json.dumps(json.loads(scheduler.read_text()) | lengths))
    return folder


def comfyui(folder, models, name):
    names = {"proj_in": "patchify_proj", "time_embed": "adaln_single", "norm_q": "q_norm", "norm_k": "k_norm"}
    tensors, vae = renamed(tensors_of(folder / "transformer"), names, PREFIX), original_vae(tensors_of(folder / "vae"))
    if name.startswith("checkpoints"):
        tensors |= {f"vae.{name}": tensor for name, tensor in vae.items()}
    else:
        save(models / "vae/LTX-Video-VAE.safetensors", vae)
    save(models / "text_encoders/t5xxl_fp16.safetensors", tensors_of(folder / "text_encoder"))
    return save(models / name, tensors, config={"transformer": {"num_attention_heads": 2}})


@pytest.mark.parametrize(
    ("name", "rounding"), [("checkpoints/ltx-video-2b-v0.9.safetensors", 0), ("unet/ltx-video-2b-v0.9-F16.gguf", 0.2)]
)
def test_comfyuis_files_train_and_sample_as_the_folder_does(folder, clips, tmp_path, name, rounding):
    file, tokenizer = comfyui(folder, tmp_path / "models", name), f"model.tokenizer={folder / 'tokenizer'}"
    asked = {"prompt": "a cat", "steps": 2, "frames": 5, "height": 32, "width": 32}
    ours, theirs = (
        reeltrain.load(at, overrides=[tokenizer, "train.precision=fp32"]).sample(**asked) for at in (file, folder)
    )
    assert np.abs(ours.frames.astype(int) - theirs.frames).mean() <= rounding
    if rounding:
        assert metrics(train(file, clips, tmp_path / "run", tokenizer, "lora.rank=2", "train.steps=1"), "loss")[0] > 0


def test_a_distilled_file_keeps_its_schedule_through_an_export(folder, tmp_path, command):
    file = comfyui(folder, tmp_path, "unet/ltxv-2b-distilled.safetensors")
    keys, out = {"model": {"tokenizer": str(folder / "tokenizer")}}, tmp_path / "unet/mine.safetensors"
    assert (
        command("export", file, "--format", "original", "--out", out, f"model.tokenizer={folder / 'tokenizer'}")[0] == 0
    )
    for model in (TrainedModel.open(each, overrides=keys) for each in (file, out)):
        assert model.family.distilled
        assert (len(model.recipe.sampling.sigmas), model.recipe.sampling.guidance) == (8, 1)
    assert not TrainedModel.open(folder).family.distilled
