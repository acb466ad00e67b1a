"""HunyuanVideo 1.5's forward pass over diffusers' layers, with the same output.

diffusers' own builds a dense attention mask in every block, which rules out FlashAttention, and decides from the
values of the whole batch whether there is an image.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.model.attention import attention, key_bias
from reeltrain.model.layers import (
    JointBlock,
    JointContext,
    OverStockLayers,
    add_gated,
    depending_on,
    modulated,
    patchify,
    unpatchify,
)
from reeltrain.model.precision import autocast, rms_norm
from reeltrain.model.products import project
from reeltrain.model.rotary import Rotary, RotaryCache, grid_positions, rotary_tables, rotate
from reeltrain.model.slicing import SlicedBlock, Slicing, even_spans, joined_heads
from reeltrain.parallel.sequence import TokenSplit


class _Slice(NamedTuple):
    """The context of a slice. The text follows the video as the last slice, which has no positions."""

    time: Tensor
    rotary: Rotary | None
    bias: Tensor | None = None


class HunyuanBlock(JointBlock, SlicedBlock):
    """The text stream also carries the glyphs and the image."""

    attention_name, text_ff_name = "attn", "ff_context"

    def __init__(self, stock: Any, *, is_last: bool) -> None:
        for name in ("norm_q", "norm_k", "norm_added_q", "norm_added_k"):  # torch's RMSNorm has a fused kernel
            own = stock.attn.get_submodule(name)
            stock.attn.set_submodule(name, nn.RMSNorm(own.dim, own.eps))
        super().__init__(stock, is_last=is_last)

    def forward(self, streams: tuple[Tensor, Tensor], context: JointContext) -> tuple[Tensor, Tensor]:
        (video, text), norms = streams, (self.norm1, self.norm1_context)
        for_video, for_text = (_modulation(norm, context.time) for norm in norms)
        normed = modulated(norms[0].norm, video, *for_video[:2]), modulated(norms[1].norm, text, *for_text[:2])
        video_update, text_update = self.attend_jointly(*normed, context, rms_norm)
        video = _after_attention(video, video_update, self.norm2, self.ff, for_video)
        if text_update is not None:
            text = _after_attention(text, text_update, self.norm2_context, self.ff_context, for_text)
        return depending_on(video, self.unused_weights()), text

    def in_slices(self, slicing: Slicing, streams: tuple[Tensor, Tensor], context: JointContext) -> Any:
        joined = slicing.run(self, torch.cat(streams, dim=1), _Slice(context.time, context.rotary, context.bias))
        video, text = joined.split([stream.shape[1] for stream in streams], dim=1)
        return depending_on(video, self.unused_weights()), text

    def cut(self, context: _Slice, tokens: int, count: int) -> list[tuple[int, _Slice]]:
        assert context.rotary, "the whole sequence has positions"
        video = context.rotary.cos.shape[1]
        slices = [(span.stop - span.start, context.rotary.of(span)) for span in even_spans(video, count)]
        return [(length, _Slice(context.time, rotary)) for length, rotary in [*slices, (tokens - video, None)]]

    def before_attention(self, x: Tensor, context: _Slice) -> tuple[Tensor, Tensor, Tensor]:
        layer, norm = self.attn, self.norm1_context if context.rotary is None else self.norm1
        x, heads = modulated(norm.norm, x, *_modulation(norm, context.time)[:2]), (layer.heads, -1)
        if context.rotary is None:
            key = rms_norm(layer.norm_added_k, layer.add_k_proj(x).unflatten(2, heads))
            query = key if self.is_last else rms_norm(layer.norm_added_q, layer.add_q_proj(x).unflatten(2, heads))
            return query, key, layer.add_v_proj(x).unflatten(2, heads)
        parts = project(x, layer.to_q, layer.to_k, layer.to_v)
        query = rotate(rms_norm(layer.norm_q, next(parts).unflatten(2, heads)), context.rotary)
        key = rotate(rms_norm(layer.norm_k, next(parts).unflatten(2, heads)), context.rotary)
        return query, key, next(parts).unflatten(2, heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: _Slice) -> Tensor:
        return attention(query, key, value, bias=context.bias)

    def after_attention(self, tokens: tuple[Tensor, ...], context: _Slice) -> Tensor:
        x, mixed, time = tokens[0], joined_heads(tokens[1:]), context.time
        if context.rotary is not None:
            return _after_attention(x, self.attn.to_out[0](mixed), self.norm2, self.ff, _modulation(self.norm1, time))
        if self.is_last:
            return x.clone()
        layers = self.norm2_context, self.ff_context
        return _after_attention(x, self.attn.to_add_out(mixed), *layers, _modulation(self.norm1_context, time))


def _modulation(norm: Any, time: Tensor) -> tuple[Tensor, ...]:
    return norm.linear(time).float()[:, None].chunk(6, 2)


def _after_attention(x: Tensor, attended: Tensor, norm: nn.LayerNorm, ff: nn.Module, modulation: Any) -> Tensor:
    _, _, gate, shift, scale, ff_gate = modulation
    x = add_gated(x, attended, gate)
    return add_gated(x, ff(modulated(norm, x, shift, scale)), ff_gate)


class HunyuanNetwork(OverStockLayers):
    def __init__(self, stock: Any, *, takes_glyphs: bool) -> None:
        super().__init__(stock)
        del self.rope
        config, last = stock.config, stock.transformer_blocks[-1]
        blocks = [HunyuanBlock(block, is_last=block is last) for block in stock.transformer_blocks]
        self.transformer_blocks = nn.ModuleList(blocks)
        self.takes_glyphs, self.takes_image = takes_glyphs, config.task_type == "i2v"
        self.context_embedder_2.requires_grad_(takes_glyphs)
        self.image_embedder.requires_grad_(self.takes_image)
        self.patch = (config.patch_size_t, config.patch_size, config.patch_size)
        self.rotary_channels, self.rotary_base = tuple(config.rope_axes_dim), config.rope_theta
        self.rotary_cache = RotaryCache()

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        device, grid = noisy.device, [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        if (condition := batch.inputs.get("condition_latents")) is None:
            inputs = functional.pad(noisy, (0, 0, 0, 0, 0, 0, 0, noisy.shape[1] + 1))
        else:  # its mask comes last here
            inputs = torch.cat([noisy, condition[:, 1:], condition[:, :1]], dim=1)
        patches, entry = patchify(inputs, self.patch), self.x_embedder.proj
        video_split = TokenSplit(batch.sequence_group, patches.shape[1])
        video = functional.linear(video_split.scatter(patches), entry.weight.flatten(1), entry.bias)
        with autocast(device, torch.float32):
            time = functional.silu(self.time_embed(timestep))
        text, visible = self._conditions(batch, timestep)
        text_split = TokenSplit(batch.sequence_group, text.shape[1])
        # A sample that is alone has no padding, except that a caption of one token may have been made two.
        is_padded = len(noisy) > 1 or batch.has_padded_text or batch.inputs["text"].shape[1] == 2
        bias = key_bias(functional.pad(visible, (patches.shape[1], 0), value=True)) if is_padded else None

        def tables() -> Rotary:
            positions = grid_positions([torch.arange(size, device=device) for size in grid])
            return rotary_tables(positions, self.rotary_channels, self.rotary_base)

        context = JointContext(time, self.rotary_cache.get(grid, device, tables), video_split, text_split, bias)
        text = text_split.scatter(text.type_as(video))
        for block in self.transformer_blocks:
            video, text = block((video, text), context)

        scale, shift = self.norm_out.linear(time).float()[:, None].chunk(2, dim=2)
        patches = video_split.gather(self.proj_out(modulated(self.norm_out.norm, video, shift, scale)))
        return unpatchify(patches.unflatten(2, (noisy.shape[1], -1)).mT.flatten(2), grid, self.patch)

    def _conditions(self, batch: Batch, timestep: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the text, glyph and image tokens with their mask. They have no positions, so any order works."""
        inputs, kinds = batch.inputs, self.cond_type_embed.weight
        parts = [(self._refined(inputs["text"].float(), inputs["text_mask"], timestep) + kinds[0], inputs["text_mask"])]
        if self.takes_glyphs:
            glyphs = inputs["glyphs"].type_as(self.context_embedder_2.norm.weight)
            parts.append((self.context_embedder_2(glyphs) + kinds[1], inputs["glyphs_mask"]))
        if self.takes_image:  # with no image it runs on no tokens, so that its weights take part
            nothing = timestep.new_zeros(len(timestep), 0, self.image_embedder.linear_1.in_features)
            image = inputs.get("image_tokens", nothing)
            parts.append((self.image_embedder(image) + kinds[2], image.any(2)))
        return torch.cat([tokens.float() for tokens, _ in parts], dim=1), torch.cat([mask for _, mask in parts], dim=1)

    def _refined(self, text: Tensor, mask: Tensor, timestep: Tensor) -> Tensor:
        refiner, bias = self.context_embedder, key_bias(mask)
        time = refiner.time_text_embed(timestep, (text * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        x = refiner.proj_in(text).float()
        for block in refiner.token_refiner.refiner_blocks:
            layer, normed, (gate, ff_gate) = block.attn, block.norm1(x), block.norm_out(time)
            parts = (part(normed).unflatten(2, (layer.heads, -1)) for part in (layer.to_q, layer.to_k, layer.to_v))
            x = x + gate * layer.to_out[0](attention(*parts, bias=bias))
            x = x + ff_gate * block.ff(block.norm2(x))
        return x
