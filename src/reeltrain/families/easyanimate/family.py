"""EasyAnimate V5.1 and V5, and the built-in sizes of the same network."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.conditioning.inpaint import Inpaint
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import UNIT, Geometry, Shape
from reeltrain.encoders.diffusers_vaes import MagvitVae
from reeltrain.encoders.paired import PaddedText, PairedText
from reeltrain.encoders.text import ChatText
from reeltrain.families.easyanimate.network import EasyAnimateNetwork
from reeltrain.families.family import Family
from reeltrain.families.scratch import QUIET_PATCHES, QUIET_TIME, Size, open_gates, scratch_defaults
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import scheduler_objective
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Weights

to_original = Renames(  # (diffusers, original)
    ("attn1.add_q_proj", "attn2.to_q"),
    ("attn1.add_k_proj", "attn2.to_k"),
    ("attn1.add_v_proj", "attn2.to_v"),
    ("attn1.to_add_out", "attn2.to_out.0"),
    ("attn1.norm_added_q", "attn2.norm_q"),
    ("attn1.norm_added_k", "attn2.norm_k"),
)


CLASS_NAME = "EasyAnimateTransformer3DModel"

# diffusers writes every key, so a config that lacks one is the original's, and gets its default.
_ORIGINAL_DEFAULTS = {"mmdit_layers": 10_000, "add_noise_in_inpaint_model": False}
_UNUSED_KEYS = ("dropout", "sample_height", "sample_width", "time_position_encoding_type")
_PIXEL_PATCH = 8
_LARGEST_PATCH = 60  # a patch must fit in the rotary positions' 60 x 90 box


RELEASED = "alibaba-pai/EasyAnimateV5.1-7b-zh-diffusers"
SIZES = {
    "easyanimate-tiny": Size(4, 4, 32, 2e-3, vae="pixels", text_encoder="words", text_length=32),
    "easyanimate-small": Size(12, 6, 64, 5e-4),
    "easyanimate-base": Size(12, 12, 64, 3e-4),
}


_OUTLIER_CUT = 50.0


_QUIET_START = {"proj.weight": QUIET_PATCHES, "time_embedding.linear_1.weight": QUIET_TIME}
_TEXT_LENGTH = 256
# From the predict scripts of aigc-apps/EasyAnimate (Apache 2.0), as is the guidance scale.
NEGATIVE_PROMPT = "Twisted body, limb deformities, text captions, comic, static, ugly, error, messy code."


class QwenText(ChatText, PaddedText):
    """V5.1's text encoder: Qwen2-VL's second-to-last hidden state."""

    class_name = "Qwen2VLForConditionalGeneration"
    skipped_layers, special_tokens = 1, True


class PaddedPair(PairedText, PaddedText):
    """V5's text encoders: BERT and T5."""


