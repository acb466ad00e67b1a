"""Small random LTX-2 pipelines, in the layout of the released ones."""

import torch

from tests.families.ltx.models import SCHEDULE
from tests.support.models import word_tokenizer

SIZES = {"num_attention_heads": 2, "attention_head_dim": 12, "cross_attention_dim": 24, "num_layers": 2}
SIZES |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 4, "audio_cross_attention_dim": 8}
SIZES |= {"in_channels": 4, "out_channels": 4, "audio_in_channels": 8, "audio_out_channels": 8, "rope_type": "split"}
SIZES |= {"caption_channels": 16, "vae_scale_factors": (4, 8, 8)}
LATER = dict.fromkeys(
    ["gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn"], True
)
TEXT_LENGTH = 16
SHORT = f"model.text_length={TEXT_LENGTH}"


def audio_parts(mel_bins=16):
    from diffusers import AutoencoderKLLTX2Audio
    from diffusers.pipelines.ltx2 import LTX2Vocoder

    vae = AutoencoderKLLTX2Audio(
        base_channels=mel_bins // 2, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=mel_bins
    )
    vae.latents_mean.normal_()
    vae.latents_std.uniform_(0.5, 2)
    layers = {"upsample_kernel_sizes": [10, 16], "upsample_factors": [10, 16], "resnet_kernel_sizes": [3]}
    vocoder = LTX2Vocoder(2 * mel_bins, 8, resnet_dilations=[[1]], output_sampling_rate=16_000, **layers)
    return {"audio_vae": vae, "vocoder": vocoder}


def gemma(version, like_released=False):
    import transformers

    text = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    if version == "2.5":
        config = transformers.Gemma4UnifiedConfig(
            text_config=text | {"global_head_dim": 8}, vision_config=None, audio_config=None
        )
        return transformers.Gemma4UnifiedForConditionalGeneration(config)
    if like_released:
        text |= {"query_pre_attn_scalar": 8}
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config)


def save_ltx2(folder, version="2.0", like_released=False):
    """With `like_released`, what a single file does not store is as in the released models."""
    import diffusers

    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8, 8),
        down_block_types=("LTX2VideoDownBlock3D",) * 2,
        downsample_type=("spatiotemporal",) * 2,
        spatio_temporal_scaling=(True, True),
        layers_per_block=(1, 1, 1),
        decoder_block_out_channels=(8, 16),
        decoder_layers_per_block=(1, 1, 1),
        decoder_spatio_temporal_scaling=(True, True),
        decoder_inject_noise=(False,) * 3,
        upsample_type=("spatiotemporal",) * 2,
        upsample_residual=(True, True),
        upsample_factor=(2, 2),
        patch_size=2,
    )
    vae.latents_mean.normal_()
    vae.latents_std.uniform_(0.5, 2)
    is_later = version != "2.0"
    connectors = {"caption_channels": 16, "text_proj_in_factor": 3, "rope_type": "split"}
    for part, head in (("video", 12 if is_later else 8), ("audio", 4 if is_later else 8)):
        keys = {"num_attention_heads": 2, "attention_head_dim": head, "num_layers": 1, "num_learnable_registers": 8}
        connectors |= {f"{part}_connector_{key}": value for key, value in keys.items()}
    connectors |= {"per_modality_projections": is_later, "video_hidden_dim": 24, "audio_hidden_dim": 8}
    network = SIZES | (LATER | {"use_prompt_embeddings": False} if is_later else {})
    network |= {"use_keyframes_abs_pos_embedding": True, "use_prompt_adaln_single": False} if version == "2.5" else {}
    network |= {"rope_type": "interleaved"} if version == "2.0" and not like_released else {}  # to test both
    lengths = {"base_image_seq_len": 1024, "max_image_seq_len": 4096} if like_released else {}
    diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULE | lengths),
        vae=vae,
        text_encoder=gemma(version, like_released),
        tokenizer=word_tokenizer(),
        connectors=diffusers.LTX2TextConnectors(**connectors),
        transformer=diffusers.LTX2VideoTransformer3DModel(**network),
        **audio_parts(),
    ).save_pretrained(folder)
    return folder
