"""Small models under the names of Wan's original code, spelled out apart from the tables that load them."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

TRANSFORMER_NAMES = {
    "attn1.": "self_attn.",
    "attn2.": "cross_attn.",
    "to_out.0": "o",
    ".to_": ".",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "norm_added_k": "norm_k_img",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
}
UMT5_NAMES = {
    "shared": "token_embedding",
    "encoder.final_layer_norm": "norm",
    "encoder.block": "blocks",
    "layer.0.layer_norm": "norm1",
    "layer.1.layer_norm": "norm2",
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.SelfAttention": "attn",
    "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
    "layer.1.DenseReluDense.wi_1": "ffn.fc1",
    "layer.1.DenseReluDense.wo": "ffn.fc2",
}
CLIP_FILE = "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"
CLIP_NAMES = {
    "vision_model.": "",
    "embeddings.class_embedding": "cls_embedding",
    "embeddings.position_embedding.weight": "pos_embedding",
    "embeddings.patch_embedding": "patch_embedding",
    "pre_layrnorm": "pre_norm",
    "post_layernorm": "post_norm",
    "encoder.layers": "transformer",
    "layer_norm": "norm",
    "self_attn.out_proj": "attn.proj",
    "mlp.fc1": "mlp.0",
    "mlp.fc2": "mlp.2",
}
VAE_NAMES = {
    ".norm1.": ".residual.0.",
    ".conv1.": ".residual.2.",
    ".norm2.": ".residual.3.",
    ".conv2.": ".residual.6.",
    "conv_shortcut": "shortcut",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    "down_blocks": "downsamples",
    "up_blocks": "upsamples",
}


def stored(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def renamed(tensors, replacements):
    def rename(name):
        for old, new in replacements.items():
            name = name.replace(old, new)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def original_transformer(folder):
    return renamed(stored(folder), TRANSFORMER_NAMES)


def original_umt5(folder):
    return renamed({name: tensor for name, tensor in stored(folder).items() if "embed_tokens" not in name}, UMT5_NAMES)


def original_clip(folder):
    """With fused attention, a batch axis on the embeddings, and parts that Wan does not use."""
    tensors = renamed(stored(folder), CLIP_NAMES)
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("self_attn.q_proj", "attn.to_qkv")] = torch.cat(parts)
    tensors |= {"cls_embedding": tensors["cls_embedding"][None, None], "pos_embedding": tensors["pos_embedding"][None]}
    unused = {"visual.head": torch.ones(32, 4), "textual.norm.weight": torch.ones(4), "log_scale": torch.ones(())}
    return {f"visual.{name}": tensor for name, tensor in tensors.items()} | unused


def original_vae(folder):
    config = json.loads((folder / "config.json").read_text())
    blocks, tensors = config["num_res_blocks"], renamed(stored(folder), VAE_NAMES)
    if config["is_residual"]:
        nested = {
            f"{way}samples.{level}.resnets": f"{way}samples.{level}.{way}samples"
            for way in ("down", "up")
            for level in range(4)
        }
        return renamed(
            tensors, nested | {"downsampler": f"downsamples.{blocks}", "upsampler": f"upsamples.{blocks + 1}"}
        )

    def listed(match):
        return f"upsamples.{int(match[1]) * (blocks + 2) + int(match[2] or blocks + 1)}"

    pattern = r"upsamples\.(\d)\.(?:resnets\.(\d)|upsamplers\.0)"
    return {re.sub(pattern, listed, name): tensor for name, tensor in tensors.items()}


def to_fp8(tensors, scale_key=None, marks=()):
    """The layers' matrices in fp8, and the values that they then stand for."""
    packed, meant = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and "block" in name:
            scale = tensor.abs().max() / 448 if scale_key else torch.tensor(1.0)
            packed[name] = (tensor / scale).to(torch.float8_e4m3fn)
            meant[name] = packed[name].float() * scale
            for key in [scale_key, *marks] if scale_key else []:
                mark = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
                packed[name.removesuffix("weight") + key] = mark if key == "comfy_quant" else scale.clone()
    if scale_key == "scale_weight":
        packed["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    return packed, meant


def save(file, tensors):
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, file) if file.suffix == ".safetensors" else torch.save(tensors, file)
    return file


def save_transformer_folder(folder, diffusers_folder, model_type="t2v"):
    """As released: two shards, and a config that omits the text's width and the patch."""
    tensors, files = original_transformer(diffusers_folder), {}
    for shard in (0, 1):
        file, names = f"diffusion_pytorch_model-0000{shard + 1}-of-00002.safetensors", list(tensors)[shard::2]
        save(folder / file, {name: tensors[name] for name in names})
        files |= dict.fromkeys(names, file)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    channels = {"in_dim": tensors["patch_embedding.weight"].shape[1], "out_dim": len(tensors["head.head.bias"]) // 4}
    config = {"dim": 24, "ffn_dim": 40, "freq_dim": 32, "num_heads": 2, "num_layers": 2, "eps": 1e-6, "text_len": 512}
    (folder / "config.json").write_text(
        json.dumps({"_class_name": "WanModel", "model_type": model_type, **config, **channels})
    )


def save_release(folder, pipeline, vae_file="Wan2.1_VAE.pth", model_type="t2v"):
    """The original release's layout, with the weights of a diffusers `pipeline`."""
    if (pipeline / "transformer_2").exists():
        save_transformer_folder(folder / "high_noise_model", pipeline / "transformer", model_type)
        save_transformer_folder(folder / "low_noise_model", pipeline / "transformer_2", model_type)
    else:
        save_transformer_folder(folder, pipeline / "transformer", model_type)
    save(folder / vae_file, original_vae(pipeline / "vae"))
    save(folder / "models_t5_umt5-xxl-enc-bf16.pth", original_umt5(pipeline / "text_encoder"))
    shutil.copytree(pipeline / "tokenizer", folder / "google" / "umt5-xxl")
    return folder
