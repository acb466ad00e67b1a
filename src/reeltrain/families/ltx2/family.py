from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.conditioning import Conditioning, FrameInput
from reeltrain.core.encoder import AudioEncoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.ltx2.attention import Ltx2Processor
from reeltrain.families.ltx2.conditions import CompressedStart, InContext, Perturbations
from reeltrain.families.ltx2.encoders import ConnectedGemma, Ltx2Vae, MelVae
from reeltrain.families.scratch import QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import FILE_PREFIX, DiffusersFamily, names_in_file
from reeltrain.model.compat import ltx2_conventions
from reeltrain.model.weights.location import locate
from reeltrain.model.weights.reading import Weights, dequantised, read_weights

# From diffusers' names to the original's, which ComfyUI reads.
_NAMES = {
    "proj_in": "patchify_proj",
    "audio_proj_in": "audio_patchify_proj",
    "time_embed": "adaln_single",
    "audio_time_embed": "audio_adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "audio_prompt_adaln": "audio_prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
    "video_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_video",
    "audio_a2v_cross_attn_scale_shift_table": "scale_shift_table_a2v_ca_audio",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}
_TELLING = "av_ca_a2v_gate_adaln_single.linear.weight"
_OF_LATER_VERSIONS = "transformer_blocks.0.prompt_scale_shift_table"
_OTHER_PARTS = ("vae.", "audio_vae.", "vocoder.", "text_embedding_projection.", "duration_head.")
_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out")
_STG_BLOCK = 28
_SKIPPED = "without self_attention "


