"""Building blocks for the families' forward passes: reused library layers, modulation and patches."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from reeltrain.model.attention import attention
from reeltrain.model.products import project
from reeltrain.model.rotary import Rotary, rotate
from reeltrain.parallel.sequence import TokenSplit


class OverStockLayers(nn.Module):
    """Takes over the layers and weights of `stock` under the same names, so that the two share one file format."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        for name, child in stock.named_children():
            self.add_module(name, child)
        for name, weight in stock.named_parameters(recurse=False):
            self.register_parameter(name, weight)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def fp32_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    weight, bias = (None if part is None else part.float() for part in (norm.weight, norm.bias))
    return functional.layer_norm(x.float(), norm.normalized_shape, weight, bias, norm.eps)


def modulated(norm: nn.LayerNorm, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Returns norm(x) * (1 + scale) + shift, computed in fp32 and cast to the dtype of `x`."""
    return torch.addcmul(shift.float(), fp32_norm(norm, x), 1 + scale.float()).type_as(x)


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Returns x + update * gate, in the dtype of `x`.

    Recomputation stops at the last tensor that the backward pass needs. A frozen gate is small and is all that this
    step needs, so keeping it aside spares recomputing the layer that made `update`.
    """
    if gate.requires_grad or torch.compiler.is_compiling():
        return torch.addcmul(x, update, gate).type_as(x)
    # The gate is copied because it may be a view of a much larger tensor.
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        return torch.addcmul(x, update, gate).type_as(x)


def patchify(clip: Tensor, patch: Sequence[int]) -> Tensor:
    """Reshapes [B, C, T, H, W] to [B, N, C x patch], each patch laid out like a convolution's kernel."""
    cut = clip.unflatten(4, (-1, patch[2])).unflatten(3, (-1, patch[1])).unflatten(2, (-1, patch[0]))
    return cut.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).flatten(1, 3)


def unpatchify(tokens: Tensor, grid: Sequence[int], patch: Sequence[int]) -> Tensor:
    """Reshapes an output layer's [B, N, patch x C], in which the channel varies fastest, to [B, C, T, H, W]."""
    cells = tokens.reshape(len(tokens), *grid, *patch, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    return cells.flatten(6, 7).flatten(4, 5).flatten(2, 3)


def timestep_of(time: Tensor) -> Tensor:
    """Converts time to a timestep in [0, 1000]. Whole steps stay exactly whole, which k / 1000 x 1000 does not."""
    timestep = time * 1000
    return torch.where((timestep - timestep.round()).abs() < 1e-4, timestep.round(), timestep)


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Attention within each group of [B, groups, tokens, D]. `bias` is [B x groups, 1, 1, keys]."""
    parts = (part.flatten(0, 1).unflatten(2, (heads, -1)) for part in (query, key, value))
    return attention(*parts, bias=bias).unflatten(0, query.shape[:2])


def depending_on(x: Tensor, unused: Iterable[nn.Parameter]) -> Tensor:
    """Returns `x`, with a zero gradient for the trained weights among `unused`.

    Other trainers' LoRAs adapt layers that never run, and ranks wait for a gradient of every trained weight.
    """
    sums = [weight.sum() for weight in unused if weight.requires_grad]
    return x + 0 * torch.stack(sums).sum().type_as(x) if sums else x


class JointContext(NamedTuple):
    """A `JointBlock`'s inputs besides the tokens."""

    time: Tensor  # [B, D], after its activation
    rotary: Rotary  # for the video
    # The streams are split separately, so that every rank holds tokens of both and so uses every weight.
    video_split: TokenSplit
    text_split: TokenSplit
    bias: Tensor | None = None  # for the video's keys, then the text's


class JointBlock(OverStockLayers):
    """The base of a two-stream (MMDiT) block, in which video and text share one attention over diffusers' layer."""

    attention_name: ClassVar[str]
    text_ff_name: ClassVar[str]

    def __init__(self, stock: Any, *, is_last: bool) -> None:
        super().__init__(stock)
        self.is_last = is_last
        self.is_dual = getattr(stock, self.text_ff_name) is not None  # otherwise the text uses the video's layers
        for weight in self.unused_weights():
            weight.requires_grad_(False)

    def unused_weights(self) -> list[nn.Parameter]:
        """Returns the last block's weights that only update the text, which nothing reads afterwards."""
        if not (self.is_last and self.is_dual):
            return []
        layer = getattr(self, self.attention_name)
        unused = (layer.add_q_proj, layer.norm_added_q, layer.to_add_out, getattr(self, self.text_ff_name))
        return [weight for module in unused for weight in module.parameters()]

    def attend_jointly(
        self, video: Tensor, text: Tensor, context: JointContext, qk_norm: Callable[[Any, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the attention's output for each stream, with None for the text in the last block."""
        layer, video_split, text_split = getattr(self, self.attention_name), context.video_split, context.text_split
        own = (layer.to_q, layer.norm_q), (layer.to_k, layer.norm_k), (layer.to_v, None)
        added = (layer.add_q_proj, layer.norm_added_q), (layer.add_k_proj, layer.norm_added_k), (layer.add_v_proj, None)

        def heads(x: Tensor, split: TokenSplit, parts: Sequence[tuple[nn.Module, nn.Module | None]]) -> list[Tensor]:
            outputs = (part.unflatten(2, (layer.heads, -1)) for part in project(x, *(linear for linear, _ in parts)))
            return [
                split.to_heads(output if norm is None else qk_norm(norm, output).type_as(output))
                for output, (_, norm) in zip(outputs, parts, strict=True)
            ]

        query, key, value = heads(video, video_split, own)
        of_text = heads(text, text_split, (added if self.is_dual else own)[int(self.is_last) :])
        # The last block's text keys fill in for its queries, since self-attention is recognised by equal lengths.
        query = torch.cat([rotate(query, context.rotary), of_text[0]], dim=1)
        key = torch.cat([rotate(key, context.rotary), of_text[-2]], dim=1)
        value = torch.cat([value, of_text[-1]], dim=1)
        mixed = attention(query, key, value, bias=context.bias).unflatten(2, query.shape[2:])

        video = layer.to_out[0](video_split.to_tokens(mixed[:, : video_split.tokens], layer.heads).flatten(2))
        if self.is_last:
            return video, None
        text = text_split.to_tokens(mixed[:, video_split.tokens :], layer.heads).flatten(2)
        return video, layer.to_add_out(text) if self.is_dual else text  # shared layers give the text no output layer
