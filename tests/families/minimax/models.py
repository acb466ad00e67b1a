"""A small random MiniMax-H3, in the layout of the released one."""

import json

import torch

from tests.support.models import word_tokenizer

NETWORK = {"num_attention_heads": 2, "attention_head_dim": 12, "hidden_size": 16, "num_layers": 2, "ffn_dim": 24}
NETWORK |= {"num_refiner_layers": 1, "in_channels": 4, "audio_in_channels": 4, "text_dim": 8, "freq_dim": 16}
NETWORK |= {"time_embed_hidden_dim": 16, "time_embed_dim": 8, "rope_freq_dim": 2}
MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]


def statistics(channels):
    return {"latents_mean": torch.randn(channels).tolist(), "latents_std": (0.5 + torch.rand(channels)).tolist()}


def audio_vae(channels=4, **settings):
    from diffusers import AutoencoderKLMiniMaxH3Audio

    sizes = {"encoder_dim": 2, "latent_dim": 4 * channels, "num_attention_heads": 2, "decoder_dim": 8}
    sizes |= {"encoder_rates": (10, 10), "decoder_rates": (10, 10), "decoder_kernel_sizes": (20, 20)}
    sizes |= {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),), "sampling_rate": 4000}
    return AutoencoderKLMiniMaxH3Audio(latent_channels=channels, **sizes | statistics(channels) | settings)


def qwen(tokenizer):
    import transformers

    text = {"vocab_size": 48, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 51, "head_dim": 8}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.1}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0], "initializer_range": 0.1}
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(MARKS), strict=True))
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    return transformers.Qwen3VLForConditionalGeneration(config)


def save_minimax(folder):
    import diffusers
    import transformers

    torch.manual_seed(0)
    tokenizer = word_tokenizer(additional_special_tokens=MARKS)
    vae = {"block_out_channels": (4,) * 3, "layers_per_block": 1, "norm_num_groups": 2, "decoder_num_layers": 1}
    vae |= {"spatial_downsample_factors": (2, 2, 2), "temporal_downsample_factors": (1, 2, 2)}
    vae |= {"decoder_num_attention_heads": 2, "decoder_attention_head_dim": 8, "latent_channels": 4}
    pixels = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 256 * 256}}
    parts = {
        "text_encoder": qwen(tokenizer),
        "tokenizer": tokenizer,
        "processor": transformers.Qwen2VLImageProcessorPil(**pixels),
        "vae": diffusers.AutoencoderKLMiniMaxH3(**vae, **statistics(4)),
        "audio_vae": audio_vae(),
        "transformer": diffusers.MiniMaxH3Transformer3DModel(**NETWORK),
        "scheduler": diffusers.MiniMaxH3Scheduler(12.0),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(3.0),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    (folder / "modular_model_index.json").write_text(json.dumps({"_class_name": "MiniMaxH3ModularPipeline"}))
    return folder