class Ltx2(DiffusersFamily):
    name = "ltx-2"
    takes: ClassVar[Mapping[str, str]] = dict.fromkeys(("text", "first_frame", "control_video"), "LTX-2")
    presets: Mapping[str, Sequence[str]] = {
        "projections": [f"transformer_blocks.*.{layer}" for layer in _PROJECTIONS],
        "video": [f"attn{number}.{layer}" for number in (1, 2) for layer in _PROJECTIONS],
        "feed_forward": ["ff", "audio_ff"],
    }
    network_class = "LTX2VideoTransformer3DModel"
    pipeline_class = "LTX2Pipeline"
    released = "Lightricks/LTX-2"
    vae_class = Ltx2Vae
    text_length = 1024
    conditions = frozenset({"text", "first_frame", "control_video"})
    frame_input = FrameInput(in_channels=False)
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "data": {"frames": 121, "fps": 24, "max_pixels": 512 * 768},
        "objective": {"time_density": "by_tokens"},
    }

    audio_encoder: AudioEncoder

    def __init__(self, source: ModelSource) -> None:
        self.audio_encoder = MelVae(source.component("audio_vae", self.released))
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
        self.perturbs = frozenset({"cross_modal", *["self_attention"] * config["perturbed_attn"]})

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return super().recognises(source) or _TELLING in names_in_file(source)

    def stored_config(self) -> dict[str, Any]:
        if config := super().stored_config():
            return config
        if _OF_LATER_VERSIONS in names_in_file(self.source):
            raise ReeltrainError(
                f"{self.location} is LTX-2.3 or later, whose encoders differ by version. Name that version in "
                "diffusers' layout as model.name, and this file as model.transformer."
            )
        return locate(self.released, "model.name").child("transformer").config()

    def open_text_encoder(self) -> TextEncoder:
        source = self.source
        gemma = source.component("text_encoder", self.released)
        if not (gemma and gemma.config().get("model_type", "").startswith("gemma")):
            if source.config.from_scratch:
                return super().open_text_encoder()
            raise ReeltrainError(
                f"model.text_encoder: {gemma or 'words'} is not a folder with Gemma. Name the text_encoder folder of "
                f"a model in diffusers' layout, such as {self.released}."
            )
        connectors = source.component("connectors", self.released) or gemma
        return ConnectedGemma(
            gemma, source.tokenizer(gemma) or gemma, connectors, source.text_options(self.text_length)
        )

    def defaults(self) -> dict[str, Any]:
        """Sampling as in diffusers' pipeline, with Lightricks' negative prompt."""
        if not self.has_weights:  # it has not learned the passes that these kinds of guidance make
            return super().defaults()
        has_stg = "self_attention" in self.perturbs and self.network_config["num_layers"] > _STG_BLOCK
        guidance = {"guidance": 3.0, "audio_guidance": 7.0, "modality_guidance": 3.0, "stg": float(has_stg)}
        others = {"steps": 30, "guidance_rescale": 0.7, "negative_prompt": ltx2_conventions().DEFAULT_NEGATIVE_PROMPT}
        return super().defaults() | {"sampling": guidance | others}

    def schedule_options(self, scheduler_config: Mapping[str, Any], steps: int, tokens: int) -> dict[str, Any]:
        return super().schedule_options(scheduler_config, steps, tokens) | {"sigmas": np.linspace(1, 1 / steps, steps)}

    def conditionings(self) -> Sequence[Conditioning]:
        return [*super().conditionings(), Perturbations()]

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        own: dict[str, Conditioning] = {}
        if config.first_frame:
            stock, is_new = ltx2_conventions(), getattr(self.text_encoder, "class_name", "").startswith("Gemma4")
            crf = stock.LTX2_5_IMAGE_CRF if is_new else stock.DEFAULT_IMAGE_CRF
            own["first_frame"] = CompressedStart(config.first_frame, self.autoencoder, crf)
        if config.control_video:
            own["control_video"] = InContext(config.control_video, self.autoencoder)
        return own

    def audio_time(self, time: Tensor, heard: Tensor | None = None) -> Tensor:
        """Missing sound is pure noise, which tells the picture nothing. Silence would teach it to ignore the sound."""
        return time if heard is None else torch.where(heard, time, 1.0)

    def build(self) -> nn.Module:
        network: Any = super().build()
        network.set_attn_processor(Ltx2Processor())
        if self.network_config.get("use_keyframes_abs_pos_embedding"):
            network.get_parameter("keyframes_abs_pos_embedding").requires_grad_(False)  # no keyframes are given
        return network

    def predict(self, network: Any, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        assert batch.audio, "the family has an audio encoder"
        inputs, sound, of_sound = batch.inputs, batch.audio.inputs["noisy"], 1000 * batch.audio.inputs["time"]
        tokens, places, times = noisy.flatten(2).mT, self._places(noisy, inputs["fps"]), 1000 * time[:, None]
        if batch.given is not None:
            times = times * ~batch.given.flatten(1)
        if (context := inputs.get("context_latents")) is not None:
            times = torch.cat([times.expand(tokens.shape[:2]), times.new_zeros(tokens.shape[:2])], dim=1)
            tokens, places = torch.cat([tokens, context.flatten(2).mT], dim=1), places.repeat(1, 1, 2, 1)
        text, mask = inputs["text"].float(), None if "audio_text" in inputs else inputs["text_mask"]
        video, audio = network(
            tokens,
            sound.transpose(1, 2).flatten(2),
            text,
            inputs.get("audio_text", text).float(),
            timestep=times,
            audio_timestep=of_sound,
            sigma=1000 * time,
            # LTX-2.0 gates what a stream takes from the other by its own time, and later versions by the other's.
            audio_sigma=of_sound if network.prompt_modulation else None,
            encoder_attention_mask=mask,
            audio_encoder_attention_mask=mask,
            video_coords=places,
            audio_num_frames=sound.shape[2],
            use_cross_timestep=True,
            isolate_modalities="without cross_modal" in inputs,
            spatio_temporal_guidance_blocks=[int(key.removeprefix(_SKIPPED)) for key in inputs if _SKIPPED in key],
            return_dict=False,
        )
        audio = audio.unflatten(2, (sound.shape[1], -1, 1)).transpose(1, 2)
        return video[:, : noisy[0, 0].numel()].mT.reshape(noisy.shape), audio

    def _places(self, latents: Tensor, fps: Tensor) -> Tensor:
        """Where each token starts and ends, in seconds and pixels: [B, 3, N, 2]."""
        grid = torch.meshgrid(*(torch.arange(size, device=fps.device) for size in latents.shape[2:]), indexing="ij")
        ends = (torch.stack([axis.flatten(), axis.flatten() + 1], dim=1).float() for axis in grid)
        frames, rows, columns = (each * side for each, side in zip(ends, self.geometry.stride, strict=True))
        seconds = (frames + 1 - self.geometry.stride.frames).clamp(min=0) / fps.view(-1, 1, 1)
        return torch.stack(torch.broadcast_tensors(seconds, rows, columns), dim=1)

    def pretrained_weights(self) -> Weights:
        """Lightricks' single files also hold the VAEs, the vocoder and the connectors."""

        def ours(name: str) -> str | None:
            is_other = name.startswith(_OTHER_PARTS) or "_embeddings_connector." in name
            return None if is_other else name.removeprefix(FILE_PREFIX)

        return self._with_own_names(dequantised(read_weights(self.weight_files()).renamed(ours), str(self.location)))

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith("time_embed.linear.bias") and not self.network_config["cross_attn_mod"]:
            return open_gates(shape)
        if name.endswith("_gate.linear.bias"):
            return torch.full(shape, 0.5)
        if "proj_out." in name or ".linear." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * (QUIET_TIME if "timestep_embedder.linear_1" in name else 1)

    def is_audio_layer(self, name: str) -> bool:
        return "audio" in name or name.startswith("av_cross_attn")

    def original_name(self, name: str) -> str:
        return ".".join(_NAMES.get(part, part) for part in name.split("."))
