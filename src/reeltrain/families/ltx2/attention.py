"""LTX-2's attention processor."""

from typing import Any

import torch
from torch import Tensor

from reeltrain.model.attention import attention
from reeltrain.model.precision import rms_norm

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
