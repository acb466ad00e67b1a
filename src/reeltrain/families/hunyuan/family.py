"""HunyuanVideo 1.5: its weight names, its text encoders, and the family."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.conditioning.config import ConditioningConfig, FirstFrameConfig
from reeltrain.conditioning.first_frame import FirstFrame, end_frame
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, StillCaption, Tensors, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.files import write_json
from reeltrain.encoders.clip_files import siglip_file
from reeltrain.encoders.diffusers_vaes import Hunyuan15Vae
from reeltrain.encoders.image import Siglip
from reeltrain.encoders.paired import FixedText, PairedText
from reeltrain.encoders.text import ChatText
from reeltrain.families.distilled import DISTILLED, FOUR_STEPS
from reeltrain.families.hunyuan.network import HunyuanNetwork
from reeltrain.families.hunyuan.variants import (
    SIGNATURE,
    TENCENT_CLASS,
    checkpoint_name,
    named_variant,
    rotary_axes,
    sizes_of,
    tencent_variant,
)
from reeltrain.families.scratch import QUIET_PATCHES, QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource, has_settings
from reeltrain.families.stock import DiffusersFamily, names_in_file, shapes_in
from reeltrain.model.adapters.fusing import Placement
from reeltrain.model.compat import mllm_system_message
from reeltrain.model.weights.names import Renames, under
from reeltrain.model.weights.reading import Weights

_RELEASED = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_"
_GLYPH_LENGTH = 256
_GUIDER_FILE = "guider_config.json"
_SHIFTS = {(960, "t2v"): 9.0, (960, "i2v"): 7.0}  # and 5 at 480p
_FOUR_SIGMAS = [1.0, 0.9643, 0.9, 0.75]  # LightX2V's four even steps, at a shift of 9
_SIGLIP_WIDTH = 1152
_STILL_MESSAGE = (" " * 9).join(  # PROMPT_TEMPLATE_ENCODE_IMAGE_JSON in Tencent's code, with its white space
    (
        "You are a helpful assistant. Describe the image by detailing the following aspects:",
        "1. The main content and theme of the image.",
        "2. The color, shape, size, texture, quantity, text, and spatial relationships of the objects.",
        "3. The background environment, light, style and atmosphere.",
    )
)
_QUIET_START = {"x_embedder.proj.weight": QUIET_PATCHES, "time_embed.timestep_embedder.linear_1.weight": QUIET_TIME}

_IN_BLOCK = (
    *((f"attn.to_{part}", f"img_attn_{part}") for part in "qkv"),
    *((f"attn.add_{part}_proj", f"txt_attn_{part}") for part in "qkv"),
    *((f"attn.norm_{part}", f"img_attn_{part}_norm") for part in "qk"),
    *((f"attn.norm_added_{part}", f"txt_attn_{part}_norm") for part in "qk"),
    ("attn.to_out.0", "img_attn_proj"),
    ("attn.to_add_out", "txt_attn_proj"),
    ("norm1", "img_mod"),
    ("norm1_context", "txt_mod"),
    ("ff.net.0.proj", "img_mlp.fc1"),
    ("ff.net.2", "img_mlp.fc2"),
    ("ff_context.net.0.proj", "txt_mlp.fc1"),
    ("ff_context.net.2", "txt_mlp.fc2"),
)
_IN_REFINER = (
    *((f"attn.to_{part}", f"self_attn_{part}") for part in "qkv"),
    ("attn.to_out.0", "self_attn_proj"),
    ("ff.net.0.proj", "mlp.fc1"),
    ("ff.net.2", "mlp.fc2"),
    ("norm_out.linear", "adaLN_modulation.1"),
)
_REFINER = "txt_in.individual_token_refiner.blocks"
# (diffusers, Tencent). The last modulation layer is left to `_placement`: Tencent's swaps its shift and scale.
_ORIGINAL_NAMES = Renames(
    ("^transformer_blocks", "double_blocks"),
    ("^context_embedder.token_refiner.refiner_blocks", _REFINER),
    ("^context_embedder.time_text_embed.timestep_embedder.linear_1", "txt_in.t_embedder.mlp.0"),
    ("^context_embedder.time_text_embed.timestep_embedder.linear_2", "txt_in.t_embedder.mlp.2"),
    ("^context_embedder.time_text_embed.text_embedder", "txt_in.c_embedder"),
    ("^context_embedder.proj_in", "txt_in.input_embedder"),
    ("^context_embedder_2.norm", "byt5_in.layernorm"),
    *((f"^context_embedder_2.linear_{number}", f"byt5_in.fc{number}") for number in (1, 2, 3)),
    ("^image_embedder.norm_in", "vision_in.proj.0"),
    ("^image_embedder.linear_1", "vision_in.proj.1"),
    ("^image_embedder.linear_2", "vision_in.proj.3"),
    ("^image_embedder.norm_out", "vision_in.proj.4"),
    ("^time_embed.timestep_embedder.linear_1", "time_in.mlp.0"),
    ("^time_embed.timestep_embedder.linear_2", "time_in.mlp.2"),
    ("^x_embedder", "img_in"),
    ("^cond_type_embed", "cond_type_embedding"),
    ("^proj_out", "final_layer.linear"),
    *under("^double_blocks.*", "double_blocks.*", _IN_BLOCK),
    *under(f"^{_REFINER}.*", f"{_REFINER}.*", _IN_REFINER),
)
_COMFYUI_NAMES = Renames(  # (Tencent, ComfyUI)
    *((f"{embedder}.mlp.0", f"{embedder}.in_layer") for embedder in ("time_in", "t_embedder")),
    *((f"{embedder}.mlp.2", f"{embedder}.out_layer") for embedder in ("time_in", "t_embedder")),
    ("c_embedder.linear_1", "c_embedder.in_layer"),
    ("c_embedder.linear_2", "c_embedder.out_layer"),
    ("*_attn_qkv", "*_attn.qkv"),
    ("*_attn_proj", "*_attn.proj"),
    ("*_mod.linear", "*_mod.lin"),
    ("*mlp.fc1", "*mlp.0"),
    ("*mlp.fc2", "*mlp.2"),
)
_PROJECTION = re.compile(r"(?<=_attn_)[qkv](?=\.)")
_LAST_MODULATION = "norm_out.linear"


def _placement(name: str) -> Placement:
    original = _ORIGINAL_NAMES(name)
    if part := _PROJECTION.search(original):
        fused = _PROJECTION.sub("qkv", original)
        return Placement(fused, _COMFYUI_NAMES(fused), ("qkv".index(part[0]),), 3, not original.startswith(_REFINER))
    if name.startswith(_LAST_MODULATION):
        swapped = name.replace(_LAST_MODULATION, "final_layer.adaLN_modulation.1")
        return Placement(swapped, swapped, (1, 0), 2)
    return Placement(original, _COMFYUI_NAMES(original))


class QwenAndGlyphs(PairedText, ChatText):
    """Unpadded "text" from Qwen2.5-VL, and "glyphs" from ByT5, which reads only the quoted parts of the caption."""

    class_name = "Qwen2_5_VLTextModel"
    skipped_layers, template_tokens = 2, 108
    special_tokens = False
    _is_for_stills = False

    def padding_settings(self) -> dict[str, Any]:
        return {"padded": True, "masked": True}  # stored cache keys include these

    def placeholder(self, value: str) -> Tensors:
        return {"text": torch.zeros(self.length, self.width), "glyphs": self.second.placeholder(value)["text"]}

    def messages(self, caption: str) -> list[dict[str, Any]]:
        from diffusers.pipelines.hunyuan_video1_5 import pipeline_hunyuan_video1_5 as stock

        message = _STILL_MESSAGE if self._is_for_stills else mllm_system_message(stock.HunyuanVideo15Pipeline)
        chats: Any = stock.format_text_input([caption], message)
        return chats[0]

    def encode(self, value: str) -> Tensors:
        if not isinstance(value, StillCaption):
            return super().encode(value)
        stills = copy(self)
        stills._is_for_stills = True
        own, usual = (len(self.tokenizer(each.chat("")).input_ids) for each in (stills, self))
        stills.template_tokens += own - usual
        return stills.encode(str(value))

    def tokenize_second(self, text: str) -> Tensors:
        from diffusers.pipelines.hunyuan_video1_5.pipeline_hunyuan_video1_5 import extract_glyph_texts

        quoted: Any = extract_glyph_texts(text)
        return {"glyph_ids": torch.tensor(self.second.caption_ids(quoted) if quoted else [], dtype=torch.long)}

    def embed_second(self, module: nn.Module, tokens: Mapping[str, Tensor]) -> Tensors:
        mask = tokens["glyph_ids_mask"]
        # T5 needs a token to attend to, even where there are no glyphs.
        ids, attended = (functional.pad(part.long(), (0, 1)) for part in (tokens["glyph_ids"], mask))
        attended[:, 0] = 1
        return {"glyphs": module(input_ids=ids, attention_mask=attended).last_hidden_state[:, :-1], "glyphs_mask": mask}


class FirstFrameChannels(FirstFrame):
    """Gives the network SigLIP's "image_tokens", and "condition_latents": a mask and the first latent, then zeros."""

    needs_image = True

    def __init__(self, config: FirstFrameConfig, autoencoder: Autoencoder, image_encoder: Encoder) -> None:
        super().__init__(config, autoencoder)
        self._image_encoder = image_encoder

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        requests = super().encode(example)
        return requests and {"tokens": end_frame(self._image_encoder, example, 0), **requests}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        if not self.is_given(example, rng):
            return batch
        first = encoded["first"]["mean"]
        marked = torch.cat([torch.ones_like(first[:1]), first])
        latents = functional.pad(marked, (0, 0, 0, 0, 0, batch.latents.shape[2] - 1))
        return batch.with_inputs(condition_latents=latents[None], image_tokens=encoded["tokens"]["tokens"][None])


