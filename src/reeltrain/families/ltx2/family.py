"""LTX-2, 2.3 and 2.5, on diffusers' forward pass."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import AudioEncoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.ltx2.conditions import CompressedStart, InContext, Perturbations
from reeltrain.families.ltx2.encoders import ConnectedGemma, Ltx2Vae, MelVae, ltx2_conventions
from reeltrain.families.scratch import QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import DiffusersFamily, names_in_file
from reeltrain.model.attention import attention
from reeltrain.model.precision import rms_norm
from reeltrain.model.weights.location import locate
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Weights

_ORIGINAL_NAMES = Renames(
    ("proj_in", "patchify_proj"),
    ("audio_proj_in", "audio_patchify_proj"),
    ("time_embed", "adaln_single"),
    ("audio_time_embed", "audio_adaln_single"),
    ("prompt_adaln", "prompt_adaln_single"),
    ("audio_prompt_adaln", "audio_prompt_adaln_single"),
    ("av_cross_attn_video_scale_shift", "av_ca_video_scale_shift_adaln_single"),
    ("av_cross_attn_audio_scale_shift", "av_ca_audio_scale_shift_adaln_single"),
    ("av_cross_attn_video_a2v_gate", "av_ca_a2v_gate_adaln_single"),
    ("av_cross_attn_audio_v2a_gate", "av_ca_v2a_gate_adaln_single"),
    ("video_a2v_cross_attn_scale_shift_table", "scale_shift_table_a2v_ca_video"),
    ("audio_a2v_cross_attn_scale_shift_table", "scale_shift_table_a2v_ca_audio"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
)
_SIGNATURE = "av_ca_a2v_gate_adaln_single.linear.weight"
_LTX_2_3_SIGNATURE = "transformer_blocks.0.prompt_scale_shift_table"
# Lightricks' single files also hold these components.
_OTHER_PARTS = r"^(vae|audio_vae|vocoder|text_embedding_projection|duration_head)\.|_embeddings_connector\."
_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out")
_STG_BLOCK = 28
_SKIPPED = "without self_attention "


Rotary = tuple[Tensor, Tensor]


class Ltx2Processor:
    """An attention processor. diffusers' reads head sizes from the rotary tables, which slows dynamic compiling."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Rotary | None = None,
        key_rotary_emb: Rotary | None = None,
        perturbation_mask: Tensor | None = None,
        all_perturbed: Any = False,
    ) -> Tensor:
        """A layer that is perturbed for guidance skips attention, and passes its values through."""
        source, heads = (
            hidden_states if encoder_hidden_states is None else encoder_hidden_states,
            (attn.heads, attn.head_dim),
        )
        mixed = value = attn.to_v(source).unflatten(2, heads)
        if perturbation_mask is None:
            query = rms_norm(attn.norm_q, attn.to_q(hidden_states)).unflatten(2, heads)
            key = rms_norm(attn.norm_k, attn.to_k(source)).unflatten(2, heads)
            if query_rotary_emb is not None:
                query = _rotated(query, query_rotary_emb, attn)
                key = _rotated(key, key_rotary_emb or query_rotary_emb, attn)
            bias = None if attention_mask is None else attention_mask[:, None]
            mixed = attention(query, key, value, bias=bias).unflatten(2, heads)
        if attn.to_gate_logits is not None:
            mixed = mixed * (2 * attn.to_gate_logits(hidden_states).sigmoid())[..., None]
        return attn.to_out[0](mixed.flatten(2))


