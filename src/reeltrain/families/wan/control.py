"""Wan VACE and Fun control: Wan's files, encoders, experts and objective, with a control video."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.source import ModelSource
from reeltrain.families.wan import experts
from reeltrain.families.wan.control_inputs import FunControl, Vace
from reeltrain.families.wan.family import Settings, Wan
from reeltrain.families.wan.loading import (
    FUN,
    REFERENCE_KEY,
    TI2V_CHANNELS,
    VACE,
    VACE_CLASS_NAME,
    Config,
    find_image_encoder,
    unsupported_variant,
)
from reeltrain.families.wan.network import Context, WanBlock, WanNetwork
from reeltrain.model.layers import patchify
from reeltrain.parallel.sequence import TokenSplit


class SideBlock(WanBlock):
    def forward(self, streams: Any, context: Context) -> Any:
        """Returns a hint for the main branch, and the side branch's tokens. The first block also takes the clip's."""
        tokens = self.proj_in(streams[0]) + streams[1] if isinstance(streams, tuple) else streams
        tokens = super().forward(tokens, context)
        return self.proj_out(tokens), tokens


class VaceNetwork(WanNetwork):
    """Wan with VACE's side branch. Each side block runs just before its hint is needed, so only one is held."""

    def __init__(self, stock: Any, text_length: int | None) -> None:
        super().__init__(stock, text_length)
        self.vace_blocks = nn.ModuleList(SideBlock(block) for block in stock.vace_blocks)
        self.side_of = {layer: number for number, layer in enumerate(sorted(stock.config.vace_layers))}

    def running_order(self) -> list[nn.Module]:
        order = []
        for layer, block in enumerate(self.blocks):
            order += [self.vace_blocks[self.side_of[layer]], block] if layer in self.side_of else [block]
        return order

    def run_blocks(self, x: Tensor, context: Context, batch: Batch, split: TokenSplit) -> Tensor:
        entry, patches = self.vace_patch_embedding, split.scatter(patchify(batch.inputs["control_latents"], self.patch))
        streams = functional.linear(patches, entry.weight.flatten(1), entry.bias), x
        strength = batch.inputs["control_strength"].type_as(x)[:, None, None]
        for layer, block in enumerate(self.blocks):
            if layer in self.side_of:
                hint, streams = self.vace_blocks[self.side_of[layer]](streams, context)
                x = torch.addcmul(block(x, context), hint, strength).type_as(x)
            else:
                x = block(x, context)
        return x


class ReferenceNetwork(WanNetwork):
    """Wan with one more frame of tokens before the clip: the reference's latent, or zeros, through its own layer."""

    def __init__(self, stock: Any, text_length: int | None) -> None:
        super().__init__(stock, text_length)
        channels, width = stock.config.out_channels, self.patch_embedding.out_channels
        self.ref_conv = nn.Conv2d(channels, width, self.patch[1:], self.patch[1:])

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        def with_frame(clip: Tensor) -> Tensor:
            return functional.pad(clip, (0, 0, 0, 0, 1, 0))

        noisy, real, given = with_frame(noisy), batch.real, batch.given
        if (reference := batch.inputs.get("reference_latents")) is not None:
            noisy[:, :, :1, : reference.shape[3], : reference.shape[4]] = reference
        batch = replace(
            batch.with_inputs(condition_latents=with_frame(batch.inputs["condition_latents"])),
            real=None if real is None else torch.cat([real[:, :, :1], real], dim=2),
            given=None if given is None else with_frame(given),
        )
        return super().forward(noisy, timestep, batch)[:, :, 1:]

    def embed(self, patches: Tensor, frame_of_token: Tensor, positions: Callable[[], Tensor]) -> Tensor:
        weight = self.ref_conv.weight.flatten(1)
        reference = functional.linear(patches[..., : weight.shape[1]], weight, self.ref_conv.bias)
        return torch.where(frame_of_token[:, None] == 0, reference, super().embed(patches, frame_of_token, positions))


_LAYERS = ("attn1", "attn2", "ffn")
_TAKEN = ("control_video", "first_frame")
_COVERED: dict[str, Conditioning | None] = {"first_frame": None, "references": None}


class _Controlled(Wan):
    required_conditions = frozenset({"text", "control_video"})
    conditions = frozenset({"text", *_TAKEN})

    def __init__(self, source: ModelSource, transformer: experts.Transformer | None = None) -> None:
        super().__init__(source, transformer)
        if self.geometry.patch.frames > 1:
            raise ReeltrainError(f"model.config.patch_size: {self.name} takes patches of one frame. Start it with 1.")

    def other_expert(self) -> Wan | None:
        if self._transformer.expert is None:
            return None
        if (other := experts.local_other(self.source, self._transformer)) is None:
            raise ReeltrainError(experts.no_partner(self.location, "low" if self.expert == "high" else "high"))
        return type(self)(self.source, other)


