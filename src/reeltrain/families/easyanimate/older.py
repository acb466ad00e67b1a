"""EasyAnimate V1 to V3, which grew out of PixArt, and V4, which grew out of HunyuanDiT."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, Tensors, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import UNIT, Geometry, Shape
from reeltrain.encoders.image import ClipImage
from reeltrain.encoders.paired import FixedText, PairedText
from reeltrain.encoders.pretrained import read_pretrained
from reeltrain.encoders.registry import WORDS
from reeltrain.families.config import ModelConfig
from reeltrain.families.easyanimate.conditions import ClipFrame, EncodedMaskInpaint, ImageSizes
from reeltrain.families.easyanimate.family import NEGATIVE_PROMPT, objective_defaults, vae_and_config
from reeltrain.families.easyanimate.hunyuan_dit import TABLE_FRAMES, HunyuanConfig, VideoHunyuan
from reeltrain.families.easyanimate.pixart import YAML_OPTIONS, Backbone, MotionPixArt, PixArtConfig
from reeltrain.families.easyanimate.sliced_vae import SlicedGeometry, SlicedVae, slicing_version
from reeltrain.families.family import Family
from reeltrain.families.scratch import QUIET_PATCHES, QUIET_TIME, PixArtFamily, scratch_defaults
from reeltrain.families.source import ModelSource
from reeltrain.model.layers import timestep_of
from reeltrain.model.rotary import rotary_tables
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights

RELEASED = {
    1: "PixArt-alpha/PixArt-XL-2-512x512",
    2: "alibaba-pai/EasyAnimateV2-XL-2-512x512",
    3: "alibaba-pai/EasyAnimateV3-XL-2-InP-512x512",
    4: "alibaba-pai/EasyAnimateV4-XL-2-InP",
}
_SCRATCH_LR = 1e-3
_Config = TypeVar("_Config", bound=Backbone)


class BertAndT5(PairedText, FixedText):
    """V4's text encoders. The extra outputs "text_kept" and "text_2_kept" are false at the padding."""

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        return super().embed(module, tokens) | {"text_kept": tokens["attended"], "text_2_kept": tokens["attended_2"]}


class ClipFeatures(ClipImage):
    """CLIP's projected image embedding if `pooled` (V3), or else its patches' last hidden states (V4)."""

    def __init__(self, location: Location | None, *, pooled: bool) -> None:
        config = location.config() if location else {}
        vision = config.get("vision_config", config)
        if location is None or not config.get("model_type", "").startswith("clip") or "patch_size" not in vision:
            raise ReeltrainError(
                f"model.image_encoder: {location} is not a folder with a CLIP vision model. Name the image_encoder "
                "folder of EasyAnimate V3 or V4."
            )
        width = vision.get("projection_dim", 512) if pooled else vision.get("hidden_size", 768)
        super().__init__(lambda: location, width)
        self.config, self.pooled = config, pooled

    def settings(self) -> dict[str, object]:
        return super().settings() | {"output": "image_embeds" if self.pooled else "patches"}

    def read_module(self) -> nn.Module:
        from transformers import CLIPVisionModelWithProjection

        return read_pretrained(CLIPVisionModelWithProjection, self.location, torch.float32)

    @property
    def token_count(self) -> int:
        return 1 if self.pooled else super().token_count - 1

    def tokens(self, pixels: Tensor) -> Tensor:
        output = self.module(pixels)
        return output.image_embeds if self.pooled else output.last_hidden_state[0, 1:]

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        entries = super().save(pipeline)
        self.processor.save_pretrained(pipeline / "image_encoder")  # where the original looks for it
        return entries


