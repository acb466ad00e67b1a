"""Small random VACE and Fun control models, in the layouts of the released ones."""

import json
import shutil

import torch

from tests.families.wan.originals import original_transformer, save
from tests.support.models import TI2V_VAE, save_wan, save_wan_i2v, t5_encoder, wan_transformer, wan_vae, word_tokenizer

SIZES = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 40, "freq_dim": 32, "text_dim": 16}


def save_vace(folder, layers=3, vace_layers=(0, 2)):
    from diffusers import UniPCMultistepScheduler, WanVACEPipeline, WanVACETransformer3DModel

    torch.manual_seed(0)
    WanVACEPipeline(
        tokenizer=word_tokenizer(),
        text_encoder=t5_encoder(),
        vae=wan_vae(),
        transformer=WanVACETransformer3DModel(num_layers=layers, vace_layers=list(vace_layers), **SIZES),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    ).save_pretrained(folder)
    return folder


def save_fun(folder, kind):
    """`kind` is 2.1, 2.1-reference, 2.2 or 5b. `stock/` gets a diffusers pipeline that computes the same.

    diffusers has no layer for the reference. But a wider patch embedding is the same, if the reference has channels of
    its own, and one more channel marks its frame to make up for the other bias.
    """
    channels, inputs = {"5b": (48, 148), "2.2": (16, 52)}.get(kind, (16, 48))
    stock, sizes = folder / "stock", {"in_channels": inputs, "out_channels": channels}
    if kind.startswith("2.1"):
        save_wan_i2v(stock, "clip")
        sizes |= {"image_dim": 8, "added_kv_proj_dim": 24}
    else:
        save_wan(stock, vae=TI2V_VAE if kind == "5b" else None)
    network = wan_transformer(**sizes)
    network.save_pretrained(stock / "transformer")
    tensors = original_transformer(stock / "transformer")
    config = {"_class_name": "WanTransformer3DModel", "model_type": "i2v", "dim": 24, "ffn_dim": 40, "num_heads": 2}
    config |= {"in_dim": inputs, "out_dim": channels, "num_layers": 2, "freq_dim": 32, "add_ref_conv": kind != "2.1"}
    if config["add_ref_conv"]:
        own, state = torch.nn.Conv2d(channels, 24, 2, 2).requires_grad_(False), network.state_dict()
        tensors |= {"ref_conv.weight": own.weight.data, "ref_conv.bias": own.bias.data}
        mark = ((own.bias - state["patch_embedding.bias"]) / 4).view(24, 1, 1, 1, 1).expand(-1, 1, 1, 2, 2)
        state["patch_embedding.weight"] = torch.cat([state["patch_embedding.weight"], own.weight[:, :, None], mark], 1)
        network = wan_transformer(**sizes | {"in_channels": inputs + channels + 1})
        network.load_state_dict(state)
        network.save_pretrained(stock / "transformer")
    shutil.copytree(
        stock, folder / "fun", ignore=shutil.ignore_patterns("transformer", "scheduler", "model_index.json")
    )
    save(folder / "fun/diffusion_pytorch_model.safetensors", tensors)
    (folder / "fun/config.json").write_text(json.dumps(config))
    return folder / "fun"
