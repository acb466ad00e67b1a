"""HunyuanVideo 1.5, MiniMax-H3 and Kandinsky 5 from ComfyUI's single files, against their diffusers folders.

What a file's shapes cannot show, such as a rotary base, is as in the released models. The VAEs' names reverse
diffusers' conversion scripts.
"""

import inspect
import json
import re

import diffusers
import numpy as np
import pytest
import torch
import transformers

import reeltrain
from reeltrain.encoders.hunyuan_files import hunyuan15_vae_file
from reeltrain.families.minimax.files import audio_vae_file, video_vae_file
from reeltrain.model.weights.location import Location
from reeltrain.results.export.model import export_model
from reeltrain.results.trained import TrainedModel
from tests.families.hunyuan import models as hunyuan
from tests.families.kandinsky.models import save_kandinsky
from tests.families.minimax import models as minimax
from tests.support.clips import write_clip
from tests.support.decoders import save_as, save_decoder
from tests.support.files import save_sparse
from tests.support.models import t5_encoder
from tests.support.runs import shared, train
from tests.support.sounds import write_sounding_clips

LDM = {
    r"(down|up)_blocks\.(\d)\.resnets": r"\1.\2.block",
    r"(down|up)_blocks\.(\d)\.\w+samplers\.0": r"\1.\2.\1sample",
    r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
    r"mid_block\.attentions\.0\.(to_(?!out))?": "mid.attn_1.",
    "conv_shortcut": "nin_shortcut",
}


def renamed(tensors, rules):
    for old, new in rules.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def replace_parts(folder, **parts):
    for name, part in parts.items():
        part.save_pretrained(folder / name)


def qwen2(width=16, layers=3):
    sizes = {"vocab_size": 40, "hidden_size": width, "intermediate_size": 32, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 1}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLTextConfig(**sizes, rms_norm_eps=1e-6, rope_parameters=rope, initializer_range=0.2)
    return transformers.Qwen2_5_VLTextModel(config)


def hunyuan_files(folder, models, suffix):
    hunyuan.save_hunyuan(folder, "i2v")
    sizes = {"d_model": 12, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
    byt5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=384, **sizes))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 8}
    siglip = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=16, patch_size=8, **sizes))
    vae = diffusers.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1)
    network = hunyuan.NETWORK | {"rope_axes_dim": (4, 2, 2), "task_type": "i2v"}
    replace_parts(folder, text_encoder=(qwen := qwen2()), text_encoder_2=byt5, image_encoder=siglip, vae=vae)
    replace_parts(folder, transformer=diffusers.HunyuanVideo15Transformer3DModel(**network))
    save_decoder(models / f"text_encoders/qwen_2.5_vl_7b_{suffix}", qwen)
    save_as(models / "text_encoders/byt5_small_glyphxl_fp16.safetensors", byt5.state_dict())
    tower = renamed(siglip.state_dict(), {r"^(vision_model\.)?": "vision_model."})
    save_as(models / "clip_vision/sigclip_vision_patch14_384.safetensors", tower)
    save_as(models / "vae/hunyuanvideo15_vae_fp16.safetensors", renamed(vae.state_dict(), LDM))
    return "hunyuanvideo1.5_720p_i2v", {"tokenizer": folder, "tokenizer_2": folder}