class OlderEasyAnimate(Family):
    """The base of V1 to V4: the VAE, inpainting, and the tables of frame positions."""

    text_encoder: TextEncoder
    image_encoder: ClipFeatures | None = None
    version: int

    def _open_vae(self, default: str) -> Autoencoder:
        source, (location, config) = self.source, vae_and_config(self.source, default)
        if location and (version := slicing_version(config)):
            may_tile = source.config.vae_tiling is not False
            return SlicedVae(location, config, source.vae_options, version, may_tile=may_tile)
        return source.autoencoder(default)

    def _configure(self, kind: type[_Config], stored: dict[str, Any]) -> _Config:
        """Returns the validated config, and enables inpainting if the model takes noisy, mask and masked latents."""
        source, channels = self.source, self.autoencoder.channels
        if source.config.from_scratch:
            was_inpainting = stored.get("in_channels", 0) > (stored.get("out_channels") or 8)
            inpaints = was_inpainting or source.learns("inpaint") or source.learns("clip_image")
            stored = stored | {"in_channels": channels * (3 if inpaints else 1), "out_channels": 2 * channels}
        values = source.network_config({key: value for key, value in stored.items() if value is not None}, kind)
        for key, nested in source.config.config.items():
            if isinstance(nested, dict):  # it arrives as text, and may give only some of a motion module's keys
                values[key] = (stored.get(key) or {}) | ModelConfig(config=nested).config
        config = kind.checked(values, source.config.name)
        self.network_config = stored | config.model_dump(mode="json")
        self.output_channels = config.out_channels
        if config.out_channels != channels:
            self.require_match("vae", channels, config.out_channels // 2)
        if config.in_channels == 3 * channels:
            if config.enable_clip_in_inpaint:
                location = source.component("image_encoder", RELEASED[max(self.version, 3)])
                self.image_encoder = ClipFeatures(location, pooled=self.version < 4)
            self.conditions |= {"inpaint", "clip_image"} if self.image_encoder else {"inpaint"}
        else:
            self.require_match("vae", channels, config.in_channels)
        return config

    def _geometry(self, config: Backbone, latent_frames: int, window: int = 1) -> Geometry:
        vae = self.autoencoder
        sliced = SlicedGeometry(vae.channels, vae.stride, Shape(*config.patch), window=window)
        if isinstance(vae, SlicedVae):
            sliced = replace(sliced, slice_frames=vae.slice_frames, lone_start=vae.version == 3)
        return replace(sliced, max_frames=sliced.pixel_frames(latent_frames))

    @abstractmethod
    def _objective(self) -> dict[str, Any]: ...

    def defaults(self) -> dict[str, Any]:
        conditioning: dict[str, Any] = {"conditioning": {"clip_image": {}}} if self.image_encoder else {}
        if not self.has_weights and self.autoencoder.stride == UNIT:
            return scratch_defaults(self, _SCRATCH_LR) | conditioning
        frames, fps = (80, 12) if self.version == 1 else (144, 24)
        return conditioning | {
            "data": {"frames": self.geometry.legal_frames(frames), "fps": fps, "max_pixels": 512 * 512},
            "objective": self._objective(),
            "sampling": {"steps": 50, "guidance": 6.0, "negative_prompt": NEGATIVE_PROMPT},
        }

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        frame, clip = config.clip_image, self.image_encoder
        return {
            "inpaint": EncodedMaskInpaint(config.inpaint, self.autoencoder) if config.inpaint else None,
            "clip_image": ClipFrame(frame, clip) if frame and clip else None,
        }

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, timestep_of(time), batch)

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith(".pe"):
            waves = rotary_tables(torch.arange(shape[1])[None, :, None], [shape[2]])
            return torch.stack([waves.sin, waves.cos], dim=-1).reshape(shape)
        # Layers added to the image model start at zero, so that a warm start from one begins as that model.
        if any(part in name for part in ("proj_out.", "long_connect_fc.", "norm_clip_out.")):
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng)


class EasyAnimatePixArt(OlderEasyAnimate, PixArtFamily):
    name = "easyanimate-v1-v3"
    masks_text = True
    takes: ClassVar[Mapping[str, str]] = {"clip_image": "EasyAnimate V3"}
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["attn1", "attn2", "ff", "attn_temporal"],
        "attention": ["attn1", "attn2", "attention_blocks"],
        "motion": ["attn_temporal"],
    }

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        stored = source.transformer_config()
        stated = stored | source.config.config
        is_v3 = stated.get("basic_block_type") == "global_motionmodule"
        self.version = 3 if is_v3 else 2 if stated.get("enable_uvit") else 1
        self.autoencoder = vae = self._open_vae(RELEASED[self.version])
        if "basic_block_type" not in stated:  # PixArt's own config, to which the original adds a YAML file
            self.version = min(vae.version, 3) if isinstance(vae, SlicedVae) else 1
            stored |= YAML_OPTIONS[self.version]
        self.text_encoder = source.text_encoder(RELEASED[self.version], source.text_options(120))
        if source.config.from_scratch:
            stored |= {"caption_channels": self.text_encoder.width}
        self.config = config = self._configure(PixArtConfig, stored)
        self.network_config |= {"_class_name": config.transformer_type, "cross_attention_dim": config.width}
        self.require_match("text_encoder", self.text_encoder.width, config.caption_channels)
        frames = min(config.motion(block).temporal_position_encoding_max_len for block in (0, 1))
        self.geometry = self._geometry(config, frames, math.lcm(config.window(0), config.window(1)))

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        config = source.transformer_config()
        classes = ("Transformer3DModel", "PixArtTransformer2DModel", "Transformer2DModel")
        return config.get("_class_name") in classes and config.get("norm_type") == "ada_norm_single"

    def _objective(self) -> dict[str, Any]:
        has_variance = self.output_channels == 2 * self.geometry.channels
        return {"kind": "ddpm", "prediction": "noise", "learned_variance": has_variance}

    def build(self) -> nn.Module:
        return MotionPixArt(self.config, self.image_encoder.width if self.image_encoder else None)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.transformer_blocks)

    def weight_files(self) -> list[Path]:
        """Puts a file of motion modules alone, such as V1's, on top of the weights of `model.name`."""
        files, root, motion = super().weight_files(), self.source.root, self.source.single_file
        if files and root and self.source.config.transformer and motion and all("attn_temporal" in n for n in motion):
            return [*(root.child("transformer") if root.has("transformer") else root).weight_files(), *files]
        return files

    def pretrained_weights(self) -> Weights:
        # PixArt's first files also hold its empty caption.
        weights = super().pretrained_weights().renamed(lambda name: None if name.endswith("y_embedding") else name)
        if not self.source.config.partial and not any("attn_temporal" in name for name in weights):
            raise ReeltrainError(
                f"{self.location} holds an image model, with no motion modules. For EasyAnimate V1, give "
                "easyanimate_v1_mm.safetensors as model.transformer. To train new ones, set model.partial=true."
            )
        if self.image_encoder and (shape := weights.shapes.get("clip_projection.linear_1.weight")):
            self.require_match("image_encoder", self.image_encoder.width, shape[1])
        return weights


