"""LTX-Video 0.9, on diffusers' forward pass."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.families.stock import DiffusersFamily
from reeltrain.model.attention import attention
from reeltrain.model.precision import rms_norm
from reeltrain.model.weights.names import Renames

# Lightricks' negative prompt, from the example of diffusers' LTXPipeline.
_NEGATIVE_PROMPT = "worst quality, inconsistent motion, blurry, jittery, distorted"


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

        source = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        parts = [rms_norm(attn.norm_q, attn.to_q(hidden_states)), rms_norm(attn.norm_k, attn.to_k(source))]
        if image_rotary_emb is not None:
            parts = [apply_rotary_emb(part, image_rotary_emb) for part in parts]
        query, key, value = (part.unflatten(2, (attn.heads, -1)) for part in (*parts, attn.to_v(source)))
        bias = None if attention_mask is None else attention_mask[:, None]
        return attn.to_out[0](attention(query, key, value, bias=bias))


class LtxVideo(DiffusersFamily):
    name = "ltx-video"
    takes: ClassVar[Mapping[str, str]] = {"text": "LTX-Video"}
    network_class = "LTXVideoTransformer3DModel"
    pipeline_class = "LTXPipeline"
    released = "Lightricks/LTX-Video"
    text_length, text_width_key = 128, "caption_channels"
    text_sees_padding = linear_sigmas = True
    original_names = Renames(
        ("proj_in", "patchify_proj"), ("time_embed", "adaln_single"), ("norm_q", "q_norm"), ("norm_k", "k_norm")
    )
    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "data": {"frames": 121, "fps": 25, "max_pixels": 512 * 704},
        "objective": {"time_density": "logit_normal", "shift": 8.0},
        "sampling": {"steps": 50, "guidance": 3.0, "negative_prompt": _NEGATIVE_PROMPT},
    }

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
