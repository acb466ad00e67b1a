from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning, FrameInput
from reeltrain.core.encoder import TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.families.easyanimate.loading import pair_member, second_tokenizer
from reeltrain.families.hunyuan import names
from reeltrain.families.hunyuan.encoders import QWEN, QwenAndGlyphs, Siglip
from reeltrain.families.hunyuan.network import HunyuanNetwork
from reeltrain.families.hunyuan.vae import HunyuanVae
from reeltrain.families.older_easyanimate.encoders import FixedText
from reeltrain.families.scratch import QUIET_PATCHES, QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import FILE_PREFIX, DiffusersFamily, names_in_file
from reeltrain.model.adapters.fusing import split_weights
from reeltrain.model.weights.reading import Weights, dequantised, read_weights

_RELEASED = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_"
_TELLING = ("byt5_in.fc1.weight", "vision_in.proj.1.weight")
_GLYPH_LENGTH = 256
_GUIDER_FILE = "guider_config.json"
_SHIFTS = {(960, "t2v"): 9.0, (960, "i2v"): 7.0}  # and 5 at 480p
_QUIET_START = {"x_embedder.proj.weight": QUIET_PATCHES, "time_embed.timestep_embedder.linear_1.weight": QUIET_TIME}


class HunyuanVideo15(DiffusersFamily):
    name = "hunyuan-video-1.5"
    takes: ClassVar[Mapping[str, str]] = {"text": "HunyuanVideo 1.5", "first_frame": "HunyuanVideo 1.5's i2v models"}
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["transformer_blocks.*.attn", "transformer_blocks.*.ff*"],
        "attention": ["transformer_blocks.*.attn"],
    }
    network_class = "HunyuanVideo15Transformer3DModel"
    released = f"{_RELEASED}t2v"
    vae_class = HunyuanVae
    text_length, text_width_key = 1000, "text_embed_dim"
    splits_tokens = True
    placement = staticmethod(names.placement)

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        config, model, inputs = self.network_config, source.config, 2 * self.autoencoder.channels + 1
        if source.single_file and not source.transformer_config():
            config |= self._told_by_name() | model.config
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
            self.frame_input = FrameInput(True, siglip, alone=True)
            self.conditions = self.required_conditions = frozenset({"text", "first_frame"})
            self.pipeline_class = "HunyuanVideo15ImageToVideoPipeline"

    def _told_by_name(self) -> dict[str, Any]:
        """Nothing in a file's weights tells the tasks or the sizes apart."""
        name = Path(str(self.location)).name.lower()
        task = next((task for task in ("t2v", "i2v") if task in name), self.source.config.config.get("task_type"))
        if task is None:
            raise ReeltrainError(f"The name of {self.location} has neither t2v nor i2v. Set model.config.task_type.")
        return {"task_type": task} | ({"target_size": 960} if "720p" in name else {})

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        in_file = names_in_file(source)
        return super().recognises(source) or in_file.issuperset(_TELLING)

    def open_text_encoder(self) -> TextEncoder:
        source = self.source
        qwen = source.component("text_encoder", self.released)
        if not (qwen and qwen.config().get("model_type", "").startswith(QWEN)):
            if source.config.from_scratch and not source.config.text_encoder_2:
                return super().open_text_encoder()
            raise ReeltrainError(
                f"model.text_encoder: {qwen or 'words'} is not a folder with Qwen2.5-VL. Name the text_encoder folder "
                f"of a model in diffusers' layout, such as {self.released}."
            )
        options, byt5 = source.text_options(self.text_length), pair_member(source, "text_encoder_2", self.released)
        glyph_options = replace(options, length=_GLYPH_LENGTH)
        glyphs = FixedText(byt5, second_tokenizer(source, byt5), byt5.config(), glyph_options, masked=True)
        return QwenAndGlyphs(qwen, source.tokenizer(qwen) or qwen, qwen.config(), options, glyphs)

    def defaults(self) -> dict[str, Any]:
        """Tencent's, from the train.py and the pipeline of HunyuanVideo-1.5."""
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

    def schedule_options(self, scheduler_config: Mapping[str, Any], steps: int, tokens: int) -> dict[str, Any]:
        return super().schedule_options(scheduler_config, steps, tokens) | {"sigmas": np.linspace(1, 1 / steps, steps)}

    def conditionings(self) -> Sequence[Conditioning]:
        return ()

    def build(self) -> nn.Module:
        return HunyuanNetwork(super().build(), takes_glyphs=isinstance(self.text_encoder, QwenAndGlyphs))

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        return network(noisy, time * 1000, batch)

    def pretrained_weights(self) -> Weights:
        """A file may have Tencent's names, with q, k and v apart or fused."""
        stored = dequantised(read_weights(self.weight_files()), str(self.location))
        own = self._shapes()
        ours = {names.to_original(name): name for name in own}
        split = split_weights(stored.renamed(lambda name: name.removeprefix(FILE_PREFIX)), own, names.placement)
        return split.renamed(lambda name: ours.get(name, name))

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith(("norm1.linear.bias", "norm1_context.linear.bias")):
            return open_gates(shape)
        if name.startswith("proj_out.") or ".linear." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * _QUIET_START.get(name, 1.0)

    def keeps_fp32(self, name: str) -> bool:
        """The time's layers, and the norms outside the blocks."""
        is_norm = "norm" in name and ".linear." not in name and not name.startswith("transformer_blocks.")
        return is_norm or name.startswith("time_embed.")

    def original_name(self, name: str) -> str:
        return names.to_original(name)

    def save_network(self, pipeline: Path, weights: Weights, dtype: torch.dtype) -> dict[str, Any]:
        guider = "ClassifierFreeGuidance"
        write_json(pipeline / "guider" / _GUIDER_FILE, {"_class_name": guider, "guidance_scale": self._guidance})
        return super().save_network(pipeline, weights, dtype) | {"guider": ["diffusers", guider]}