def minimax_files(folder, models, suffix):
    minimax.save_minimax(folder)
    qwen = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder")
    qwen.config.text_config.rope_parameters |= {"rope_theta": 5e6}
    pixels = {
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    config = diffusers.AutoencoderKLMiniMaxH3.load_config(folder / "vae")
    vae = diffusers.AutoencoderKLMiniMaxH3.from_config(
        config | {"norm_num_groups": 4, "decoder_attention_head_dim": 64}
    )
    for block in vae.decoder.transformer_blocks:  # they start as the identity
        block.scale1.data += 1
        block.scale2.data += 1
    rates = {"encoder_rates": (32, 25), "decoder_rates": (25, 32), "decoder_kernel_sizes": (49, 64)}
    audio = minimax.audio_vae(num_attention_heads=8, latent_dim=32, sampling_rate=32_000, **rates)
    replace_parts(folder, text_encoder=qwen, vae=vae, audio_vae=audio)
    replace_parts(folder, transformer=diffusers.MiniMaxH3Transformer3DModel(**minimax.NETWORK | {"ffn_dim": 32}))
    replace_parts(folder, processor=transformers.Qwen2VLImageProcessorPil(patch_size=16, **pixels))
    language = qwen.model.language_model
    del language.layers[50:], language.norm
    save_decoder(models / f"text_encoders/qwen3vl_32b_minimax_h3_{suffix}", language, qwen.model.visual)

    def statistics(model):
        return {name: torch.tensor(model.config[name]) for name in ("latents_mean", "latents_std")}

    names = {"decoder.proj_in": "decoder.x_embedder", "to_out.0": "to_out", "net.0.proj": "w1", "net.2": "w2"}
    tensors, block = renamed(vae.state_dict(), LDM | names), "decoder.transformer_blocks.0"
    for part in ("weight", "bias"):
        heads = [tensors.pop(f"{block}.attn.to_{each}.{part}").unflatten(0, (2, 64)) for each in "qkv"]
        tensors[f"{block}.attn.to_qkv.{part}"] = torch.cat(heads, dim=1).flatten(0, 1)
        tensors[f"{block}.ff.w1.{part}"] = torch.cat(tensors[f"{block}.ff.w1.{part}"].chunk(2)[::-1])
    save_as(models / "vae/minimax_h3_video_vae_fp16.safetensors", tensors | statistics(vae))
    for layer in audio.modules():
        if hasattr(layer, "weight_g"):
            torch.nn.utils.remove_weight_norm(layer)
    save_as(models / "vae/minimax_h3_audio_vae_fp32.safetensors", audio.state_dict() | statistics(audio))
    return "minimax_h3_fl2va", {"tokenizer": folder}


def kandinsky_files(folder, models, suffix):
    save_kandinsky(folder, "t2v")
    sizes = {"vocab_size": 40, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "bos_token_id": 0}
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, num_attention_heads=1, eos_token_id=2))
    sizes = {"block_out_channels": (4, 4, 8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    vae = diffusers.AutoencoderKLHunyuanVideo(latent_channels=4, **sizes)
    replace_parts(folder, text_encoder=(qwen := qwen2()), text_encoder_2=clip, vae=vae)
    replace_parts(folder, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0))
    save_decoder(models / f"text_encoders/qwen_2.5_vl_7b_{suffix}", qwen)
    save_as(models / "clip/clip_l.safetensors", renamed(clip.state_dict(), {r"^(text_model\.)?": "text_model."}))
    names = {r"up\.(\d)": lambda match: f"up.{3 - int(match[1])}", "conv_norm_out": "norm_out"}
    tensors = renamed(vae.state_dict(), LDM | names | {"group_norm": "norm", "to_out.0": "proj_out"})
    tensors = {name: tensor[..., None, None, None] if tensor.ndim == 2 else tensor for name, tensor in tensors.items()}
    save_as(models / "vae/hunyuan_video_vae_bf16.safetensors", tensors)
    return "kandinsky5lite_t2v_sft_5s", {"tokenizer": folder, "tokenizer_2": folder}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("write", "text_format", "transformer_format"),
    [
        (hunyuan_files, "fp8_scaled.safetensors", "Q8_0.gguf"),
        (minimax_files, "Q8_0.gguf", "fp8_scaled.safetensors"),
        (kandinsky_files, "Q8_0.gguf", "Q8_0.gguf"),
    ],
)
@pytest.mark.slow
def test_a_comfyui_folder_trains_offline_and_samples_as_the_diffusers_folder(
    write, text_format, transformer_format, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder, models, is_h3 = tmp_path / "diffusers", tmp_path / "models", write is minimax_files
    stem, tokenizers = write(folder, models, text_format)
    # Other models' encoders, which are larger and so are tried first.
    save_as(models / "text_encoders/umt5_xxl.safetensors", t5_encoder(width=512).state_dict())
    save_decoder(models / "text_encoders/qwen_2.5_vl_3b.safetensors", qwen2(width=64))
    export_model(TrainedModel.open(folder), plain := tmp_path / "plain.safetensors", "original", "fp32", 1.0)
    tensors = {name: w[..., 0, 0, 0] if w.ndim == 5 else w for name, w in Location(plain).weights().items()}
    file = save_as(models / f"diffusion_models/{stem}_{transformer_format}", tensors)

    keys = [f"model.{key}={value}" for key, value in tokenizers.items()]
    frames = ["conditioning.first_frame=true"] * is_h3
    asked = {"seed": 1, "steps": 2, "height": 32, "width": 32, "frames": 5, "guidance": 1.0}
    asked |= {} if write is kandinsky_files else {"image": write_clip(tmp_path / "first.png", None)}
    expected, found = (
        reeltrain.load(source, overrides=["train.precision=fp32", *frames, *more]).sample('a red cat "EXIT"', **asked)
        for source, more in ((folder, []), (file, keys))
    )
    error = np.abs(found.frames.astype(int) - expected.frames).mean()
    assert error < 0.02 * expected.frames.std()
    if is_h3:
        assert np.abs(found.sound.samples - expected.sound.samples).mean() < 0.02 * expected.sound.samples.std()
    (data := tmp_path / "data").mkdir()
    clips = write_sounding_clips(data, 5)
    run = train(file, clips, tmp_path / "run", *keys, "train.steps=1", "data.frames=5")
    model = reeltrain.Recipe.load(run / "recipe.yaml", []).model
    assert all(str(models) in name for name in (model.vae, model.text_encoder))
    assert (run / "loras/step-1.safetensors").is_file()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("folder", "convert"),
    [
        ("HunyuanVideo-1.5-Diffusers-480p_t2v/vae", hunyuan15_vae_file),
        ("MiniMax-H3/vae", video_vae_file),
        ("MiniMax-H3/audio_vae", audio_vae_file),
    ],
)
def test_a_vaes_shapes_give_its_released_config(folder, convert, tmp_path):
    released = json.loads(shared(f"released/configs/{folder}/config.json").read_text())
    with torch.device("meta"):
        tensors = (kind := getattr(diffusers, released["_class_name"])).from_config(released).state_dict()
    tensors = renamed(tensors, LDM | {"decoder.proj_in": "decoder.x_embedder", "weight_v": "weight"})
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items() if not name.endswith("weight_g")}
    if convert is audio_vae_file:
        shapes |= {"latents_mean": [32], "latents_std": [32]}
        released |= {"latents_mean": [0] * 32, "latents_std": [0] * 32}
    config = convert(Location(save_sparse(tmp_path / "vae.safetensors", shapes))).config
    defaults = {name: part.default for name, part in inspect.signature(kind.__init__).parameters.items()}
    for key in (key for key in released if not key.startswith("_")):
        found = json.loads(json.dumps(config.get(key, defaults[key])))
        assert found == (pytest.approx(released[key], abs=1e-6) if key.startswith("latents_") else released[key]), key
