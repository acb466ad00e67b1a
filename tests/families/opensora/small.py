"""Small random models in the original's folder layouts, and running them as training does."""

import torch
from safetensors.torch import save_file

from reeltrain.core.files import write_json
from reeltrain.encoders.causal_vae import CausalVaeNetwork, Layout
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.opensora.loading import Architecture
from reeltrain.families.opensora.network import OpenSoraNetwork
from reeltrain.families.opensora.udit import UDiTArchitecture, UDiTNetwork
from reeltrain.families.registry import open_family
from tests.support.models import t5_encoder, word_tokenizer

CPU = torch.device("cpu")
WEIGHTS = "diffusion_pytorch_model.safetensors"
TRANSFORMER = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 12, "use_rope": True}
SCALES = {"interpolation_scale_t": 1.25, "interpolation_scale_h": 1.5, "interpolation_scale_w": 2.0}
BUILT_IN_ENCODERS = {"vae": "pixels", "text_encoder": "words"}
VAE = {
    "_class_name": "CausalVAEModel",
    "hidden_size": 32,
    "hidden_size_mult": [1, 1, 1, 1],
    "num_res_blocks": 1,
    "z_channels": 4,
    "embed_dim": 4,
    "q_conv": "CausalConv3d",
    "encoder_spatial_downsample": ["Downsample", *["Spatial2xTime2x3DDownsample"] * 2, ""],
    "decoder_spatial_upsample": ["", "SpatialUpsample2x", *["Spatial2xTime2x3DUpsample"] * 2],
    "encoder_temporal_downsample": [""] * 4,
    "decoder_temporal_upsample": [""] * 4,
    **{
        f"{half}_{key}": value
        for half in ("encoder", "decoder")
        for key, value in {
            "conv_in": "Conv2d",
            "conv_out": "CausalConv3d",
            "attention": "AttnBlock3DFix",
            "mid_resnet": "ResnetBlock3D",
            "resnet_blocks": ["ResnetBlock2D"] * 3 + ["ResnetBlock3D"],
        }.items()
    },
}


def _save(folder, config, module):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    save_file(module.state_dict(), folder / WEIGHTS)
    return folder


def save_transformer(folder, seed=0, **config):
    """For pixels and the built-in word vectors, unless `config` says otherwise."""
    torch.manual_seed(seed)
    architecture = Architecture(**{"in_channels": 3, "caption_channels": 64, **TRANSFORMER, **SCALES, **config})
    network = OpenSoraNetwork(architecture)
    torch.nn.init.normal_(network.scale_shift_table, std=0.2)
    return _save(folder, architecture.to_config(), network)


def save_udit(folder, **config):
    torch.manual_seed(0)
    sizes = {"depth": [1] * 5, "num_attention_heads": 2, "attention_head_dim": 6, "use_rope": True}
    architecture = UDiTArchitecture(**{"in_channels": 3, "caption_channels": 64, **sizes, **SCALES, **config})
    return _save(folder, architecture.to_config(), UDiTNetwork(architecture))


def save_vae(folder, **config):
    torch.manual_seed(0)
    return _save(folder, VAE | config, CausalVaeNetwork(Layout(VAE | config, "test")))


def save_text_encoder(folder, width=16):
    t5_encoder("MT5", width).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def family_of(name, **model):
    return open_family(ModelConfig(name=str(name), **BUILT_IN_ENCODERS | model))


def load(name, **model):
    return load_denoiser(family_of(name, **model), torch.float32, CPU)


def random_text(*shape, prefix=""):
    return {f"{prefix}text": torch.randn(*shape, 64), f"{prefix}text_mask": torch.ones(shape, dtype=torch.bool)}
