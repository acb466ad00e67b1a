"""Small random Latte models, saved in the layouts of the released ones."""

import torch

from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.latte.network import Architecture, LatteNetwork
from reeltrain.families.registry import open_family
from tests.support.models import t5_encoder, word_tokenizer


def frame_vae(**config):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return AutoencoderKL(**{"block_out_channels": [4, 4, 4], "norm_num_groups": 2, **blocks, **config}).eval()


def save_vae(folder, **config):
    torch.manual_seed(0)
    frame_vae(**config).save_pretrained(folder)
    return folder


def save_checkpoint(file, **settings):
    """As the original's training script saves one. With `frame_vae`, it takes 9 x 32 x 32."""
    torch.manual_seed(0)
    small = {"input_size": 8, "hidden_size": 16, "depth": 2, "num_heads": 2, "num_frames": 9, "num_classes": 3}
    torch.save({"ema": LatteNetwork(Architecture(**small | settings)).state_dict()}, file)
    return file


def save_latte_1(folder, scheduler=None, **transformer):
    from diffusers import DDIMScheduler, LattePipeline, LatteTransformer3DModel

    torch.manual_seed(0)
    config = {
        "num_attention_heads": 2,
        "attention_head_dim": 8,
        "cross_attention_dim": 16,
        "num_layers": 1,
        "in_channels": 4,
        "out_channels": 8,
        "caption_channels": 16,
        "sample_size": 8,
        "video_length": 9,
        "patch_size": 2,
        "attention_bias": True,
        "activation_fn": "gelu-approximate",
        "norm_type": "ada_norm_single",
        "norm_elementwise_affine": False,
        "norm_eps": 1e-6,
    }
    LattePipeline(
        tokenizer=word_tokenizer(),
        text_encoder=t5_encoder("T5"),
        vae=frame_vae(),
        transformer=LatteTransformer3DModel(**config | transformer),
        scheduler=scheduler or DDIMScheduler(clip_sample=False),
    ).save_pretrained(folder)
    return folder


def family_of(name, **model):
    paths = {key: str(model[key]) for key in ("vae", "transformer") if key in model}
    return open_family(ModelConfig(name=str(name), **model | paths))


def denoiser_of(name, **model):
    return load_denoiser(family_of(name, **model), torch.float32, torch.device("cpu"))