class HunyuanVideo15(DiffusersFamily):
    name = "hunyuan-video-1.5"
    takes: ClassVar[Mapping[str, str]] = {"text": "HunyuanVideo 1.5", "first_frame": "HunyuanVideo 1.5's i2v models"}
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["transformer_blocks.*.attn", "transformer_blocks.*.ff*"],
        "attention": ["transformer_blocks.*.attn"],
    }
    network_class = "HunyuanVideo15Transformer3DModel"
    released = f"{_RELEASED}t2v"
    text_length, text_width_key = 1000, "text_embed_dim"
    vae_class = Hunyuan15Vae
    latest_conventions = 2  # a file's name outranks the pipeline
    reads = ("conditioning.text.still_template",)
    splits_tokens = masks_text = True
    placement = staticmethod(_placement)
    original_names = _ORIGINAL_NAMES
    linear_sigmas = True

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        config, model, inputs = self.network_config, source.config, 2 * self.autoencoder.channels + 1
        if model.from_scratch:
            config["in_channels"] = inputs
        if config.get("use_meanflow") or config["in_channels"] != inputs or config["task_type"] not in ("t2v", "i2v"):
            raise ReeltrainError(
                f"{model.name} is a variant of HunyuanVideo 1.5 that is not supported, such as a step-distilled or a "
                "super-resolution one. Name a t2v or an i2v model."
            )
        if isinstance(self.text_encoder, QwenAndGlyphs):
            self.require_match("text_encoder_2", self.text_encoder.second.width, config["text_embed_2_dim"])
        self.distilled = self.has_weights and self._guidance == 1
        self.pipeline_class = "HunyuanVideo15Pipeline"
        if config["task_type"] == "i2v":
            # Other SigLIPs are as wide as the released one.
            size = {"patch_size": 14, "image_size": 384} if config["image_embed_dim"] == _SIGLIP_WIDTH else {}
            fits = has_settings(hidden_size=config["image_embed_dim"], **size)
            siglip = Siglip(source.component("image_encoder", f"{_RELEASED}i2v", [siglip_file], fits))
            self.require_match("image_encoder", siglip.width, config["image_embed_dim"])
            self.image_encoder = siglip
            self.conditions = self.required_conditions = frozenset({"text", "first_frame"})
            self.pipeline_class = "HunyuanVideo15ImageToVideoPipeline"

    def stored_config(self) -> dict[str, Any]:
        return dict(self._stored)

    @cached_property
    def _stored(self) -> dict[str, Any]:
        """The config beside the weights. Without one, their shapes and their name outrank the pipeline's config."""
        source, model = self.source, self.source.config
        config, named = source.transformer_config(), named_variant(checkpoint_name(self.location))
        if config.get("_class_name") == TENCENT_CLASS and self.location:
            return named | tencent_variant(config) | sizes_of(shapes_in(self.location.weights()))
        if not source.single_file or (config and model.conventions == 1):
            return config
        if "task_type" not in config | named | model.config:
            raise ReeltrainError(f"The name of {self.location} has neither t2v nor i2v. Set model.config.task_type.")
        sizes = {} if model.partial and config else sizes_of(shapes_in(source.single_file))
        return (config or rotary_axes(sizes)) | sizes | named

    @property
    def _is_pipelines_variant(self) -> bool:
        """Whether the pipeline's scheduler and guidance are for this transformer, and not for one that it replaces."""
        root = self.source.root
        own = root.child("transformer").config() if root and self.source.config.conventions > 1 else {}
        return all(own[key] == self._stored.get(key, own[key]) for key in ("task_type", "target_size") if key in own)

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        in_file, is_tencents = names_in_file(source), source.transformer_config().get("_class_name") == TENCENT_CLASS
        return super().recognises(source) or in_file.issuperset(SIGNATURE) or is_tencents

    def open_text_encoder(self) -> TextEncoder:
        source, widths = self.source, self._stored | self.source.config.config
        required = bool(source.config.text_encoder_2)
        qwen = self.language_model("qwen2_5_vl.*", "Qwen2.5-VL", required=required, width=widths.get("text_embed_dim"))
        if not qwen:
            return super().open_text_encoder()
        options = source.text_options(self.text_length)
        byt5 = source.pair_member("text_encoder_2", self.released, width=widths.get("text_embed_2_dim"))
        glyphs = source.open_second_text(FixedText, byt5, replace(options, length=_GLYPH_LENGTH), default=self.released)
        return source.open_text(QwenAndGlyphs, qwen, options, glyphs, default=self.released)

    def defaults(self) -> dict[str, Any]:
        """Returns Tencent's settings, from HunyuanVideo-1.5's train.py and pipeline."""
        steps = {"sigmas": _FOUR_SIGMAS} if self._is_named(FOUR_STEPS) else {"steps": 50}
        return {
            "data": {"frames": 121, "fps": 24, "max_pixels": self.network_config["target_size"] ** 2},
            "conditioning": {"text": {"still_template": isinstance(self.text_encoder, QwenAndGlyphs)}},
            "objective": {"time_density": "logit_normal", "shift": 3.0},
            "sampling": steps | {"guidance": self._guidance},
        }

    def _is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, checkpoint_name(self.location)))

    @property
    def _guidance(self) -> float:
        root = self.source.root if self._is_pipelines_variant else None
        own = root.child("guider").config(_GUIDER_FILE) if root else {}
        return 1.0 if self._is_named(f"{DISTILLED}|{FOUR_STEPS}") else own.get("guidance_scale", 6.0)

    def scheduler_config(self) -> dict[str, Any]:
        shift = _SHIFTS.get((self.network_config["target_size"], self.network_config["task_type"]), 5.0)
        own = super().scheduler_config() if self._is_pipelines_variant else {}
        return own or {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": shift}

    def conditionings(self) -> Sequence[Conditioning]:
        return ()

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        frames, siglip = config.first_frame, self.image_encoder
        return {"first_frame": FirstFrameChannels(frames, self.autoencoder, siglip)} if frames and siglip else {}

    def build(self) -> nn.Module:
        return HunyuanNetwork(super().build(), takes_glyphs=isinstance(self.text_encoder, QwenAndGlyphs))

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)

    def pretrained_weights(self) -> Weights:
        return self.single_file_weights()

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith(("norm1.linear.bias", "norm1_context.linear.bias")):
            return open_gates(shape)
        if name.startswith("proj_out.") or ".linear." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * _QUIET_START.get(name, 1.0)

    def keeps_fp32(self, name: str) -> bool:
        """The time embedding and the norms outside the blocks stay in fp32."""
        is_norm = "norm" in name and ".linear." not in name and not name.startswith("transformer_blocks.")
        return is_norm or name.startswith("time_embed.")

    def save_network(self, pipeline: Path, weights: Weights, dtype: torch.dtype) -> dict[str, Any]:
        guider = "ClassifierFreeGuidance"
        write_json(pipeline / "guider" / _GUIDER_FILE, {"_class_name": guider, "guidance_scale": self._guidance})
        return super().save_network(pipeline, weights, dtype) | {"guider": ["diffusers", guider]}
