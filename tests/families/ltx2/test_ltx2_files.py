"""LTX-2 in Lightricks' and ComfyUI's single files, read and written."""

import json
import re

import diffusers
import numpy as np
import pytest
import torch
import transformers
import yaml
from diffusers.pipelines.ltx2 import vocoder as vocoders
from safetensors.torch import load_file

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.ltx2 import files
from reeltrain.model.adapters.formats import FORMATS
from reeltrain.results.trained import TrainedModel
from tests.families.ltx.files import PREFIX, STATISTICS, original_vae, renamed, save, tensors_of
from tests.families.ltx.test_ltx_files import plain, released_config, without_data
from tests.families.ltx2.models import SHORT
from tests.support.decoders import save_decoder
from tests.support.loras import header_of
from tests.support.runs import metrics, shared, train

NORMS = {"norm_q": "q_norm", "norm_k": "k_norm"}
CONNECTORS = {f"{part}_connector": f"{PREFIX}{part}_embeddings_connector" for part in ("video", "audio")}
CONNECTORS |= {
    f"{part}text_proj_in": f"text_embedding_projection.{part}aggregate_embed" for part in ("", "video_", "audio_")
}
CONNECTORS |= {"transformer_blocks": "transformer_1d_blocks", **NORMS}
VOCODER = {"upsamplers": "ups", "resnets": "resblocks", "conv_in": "conv_pre", "conv_out": "conv_post"}
VOCODER |= {"act_out": "act_post", "downsample": "downsample.lowpass"}
HEADER = {
    "transformer": dict.fromkeys(
        ("num_attention_heads", "audio_num_attention_heads", "connector_num_attention_heads"), 2
    ),
    "vae": {"causal_decoder": True},
    "vocoder": {"upsample_rates": [10, 16]},
}
ASKED = {"prompt": "a red cat", "negative_prompt": "a dog", "steps": 1, "frames": 5, "height": 32, "width": 32}


def released_shapes(version):
    name = {"2.0": "LTX-2", "2.3": "LTX-2.3"}[version]
    return json.loads(shared(f"released/tensors/{name}-Repackage.transformer.json").read_text())["shapes"]


def comfyui(folder, models, version, transformer, gemma):
    """Writes one checkpoint with every part, or separate files as each version's are split."""
    network = {PREFIX + files.TRANSFORMER_NAMES(name): t for name, t in tensors_of(folder / "transformer").items()}
    text, vae = renamed(tensors_of(folder / "connectors"), CONNECTORS), original_vae(tensors_of(folder / "vae"))
    sound = renamed(tensors_of(folder / "audio_vae"), STATISTICS, "audio_vae.")
    sound |= renamed(tensors_of(folder / "vocoder"), VOCODER, "vocoder.")
    projection = {name: text.pop(name) for name in list(text) if not name.startswith(PREFIX)}
    language = transformers.AutoModelForImageTextToText.from_pretrained(folder / "text_encoder")
    if version == "2.5":
        tensors = {f"model.{name}": tensor for name, tensor in language.get_decoder().state_dict().items()}
        tokenizer = {"tokenizer_json": "tokenizer.json", "hf_asset__tokenizer_config.json": "tokenizer_config.json"}
        for name, file in tokenizer.items():
            tensors[name] = torch.tensor(list((folder / "tokenizer" / file).read_bytes()), dtype=torch.uint8)
        save(models / "text_encoders" / gemma, tensors | projection, gemma_config=language.config.to_dict())
    else:
        save_decoder(models / "text_encoders" / gemma, language.get_decoder())
    if transformer.startswith("checkpoints"):
        network |= projection | sound | {f"vae.{name}": tensor for name, tensor in vae.items()}
    else:
        save(models / f"vae/ltx-{version}-video-vae.safetensors", vae, config=HEADER)
        save(models / f"vae/ltx-{version}-audio-vae.safetensors", sound, config=HEADER)
        if version != "2.5":
            save(models / f"text_encoders/ltx-{version}_text_projection.safetensors", projection)
    return save(models / transformer, network | text, config=HEADER)


LAYOUTS = {
    "2.0": ("checkpoints/ltx-2-19b-dev-fp8.safetensors", "gemma_3_12B_it.safetensors"),
    "2.3": ("unet/ltx-2.3-22b-dev-F16.gguf", "gemma-3-12b-it.gguf"),
    "2.5": ("diffusion_models/ltx-2.5-22b-dev-transformer.safetensors", "gemma4-12b-with-proj-ltx-2.5.safetensors"),
}


@pytest.fixture(scope="module")
def models(like_released, tmp_path_factory):
    """One ComfyUI folder with all three versions."""
    models = tmp_path_factory.mktemp("models")
    return {version: comfyui(like_released(version), models, version, *names) for version, names in LAYOUTS.items()}


def keys_for(folder, version):
    return [SHORT, "train.precision=fp32", *[f"model.tokenizer={folder / 'tokenizer'}"] * (version != "2.5")]


