"""A small random LTX-Video pipeline, in the layout of the released one."""

import torch

from tests.support.models import t5_encoder, word_tokenizer

SCHEDULE = {"use_dynamic_shifting": True, "base_shift": 0.95, "max_shift": 2.05, "shift_terminal": 0.1}
SCHEDULE |= {"base_image_seq_len": 16, "max_image_seq_len": 256}


def save_ltx(folder, feed_forward="relu", **vae_config):
    from diffusers import (
        AutoencoderKLLTXVideo,
        FlowMatchEulerDiscreteScheduler,
        LTXPipeline,
        LTXVideoTransformer3DModel,
    )

    torch.manual_seed(0)
    levels = {
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
        "spatio_temporal_scaling": (True, True, False, False),
    }
    decoder = {f"decoder_{key}": value for key, value in levels.items()}
    vae = AutoencoderKLLTXVideo(
        latent_channels=8, patch_size=2, **levels, **decoder, **{"scaling_factor": 0.7} | vae_config
    )
    vae.latents_mean.normal_()
    vae.latents_std.uniform_(0.5, 2)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24, "num_layers": 2}
    LTXPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(**SCHEDULE),
        vae=vae,
        text_encoder=t5_encoder("T5", feed_forward_proj=feed_forward),
        tokenizer=word_tokenizer(),
        transformer=LTXVideoTransformer3DModel(in_channels=8, out_channels=8, caption_channels=16, **sizes),
    ).save_pretrained(folder)
    return folder
