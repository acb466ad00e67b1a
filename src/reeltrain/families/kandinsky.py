"""Kandinsky 5's video models: their text encoders, a forward pass over diffusers' layers, and the family.

diffusers' own forward pass has no text mask, so that a caption's padding would change the output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.conditioning.first_frame import FirstFrame
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Tensors, TextEncoder
from reeltrain.core.errors import refuse
from reeltrain.core.example import Example
from reeltrain.encoders.diffusers_vaes import HunyuanVae
from reeltrain.encoders.paired import PairedText
from reeltrain.encoders.pretrained import library_class
from reeltrain.encoders.text import ChatText, PretrainedText, repair_text
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import DiffusersFamily, shapes_in
from reeltrain.model.attention import attention, key_bias
from reeltrain.model.layers import OverStockLayers, add_gated, fp32_norm, modulated, patchify, unpatchify
from reeltrain.model.precision import autocast, rms_norm
from reeltrain.model.products import project_qkv
from reeltrain.model.rotary import Rotary, grid_positions, rotary_tables, rotate
from reeltrain.model.slicing import SlicedBlock, even_spans, joined_heads
from reeltrain.model.weights.names import count_blocks

_T2V, _I2V = "Kandinsky5T2VPipeline", "Kandinsky5I2VPipeline"
_CLIP_LENGTH = 77
_NEGATIVE_PROMPT = (  # the default of the makers' pipeline and of diffusers'
    "Static, 2D cartoon, cartoon, 2d animation, paintings, images, worst quality, low quality, ugly, deformed, "
    "walking backwards"
)


class PooledClip(PretrainedText):
    """CLIP's pooled vector, as a sequence of one token."""

    class_name = "CLIPTextModel"

    def placeholder(self, value: str) -> Tensors:
        return {"text": torch.zeros(1, self.width)}

    def caption_ids(self, text: str) -> list[int]:
        return self.token_ids(self.options.prepare(text))  # no warning of a long caption, which Qwen still reads

    def embed(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        # CLIP is causal and pools at the end token, so padding needs no mask.
        pooled = module(input_ids=tokens["tokens"]).pooler_output
        return {"text": pooled[:, None], "text_mask": tokens["tokens_mask"][:, :1]}


class QwenAndClip(PairedText, ChatText):
    """Unpadded "text" from Qwen2.5-VL, inside the template of diffusers' pipeline, and "text_2" from CLIP."""

    class_name = "Qwen2_5_VLForConditionalGeneration"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        empty = library_class("diffusers", _T2V)(*[None] * 7)  # only an instance has the template
        self.template, self.template_tokens = empty.prompt_template, empty.prompt_template_encode_start_idx

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"template": self.template}

    def chat(self, caption: str) -> str:
        return self.template.format(caption)


class ChannelsLastNoise(Conditioning):
    """Lays out a seed's noise as the pipelines draw it: [B, T, H, W, C]."""

    name = "channels_last_noise"

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        return batch

    def arrange_noise(self, noise: Tensor, example: Example) -> Tensor:
        return noise.reshape(len(noise), *noise.shape[2:], -1).movedim(-1, 1).contiguous()


class RequiredFirstFrame(FirstFrame):
    needs_image = True

    def finish_latents(self, latents: Tensor) -> Tensor:
        if latents.shape[2] <= 4:  # the pipeline matches the statistics of four frames to those of the next ones
            return latents
        normalise = library_class("diffusers", _I2V)(*[None] * 7).normalize_first_frame
        return torch.cat([normalise(each.movedim(1, -1)).movedim(-1, 1) for each in latents.split(1)])


class Context(NamedTuple):
    """What a block gets besides its tokens."""

    time: Tensor  # [B, D], with the pooled caption added
    rotary: Rotary
    text_bias: Tensor  # hides the caption's padding
    text: Tensor | None = None  # the text blocks' output, for the video blocks


