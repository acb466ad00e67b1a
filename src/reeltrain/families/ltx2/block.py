"""LTX-2's block in slices. Whole, it runs diffusers' forward pass.

The sound is short, and runs whole before and after the picture. It also attends to all of the picture's tokens, so each
slice gives its own share of that attention, and the shares are weighted by their log-sum-exp.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from reeltrain.families.ltx2.attention import Rotary, gated_output, projected
from reeltrain.model.attention import attention
from reeltrain.model.layers import OverStockLayers
from reeltrain.model.precision import autocast
from reeltrain.model.slicing import SlicedBlock, Slicing, even_spans, joined_heads

_TIMES, _TABLES = ("time", "cross_time", "gate_time"), ("rotary", "cross_rotary")


class Stream(NamedTuple):
    """What the picture or the sound has besides its tokens. Each time is [B, 1 or N, layers x D]."""

    time: Tensor
    cross_time: Tensor
    gate_time: Tensor
    rotary: Rotary
    cross_rotary: Rotary
    text: Tensor
    text_time: Tensor | None
    text_bias: Tensor | None

    def of(self, tokens: slice) -> "Stream":
        times = {name: time[:, tokens] for name in _TIMES if (time := getattr(self, name)).shape[1] > 1}
        tables: Any = {name: tuple(part[..., tokens, :] for part in getattr(self, name)) for name in _TABLES}
        return self._replace(**times, **tables)


class Context(NamedTuple):
    picture: Stream
    sound: Stream
    heard: Tensor | None
    """The sound's tokens, normalised for the attention between the streams. None if guidance keeps the two apart."""
    perturbation: Tensor | None
    """Given if guidance makes this block skip self-attention."""


