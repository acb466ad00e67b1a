"""Small random models, saved in the layouts of the released ones."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = "a the red green blue yellow square circle moving left right up down clip still cat dog number blurry"


def word_tokenizer(**settings):
    from transformers import PreTrainedTokenizerFast

    vocabulary = ["<pad>", "</s>", "<unk>", *WORDS.split(), *map(str, range(10))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **settings
    )


def t5_encoder(kind="UMT5", width=16):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        vocab_size=40, d_model=width, d_kv=8, d_ff=24, num_layers=2, num_heads=2
    )
    return getattr(transformers, f"{kind}EncoderModel")(config).eval()


def wan_transformer(**config):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2, "ffn_dim": 40, "freq_dim": 32}
    return WanTransformer3DModel(**{"in_channels": 16, "out_channels": 16, "text_dim": 16, **sizes, **config})


def wan_vae(**config):
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(**{"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1, **config})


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
