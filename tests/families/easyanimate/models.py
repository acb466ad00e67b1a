"""Small random EasyAnimate models, in the layouts of the released ones."""

import torch

from tests.support.models import t5_encoder, word_tokenizer

CHAT = "{% for m in messages %}1 {{ m.content[0].text }} 2{% endfor %}{% if add_generation_prompt %} 3{% endif %}"


def transformer(**config):
    from diffusers import EasyAnimateTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "time_embed_dim": 8}
    channels = {"in_channels": 4, "out_channels": 4, "patch_size": 2, "text_embed_dim": 16}
    return EasyAnimateTransformer3DModel(**sizes | channels | config).eval()


def vae():
    from diffusers import AutoencoderKLMagvit

    return AutoencoderKLMagvit(latent_channels=4, block_out_channels=[4] * 4, layers_per_block=1, norm_num_groups=2)


def qwen():
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    text = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    config = Qwen2VLConfig(text_config=text | {"initializer_range": 0.3}, vision_config=vision)
    return Qwen2VLForConditionalGeneration(config).eval()


def save_v51(folder, **config):
    from diffusers import EasyAnimatePipeline, FlowMatchEulerDiscreteScheduler

    torch.manual_seed(0)
    EasyAnimatePipeline(
        vae=vae(),
        text_encoder=qwen(),
        tokenizer=word_tokenizer(chat_template=CHAT),
        transformer=transformer(add_norm_text_encoder=True, **config),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
    ).save_pretrained(folder)
    return folder


def save_v5(folder, **config):
    from diffusers import DDIMScheduler
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    bert = BertConfig(vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24)
    schedule = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "clip_sample": False}
    parts = {
        "vae": vae(),
        "text_encoder": BertModel(bert),
        "tokenizer": word_tokenizer(model_max_length=7),
        "text_encoder_2": t5_encoder("MT5", 12),
        "tokenizer_2": word_tokenizer(model_max_length=10),
        "transformer": transformer(**{"text_embed_dim_t5": 12, "enable_text_attention_mask": False} | config),
        "scheduler": DDIMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True, **schedule),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    return folder