class EasyAnimate(Family):
    name = "easyanimate"
    sizes = tuple(SIZES)
    takes: ClassVar[Mapping[str, str]] = {
        "text": "EasyAnimate",
        "inpaint": "EasyAnimate's InP models, and EasyAnimate from scratch",
    }
    presets: Mapping[str, Sequence[str]] = {"projections": ["attn1", "ff", "txt_ff"], "attention": ["attn1"]}
    splits_tokens = True
    text_encoder: TextEncoder

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        size = SIZES.get(source.size or "")
        stored = size_config(size) if size else source.transformer_config()
        self.autoencoder = find_autoencoder(source, (size and size.vae) or RELEASED)
        default_text = (size.text_encoder, size.text_length) if size else (RELEASED, _TEXT_LENGTH)
        self.text_encoder = find_text_encoder(source, *default_text, stored | source.config.config)
        self.network_config = config = network_config(source, stored, self.autoencoder, self.text_encoder)

        channels, self.output_channels = self.autoencoder.channels, config["out_channels"]
        if self.output_channels != 2 * channels:
            self.require_match("vae", channels, self.output_channels)
        self.require_match("text_encoder", self.text_encoder.width, config["text_embed_dim"])
        if isinstance(self.text_encoder, PairedText):
            self.require_match("text_encoder_2", self.text_encoder.second.width, config["text_embed_dim_t5"])
        inpaints = config["in_channels"] == inpainting_channels(channels)
        if not inpaints and config["in_channels"] != channels:
            raise ReeltrainError(
                f"{source.config.name} takes {config['in_channels']} channels, as a control model does. Name a "
                f"text-to-video model ({channels} channels) or an inpainting one ({inpainting_channels(channels)})."
            )

        has_own_vae = isinstance(self.autoencoder, MagvitVae)
        if inpaints:
            self.conditions |= {"inpaint"}
        if has_own_vae and isinstance(self.text_encoder, QwenText) and self.output_channels == channels:
            self.pipeline_class = "EasyAnimateInpaintPipeline" if inpaints else "EasyAnimatePipeline"
        self.geometry = Geometry(
            channels, self.autoencoder.stride, Shape(1, config["patch_size"], config["patch_size"])
        )

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.transformer_config().get("_class_name") == CLASS_NAME

    def defaults(self) -> dict[str, Any]:
        if size := SIZES.get(self.source.size or ""):
            return scratch_defaults(self, size.lr)
        is_v5 = isinstance(self.text_encoder, PairedText)
        return {
            "data": {"frames": 49, "fps": 8, "max_pixels": 512 * 512},
            "objective": objective_defaults(super().scheduler_config(), self.source.config.name, is_v5=is_v5),
            "sampling": {"steps": 50, "guidance": 6.0, "negative_prompt": NEGATIVE_PROMPT},
        }

    def scheduler_config(self) -> dict[str, Any]:
        config = super().scheduler_config()
        if config.get("use_dynamic_shifting"):  # the pipeline passes mu = 1 at every size, which is a fixed shift
            config |= {"use_dynamic_shifting": False, "shift": math.e}
        return config

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        vae, noisy = self.autoencoder, self.network_config["add_noise_in_inpaint_model"]
        scale = vae.scaling_factor if isinstance(vae, MagvitVae) else 1.0
        return {"inpaint": Inpaint(config.inpaint, vae, scale, noisy)} if config.inpaint else {}

    def build(self) -> nn.Module:
        from diffusers import EasyAnimateTransformer3DModel

        text_length = None if isinstance(self.text_encoder, PaddedText) else self.text_encoder.length
        return EasyAnimateNetwork(EasyAnimateTransformer3DModel.from_config(self.network_config), text_length)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.transformer_blocks)

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)

    def pretrained_weights(self) -> Weights:
        return super().pretrained_weights().renamed(to_original.inverse)

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith(("norm1.linear.bias", "norm2.linear.bias")):
            return open_gates(shape)
        if name.startswith("proj_out") or ".linear." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * _QUIET_START.get(name, 1.0)

    def keeps_fp32(self, name: str) -> bool:
        # The modulation layers are left out: they hold nearly a billion weights in the 12B model.
        is_norm = "norm" in name and ".linear." not in name
        return is_norm or name.startswith(("time_embedding.", "text_proj.0.", "text_proj_t5.0."))

    def original_name(self, name: str) -> str:
        return to_original(name)


def size_config(size: Size) -> dict[str, Any]:
    return size.config() | {"time_embed_dim": min(size.width, 512), "patch_size": 2}


def objective_defaults(scheduler: Mapping[str, Any], model: str, *, is_v5: bool) -> dict[str, Any]:
    if not is_v5 or scheduler.get("_class_name", "").startswith("FlowMatch"):
        # The original draws from the scheduler's table of sigmas, which a dynamic shift leaves as it is.
        shift = 1.0 if scheduler.get("use_dynamic_shifting") else scheduler.get("shift", 1.0)
        return {"kind": "flow", "shift": shift, "outlier_cut": _OUTLIER_CUT}
    if not scheduler or scheduler.get("prediction_type") == "flow_prediction":
        raise ReeltrainError(
            f"{model} has no scheduler/scheduler_config.json with a known noise schedule, which V5 needs. "
            "Name the whole released model as model.name, and other weights as model.transformer."
        )
    return scheduler_objective(scheduler, model, has_variance=False) | {"outlier_cut": _OUTLIER_CUT}


def inpainting_channels(latent_channels: int) -> int:
    """Returns the input channels of an inpainting model: the noisy clip, a mask, and the masked clip."""
    return 2 * latent_channels + 1


