"""Small random Kandinsky 5 pipelines, in the layout of the released ones."""

import torch

from tests.support.models import word_tokenizer

NETWORK = {"in_visual_dim": 4, "out_visual_dim": 4, "in_text_dim": 16, "in_text_dim2": 12, "time_dim": 8}
NETWORK |= {"model_dim": 24, "ff_dim": 32, "num_text_blocks": 1, "num_visual_blocks": 2, "axes_dims": (4, 4, 4)}


def save_kandinsky(folder, task):
    import diffusers
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    language = sizes | {"hidden_size": 16, "num_key_value_heads": 2, "initializer_range": 0.3}
    language["rope_parameters"] = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    qwen = transformers.Qwen2_5_VLConfig(text_config=language, vision_config=vision)
    vae = {"latent_channels": 4, "block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
    transformer = diffusers.Kandinsky5Transformer3DModel(visual_cond=True, **NETWORK)
    for name, weight in transformer.named_parameters():
        if "modulation" in name or "norm" in name:  # the gates start closed, and the norms all alike
            weight.data += 0.3 * torch.randn_like(weight)
    pipeline = getattr(diffusers, f"Kandinsky5{task.upper()}Pipeline")(
        transformer=transformer,
        vae=diffusers.AutoencoderKLHunyuanVideo(**vae),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(qwen),
        tokenizer=word_tokenizer(),  # the released Qwen2VLProcessor needs torchvision
        text_encoder_2=transformers.CLIPTextModel(transformers.CLIPTextConfig(hidden_size=12, **sizes)),
        tokenizer_2=word_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
    )
    pipeline.save_pretrained(folder)
    return folder
