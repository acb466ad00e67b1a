"""Small random models in the layouts of EasyAnimate V1 to V4."""

import torch
from safetensors.torch import save_file

from reeltrain.core.files import write_json
from reeltrain.families.easyanimate.hunyuan_dit import HunyuanConfig, VideoHunyuan
from reeltrain.families.easyanimate.pixart import YAML_OPTIONS, MotionPixArt, PixArtConfig
from reeltrain.families.easyanimate.sliced_vae import Layout, SlicedVaeNetwork
from tests.families.latte.models import frame_vae
from tests.support.models import t5_encoder, word_tokenizer

WEIGHTS = "diffusion_pytorch_model.safetensors"
SLICING = {2: {}, 3: {"slice_compression_vae": True, "use_tiling": True}, 4: {"cache_compression_vae": True}}
PIXART = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "caption_channels": 16}
PIXART |= {"in_channels": 4, "out_channels": 8, "patch_size": 2, "sample_size": 8, "norm_type": "ada_norm_single"}
PIXART |= {"attention_bias": True, "activation_fn": "gelu-approximate", "norm_elementwise_affine": False}


def save_part(folder, config, module):
    write_json(folder / "config.json", config)
    for name, weight in module.named_parameters():  # tables, and others that start empty or at zero
        if weight.ndim > 1 and not name.endswith(".weight"):
            torch.nn.init.normal_(weight, std=0.2)
    save_file(module.state_dict(), folder / WEIGHTS)


def save_vae(folder, version, **config):
    """Labelled as V3's is."""
    config |= {"_class_name": "AutoencoderKL", "down_block_types": ["SpatialTemporalDownBlock3D"], **SLICING[version]}
    config |= {"block_out_channels": [2, 2, 2, 4], "norm_num_groups": 1, "layers_per_block": 1}
    save_part(folder, config, SlicedVaeNetwork(Layout(**config), version))
    return folder


def save_text(folder, width=16, number=""):
    t5_encoder("T5" if not number else "MT5", width).save_pretrained(folder / f"text_encoder{number}")
    word_tokenizer().save_pretrained(folder / f"tokenizer{number}")


def save_bert(folder, width):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=40, **sizes)).save_pretrained(folder / "text_encoder")
    word_tokenizer().save_pretrained(folder / "tokenizer")


def save_clip(folder, width, projected):
    from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModelWithProjection

    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CLIPVisionConfig(image_size=16, patch_size=8, projection_dim=projected, **sizes)
    CLIPVisionModelWithProjection(config).save_pretrained(folder / "image_encoder")
    CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16).save_pretrained(folder / "image_encoder")


def with_short_tables(options):
    short = {"temporal_position_encoding_max_len": 16}
    return {key: value | short if isinstance(value, dict) else value for key, value in options.items()}


def save_v1(folder):
    """Stock PixArt, and beside it the motion file."""
    from diffusers import PixArtTransformer2DModel

    torch.manual_seed(0)
    PixArtTransformer2DModel(**PIXART, cross_attention_dim=32).save_pretrained(folder / "transformer")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    frame_vae(block_out_channels=[4] * 4, **blocks).save_pretrained(folder / "vae")
    save_text(folder)
    weights = MotionPixArt(PixArtConfig(**PIXART, **YAML_OPTIONS[1]), None).state_dict()
    motion = {name: torch.randn_like(weight) / 8 for name, weight in weights.items() if "attn_temporal" in name}
    save_file(motion, folder / "motion.safetensors")
    return folder


def save_pixart(folder, version):
    """V2 or V3."""
    torch.manual_seed(0)
    options = with_short_tables(YAML_OPTIONS[version]) | {"in_channels": 12 if version == 3 else 4}
    config = PixArtConfig(**PIXART | options)
    network = MotionPixArt(config, 6 if version == 3 else None)
    save_part(folder / "transformer", {"_class_name": "Transformer3DModel", **config.model_dump()}, network)
    save_vae(folder / "vae", version)
    save_text(folder)
    if version == 3:
        save_clip(folder, 8, 6)
    return folder


def save_v4(folder):
    from diffusers import DDIMScheduler

    torch.manual_seed(0)
    widths = {"cross_attention_dim": 12, "cross_attention_dim_t5": 16, "pooled_projection_dim": 8, "projection_dim": 8}
    sizes = {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 8, "text_len": 5, "text_len_t5": 7}
    config = HunyuanConfig(in_channels=12, **widths, **sizes)
    network = VideoHunyuan(config, has_clip=True)
    save_part(folder / "transformer", {"_class_name": "HunyuanTransformer3DModel", **config.model_dump()}, network)
    save_vae(folder / "vae", 4)
    save_bert(folder, 12)
    save_text(folder, 16, "_2")
    save_clip(folder, 8, 6)
    schedule = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.03, "clip_sample": False}
    DDIMScheduler(prediction_type="v_prediction", **schedule).save_pretrained(folder / "scheduler")
    return folder
