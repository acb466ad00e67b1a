"""`CausalVAEModel`, under the original's weight names. A Sequential runs its parts in the order they are given."""

from collections import OrderedDict

from torch import Tensor, nn

from reeltrain.encoders.causal_vae_layers import group_norm
from reeltrain.encoders.causal_vae_layout import Layer, Layout

_COLOURS = 3


def _chain(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(parts))


def _residuals(block: Layer, count: int, inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*(block(outputs if index else inputs, outputs) for index in range(count)))


def _middle(layout: Layout, half: str) -> nn.Sequential:
    block, attention, width = layout.single[f"{half}_mid_resnet"], layout.single[f"{half}_attention"], layout.widths[-1]
    return _chain(block_1=block(width, width), attn_1=attention(width), block_2=block(width, width))


def _encoder(layout: Layout) -> nn.Sequential:
    levels, width = nn.Sequential(), layout.stem_width
    blocks, resizers = layout.by_level["encoder_resnet_blocks"], layout.by_level["encoder_spatial_downsample"]
    for block, resizer, outputs in zip(blocks, resizers, layout.widths, strict=True):
        levels.append(_chain(block=_residuals(block, layout.blocks, width, outputs), downsample=resizer(outputs)))
        width = outputs
    return _chain(
        conv_in=layout.single["encoder_conv_in"](_COLOURS, layout.stem_width, 3),
        down=levels,
        mid=_middle(layout, "encoder"),
        norm_out=group_norm(width),
        activation=nn.SiLU(),
        conv_out=layout.single["encoder_conv_out"](width, 2 * layout.inner_channels, 3),
    )


def _decoder(layout: Layout) -> nn.Sequential:
    levels, width = {}, layout.widths[-1]
    blocks, resizers = layout.by_level["decoder_resnet_blocks"], layout.by_level["decoder_spatial_upsample"]
    # Levels keep the encoder's numbers, and run from the last to the first.
    for level, outputs in reversed(list(enumerate(layout.widths))):
        residuals = _residuals(blocks[level], layout.blocks + 1, width, outputs)
        levels[str(level)] = _chain(block=residuals, upsample=resizers[level](outputs))
        width = outputs
    return _chain(
        conv_in=layout.single["decoder_conv_in"](layout.inner_channels, layout.widths[-1], 3),
        mid=_middle(layout, "decoder"),
        up=_chain(**levels),
        norm_out=group_norm(width),
        activation=nn.SiLU(),
        conv_out=layout.single["decoder_conv_out"](width, _COLOURS, 3),
    )


class CausalVaeNetwork(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.encoder, self.decoder = _encoder(layout), _decoder(layout)
        pointwise: Layer = layout.single["q_conv"] if layout.has_quant_layers else nn.Identity
        self.quant_conv = pointwise(2 * layout.inner_channels, 2 * layout.channels, 1)
        self.post_quant_conv = pointwise(layout.channels, layout.inner_channels, 1)

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's mean and then its log-variance, on the channel axis."""
        return self.quant_conv(self.encoder(pixels))

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(self.post_quant_conv(latents))