# From the YAML file of V4's release, for a transformer that comes without its scheduler.
_V4_SCHEDULER = {"prediction_type": "v_prediction", "beta_schedule": "scaled_linear", "beta_start": 0.00085}
_V4_QUIET = {"pos_embed.proj.weight": QUIET_PATCHES, "time_extra_emb.extra_embedder.linear_2.weight": QUIET_TIME}


class EasyAnimateHunyuan(OlderEasyAnimate):
    name = "easyanimate-v4"
    takes: ClassVar[Mapping[str, str]] = {"clip_image": "EasyAnimate V4"}
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["attn1", "attn2", "attn_clip", "ff"],
        "attention": ["attn1", "attn2", "attn_clip"],
    }
    version = 4

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self.autoencoder = self._open_vae(RELEASED[4])
        config = self._configure(HunyuanConfig, source.transformer_config())
        self.text_encoder = first = self._open_text(config)
        second = first.second if isinstance(first, BertAndT5) else first
        widths = {"cross_attention_dim": first.width, "cross_attention_dim_t5": second.width}
        widths |= {"projection_dim": self.image_encoder.width} if self.image_encoder else {}
        if source.config.from_scratch:
            config = HunyuanConfig.checked(dict(config) | widths | source.config.config, source.config.name)
        for role, (key, width) in zip(
            ("text_encoder", "text_encoder_2", "image_encoder"), widths.items(), strict=False
        ):
            self.require_match(role, width, getattr(config, key))
        self.config, self.geometry = config, self._geometry(config, TABLE_FRAMES)
        self.network_config |= widths | {"_class_name": config.transformer_type, "hidden_size": config.width}

    def _open_text(self, config: HunyuanConfig) -> TextEncoder:
        """Returns BERT and mT5 as a pair, or the built-in word vectors in place of both."""
        source, options = self.source, self.source.text_options(config.text_len)
        if source.config.text_length not in (None, config.text_len_t5):
            raise ReeltrainError(
                f"model.text_length: {source.config.name} always reads {config.text_len} tokens of BERT and "
                f"{config.text_len_t5} of mT5. Remove the key."
            )
        named = source.component("text_encoder", RELEASED[4])
        if (named is None or named.config().get("model_type") == WORDS) and not source.config.text_encoder_2:
            return source.text_encoder(WORDS, replace(options, length=min(config.text_len, config.text_len_t5)))
        bert, t5 = (source.pair_member(role, RELEASED[4]) for role in ("text_encoder", "text_encoder_2"))
        second = source.open_second_text(FixedText, t5, replace(options, length=config.text_len_t5))
        return source.open_text(BertAndT5, bert, replace(options, length=config.text_len), second)

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return source.transformer_config().get("_class_name") == "HunyuanTransformer3DModel"

    def _objective(self) -> dict[str, Any]:
        scheduler = self.scheduler_config() or _V4_SCHEDULER | {"beta_end": 0.03}
        return objective_defaults(scheduler, self.source.config.name, is_v5=True)

    def build(self) -> nn.Module:
        return VideoHunyuan(self.config, has_clip=self.image_encoder is not None)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.blocks)

    def conditionings(self) -> Sequence[Conditioning]:
        return [ImageSizes()]

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        return super().initial_weight(name, shape, rng) * _V4_QUIET.get(name, 1.0)

    def keeps_fp32(self, name: str) -> bool:
        return name.startswith("time_extra_emb.") or ("norm" in name and ".linear." not in name)
