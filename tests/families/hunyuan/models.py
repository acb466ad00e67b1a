"""Small random HunyuanVideo 1.5 pipelines, in the layout of the released ones."""

import torch

from tests.support.models import word_tokenizer

# With the system message, its start is as long as the 108 tokens that the pipeline drops.
CHAT = (
    "{{ '1 ' * 22 }}{% for m in messages %}2 {{ m.content }} {% endfor %}{% if add_generation_prompt %}3 4{% endif %}"
)
NETWORK = {"in_channels": 9, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
NETWORK |= {"num_refiner_layers": 1, "text_embed_dim": 16, "text_embed_2_dim": 12, "image_embed_dim": 8}
NETWORK |= {"rope_axes_dim": (2, 2, 4), "target_size": 32}


def save_hunyuan(folder, task):
    import diffusers
    import transformers

    torch.manual_seed(0)
    qwen = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "bos_token_id": 1}
    qwen |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 1, "initializer_range": 0.3}
    qwen["rope_parameters"] = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    byt5 = transformers.T5Config(vocab_size=384, d_model=12, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    vae = {"latent_channels": 4, "block_out_channels": (8,) * 5, "layers_per_block": 1, "scaling_factor": 0.7}
    parts = {
        "text_encoder": transformers.Qwen2_5_VLTextModel(transformers.Qwen2_5_VLTextConfig(**qwen)),
        "tokenizer": word_tokenizer(chat_template=CHAT),
        "text_encoder_2": transformers.T5EncoderModel(byt5),
        "tokenizer_2": transformers.ByT5Tokenizer(),
        "vae": diffusers.AutoencoderKLHunyuanVideo15(**vae),
        "transformer": diffusers.HunyuanVideo15Transformer3DModel(task_type=task, **NETWORK),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=4.0),
    }
    if task == "t2v":
        diffusers.HunyuanVideo15Pipeline(**parts).save_pretrained(folder)
        return folder
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    siglip = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=16, patch_size=8, **sizes))
    processor = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    pipeline = diffusers.HunyuanVideo15ImageToVideoPipeline(image_encoder=siglip, feature_extractor=processor, **parts)
    pipeline.save_pretrained(folder)
    return folder