class WanVace(_Controlled):
    name = "wan-vace"
    variant = VACE
    takes: ClassVar[Mapping[str, str]] = dict.fromkeys((*_TAKEN, "references", "mask"), "Wan VACE")
    presets: Mapping[str, Sequence[str]] = {
        "projections": [f"vace_blocks.*.{layer}" for layer in _LAYERS],
        "main_blocks": [f"blocks.*.{layer}" for layer in _LAYERS],
        "side_branch": ["vace_*"],
        "attention": ["attn1", "attn2"],
    }
    network_class = VACE_CLASS_NAME
    pipeline_class = "WanVACEPipeline"
    conditions = _Controlled.conditions | {"references"}
    reads = ("conditioning.control_video.strength",)
    network_type = VaceNetwork

    @property
    def _control_channels(self) -> int:
        return 2 * self.autoencoder.channels + self.autoencoder.stride.height * self.autoencoder.stride.width

    def _inputs_from_scratch(self, stored: Config) -> Config:
        return {"in_channels": self.autoencoder.channels, "vace_in_channels": self._control_channels}

    def _find_conditions(self, stored: Config) -> None:
        found, layers = self.network_config["vace_in_channels"], self.network_config["vace_layers"]
        if found != self._control_channels:
            raise unsupported_variant(self.source.config.name, f"vace_in_channels is {found}")
        if len(set(layers)) != len(layers):
            raise ReeltrainError(f"model.config.vace_layers: {layers} names a layer twice. Name each once.")

    def _settings(self) -> Settings:
        return Settings(50, 5.0, 16.0)  # from generate.py of Wan-Video/Wan2.1

    def defaults(self) -> dict[str, Any]:
        defaults = super().defaults()
        defaults["data"]["mask_outside"] = 1.0  # a mask is an input here, and what it keeps is scored too
        return defaults | {"conditioning": {"references": {"required": False, "dropout": 0.0}}}

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        return _COVERED | {"control_video": Vace(config, self.autoencoder, self.geometry)}

    def for_data(self, *, has_sound: bool, references: int) -> Self:
        """Adds a latent frame for each reference."""
        other = super().for_data(has_sound=has_sound, references=references)
        other.geometry = replace(self.geometry, extra_frames=references)
        return other

    def blocks(self, network: Any) -> list[nn.Module]:
        return network.running_order()

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        """A fresh side branch adds nothing, so that a text-to-video model begins as it was."""
        if name.startswith("vace_blocks.") and ".proj_out." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng)


class WanFunControl(_Controlled):
    name = "wan-fun-control"
    variant = FUN
    takes: ClassVar[Mapping[str, str]] = dict.fromkeys(_TAKEN, "Wan Fun control") | {"mask": "Wan 2.2 Fun control"}
    pipeline_class = None
    reads = ("conditioning.references.later_frame",)

    def _inputs_from_scratch(self, stored: Config) -> Config:
        has_mask = stored["in_channels"] > 3 * stored["out_channels"]
        return {"in_channels": 3 * self.autoencoder.channels + has_mask * self.autoencoder.stride.frames}

    def _check_inputs(self) -> None:
        self.require_match("vae", self.autoencoder.channels, self.output_channels)
        found = self.network_config["in_channels"]
        if found - 3 * self.output_channels not in (0, self.autoencoder.stride.frames):
            raise unsupported_variant(self.source.config.name, f"in_channels is {found}")

    def _find_conditions(self, stored: Config) -> None:
        config = self.network_config
        self._takes_mask, self._image_to_video = config["in_channels"] > 3 * self.output_channels, True
        self.image_encoder = find_image_encoder(self.source, config["image_dim"]) if config["image_dim"] else None
        if stored.get(REFERENCE_KEY):
            config[REFERENCE_KEY], self.network_type = True, ReferenceNetwork
            self.conditions |= {"references"}
            self.geometry = replace(self.geometry, extra_frames=1)

    def _settings(self) -> Settings:
        """The defaults in the examples of aigc-apps/VideoX-Fun."""
        size = super()._settings()[3:] if self.output_channels == TI2V_CHANNELS else ()
        return Settings(50, 6.0, 5.0, *size)

    def defaults(self) -> dict[str, Any]:
        defaults, dropped = super().defaults(), {"dropout": 0.1}
        conditioning: dict[str, Any] = {"control_video": dropped, "first_frame": dropped}
        if "references" in self.conditions:
            conditioning["references"] = {"views": 1, "required": False, "later_frame": 0.6}
        if self._takes_mask:
            defaults["data"]["mask_outside"] = 1.0
        return defaults | {"conditioning": conditioning}

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        clean_start = self._takes_mask and self.output_channels == TI2V_CHANNELS
        parts = config, self.autoencoder, self.geometry, self.image_encoder
        return _COVERED | {"control_video": FunControl(*parts, takes_mask=self._takes_mask, clean_start=clean_start)}

    def scheduler_config(self) -> dict[str, Any]:
        own = self.source.root and self.source.root.has("scheduler")
        return super().scheduler_config() if own else {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 5.0}
