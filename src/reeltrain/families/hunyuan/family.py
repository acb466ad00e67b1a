"""HunyuanVideo 1.5: its weight names, its text encoders, and the family."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, Tensors, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.core.files import write_json
from reeltrain.encoders.image import Siglip
from reeltrain.encoders.paired import FixedText, PairedText
from reeltrain.encoders.text import ChatText
from reeltrain.families.hunyuan.network import HunyuanNetwork
from reeltrain.families.scratch import QUIET_PATCHES, QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import DiffusersFamily, names_in_file
from reeltrain.model.adapters.fusing import Placement
from reeltrain.model.compat import mllm_system_message
from reeltrain.model.weights.names import Renames, under
from reeltrain.model.weights.reading import Weights

_RELEASED = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_"
_SIGNATURE = ("byt5_in.fc1.weight", "vision_in.proj.1.weight")
_GLYPH_LENGTH = 256
_GUIDER_FILE = "guider_config.json"
_SHIFTS = {(960, "t2v"): 9.0, (960, "i2v"): 7.0}  # and 5 at 480p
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
        return Placement(fused, _COMFYUI_NAMES(fused), ("qkv".index(part[0]),), 3)
    if name.startswith(_LAST_MODULATION):
        swapped = name.replace(_LAST_MODULATION, "final_layer.adaLN_modulation.1")
        return Placement(swapped, swapped, (1, 0), 2)
    return Placement(original, _COMFYUI_NAMES(original))


class QwenAndGlyphs(PairedText, ChatText):
    """Unpadded "text" from Qwen2.5-VL, and "glyphs" from ByT5, which reads only the quoted parts of the caption."""

    class_name = "Qwen2_5_VLTextModel"
    skipped_layers, template_tokens = 2, 108
    special_tokens = False

    def padding_settings(self) -> dict[str, Any]:
        return {"padded": True, "masked": True}  # stored cache keys include these

    def placeholder(self, value: str) -> Tensors:
        return {"text": torch.zeros(self.length, self.width), "glyphs": self.second.placeholder(value)["text"]}

    def messages(self, caption: str) -> list[dict[str, Any]]:
        from diffusers.pipelines.hunyuan_video1_5 import pipeline_hunyuan_video1_5 as stock

        chats: Any = stock.format_text_input([caption], mllm_system_message(stock.HunyuanVideo15Pipeline))
        return chats[0]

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
    splits_tokens = True
    placement = staticmethod(_placement)
    original_names = _ORIGINAL_NAMES
    linear_sigmas = True

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        config, model, inputs = self.network_config, source.config, 2 * self.autoencoder.channels + 1
        if source.single_file and not source.transformer_config():
            config |= self._config_from_name() | model.config
        if model.from_scratch:
            config["in_channels"] = inputs
        if config.get("use_meanflow") or config["in_channels"] != inputs or config["task_type"] not in ("t2v", "i2v"):
            raise ReeltrainError(
                f"{model.name} is a variant of HunyuanVideo 1.5 that is not supported, such as a step-distilled or a "
                "super-resolution one. Name a t2v or an i2v model."
            )
        if isinstance(self.text_encoder, QwenAndGlyphs):
            self.require_match("text_encoder_2", self.text_encoder.second.width, config["text_embed_2_dim"])
        self.pipeline_class = "HunyuanVideo15Pipeline"
        if config["task_type"] == "i2v":
            siglip = Siglip(source.component("image_encoder", f"{_RELEASED}i2v"))
            self.require_match("image_encoder", siglip.width, config["image_embed_dim"])
            self.image_encoder = siglip
            self.conditions = self.required_conditions = frozenset({"text", "first_frame"})
            self.pipeline_class = "HunyuanVideo15ImageToVideoPipeline"

    def _config_from_name(self) -> dict[str, Any]:
        """Reads the task and resolution from the file's name, since its weights do not show them."""
        name = Path(str(self.location)).name.lower()
        task = next((task for task in ("t2v", "i2v") if task in name), self.source.config.config.get("task_type"))
        if task is None:
            raise ReeltrainError(f"The name of {self.location} has neither t2v nor i2v. Set model.config.task_type.")
        return {"task_type": task} | ({"target_size": 960} if "720p" in name else {})

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        in_file = names_in_file(source)
        return super().recognises(source) or in_file.issuperset(_SIGNATURE)

    def open_text_encoder(self) -> TextEncoder:
        source = self.source
        if not (qwen := self.language_model("qwen2_5_vl.*", "Qwen2.5-VL", required=bool(source.config.text_encoder_2))):
            return super().open_text_encoder()
        options, byt5 = source.text_options(self.text_length), source.pair_member("text_encoder_2", self.released)
        glyphs = source.open_second_text(FixedText, byt5, replace(options, length=_GLYPH_LENGTH))
        return source.open_text(QwenAndGlyphs, qwen, options, glyphs)

    def defaults(self) -> dict[str, Any]:
        """Returns Tencent's settings, from HunyuanVideo-1.5's train.py and pipeline."""
        return {
            "data": {"frames": 121, "fps": 24, "max_pixels": self.network_config["target_size"] ** 2},
            "objective": {"time_density": "logit_normal", "shift": 3.0},
            "sampling": {"steps": 50, "guidance": self._guidance},
        }

    @property
    def _guidance(self) -> float:
        root, is_distilled = self.source.root, "distilled" in Path(str(self.location)).name.lower()
        own = root.child("guider").config(_GUIDER_FILE) if root else {}
        return 1.0 if is_distilled else own.get("guidance_scale", 6.0)

    def scheduler_config(self) -> dict[str, Any]:
        shift = _SHIFTS.get((self.network_config["target_size"], self.network_config["task_type"]), 5.0)
        return super().scheduler_config() or {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": shift}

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
