"""LTX-2's attention processor."""

from typing import Any

import torch
from torch import Tensor

from reeltrain.model.attention import attention
from reeltrain.model.precision import rms_norm
from reeltrain.model.products import project_qkv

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
        source = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        if perturbation_mask is not None:
            return gated_output(attn, hidden_states, attn.to_v(source))
        parts = projected(attn, hidden_states, source, query_rotary_emb, key_rotary_emb or query_rotary_emb)
        bias = None if attention_mask is None else attention_mask[:, None]
        mixed = attention(*parts, kind="self" if encoder_hidden_states is None else "cross", bias=bias)
        return gated_output(attn, hidden_states, mixed)


def projected(
    attn: Any, x: Tensor, source: Tensor, of_queries: Rotary | None, of_keys: Rotary | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the query from `x`, and the key and value from `source`, each [B, N, heads, head size]."""
    heads = (attn.heads, attn.head_dim)
    query, key, value = project_qkv(x, source, attn.to_q, attn.to_k, attn.to_v)
    query, key = rms_norm(attn.norm_q, query).unflatten(2, heads), rms_norm(attn.norm_k, key).unflatten(2, heads)
    if of_queries is not None and of_keys is not None:
        query, key = _rotated(query, of_queries, attn), _rotated(key, of_keys, attn)
    return query, key, value.unflatten(2, heads)


def gated_output(attn: Any, x: Tensor, mixed: Tensor) -> Tensor:
    """Applies the output layer to `mixed`. Later versions first gate each head by `x`, which made the query."""
    if attn.to_gate_logits is not None:
        gates = 2 * attn.to_gate_logits(x).sigmoid()
        mixed = (mixed.unflatten(2, (attn.heads, attn.head_dim)) * gates[..., None]).flatten(2)
    return attn.to_out[0](mixed)


def _rotated(x: Tensor, tables: Rotary, attn: Any) -> Tensor:
    """Applies RoPE to [B, N, heads, head size]. A channel pairs with its neighbour, or with the head's other half."""
    half = attn.head_dim // 2
    if attn.rope_type == "split":
        (cos, sin), (real, imaginary) = (table.transpose(1, 2) for table in tables), x.float().split(half, dim=3)
        return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=3).type_as(x)
    cos, sin = (table.unflatten(2, (attn.heads, half, 2))[..., 0] for table in tables)
    real, imaginary = x.float().unflatten(3, (half, 2)).unbind(4)
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=4).flatten(3).type_as(x)
