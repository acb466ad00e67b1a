"""EasyAnimate V5.1 and V5, and the built-in sizes of the same network."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import MaskInput
from reeltrain.core.encoder import TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.families.easyanimate.encoders import PaddedText, PairedText, QwenText
from reeltrain.families.easyanimate.loading import (
    CLASS_NAME,
    find_autoencoder,
    find_text_encoder,
    from_original,
    inpainting_channels,
    network_config,
    to_original,
)
from reeltrain.families.easyanimate.network import EasyAnimateNetwork
from reeltrain.families.easyanimate.vae import MagvitVae
from reeltrain.families.family import Family
from reeltrain.families.scratch import QUIET_PATCHES, QUIET_TIME, Size, open_gates, scratch_defaults
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import scheduler_objective
from reeltrain.model.weights.reading import Weights

RELEASED = "alibaba-pai/EasyAnimateV5.1-7b-zh-diffusers"
SIZES = {
    "easyanimate-tiny": Size(4, 4, 32, 2e-3, vae="pixels", text_encoder="words", text_length=32),
    "easyanimate-small": Size(12, 6, 64, 5e-4),
    "easyanimate-base": Size(12, 12, 64, 3e-4),
}


def size_config(size: Size) -> dict[str, Any]:
    return size.config() | {"time_embed_dim": min(size.width, 512), "patch_size": 2}


_OUTLIER_CUT = 50.0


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


_QUIET_START = {"proj.weight": QUIET_PATCHES, "time_embedding.linear_1.weight": QUIET_TIME}
_TEXT_LENGTH = 256
# The makers', like the guidance: the English one in the predict scripts of aigc-apps/EasyAnimate (Apache 2.0).
NEGATIVE_PROMPT = "Twisted body, limb deformities, text captions, comic, static, ugly, error, messy code."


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
            scale = self.autoencoder.scaling_factor if isinstance(self.autoencoder, MagvitVae) else 1.0
            self.mask_input = MaskInput(scale, config["add_noise_in_inpaint_model"])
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

    def build(self) -> nn.Module:
        from diffusers import EasyAnimateTransformer3DModel

        text_length = None if isinstance(self.text_encoder, PaddedText) else self.text_encoder.length
        return EasyAnimateNetwork(EasyAnimateTransformer3DModel.from_config(self.network_config), text_length)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.transformer_blocks)

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)

    def pretrained_weights(self) -> Weights:
        return super().pretrained_weights().renamed(from_original)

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
