"""Small random models, saved in the layouts of the released ones."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = "a the red green blue yellow square circle moving left right up down clip still cat dog number blurry"
WAN_NEGATIVE = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，JPEG压缩残留，丑陋的，"
    "残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，"
    "三条腿，背景人很多，倒着走"
)


def with_shift(pipeline, shift):
    pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, flow_shift=shift)
    return pipeline


def word_tokenizer(**settings):
    from transformers import PreTrainedTokenizerFast

    vocabulary = ["<pad>", "</s>", "<unk>", *WORDS.split(), *map(str, range(10))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **settings
    )


def t5_encoder(kind="UMT5", width=16, **config):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        vocab_size=40, d_model=width, d_kv=8, d_ff=24, num_layers=2, num_heads=2, **config
    )
    return getattr(transformers, f"{kind}EncoderModel")(config).eval()


def wan_transformer(**config):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2, "ffn_dim": 40, "freq_dim": 32}
    return WanTransformer3DModel(**{"in_channels": 16, "out_channels": 16, "text_dim": 16, **sizes, **config})


def wan_vae(**config):
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(**{"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1, **config})


TI2V_VAE = {"z_dim": 48, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
TI2V_VAE |= {"scale_factor_spatial": 16, "latents_mean": [0.1] * 48, "latents_std": [1.5] * 48}


def save_wan_i2v(folder, kind):
    """`kind` is clip (2.1), both-ends (FLF2V), plain (2.2) or ti2v."""
    from diffusers import UniPCMultistepScheduler, WanImageToVideoPipeline
    from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

    if kind == "ti2v":
        channels = {"in_channels": 48, "out_channels": 48}
        return save_wan(folder, transformer=channels, vae=TI2V_VAE, expand_timesteps=True)
    torch.manual_seed(0)
    config, parts = {"in_channels": 36}, {}
    if kind != "plain":
        config |= {"image_dim": 8, "added_kv_proj_dim": 24, "pos_embed_seq_len": 10 if kind == "both-ends" else None}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        parts["image_encoder"] = CLIPVisionModel(CLIPVisionConfig(image_size=16, patch_size=8, **sizes))
        parts["image_processor"] = CLIPImageProcessor(size={"height": 16, "width": 16}, do_center_crop=False)
    WanImageToVideoPipeline(
        tokenizer=word_tokenizer(),
        text_encoder=t5_encoder(),
        vae=wan_vae(),
        transformer=wan_transformer(**config),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        **parts,
    ).save_pretrained(folder)
    return folder


def save_wan(folder, seed=0, *, transformer=None, vae=None, two_experts=False, **pipeline):
    from diffusers import UniPCMultistepScheduler, WanPipeline

    torch.manual_seed(seed)
    if two_experts:
        pipeline |= {"transformer_2": wan_transformer(), "boundary_ratio": 0.875}
    WanPipeline(
        tokenizer=word_tokenizer(),
        text_encoder=t5_encoder(width=(transformer or {}).get("text_dim", 16)),
        vae=wan_vae(**vae or {}),
        transformer=wan_transformer(**transformer or {}),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        **pipeline,
    ).save_pretrained(folder)
    return folder