def network_config(
    source: ModelSource, stored: Mapping[str, Any], autoencoder: Autoencoder, text_encoder: TextEncoder
) -> dict[str, Any]:
    from diffusers import EasyAnimateTransformer3DModel

    base = {**_ORIGINAL_DEFAULTS, **stored}
    if isinstance(text_encoder, PairedText):
        base["enable_text_attention_mask"] = not text_encoder.options.sees_padding
    if source.size or source.config.from_scratch:
        channels = autoencoder.channels
        inpaints = source.learns("inpaint") or stored.get("in_channels") == inpainting_channels(
            stored.get("out_channels") or 0
        )
        base |= {
            "in_channels": inpainting_channels(channels) if inpaints else channels,
            "out_channels": channels,
            "text_embed_dim": text_encoder.width,
            "text_embed_dim_t5": text_encoder.second.width if isinstance(text_encoder, PairedText) else None,
        }
    if source.size and autoencoder.stride == UNIT:
        base["patch_size"] = _PIXEL_PATCH
    config = source.network_config(base, EasyAnimateTransformer3DModel.__init__)
    _check(source, stored, config, has_pair=isinstance(text_encoder, PairedText))
    return {"_class_name": CLASS_NAME, **config}


def _check(source: ModelSource, stored: Mapping[str, Any], config: Mapping[str, Any], *, has_pair: bool) -> None:
    name = source.config.name
    for key in _UNUSED_KEYS:
        if key in source.config.config:
            raise ReeltrainError(f"model.config.{key} has no effect on this network. Remove it.")
    for key in ("in_channels", "out_channels", "patch_size", "num_layers", "num_attention_heads", "attention_head_dim"):
        if not isinstance(config[key], int) or config[key] < 1:
            raise ReeltrainError(f"{name} has {key} = {config[key]}. Set model.config.{key} to one positive integer.")
    if config["patch_size"] > _LARGEST_PATCH:
        raise ReeltrainError(f"model.config.patch_size is {config['patch_size']}. Lower it to {_LARGEST_PATCH}.")
    if config["attention_head_dim"] % 16:
        raise ReeltrainError("Rotary positions split a head 2:3:3. Make model.config.attention_head_dim 16, 32, 48...")
    if stored.get("swa_layers"):
        raise ReeltrainError(
            f"{name} has sliding-window layers, which are not supported. To give them full attention, as diffusers "
            "does, remove swa_layers from the transformer's config.json."
        )
    if bool(config["text_embed_dim_t5"]) != has_pair:
        raise ReeltrainError("model.config.text_embed_dim_t5 follows from model.text_encoder_2. Remove it.")
    if has_pair and config["add_norm_text_encoder"] and config["text_embed_dim_t5"] != config["text_embed_dim"]:
        raise ReeltrainError(
            "add_norm_text_encoder needs two text encoders of one width. Set model.config.add_norm_text_encoder=false."
        )


def vae_and_config(source: ModelSource, default: str) -> tuple[Location | None, dict[str, Any]]:
    """Returns the VAE's weights and config. A single file goes with the config of the model's own VAE."""
    location = source.component("vae", default)
    described = source.root.child("vae") if location and location.is_file and source.root else location
    return location, described.config() if described else {}


def find_autoencoder(source: ModelSource, default: str) -> Autoencoder:
    location, config = vae_and_config(source, default)
    if location and MagvitVae.describes(config):
        return MagvitVae(location, config, source.vae_options)
    return source.autoencoder(default)


def find_text_encoder(source: ModelSource, default: str, length: int, network: Mapping[str, Any]) -> TextEncoder:
    """Returns the text encoder, or the pair of them, that the transformer's config `network` calls for."""
    model, options = source.config, source.text_options(length)
    takes_two = bool(network.get("text_embed_dim_t5"))
    if source.size or model.from_scratch:  # the network is then made to fit the encoders
        takes_two = bool(model.text_encoder_2) or (takes_two and not model.text_encoder)
    if not takes_two and (model.text_encoder_2 or model.tokenizer_2):
        raise ReeltrainError(f"model.text_encoder_2 and tokenizer_2: {model.name} has one text encoder. Remove them.")

    if takes_two:
        bert, t5 = source.pair_member("text_encoder"), source.pair_member("text_encoder_2")
        options = replace(options, sees_padding=not network.get("enable_text_attention_mask"))
        return source.open_text(PaddedPair, bert, options, source.open_second_text(PaddedText, t5, options))
    location = source.component("text_encoder", default)
    if location and location.config().get("model_type") == "qwen2_vl":
        return source.open_text(QwenText, location, options)
    return source.text_encoder(default, options)