def _rotated(x: Tensor, tables: Rotary, attn: Any) -> Tensor:
    """Applies RoPE to [B, N, heads, head size]. A channel pairs with its neighbour, or with the head's other half."""
    half = attn.head_dim // 2
    if attn.rope_type == "split":
        (cos, sin), (real, imaginary) = (table.transpose(1, 2) for table in tables), x.float().split(half, dim=3)
        return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=3).type_as(x)
    cos, sin = (table.unflatten(2, (attn.heads, half, 2))[..., 0] for table in tables)
    real, imaginary = x.float().unflatten(3, (half, 2)).unbind(4)
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=4).flatten(3).type_as(x)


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
    linear_sigmas = True
    original_names = _ORIGINAL_NAMES
    conditions = frozenset({"text", "first_frame", "control_video"})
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
        self.reads = ("sampling.modality_guidance", *("sampling.stg", "sampling.stg_blocks") * config["perturbed_attn"])

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return super().recognises(source) or _SIGNATURE in names_in_file(source)

    def stored_config(self) -> dict[str, Any]:
        if config := super().stored_config():
            return config
        if _LTX_2_3_SIGNATURE in names_in_file(self.source):
            raise ReeltrainError(
                f"{self.location} is LTX-2.3 or later, whose encoders differ by version. Name that version in "
                "diffusers' layout as model.name, and this file as model.transformer."
            )
        return locate(self.released, "model.name").child("transformer").config()

    def open_text_encoder(self) -> TextEncoder:
        if not (gemma := self.language_model("gemma.*", "Gemma")):
            return super().open_text_encoder()
        connectors = self.source.component("connectors", self.released) or gemma
        return self.source.open_text(ConnectedGemma, gemma, self.source.text_options(self.text_length), connectors)

    def defaults(self) -> dict[str, Any]:
        """Returns defaults that sample as diffusers' pipeline does, with Lightricks' negative prompt."""
        if not self.has_weights:  # a new network is not trained for the perturbed passes of this guidance
            return super().defaults()
        has_stg = "sampling.stg" in self.reads and self.network_config["num_layers"] > _STG_BLOCK
        guidance = {"guidance": 3.0, "audio_guidance": 7.0, "modality_guidance": 3.0, "stg": float(has_stg)}
        others = {"steps": 30, "guidance_rescale": 0.7, "negative_prompt": ltx2_conventions().DEFAULT_NEGATIVE_PROMPT}
        return super().defaults() | {"sampling": guidance | others}

    def conditionings(self) -> Sequence[Conditioning]:
        return [*super().conditionings(), Perturbations()]

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        own: dict[str, Conditioning] = {}
        if config.first_frame:
            stock, is_new = ltx2_conventions(), getattr(self.text_encoder, "class_name", "").startswith("Gemma4")
            crf = stock.LTX2_5_IMAGE_CRF if is_new else stock.DEFAULT_IMAGE_CRF
            own["first_frame"] = CompressedStart(config.first_frame, self.autoencoder, crf)
        if config.control_video:
            own["control_video"] = InContext(config.control_video, self.autoencoder, self.geometry)
        return own

    def audio_time(self, time: Tensor, heard: Tensor | None = None) -> Tensor:
        """Puts missing audio at pure noise, which carries no signal. Silence would teach the video to ignore audio."""
        return time if heard is None else torch.where(heard, time, 1.0)

    def build(self) -> nn.Module:
        network: Any = super().build()
        network.set_attn_processor(Ltx2Processor())
        if self.network_config.get("use_keyframes_abs_pos_embedding"):
            network.get_parameter("keyframes_abs_pos_embedding").requires_grad_(False)  # no keyframes are given
        return network

    def predict(self, network: Any, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        assert batch.audio, "the family has an audio encoder"
        inputs, sound, audio_timestep = batch.inputs, batch.audio.inputs["noisy"], 1000 * batch.audio.inputs["time"]
        tokens, coordinates, times = noisy.flatten(2).mT, self._coordinates(noisy, inputs["fps"]), 1000 * time[:, None]
        if batch.given is not None:
            times = times * ~batch.given.flatten(1)
        if (context := inputs.get("context_latents")) is not None:
            times = torch.cat([times.expand(tokens.shape[:2]), times.new_zeros(tokens.shape[:2])], dim=1)
            tokens, coordinates = torch.cat([tokens, context.flatten(2).mT], dim=1), coordinates.repeat(1, 1, 2, 1)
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

    def pretrained_weights(self) -> Weights:
        return self.single_file_weights(_OTHER_PARTS)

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
