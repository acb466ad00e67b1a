"""LTX-Video 0.9, on diffusers' forward pass."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.core.encoder import Autoencoder, TextEncoder
from reeltrain.encoders.diffusers_vaes import LtxVae
from reeltrain.encoders.ltx_files import ORIGIN
from reeltrain.encoders.registry import TEXT_FILES
from reeltrain.families.lightricks import LightricksFamily
from reeltrain.families.source import has_settings
from reeltrain.model.attention import attention
from reeltrain.model.precision import rms_norm
from reeltrain.model.products import project_qkv
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Weights

# Lightricks' negative prompt, from the example of diffusers' LTXPipeline.
_NEGATIVE_PROMPT = "worst quality, inconsistent motion, blurry, jittery, distorted"
_RELEASE = re.compile(r"(?<!\d)0[._]?9(?:[._]?(\d))?(?!\d)")  # as in ltx-video-2b-v0.9.5
_NEW_VAE_FROM, _LAYERS_OF_13B = 5, 48


class LtxProcessor:
    """Replaces diffusers' processor, which passes the kernel a text mask, and under autocast keeps q and k in fp32."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        from diffusers.models.transformers.transformer_ltx import apply_rotary_emb

        is_cross = encoder_hidden_states is not None
        source = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        query, key, value = project_qkv(hidden_states, source, attn.to_q, attn.to_k, attn.to_v)
        parts = [rms_norm(attn.norm_q, query), rms_norm(attn.norm_k, key)]
        if image_rotary_emb is not None:
            parts = [apply_rotary_emb(part, image_rotary_emb) for part in parts]
        query, key, value = (part.unflatten(2, (attn.heads, -1)) for part in (*parts, value))
        bias = None if attention_mask is None else attention_mask[:, None]
        return attn.to_out[0](attention(query, key, value, kind="cross" if is_cross else "self", bias=bias))


class LtxVideo(LightricksFamily):
    name = "ltx-video"
    masks_text = True
    takes: ClassVar[Mapping[str, str]] = {"text": "LTX-Video"}
    network_class = "LTXVideoTransformer3DModel"
    pipeline_class = "LTXPipeline"
    released = "Lightricks/LTX-Video"
    text_length, text_width_key = 128, "caption_channels"
    text_sees_padding, has_audio = True, False
    other_parts = r"^(vae|text_encoders)\."
    original_names = Renames(
        ("proj_in", "patchify_proj"), ("time_embed", "adaln_single"), ("norm_q", "q_norm"), ("norm_k", "k_norm")
    )
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "data": {"frames": 121, "fps": 25, "max_pixels": 512 * 704},
        "objective": {"time_density": "logit_normal", "shift": 8.0},
        "sampling": {"steps": 50, "guidance": 3.0, "negative_prompt": _NEGATIVE_PROMPT},
    }

    def open_autoencoder(self) -> Autoencoder:
        """From 0.9.5 on, the latents are those of another VAE, and only a 2B file's name tells its release."""
        is_new = None
        if self.location and self.location.is_file:
            match = _RELEASE.search(self.location.path.stem)
            is_large = self.stored_config().get("num_layers") == _LAYERS_OF_13B
            is_new = is_large or (match and int(match[1] or 0) >= _NEW_VAE_FROM)
        default = "Lightricks/LTX-Video-0.9.5" if is_new else self.released
        own = self.location and self.location.path.name

        def suits(config: dict[str, Any]) -> bool:
            return config[ORIGIN].endswith(own) or is_new in (None, "downsample_type" in config)

        return self.source.autoencoder(default, LtxVae, suits)

    def open_text_encoder(self) -> TextEncoder:
        fits = has_settings(model_type="t5", d_model=self.stored_config().get("caption_channels"))
        location = self.source.component("text_encoder", self.released, TEXT_FILES, fits)
        options = replace(self.source.text_options(self.text_length), sees_padding=self.text_sees_padding)
        return self.source.text_encoder(
            self.released, options, self.released if location and location.is_file else None
        )

    def original_file(self, weights: Weights) -> tuple[Weights, dict[str, str]]:
        sizes = ("num_attention_heads", "attention_head_dim", "cross_attention_dim", "num_layers", "caption_channels")
        config = {"transformer": {key: self.network_config[key] for key in sizes}}
        return weights, {"config": json.dumps(config)} | self.distilled_header()

    def build(self) -> nn.Module:
        network: Any = super().build()
        network.set_attn_processor(LtxProcessor())
        return network

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        stride, (frames, height, width) = self.geometry.stride, noisy.shape[2:]
        seconds = stride.frames / batch.inputs["fps"].view(-1, 1, 1, 1, 1)
        tokens = network(
            noisy.flatten(2).mT,
            batch.inputs["text"],
            time * 1000,
            batch.inputs["text_mask"],
            frames,
            height,
            width,
            rope_interpolation_scale=(seconds, stride.height, stride.width),
        ).sample
        return tokens.mT.reshape(noisy.shape)
