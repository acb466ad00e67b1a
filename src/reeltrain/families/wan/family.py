"""Wan 2.1 and 2.2, and the built-in sizes of the same network."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import FrameInput
from reeltrain.core.encoder import TextEncoder
from reeltrain.core.files import write_json
from reeltrain.core.geometry import UNIT, Geometry, Shape
from reeltrain.encoders.pretrained import component_files
from reeltrain.encoders.registry import DCT
from reeltrain.families.scratch import QuickStartFamily, Size, scratch_defaults
from reeltrain.families.source import ModelSource
from reeltrain.families.wan import experts
from reeltrain.families.wan.loading import (
    CLASS_NAME,
    REFERENCE_KEY,
    RELEASED,
    TI2V_CHANNELS,
    Config,
    find_autoencoder,
    find_image_encoder,
    find_text_encoder,
    is_wan,
    is_wan_config,
    network_names,
    read_architecture,
    read_transformer,
    to_original,
    unsupported_variant,
    variant_of,
)
from reeltrain.families.wan.network import WanNetwork
from reeltrain.model.weights.reading import Weights, refuse_gguf
from reeltrain.model.weights.writing import copy_files, write_weights

SIZES = {
    "tiny": Size(2, 4, 32, 1.5e-3, vae="pixels", text_encoder="words", text_length=64),
    "small": Size(12, 6, 64, 5e-4),
    "base": Size(12, 12, 64, 3e-4),
    "large": Size(24, 16, 64, 2e-4),
}
_TINY_ON_DCT = SIZES["tiny"]._replace(heads=6, lr=2e-3, vae=DCT)


def _size(source: ModelSource) -> Size | None:
    """`tiny` learns fastest on `dct`. Conditions on frames need pixels, and a network that is customised keeps them."""
    config = source.config
    needs_pixels = config.config or config.transformer or any(map(source.learns, _BY_FRAME))
    if source.size == "tiny" and (config.vae == DCT or not (config.vae or needs_pixels)):
        return _TINY_ON_DCT
    return SIZES.get(source.size or "")


def size_config(size: Size) -> dict[str, Any]:
    return size.config() | {"ffn_dim": 4 * size.width, "freq_dim": min(size.width // 4, 256)}


_TEXT_LENGTH = 512
_CHANNELS = 16
_BY_FRAME = ("first_frame", "references", "shots")
_UNIPC = {
    "_class_name": "UniPCMultistepScheduler",
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "flow_shift": 5.0,
}


class Settings(NamedTuple):
    steps: int
    guidance: float | list[float]
    shift: float | None
    pixels: int = 480 * 832
    frames: int = 81
    fps: int = 16


# The Wan team's, from the configs, generate.py and READMEs of Wan-Video/Wan2.1 and Wan2.2.
_RELEASES = {
    "T2V-1.3B": Settings(50, 6.0, 8.0),
    "T2V-14B": Settings(50, 5.0, 5.0),
    "I2V-14B-480P": Settings(40, 5.0, 3.0),
    "I2V-14B-720P": Settings(40, 5.0, 5.0, 720 * 1280),
    "FLF2V-14B-720P": Settings(50, 5.0, 16.0, 720 * 1280),
    "T2V-A14B": Settings(40, [4.0, 3.0], 12.0),
    "I2V-A14B": Settings(40, 3.5, 5.0),
    "TI2V-5B": Settings(50, 5.0, 5.0, 704 * 1280, 121, 24),
    # These keep their scheduler's shift.
    "another T2V": Settings(50, 5.0, None),
    "another I2V": Settings(40, 5.0, None),
}
# Theirs too: sample_neg_prompt in wan/configs/shared_config.py (Apache 2.0).
_NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"  # noqa: RUF001
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"  # noqa: RUF001
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"  # noqa: RUF001
)


class Wan(QuickStartFamily):
    name = "wan"
    sizes = tuple(SIZES)
    takes: ClassVar[Mapping[str, str]] = {
        "text": "Wan",
        "first_frame": "Wan's I2V, FLF2V and TI2V models, and a built-in size trained with conditioning.first_frame",
        "references": "released Wan models, and a built-in size trained with conditioning.references",
        "shots": "released Wan models, and a built-in size trained with conditioning.shots",
    }
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["blocks.*.attn1", "blocks.*.attn2", "blocks.*.ffn"],
        "attention": ["attn1", "attn2"],
    }
    variant: ClassVar[str | None] = None
    network_class: ClassVar[str] = CLASS_NAME
    pipeline_class: str | None = "WanPipeline"
    splits_tokens = True
    modulation_layer = "condition_embedder.time_proj"
    patch_layer = "patch_embedding"
    time_layer = "condition_embedder.time_embedder.linear_1"
    text_encoder: TextEncoder

    def __init__(self, source: ModelSource, transformer: experts.Transformer | None = None) -> None:
        import diffusers

        super().__init__(source)
        self._transformer = transformer or experts.chosen_transformer(source)
        self._folder = experts.FOLDERS[self._transformer.expert]
        self.location = self._transformer.weights
        refuse_gguf(str(self.location))

        size = _size(source)
        base = size_config(size) if size else _stored_architecture(source, self._transformer)
        inputs = base.get("in_channels", _CHANNELS)
        outputs = base.get("out_channels") or inputs
        self.autoencoder = (
            source.autoencoder(size.vae or RELEASED) if size else find_autoencoder(source, min(inputs, outputs))
        )
        self.text_encoder = (
            find_text_encoder(source, size.text_encoder, size.text_length)
            if size
            else find_text_encoder(source, RELEASED, base.get("text_len", _TEXT_LENGTH))
        )

        if size or source.config.from_scratch:
            base |= self._inputs_from_scratch(base | {"in_channels": inputs, "out_channels": outputs})
            base |= {"out_channels": self.autoencoder.channels, "text_dim": self.text_encoder.width}
        if size and self.autoencoder.stride == UNIT:
            base["patch_size"] = [1 if any(map(source.learns, _BY_FRAME)) else 2, 8, 8]
        elif size and self.autoencoder.pads:
            base["patch_size"] = list(UNIT)
        config = source.network_config(base, getattr(diffusers, self.network_class).__init__)
        self.network_config = {"_class_name": self.network_class, **config}
        self.output_channels = config["out_channels"] or config["in_channels"]
        self._image_to_video = config["in_channels"] == self._channels_with_image
        self._check_inputs()
        self.require_match("text_encoder", self.text_encoder.width, config["text_dim"])
        self.geometry = Geometry(
            self.autoencoder.channels,
            self.autoencoder.stride,
            Shape(*config["patch_size"]),
            any_length=self._has_no_pipeline,
            masks_padding=True,
            pads=self.autoencoder.pads,
        )

        self._find_conditions(base)
        self._boundary = experts.boundary(source, image_to_video=self._image_to_video)
        if expert := self._transformer.expert:
            self.time_range = (self._boundary, 1.0) if expert == "high" else (0.0, self._boundary)

    @property
    def _has_no_pipeline(self) -> bool:
        return self.autoencoder.stride == UNIT or self.autoencoder.pads

    @property
    def _channels_with_image(self) -> int:
        """The noisy latents, a mask channel for each frame of a latent frame, and the latents of the given frames."""
        return 2 * self.autoencoder.channels + self.autoencoder.stride[0]

    def _inputs_from_scratch(self, stored: Config) -> Config:
        takes_image = stored["in_channels"] > stored["out_channels"]
        return {"in_channels": self._channels_with_image if takes_image else self.autoencoder.channels}

    def _find_conditions(self, stored: Config) -> None:
        source, config = self.source, self.network_config
        by_frame = self.geometry.patch.frames == 1 and not self.autoencoder.pads
        if self._image_to_video:
            image_encoder = find_image_encoder(source, config["image_dim"]) if config["image_dim"] else None
            self.frame_input = FrameInput(True, image_encoder, bool(config["pos_embed_seq_len"]))
            self.required_conditions = frozenset({"text", "first_frame"})
            self.pipeline_class = "WanImageToVideoPipeline"
        elif by_frame and (
            source.index.get("expand_timesteps")
            or self.autoencoder.channels == TI2V_CHANNELS
            or source.learns("first_frame")
        ):
            self.frame_input = FrameInput(in_channels=False)
        self.conditions |= {"first_frame"} if self.frame_input else set()
        self.conditions |= {"references", "shots"} if by_frame else set()

    def _check_inputs(self) -> None:
        config, channels, model = self.network_config, self.autoencoder.channels, self.source.config.name
        if self._image_to_video:
            return
        if config["in_channels"] != channels:
            self.require_match("vae", channels, min(config["in_channels"], self.output_channels))
            usual = f"{channels}, or {self._channels_with_image} with an image"
            raise unsupported_variant(model, f"in_channels is {config['in_channels']} and not {usual}")
        if config["image_dim"]:
            raise unsupported_variant(model, "CLIP tokens without the image's latents")

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        if not _holds_wan(source):
            return False
        if source.notes.get("family") == Wan.name:  # with another VAE, its channels can look like a variant's
            return cls.variant is None
        return variant_of(_stored_architecture(source, experts.chosen_transformer(source))) == cls.variant

    def defaults(self) -> dict[str, Any]:
        if size := _size(self.source):
            return scratch_defaults(self, size.lr)
        made = self._settings()
        sampling = {"steps": made.steps, "guidance": made.guidance, "shift": made.shift}
        return {
            "data": {"frames": made.frames, "fps": made.fps, "max_pixels": made.pixels},
            "objective": {"shift": 5.0, "time_range": list(self.time_range)},
            "sampling": sampling | {"negative_prompt": _NEGATIVE_PROMPT},
        } | ({"conditioning": {"first_frame": {"last": 1.0}}} if self.network_config["pos_embed_seq_len"] else {})

    def _settings(self) -> Settings:
        return _RELEASES[self._release()]

    def _release(self) -> str:
        """Which released model this is, or descends from."""
        config = self.network_config
        if self.expert:
            return "I2V-A14B" if self._image_to_video else "T2V-A14B"
        if self.autoencoder.channels == TI2V_CHANNELS:
            return "TI2V-5B"
        if config["pos_embed_seq_len"]:
            return "FLF2V-14B-720P"
        if self._image_to_video:  # the two have one architecture
            return {"480p": "I2V-14B-480P", "720p": "I2V-14B-720P"}.get(self._named("480p|720p"), "another I2V")
        width = config["num_attention_heads"] * config["attention_head_dim"]
        size = {1536: "1.3b", 5120: "14b"}.get(width) or self._named(r"1\.3b|14b")
        return {"1.3b": "T2V-1.3B", "14b": "T2V-14B"}.get(size, "another T2V")

    def _named(self, pattern: str) -> str:
        """What the name of the weights, or else of the model, holds of `pattern`."""
        for location in filter(None, (self.location, self.source.root)):
            parts = [part.lower() for part in Path(str(location)).parts if part != "transformer"]
            names = [part for part in parts if part.startswith("models--")] + parts[-1:]  # as in the hub's cache
            if found := re.findall(pattern, " ".join(names)):
                return found[-1]
        return ""

    def build(self) -> nn.Module:
        detail = self.autoencoder.channels if self.autoencoder.pads else 0
        return WanNetwork(self._stock(), self.text_encoder.length, in_pixels=self._has_no_pipeline, detail=detail)

    def _stock(self) -> nn.Module:
        import diffusers

        config = {key: value for key, value in self.network_config.items() if key != REFERENCE_KEY}
        return getattr(diffusers, self.network_class).from_config(config)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.blocks)

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.startswith("detail.2."):
            return torch.zeros(shape)
        louder = self.autoencoder.pads and name == f"{self.patch_layer}.weight"  # its latents are no louder than noise
        return super().initial_weight(name, shape, rng) * (10 if louder else 1)

    def pretrained_weights(self) -> Weights:
        return read_transformer(self.location) if self.location and self.has_weights else Weights({}, {})

    def keeps_fp32(self, name: str) -> bool:
        return any(part in name for part in ("time_embedder", "time_proj", "scale_shift_table", ".norm2."))

    def original_name(self, name: str) -> str:
        return to_original(name)

    def other_expert(self) -> "Wan | None":
        if self._transformer.expert is None:
            return None
        other = experts.other_transformer(self.source, self._transformer, image_to_video=self._image_to_video)
        return Wan(self.source, other)

    def expert_keys(self, expert: str) -> dict[str, str]:
        return super().expert_keys(expert) | experts.files_of(self.source, expert)

    def scheduler_config(self) -> dict[str, Any]:
        return super().scheduler_config() or ({} if self.source.size else dict(_UNIPC))

    def save_network(self, pipeline: Path, weights: Weights, dtype: torch.dtype) -> dict[str, Any]:
        write_json(pipeline / self._folder / "config.json", self.network_config)
        write_weights(pipeline / self._folder, weights, dtype)
        return self._index_entries()

    def save_unchanged(self, pipeline: Path, dtype: torch.dtype) -> dict[str, Any]:
        assert self.location is not None, "an expert has weights"
        config = self.location.config()
        if config.get("_class_name") != self.network_class or "in_dim" in config:  # Fun's own class has the same name
            return self.save_network(pipeline, read_transformer(self.location), dtype)
        copy_files(component_files(self.location), pipeline / self._folder, self.location.variant)
        return self._index_entries()

    def _index_entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = {self._folder: ["diffusers", self.network_class]}
        entries |= {"boundary_ratio": self._boundary} if self._transformer.expert else {"transformer_2": [None, None]}
        if self.frame_input and not self.frame_input.in_channels:
            entries["expand_timesteps"] = True
        return entries


def _holds_wan(source: ModelSource) -> bool:
    refuse_gguf(source.config.name)
    if source.root and source.root.is_file:
        return is_wan(network_names(source.root.weights()).values())
    folders = ("transformer", "transformer_2", "high_noise_model", "low_noise_model")
    return any(is_wan_config(source.transformer_config(folder)) for folder in folders)


def _stored_architecture(source: ModelSource, transformer: experts.Transformer) -> Config:
    _, weights, stock = transformer
    refuse_gguf(str(weights))
    # Weights that fit only in part do not decide the architecture.
    location = stock if source.config.partial else weights
    return read_architecture(location, stock, source.config.config) if location else {}
