"""LTX-2, 2.3 and 2.5, on diffusers' forward pass."""

import inspect
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.conditioning.config import ConditioningConfig, ControlVideoConfig
from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import AudioEncoder, Autoencoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.registry import BUILT_IN
from reeltrain.families.lightricks import SCHEDULE, LightricksFamily
from reeltrain.families.loras import frozen_loras
from reeltrain.families.ltx2 import files
from reeltrain.families.ltx2.attention import Ltx2Processor
from reeltrain.families.ltx2.block import Ltx2Block
from reeltrain.families.ltx2.conditions import CompressedStart, InContext, Perturbations
from reeltrain.families.ltx2.encoders import ConnectedGemma, MelVae, ltx2_convention
from reeltrain.families.ltx2.loras import connector_layers, control_header, control_scale
from reeltrain.families.ltx2.parts import Parts, for_gemma
from reeltrain.families.scratch import QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import FILE_PREFIX
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Shapes, Weights

logger = logging.getLogger(__name__)

_FULL = "transformer_full"  # LTX-2.5's `transformer` is the distilled model
_KEYFRAMES = "use_keyframes_abs_pos_embedding"
_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out")
_STG_BLOCK = 28
_SKIPPED = "without self_attention "


class Ltx2(LightricksFamily):
    name = "ltx-2"
    takes: ClassVar[Mapping[str, str]] = dict.fromkeys(("text", "first_frame", "control_video"), "LTX-2")
    presets: Mapping[str, Sequence[str]] = {
        "projections": [f"transformer_blocks.*.{layer}" for layer in _PROJECTIONS],
        "video": [f"attn{number}.{layer}" for number in (1, 2) for layer in _PROJECTIONS],
        "feed_forward": ["ff", "audio_ff"],
    }
    network_class = "LTX2VideoTransformer3DModel"
    pipeline_class = "LTX2Pipeline"
    text_length = 1024
    has_audio, latest_conventions = True, 2
    other_parts = r"^(vae|audio_vae|vocoder|text_embedding_projection)\.|_embeddings_connector\.|duration_head\."
    original_names = files.TRANSFORMER_NAMES
    conditions = frozenset({"text", "first_frame", "control_video"})
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "data": {"frames": 121, "fps": 24, "max_pixels": 512 * 768},
        "objective": {"time_density": "by_tokens", "independent_audio_time": True},
    }

    audio_encoder: AudioEncoder
    _added: Sequence[AppliedLora] = ()

    def __init__(self, source: ModelSource) -> None:
        self._parts, self._is_current = Parts(source), source.config.conventions > 1
        self.released, self._folder = self._parts.released, _transformer_folder(source)
        self.audio_encoder = MelVae(self._parts.audio_vae(), self._parts.vocoder)
        super().__init__(source)
        config, (channels, bins) = self.network_config, self.audio_encoder.frame_shape
        if source.config.from_scratch:
            config |= dict.fromkeys(("audio_in_channels", "audio_out_channels"), channels * bins)
            config |= {"caption_channels": self.text_encoder.width} if config["use_prompt_embeddings"] else {}
        self.require_match("audio_vae", channels * bins, config["audio_in_channels"])
        text = config["caption_channels" if config["use_prompt_embeddings"] else "cross_attention_dim"]
        self.require_match("text_encoder", self.text_encoder.width, text)
        if self.geometry.patch.volume > 1:
            raise ReeltrainError("model.config: LTX-2 has one latent cell in each token. Remove the patch size.")
        self._marks_first_frame = self._is_current and config.get(_KEYFRAMES, False)
        self.reads = (
            *("model.vocoder", "model.connectors", "sampling.modality_guidance"),
            *("conditioning.control_video.downscale", "conditioning.control_video.frame_step"),
            *("sampling.stg", "sampling.stg_blocks") * config["perturbed_attn"],
        )

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return super().recognises(source) or source.transformer_config(_FULL).get("_class_name") == cls.network_class

    def stored_config(self) -> dict[str, Any]:
        self.location = self.source.transformer(self._folder)
        config = self.source.transformer_config(self._folder) or super().stored_config()
        self._require_support(config)
        return config

    def _require_support(self, config: Mapping[str, Any]) -> None:
        """An older diffusers has the network's class, and would leave out what it does not know of the config."""
        known = {
            *inspect.signature(self._class.__init__).parameters,
            *inspect.signature(self._class.forward).parameters,
        }
        needed = ["use_prompt_embeddings", "use_cross_timestep"]
        needed += [_KEYFRAMES, "video_keyframes_mask"] * bool(config.get(_KEYFRAMES))
        if missing := [name for name in needed if name not in known]:
            raise ReeltrainError(
                f"The installed diffusers is too old for {self.source.config.name}: its {self.network_class} has no "
                f"{missing[0]}. Run: pip install --upgrade diffusers"
            )

    def config_of_file(self, shapes: Shapes, header: Mapping[str, Any]) -> dict[str, Any]:
        sizes = super().config_of_file(shapes, header) | self.stream_config(shapes, header, "audio_")
        return sizes | files.transformer_options(shapes, header) | {"vae_scale_factors": list(self.autoencoder.stride)}

    def is_distilled(self, location: Location) -> bool:
        is_beside_full = location.path.name == "transformer" and location.parent.has(_FULL)
        return is_beside_full or (location.path.name != _FULL and super().is_distilled(location))

    def scheduler_config(self) -> dict[str, Any]:
        """A pipeline with both transformers has the distilled one's scheduler."""
        own, root = super().scheduler_config(), self.source.root
        is_distilled_ones = root and root.has(_FULL) and not self.distilled
        return own | {key: SCHEDULE[key] for key in ("use_dynamic_shifting", "shift_terminal") if is_distilled_ones}

    def open_autoencoder(self) -> Autoencoder:
        return self._parts.autoencoder()

    def open_text_encoder(self) -> TextEncoder:
        connectors = self._parts.connectors() if self.source.config.text_encoder not in BUILT_IN else None
        self._parts.find_gemma(connectors)
        if not (gemma := self.language_model("gemma.*", "Gemma")):
            return super().open_text_encoder()
        held_in = [for_gemma(connectors, gemma), *self._parts.other_files(connectors)] if connectors else [gemma]
        options = self.source.text_options(self.text_length)
        encoder = self.source.open_text(ConnectedGemma, gemma, options, held_in, default=self.released)
        encoder.adds_bos = self._is_current and encoder.class_name.startswith("Gemma4")
        encoder.loras = self._connector_loras
        return encoder

    def defaults(self) -> dict[str, Any]:
        """Returns Lightricks' settings. Sampling is that of diffusers' pipeline, with Lightricks' negative prompt."""
        defaults = super().defaults()
        if self.source.is_asked_for("control_video"):
            defaults["lora"] = {"targets": ["video", "ff"]}
        if self.distilled or not self.has_weights:  # neither is trained for the perturbed passes of this guidance
            return defaults
        has_stg = "sampling.stg" in self.reads and self.network_config["num_layers"] > _STG_BLOCK
        guidance = {"guidance": 3.0, "audio_guidance": 7.0, "modality_guidance": 3.0, "stg": float(has_stg)}
        others = {"steps": 30, "guidance_rescale": 0.7, "negative_prompt": ltx2_convention("DEFAULT_NEGATIVE_PROMPT")}
        return defaults | {"sampling": guidance | others}

    def _connector_loras(self) -> list[AppliedLora]:
        return [*(frozen_loras(self) if self._is_current else ()), *self._added]

    def with_loras(self, loras: Sequence[AppliedLora]) -> Self:
        other = copy(self)
        other._added = loras
        if isinstance(text := self.text_encoder, ConnectedGemma) and any(
            connector_layers(LoraFile(a.file)) for a in loras
        ):
            other.text_encoder = text.with_loras(other._connector_loras)
        return other

    def encoder_layers(self, lora: LoraFile) -> Collection[str]:
        layers = connector_layers(lora) if isinstance(self.text_encoder, ConnectedGemma) else []
        if layers and lora.path not in [each.file for each in self._connector_loras()]:
            logger.warning(
                "%d layers of %s are skipped, since they adapt the text connectors, whose output is cached. "
                "They are applied with --lora, and with model.loras in a run of model.conventions=2.",
                *(len(layers), lora.path),
            )
        return layers

    def _control_scale(self, config: ControlVideoConfig) -> dict[str, int]:
        return control_scale(config, (LoraFile(lora.file) for lora in self._connector_loras()))

    def lora_header(self, conditioning: ConditioningConfig) -> dict[str, str]:
        return control_header(self._control_scale(conditioning.control_video or ControlVideoConfig()))

    def lora_defaults(self, lora: LoraFile) -> dict[str, Any]:
        if not self.source.is_asked_for("control_video"):
            return {}
        scale = control_scale(ControlVideoConfig(), [lora])
        return {"conditioning": {"control_video": {key: factor for key, factor in scale.items() if factor > 1}}}

    def original_file(self, weights: Weights) -> tuple[Weights, dict[str, str]]:
        """Lightricks' loaders and ComfyUI take the connectors, and the config, from the transformer's file."""
        weights, header, config = weights.renamed(FILE_PREFIX.__add__), self.distilled_header(), None
        if isinstance(text := self.text_encoder, ConnectedGemma):
            connectors = text.connectors
            weights = weights.overlaid(connectors.location.weights().renamed(files.connector_name_in_file))
            with torch.device("meta"):
                config = dict(connectors.build().config)  # type: ignore[arg-type]
            if text.class_name.startswith("Gemma4"):  # without this, the loader asks for Gemma 3
                header["gemma_source_checkpoint"] = json.dumps({"gemma_version": text.config.get("gemma_version")})
        return weights, header | {
            "config": json.dumps({"transformer": files.transformer_header(self.network_config, config)})
        }

    def conditionings(self) -> Sequence[Conditioning]:
        return [*super().conditionings(), Perturbations()]

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        own: dict[str, Conditioning] = {}
        if config.first_frame:
            is_new = getattr(self.text_encoder, "class_name", "").startswith("Gemma4")
            crf = ltx2_convention("LTX2_5_IMAGE_CRF" if is_new else "DEFAULT_IMAGE_CRF")
            own["first_frame"] = CompressedStart(config.first_frame, self.autoencoder, crf)
        if config.control_video:
            dropout, scale = config.control_video.dropout, self._control_scale(config.control_video)
            own["control_video"] = InContext(dropout, self.autoencoder, self.geometry, **scale)
        return own

    def audio_time(self, time: Tensor, heard: Tensor | None = None) -> Tensor:
        """Puts missing audio at pure noise, which carries no signal. Silence would teach the video to ignore audio."""
        return time if heard is None else torch.where(heard, time, 1.0)

    def build(self) -> nn.Module:
        network: Any = super().build()
        network.set_attn_processor(Ltx2Processor())
        network.transformer_blocks = nn.ModuleList(map(Ltx2Block, network.transformer_blocks))
        if self.network_config.get(_KEYFRAMES) and not self._marks_first_frame:
            network.get_parameter("keyframes_abs_pos_embedding").requires_grad_(False)
        return network

    def predict(self, network: Any, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        assert batch.audio, "the family has an audio encoder"
        inputs, sound, audio_timestep = batch.inputs, batch.audio.inputs["noisy"], 1000 * batch.audio.inputs["time"]
        tokens, coordinates, times = noisy.flatten(2).mT, self._coordinates(noisy, inputs["fps"]), 1000 * time[:, None]
        if batch.given is not None:
            times = times * ~batch.given.flatten(1)
        if (context := inputs.get("context_latents")) is not None:
            more = context.flatten(2).mT
            times = torch.cat([times.expand(tokens.shape[:2]), times.new_zeros(more.shape[:2])], dim=1)
            tokens = torch.cat([tokens, more], dim=1)
            coordinates = torch.cat([coordinates, self._context_coordinates(noisy, inputs)], dim=2)
        marks = {}
        if self._marks_first_frame:  # the clip's first latent frame holds one frame, as a keyframe does
            is_first = torch.arange(tokens.shape[1], device=tokens.device) < noisy[0, 0, 0].numel()
            marks["video_keyframes_mask"] = is_first.expand(len(tokens), -1)[..., None]
        text, mask = inputs["text"].float(), None if "audio_text" in inputs else inputs["text_mask"]
        video, audio = network(
            tokens,
            sound.transpose(1, 2).flatten(2),
            text,
            inputs.get("audio_text", text).float(),
            timestep=times,
            audio_timestep=audio_timestep,
            sigma=1000 * time,
            # LTX-2.0 gates what a stream takes from the other by its own time, and later versions by the other's.
            audio_sigma=audio_timestep if network.prompt_modulation else None,
            encoder_attention_mask=mask,
            audio_encoder_attention_mask=mask,
            video_coords=coordinates,
            audio_num_frames=sound.shape[2],
            use_cross_timestep=True,
            isolate_modalities="without cross_modal" in inputs,
            spatio_temporal_guidance_blocks=[int(key.removeprefix(_SKIPPED)) for key in inputs if _SKIPPED in key],
            return_dict=False,
            **marks,
        )
        audio = audio.unflatten(2, (sound.shape[1], -1, 1)).transpose(1, 2)
        return video[:, : noisy[0, 0].numel()].mT.reshape(noisy.shape), audio

    def _coordinates(self, latents: Tensor, fps: Tensor) -> Tensor:
        """Returns where each token starts and ends, in seconds and pixels: [B, 3, N, 2]."""
        grid = torch.meshgrid(*(torch.arange(size, device=fps.device) for size in latents.shape[2:]), indexing="ij")
        ends = (torch.stack([axis.flatten(), axis.flatten() + 1], dim=1).float() for axis in grid)
        frames, rows, columns = (each * side for each, side in zip(ends, self.geometry.stride, strict=True))
        seconds = (frames + 1 - self.geometry.stride.frames).clamp(min=0) / fps.view(-1, 1, 1)
        return torch.stack(torch.broadcast_tensors(seconds, rows, columns), dim=1)

    def _context_coordinates(self, latents: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Stretches a smaller or slower control video over the clip, so that their last tokens end together."""
        context, fps, step = inputs["context_latents"], inputs["fps"], inputs["context_step"]
        seconds, rows, columns = self._coordinates(context, fps / step).unbind(1)
        seconds = (seconds - ((step - 1) / fps).view(-1, 1, 1)).clamp(min=0)
        height, width = (latents.shape[axis] / context.shape[axis] for axis in (3, 4))
        return torch.stack([seconds, rows * height, columns * width], dim=1)

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith("time_embed.linear.bias") and not self.network_config["cross_attn_mod"]:
            return open_gates(shape)
        if name.endswith("_gate.linear.bias"):
            return torch.full(shape, 0.5)
        if name == "keyframes_abs_pos_embedding" and self._marks_first_frame:
            return torch.zeros(shape)
        if "proj_out." in name or ".linear." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * (QUIET_TIME if "timestep_embedder.linear_1" in name else 1)

    def is_audio_layer(self, name: str) -> bool:
        return "audio" in name or name.startswith("av_cross_attn")


def _transformer_folder(source: ModelSource) -> str:
    """Returns the pipeline's folder with the model to train."""
    full, usual = source.transformer(_FULL), source.transformer()
    has_full, has_usual = (bool(at and at.path.name == name) for at, name in ((full, _FULL), (usual, "transformer")))
    return _FULL if has_full and (source.config.conventions > 1 or not has_usual) else "transformer"