def _project(layer: Any, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns an attention layer's query from `x`, and its key and value from `source`, split into heads."""
    parts = project_qkv(x, source, layer.to_query, layer.to_key, layer.to_value)
    query, key, value = (part.unflatten(2, (layer.num_heads, -1)) for part in parts)
    return rms_norm(layer.query_norm, query), rms_norm(layer.key_norm, key), value


class KandinskyBlock(OverStockLayers, SlicedBlock):
    """A text block, or a video block, which also has cross-attention to the text."""

    def modulation(self, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        """Returns a shift, a scale and a gate for each of the block's layers."""
        layer = self.text_modulation if context.text is None else self.visual_modulation
        return layer(context.time).float()[:, None].unflatten(2, (-1, x.shape[2])).unbind(2)

    def before_attention(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        normed = modulated(self.self_attention_norm, x, *self.modulation(x, context)[:2])
        query, key, value = _project(self.self_attention, normed, normed)
        return rotate(query, context.rotary), rotate(key, context.rotary), value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        return attention(query, key, value, bias=context.text_bias if context.text is None else None)

    def after_attention(self, tokens: tuple[Tensor, ...], context: Context) -> Tensor:
        x, *groups = tokens
        _, _, gate, *cross, ff_shift, ff_scale, ff_gate = self.modulation(x, context)
        x = add_gated(x, self.self_attention.out_layer(joined_heads(groups)), gate)
        if context.text is not None:
            shift, scale, gate = cross
            parts = _project(self.cross_attention, modulated(self.cross_attention_norm, x, shift, scale), context.text)
            read = attention(*parts, kind="cross", bias=context.text_bias)
            x = add_gated(x, self.cross_attention.out_layer(read), gate)
        return add_gated(x, self.feed_forward(modulated(self.feed_forward_norm, x, ff_shift, ff_scale)), ff_gate)

    def cut(self, context: Context, tokens: int, count: int) -> list[tuple[int, Context]]:
        spans = even_spans(tokens, count)
        return [(span.stop - span.start, context._replace(rotary=context.rotary.of(span))) for span in spans]


class KandinskyNetwork(OverStockLayers):
    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        del self.text_rope_embeddings, self.visual_rope_embeddings
        self.text_transformer_blocks = nn.ModuleList(map(KandinskyBlock, stock.text_transformer_blocks))
        self.visual_transformer_blocks = nn.ModuleList(map(KandinskyBlock, stock.visual_transformer_blocks))
        self.patch, self.rotary_channels = tuple(stock.config.patch_size), tuple(stock.config.axes_dims)
        for norm in self.modules():
            if isinstance(norm, nn.RMSNorm):  # the default follows the input's type, which is fp32 in diffusers
                norm.eps = torch.finfo(torch.float32).eps

    def forward(self, noisy: Tensor, timestep: Tensor, batch: Batch, position_scale: float) -> Tensor:
        grid = [size // patch for size, patch in zip(noisy.shape[2:], self.patch, strict=True)]
        # An image is the first frame of `noisy`, and the mask says so. The condition channels are always zero.
        given = torch.zeros_like(noisy[:, :1]) if batch.given is None else batch.given.type_as(noisy)
        inputs = torch.cat([noisy, torch.zeros_like(noisy), given], dim=1)
        video = self.visual_embeddings.in_layer(_swap_axes(patchify(inputs, self.patch), inputs.shape[1]))
        text = _embed(self.text_embeddings, batch.inputs["text"]).type_as(video)
        with autocast(noisy.device, torch.float32):
            time = self._embed_time(timestep) + _embed(self.pooled_text_embeddings, batch.inputs["text_2"][:, 0])

        words, frames, rows, columns = (torch.arange(size, device=noisy.device) for size in (text.shape[1], *grid))
        rotary = rotary_tables(grid_positions([words]), [sum(self.rotary_channels)])
        context = Context(time, rotary, key_bias(batch.inputs["text_mask"]))
        for block in self.text_transformer_blocks:
            text = block(text, context)
        positions = grid_positions([frames.float(), rows / position_scale, columns / position_scale])
        context = context._replace(rotary=rotary_tables(positions, self.rotary_channels), text=text)
        for block in self.visual_transformer_blocks:
            video = block(video, context)

        shift, scale = self.out_layer.modulation(time)[:, None].chunk(2, dim=2)
        patches = self.out_layer.out_layer(modulated(self.out_layer.norm, video, shift, scale))
        return unpatchify(_swap_axes(patches, noisy.shape[1]), grid, self.patch)

    def _embed_time(self, timestep: Tensor) -> Tensor:
        from diffusers.models.embeddings import get_timestep_embedding

        layers = self.time_embeddings
        waves = get_timestep_embedding(timestep, layers.model_dim, flip_sin_to_cos=True, downscale_freq_shift=0)
        return layers.out_layer(functional.silu(layers.in_layer(waves)))


def _embed(layers: Any, text: Tensor) -> Tensor:
    return fp32_norm(layers.norm, layers.in_layer(text.float()))


def _swap_axes(patches: Tensor, channels: int) -> Tensor:
    """[B, N, C x patch] to [B, N, patch x C]."""
    return patches.unflatten(2, (channels, -1)).mT.flatten(2)


class Kandinsky5(DiffusersFamily):
    name = "kandinsky-5"
    masks_text = True
    takes: ClassVar[Mapping[str, str]] = {"text": "Kandinsky 5", "first_frame": "Kandinsky 5"}
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["*_transformer_blocks.*.*_attention", "*_transformer_blocks.*.feed_forward"],
        "attention": ["*_transformer_blocks.*.*_attention"],
    }
    conditions = frozenset({"text", "first_frame"})
    network_class = "Kandinsky5Transformer3DModel"
    block_lists = ("text_transformer_blocks", "visual_transformer_blocks")
    released = "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers"
    vae_class, text_length, text_width_key = HunyuanVae, 512, "in_text_dim"
    pretrained_weights = DiffusersFamily.single_file_weights

    text_encoder: QwenAndClip

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        config, model = self.network_config, source.config
        refuse(
            (
                self.pipeline_class not in (None, _T2V, _I2V) or not config["visual_cond"],
                f"{model.name} is not one of Kandinsky 5's video models. Name a T2V or an I2V one.",
            ),
            (
                config["attention_type"] == "nabla",
                f"{model.name} uses NABLA sparse attention, which is not supported. To run it with full attention, as "
                "its makers do for 5 seconds at 512 x 768, set model.config.attention_type=regular.",
            ),
        )
        self.require_match("vae", self.autoencoder.channels, config["in_visual_dim"])
        self.require_match("text_encoder_2", self.text_encoder.second.width, config["in_text_dim2"])
        self.pipeline_class = _I2V if self._is_named("i2v") else self.pipeline_class or _T2V
        self.distilled = self._is_named("distilled") or self._is_named("nocfg")
        if self.pipeline_class == _I2V:
            self.required_conditions = self.conditions

    def _is_named(self, word: str) -> bool:
        """Whether the weights' name has this word. No config tells a distilled model, or a transformer's task."""
        return word in Path(self.source.config.transformer or self.source.config.name).name.lower()

    @staticmethod
    def sizes_in_file(source: ModelSource) -> dict[str, Any]:
        shapes, block = shapes_in(source.single_file), "visual_transformer_blocks.0"
        layers = [f"{name}_embeddings.in_layer" for name in ("text", "pooled_text", "visual")]
        layers += ["out_layer.out_layer", f"{block}.feed_forward.in_layer", f"{block}.self_attention.query_norm"]
        if not all(found := [shapes.get(f"{layer}.weight", ()) for layer in layers]):
            return {}
        (width, text), (time, pooled), (_, inputs), (outputs, _), (ffn, _), (head,) = found
        sizes = {"model_dim": width, "ff_dim": ffn, "time_dim": time, "in_text_dim": text, "in_text_dim2": pooled}
        sizes |= {f"num_{x}_blocks": count_blocks(shapes, f"{x}_transformer_blocks") for x in ("text", "visual")}
        sizes |= {"in_visual_dim": outputs // 4, "out_visual_dim": outputs // 4, "visual_cond": inputs > outputs}
        return sizes | {"axes_dims": [head - 4 * (head * 3 // 16), *[2 * (head * 3 // 16)] * 2]}

    def stored_config(self) -> dict[str, Any]:
        channels, pooled = self.autoencoder.channels, self.text_encoder.second.width
        fitted = {"in_visual_dim": channels, "out_visual_dim": channels, "in_text_dim2": pooled, "visual_cond": True}
        return super().stored_config() | (fitted if self.source.config.from_scratch else {})

    def open_text_encoder(self) -> TextEncoder:
        source, options = self.source, self.source.text_options(self.text_length, repair_text)
        sizes, hub = self.sizes_in_file(source), self.released
        qwen = self.language_model("qwen2_5_vl(_text)?", "Qwen2.5-VL", required=True, width=sizes.get("in_text_dim"))
        assert qwen is not None
        clip = source.pair_member("text_encoder_2", hub, ("clip_text_model", "clip"), sizes.get("in_text_dim2"))
        pooled = source.open_second_text(PooledClip, clip, replace(options, length=_CLIP_LENGTH), default=hub)
        return source.open_text(QwenAndClip, qwen, options, pooled, default=hub)

    def defaults(self) -> dict[str, Any]:
        steps = 16 if self._is_named("distilled16steps") else 50
        guidance = 1.0 if self.distilled else 5.0
        return {
            # 512 x 768 as the makers have it, and 480 x 832 for wide clips, which keeps their position scale at 2.
            "data": {"frames": 121, "fps": 24, "max_pixels": 480 * 832},
            "objective": {"time_density": "logit_normal", "shift": 5.0},
            "sampling": {"steps": steps, "guidance": guidance, "negative_prompt": _NEGATIVE_PROMPT},
        }

    def scheduler_config(self) -> dict[str, Any]:
        return super().scheduler_config() or {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 5.0}

    def conditionings(self) -> Sequence[Conditioning]:
        return [ChannelsLastNoise()]

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        if config.first_frame and self.pipeline_class == _I2V:
            return {"first_frame": RequiredFirstFrame(config.first_frame, self.autoencoder)}
        return {}

    def build(self) -> nn.Module:
        return KandinskyNetwork(super().build())

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        sides = (cells * stride for cells, stride in zip(noisy.shape[3:], self.geometry.stride[1:], strict=True))
        position_scale = 2.0 if all(480 <= side <= 854 for side in sides) else 3.16  # the pipelines' rule
        return network(noisy, time * 1000, batch, position_scale)

    def keeps_fp32(self, name: str) -> bool:
        return name.startswith(("time_embeddings.", "pooled_text_embeddings."))