@pytest.mark.parametrize(("version", "rounding"), [("2.0", 1.0), ("2.3", 0.3), ("2.5", 0.001)])
def test_comfyuis_files_sample_as_the_folder_does(like_released, models, version, rounding, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    keys = keys_for(folder := like_released(version), version)
    ours, theirs = (reeltrain.load(at, overrides=keys).sample(**ASKED) for at in (models[version], folder))
    assert np.abs(ours.frames.astype(int) - theirs.frames).mean() < rounding
    assert np.abs(ours.sound.samples - theirs.sound.samples).mean() < 0.05 * rounding * theirs.sound.samples.std()


def test_a_run_records_the_files_that_it_found_and_exports_a_folder(like_released, models, clips, tmp_path, command):
    keys = keys_for(like_released("2.3"), "2.3")
    run = train(models["2.3"], clips, tmp_path / "run", *keys, "lora.rank=2", "train.steps=1")
    assert metrics(run, "loss")[0] > 0
    model = yaml.safe_load((run / "recipe.yaml").read_text())["model"]
    assert all("2.3" in model[role].rpartition("/")[2] for role in ("vae", "audio_vae", "connectors"))
    assert command("export", run, "--format", "model", "--precision", "fp32", "--out", tmp_path / "merged")[0] == 0
    ours, theirs = (reeltrain.load(at, overrides=keys[:2]).sample(**ASKED) for at in (run, tmp_path / "merged"))
    assert np.abs(ours.frames.astype(int) - theirs.frames).mean() < 0.01


def test_a_gemma_of_another_size_is_refused(like_released, models, tmp_path):
    gemma = transformers.AutoModelForImageTextToText.from_pretrained(
        like_released("2.3") / "text_encoder"
    ).get_decoder()
    del gemma.layers[1]
    keys = [
        *keys_for(like_released("2.3"), "2.3"),
        f"model.text_encoder={save_decoder(tmp_path / 'a.safetensors', gemma)}",
    ]
    with pytest.raises(ReeltrainError, match="gives 32 values a token"):
        reeltrain.load(models["2.3"], overrides=keys)


@pytest.mark.parametrize("version", ["2.0", "2.3"])
def test_the_released_parts_are_rebuilt_from_their_shapes(version):
    parts = {"connectors": CONNECTORS, "audio_vae": STATISTICS, "vocoder": VOCODER}
    readers = [lambda file: files.connectors_file(None, file), files.audio_vae_file, files.vocoder_file]
    for (part, names), read in zip(parts.items(), readers, strict=True):
        stated = released_config(version, part)
        kind = getattr(vocoders if part == "vocoder" else diffusers, stated["_class_name"])
        with torch.device("meta"):
            released = kind.from_config(stated)
        prefix = "" if part == "connectors" else f"{part}."
        config, weights = read(without_data(renamed(released.state_dict(), names, prefix)))
        assert weights.shapes == {name: tensor.shape for name, tensor in released.state_dict().items()}
        assert config["_class_name"] == stated["_class_name"]
        with torch.device("meta"):
            assert plain(kind.from_config(config).config) == plain(released.config)


@pytest.mark.parametrize("version", ["2.0", "2.3"])
def test_a_released_transformer_gives_its_config_and_every_tensor(ltx, version):
    shapes = {name.removeprefix(PREFIX): tuple(shape) for name, shape in released_shapes(version).items()}
    config = TrainedModel.open(ltx(version)).family.config_of_file(shapes, {}) | {"vae_scale_factors": [8, 32, 32]}
    with torch.device("meta"):
        network = diffusers.LTX2VideoTransformer3DModel.from_config(config)
    assert plain(network.config) | plain(released_config(version, "transformer")) == plain(network.config)
    assert {files.TRANSFORMER_NAMES(name): tensor.shape for name, tensor in network.state_dict().items()} == shapes


@pytest.mark.parametrize("version", ["2.0", "2.3"])
def test_the_original_format_has_the_released_names_the_connectors_and_the_config(ltx, version, tmp_path, command):
    folder, file = ltx(version), tmp_path / "ltx.safetensors"
    assert command("export", folder, "--format", "original", "--precision", "fp32", "--out", file)[0] == 0
    tensors, connectors = load_file(file), renamed(tensors_of(folder / "connectors"), CONNECTORS)
    torch.testing.assert_close({name: tensors.pop(name) for name in connectors}, connectors)
    header = json.loads(header_of(file)["config"])["transformer"]
    assert (header["num_layers"], header["audio_attention_head_dim"], header["connector_num_layers"]) == (2, 4, 1)
    assert header.get("caption_proj_before_connector", False) == header["cross_attention_adaln"] == (version == "2.3")
    assert tensors.keys() == {name for name in released_shapes(version) if not re.search(r"blocks\.(?![01]\.)", name)}


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
def test_every_key_of_a_lora_names_a_released_weight(ltx, sounding, kind, tmp_path, command):
    targets = "all" if kind == "lora" else "[proj_in, av_cross_attn_audio_v2a_gate, audio_to_video_attn.to_out]"
    keys = [SHORT, f"lora.kind={kind}", "lora.rank=2", f"lora.targets={targets}", "train.steps=1"]
    run, released = train(ltx("2.3"), sounding, tmp_path / "run", *keys), released_shapes("2.3")
    layers = {name.removeprefix(PREFIX).removesuffix(".weight") for name in released if name.endswith(".weight")}
    own = {name.removesuffix(".weight") for name in tensors_of(ltx("2.3") / "transformer")}
    known = {
        "diffusers": {f"transformer.{layer}" for layer in own},
        "comfyui": {f"diffusion_model.{layer}" for layer in layers},
        "kohya": {f"lora_unet_{layer.replace('.', '_')}" for layer in layers},
        "easyanimate": {f"lora_unet__{layer.replace('.', '_')}" for layer in layers},
        "diffsynth": layers,
    }
    for name in (name for name in known if kind in FORMATS[name].kinds):
        file = tmp_path / f"{name}.safetensors"
        assert command("export", run, "--format", name, "--out", file)[0] == 0
        stems = {re.split(r"\.(?:lora_|lokr_|dora_|alpha)", key)[0] for key in load_file(file)}
        assert len(stems) == (96 if kind == "lora" else 6)
        assert stems <= known[name]
