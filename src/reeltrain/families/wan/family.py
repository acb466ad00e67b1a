"""Wan 2.1 and 2.2."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import TextEncoder
from reeltrain.core.files import write_json
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.encoders.pretrained import save_component
from reeltrain.families.distilled import DISTILLED, FOUR_STEPS
from reeltrain.families.scratch import QuickStartFamily
from reeltrain.families.source import ModelSource
from reeltrain.families.wan import experts
from reeltrain.families.wan.image_inputs import FramesInChannels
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
from reeltrain.model.weights.reading import Weights
from reeltrain.model.weights.writing import write_weights

_TEXT_LENGTH = 512
_CHANNELS = 16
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


# The Wan team's defaults, from the configs, generate.py and READMEs of Wan-Video/Wan2.1 and Wan2.2.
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
# Step-distilled checkpoints, by name. FastVideo and CausVid train on three noise levels, and the others on four.
_THREE_STEPS, _FOUR_STEPS = "fastwan|causvid", f"lightx2v|lightning|self.?forcing|turbo|{DISTILLED}|{FOUR_STEPS}"
# sample_neg_prompt in the Wan team's wan/configs/shared_config.py (Apache 2.0).
_NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，"  # noqa: RUF001
    "JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，"  # noqa: RUF001
    "手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"  # noqa: RUF001
)


class Wan(QuickStartFamily):
    name = "wan"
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
    splits_tokens = masks_text = True
    modulation_layer = "condition_embedder.time_proj"
    patch_layer = "patch_embedding"
    time_layer = "condition_embedder.time_embedder.linear_1"
    network_type: type[WanNetwork] = WanNetwork
    text_encoder: TextEncoder
    _starts_clean = False
    """Whether a first frame is given as a clean latent, as in TI2V, and not in extra channels."""

    def __init__(self, source: ModelSource, transformer: experts.Transformer | None = None) -> None:
        import diffusers

        super().__init__(source)
        self._transformer = transformer or experts.chosen_transformer(source)
        self._folder = experts.FOLDERS[self._transformer.expert]
        self.location = self._transformer.weights

        base = self._open_encoders()
        config = source.network_config(base, getattr(diffusers, self.network_class).__init__)
        self.network_config = {"_class_name": self.network_class, **config}
        self.output_channels = config["out_channels"] or config["in_channels"]
        self._image_to_video = config["in_channels"] == self._channels_with_image
        self._check_inputs()
        self.require_match("text_encoder", self.text_encoder.width, config["text_dim"])
        patch = Shape(*config["patch_size"])
        self.geometry = Geometry(self.autoencoder.channels, self.autoencoder.stride, patch, masks_padding=True)

        self._find_conditions(base)
        self.distilled = self.has_weights and not source.notes and bool(self._named(f"{_THREE_STEPS}|{_FOUR_STEPS}"))
        self._boundary = experts.boundary(source, image_to_video=self._image_to_video)
        if expert := self._transformer.expert:
            self.time_range = (self._boundary, 1.0) if expert == "high" else (0.0, self._boundary)

    def _open_encoders(self) -> Config:
        """Sets the encoders, and returns the config before `model.config`."""
        stored = _stored_architecture(self.source, self._transformer)
        self.autoencoder = find_autoencoder(self.source, min(_channels(stored).values()))
        self.text_encoder = find_text_encoder(
            self.source, RELEASED, stored.get("text_len", _TEXT_LENGTH), stored.get("text_dim", 0)
        )
        return self._fitted_to_encoders(stored) if self.source.config.from_scratch else stored

    def _fitted_to_encoders(self, stored: Config) -> Config:
        outputs = {"out_channels": self.autoencoder.channels, "text_dim": self.text_encoder.width}
        return stored | self._inputs_from_scratch(stored | _channels(stored)) | outputs

    @property
    def _channels_with_image(self) -> int:
        """The noisy latents, a mask channel for each frame of a latent frame, and the latents of the given frames."""
        return 2 * self.autoencoder.channels + self.autoencoder.stride[0]

    def _inputs_from_scratch(self, stored: Config) -> Config:
        takes_image = stored["in_channels"] > stored["out_channels"]
        return {"in_channels": self._channels_with_image if takes_image else self.autoencoder.channels}

    def _find_conditions(self, stored: Config) -> None:
        source, config, by_frame = self.source, self.network_config, self.geometry.patch.frames == 1
        if self._image_to_video:
            self.image_encoder = find_image_encoder(source, config["image_dim"]) if config["image_dim"] else None
            self.conditions = self.required_conditions = frozenset({"text", "first_frame"})
            self.pipeline_class = "WanImageToVideoPipeline"
        elif by_frame and (
            source.index.get("expand_timesteps")
            or self.autoencoder.channels == TI2V_CHANNELS
            or source.learns("first_frame")
        ):
            self.conditions |= {"first_frame"}
            self._starts_clean = True
        self.conditions |= {"references", "shots"} if by_frame else set()

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        if not (self._image_to_video and config.first_frame):
            return {}
        needs_last = bool(self.network_config["pos_embed_seq_len"])
        return {"first_frame": FramesInChannels(config.first_frame, self.autoencoder, self.image_encoder, needs_last)}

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
        settings = self._settings()
        sampling: dict[str, Any] = {"steps": settings.steps, "guidance": settings.guidance, "shift": settings.shift}
        if self.distilled:  # those of Wan 2.2's pairs take Euler steps
            sigmas = [1.0, 0.757, 0.522] if self._named(_THREE_STEPS) else [1.0, 0.9375, 0.8333, 0.625]
            sampling = {"sigmas": sigmas, "guidance": 1.0, "scheduler": "euler" if self.expert else "lcm"}
        return {
            "data": {"frames": settings.frames, "fps": settings.fps, "max_pixels": settings.pixels},
            "objective": {"shift": 5.0, "time_range": list(self.time_range)},
            "sampling": sampling | {"negative_prompt": _NEGATIVE_PROMPT},
        } | ({"conditioning": {"first_frame": {"last": 1.0}}} if self.network_config["pos_embed_seq_len"] else {})

    def _settings(self) -> Settings:
        return _RELEASES[self._release()]

    def _release(self) -> str:
        """Returns the released model that this one is, or descends from."""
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
        """Finds `pattern` in the name of the weights or the model."""
        for location in filter(None, (self.location, self.source.root)):
            parts = [part.lower() for part in Path(str(location)).parts if part != "transformer"]
            names = [part for part in parts if part.startswith("models--")] + parts[-1:]  # as in the hub's cache
            if found := re.findall(pattern, " ".join(names)):
                return found[-1]
        return ""

    def build(self) -> nn.Module:
        return self.network_type(self._stock(), self.text_encoder.length)

    def _stock(self) -> nn.Module:
        import diffusers

        config = {key: value for key, value in self.network_config.items() if key != REFERENCE_KEY}
        return getattr(diffusers, self.network_class).from_config(config)

    def blocks(self, network: Any) -> list[nn.Module]:
        return list(network.blocks)

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)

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
        return type(self)(self.source, other)

    def expert_keys(self, expert: str) -> dict[str, str]:
        return super().expert_keys(expert) | experts.files_of(self.source, expert)

    def scheduler_config(self) -> dict[str, Any]:
        return super().scheduler_config() or dict(_UNIPC)

    def save_network(self, pipeline: Path, weights: Weights, dtype: torch.dtype) -> dict[str, Any]:
        write_json(pipeline / self._folder / "config.json", self.network_config)
        write_weights(pipeline / self._folder, weights, dtype)
        return self._index_entries()

    def save_unchanged(self, pipeline: Path, dtype: torch.dtype) -> dict[str, Any]:
        assert self.location is not None, "an expert has weights"
        config = self.location.config()
        if config.get("_class_name") != self.network_class or "in_dim" in config:  # Fun's own class has the same name
            return self.save_network(pipeline, read_transformer(self.location), dtype)
        save_component(self.location, pipeline / self._folder, dtype)
        return self._index_entries()

    def _index_entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = {self._folder: ["diffusers", self.network_class]}
        entries |= {"boundary_ratio": self._boundary} if self._transformer.expert else {"transformer_2": [None, None]}
        if self._starts_clean:
            entries["expand_timesteps"] = True
        return entries


def _channels(stored: Config) -> Config:
    inputs = stored.get("in_channels", _CHANNELS)
    return {"in_channels": inputs, "out_channels": stored.get("out_channels") or inputs}


def _holds_wan(source: ModelSource) -> bool:
    if source.root and source.root.is_file:
        return is_wan(network_names(source.root.weights()).values())
    folders = ("transformer", "transformer_2", "high_noise_model", "low_noise_model")
    return any(is_wan_config(source.transformer_config(folder)) for folder in folders)


def _stored_architecture(source: ModelSource, transformer: experts.Transformer) -> Config:
    _, weights, stock = transformer
    # Weights that fit only in part do not decide the architecture.
    location = stock if source.config.partial else weights
    return read_architecture(location, stock, source.config.config) if location else {}