class Ltx2Block(OverStockLayers, SlicedBlock):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        vars(self).update({name: value for name, value in vars(stock).items() if not name.startswith("_")})
        self.get_mod_params, self._stock_forward = stock.get_mod_params, type(stock).forward

    def forward(self, **inputs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self._stock_forward(self, **inputs)

    def in_slices(self, slicing: Slicing, hidden_states: Tensor, **inputs: Any) -> Any:  # type: ignore[override]
        picture, sound = (Stream(*(inputs[name] for name in names.split())) for names in (_PICTURE, _SOUND))
        context = Context(picture, sound, None, inputs["perturbation_mask"] if self.perturbed_attn else None)
        audio = slicing.stage(self._sound_alone, inputs["audio_hidden_states"], (sound, context.perturbation))
        if inputs["use_a2v_cross_attention"]:
            context = context._replace(heard=self.video_to_audio_norm(audio))
        video, *shares = slicing.run(self, hidden_states, context)
        return video, slicing.stage(self._sound_with_picture, (audio, *shares), sound)

    def cut(self, context: Context, tokens: int, count: int) -> list[tuple[int, Context]]:
        spans = even_spans(tokens, count)
        return [(span.stop - span.start, context._replace(picture=context.picture.of(span))) for span in spans]

    def before_attention(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale = _modulation(self.scale_shift_table, context.picture.time)[:2]
        x, rotary = self.norm1(x) * (1 + scale) + shift, context.picture.rotary
        return projected(self.attn1, x, x, rotary, rotary)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        return attention(query, key, value) if context.perturbation is None else value.flatten(2)

    def after_attention(self, tokens: tuple[Tensor, ...], context: Context) -> Any:
        """Returns the tokens, and this slice's share of the sound's attention to the picture, with its log-sum-exp."""
        x, picture = tokens[0], context.picture
        shift, scale, gate, ff_shift, ff_scale, ff_gate, *for_text = _modulation(self.scale_shift_table, picture.time)
        x = x + gate * gated_output(self.attn1, self.norm1(x) * (1 + scale) + shift, joined_heads(tokens[1:]))
        x = x + self._from_text("", self.norm2(x), picture, for_text)
        shares: tuple[Tensor, ...] = ()
        if context.heard is not None:
            table, tables = self.video_a2v_cross_attn_scale_shift_table, picture.cross_rotary
            seen = _for_both_ways(self.audio_to_video_norm(x), table, picture)
            heard = _for_both_ways(context.heard, self.audio_a2v_cross_attn_scale_shift_table, context.sound)
            update = self.audio_to_video_attn(
                seen[0], heard[0], query_rotary_emb=tables, key_rotary_emb=context.sound.cross_rotary
            )
            x = x + _modulation(table[4:], picture.gate_time)[0] * update
            shares = _share(*projected(self.video_to_audio_attn, heard[1], seen[1], context.sound.cross_rotary, tables))
        return x + ff_gate * self.ff(self.norm3(x) * (1 + ff_scale) + ff_shift), *shares

    def _sound_alone(self, x: Tensor, context: tuple[Stream, Tensor | None]) -> Tensor:
        sound, perturbation = context
        shift, scale, gate, _, _, _, *for_text = _modulation(self.audio_scale_shift_table, sound.time)
        normed = self.audio_norm1(x) * (1 + scale) + shift
        x = x + gate * self.audio_attn1(normed, query_rotary_emb=sound.rotary, perturbation_mask=perturbation)
        return x + self._from_text("audio_", self.audio_norm2(x), sound, for_text)

    def _sound_with_picture(self, tokens: tuple[Tensor, ...], sound: Stream) -> Tensor:
        x, *shares = tokens
        if shares:
            table, (parts, sums) = self.audio_a2v_cross_attn_scale_shift_table, shares
            mixed = (sums.softmax(1)[..., None] * parts).sum(1).flatten(2)
            queries = _for_both_ways(self.video_to_audio_norm(x), table, sound)[1]
            x = x + _modulation(table[4:], sound.gate_time)[0] * gated_output(self.video_to_audio_attn, queries, mixed)
        shift, scale, gate = _modulation(self.audio_scale_shift_table, sound.time)[3:6]
        return x + gate * self.audio_ff(self.audio_norm3(x) * (1 + scale) + shift)

    def _from_text(self, prefix: str, x: Tensor, stream: Stream, modulation: list[Tensor]) -> Tensor:
        """Cross-attention to the text, which later versions modulate on both sides."""
        layer, text = getattr(self, f"{prefix}attn2"), stream.text
        if self.cross_attn_adaln:
            table, time = getattr(self, f"{prefix}prompt_scale_shift_table"), stream.text_time
            shift, scale = table.type_as(x).unbind() if time is None else _modulation(table, time)
            text = text * (1 + scale) + shift
        if not modulation:
            return layer(x, text, stream.text_bias)
        shift, scale, gate = modulation
        return gate * layer(x * (1 + scale) + shift, text, stream.text_bias)


# The stock block's arguments that make each `Stream`.
_PICTURE = (
    "temb temb_ca_scale_shift temb_ca_gate video_rotary_emb ca_video_rotary_emb "
    "encoder_hidden_states temb_prompt encoder_attention_mask"
)
_SOUND = (
    "temb_audio temb_ca_audio_scale_shift temb_ca_audio_gate audio_rotary_emb ca_audio_rotary_emb "
    "audio_encoder_hidden_states temb_prompt_audio audio_encoder_attention_mask"
)


def _modulation(table: Tensor, time: Tensor) -> tuple[Tensor, ...]:
    return (table + time.unflatten(2, (len(table), -1))).unbind(2)


def _for_both_ways(normed: Tensor, table: Tensor, stream: Stream) -> tuple[Tensor, Tensor]:
    """Modulates a stream for the picture's attention to the sound, and for the sound's to the picture."""
    first_scale, first_shift, second_scale, second_shift = _modulation(table[:4], stream.cross_time)
    return normed * (1 + first_scale) + first_shift, normed * (1 + second_scale) + second_shift


def _share(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns attention over some keys [B, 1, queries, heads, head size], and its log-sum-exp."""
    with autocast(query.device, torch.float32):
        logits = torch.einsum("bqhd,bkhd->bqhk", query.float() * query.shape[3] ** -0.5, key.float())
        sums = logits.logsumexp(3)
        mixed = torch.einsum("bqhk,bkhd->bqhd", (logits - sums[..., None]).exp(), value.float())
    return mixed[:, None], sums[:, None]
