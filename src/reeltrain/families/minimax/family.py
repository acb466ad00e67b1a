"""MiniMax-H3, on diffusers' forward pass."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.conditioning.config import ConditioningConfig, TextConfig
from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import AudioEncoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.families.minimax.captions import KEYFRAME_TIME, CaptionAndFrames
from reeltrain.families.minimax.encoders import AUDIO_TAG, VIDEO_TAG, ChunkedVae, QwenVl, WaveVae
from reeltrain.families.scratch import QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import DiffusersFamily
from reeltrain.model.adapters.fusing import Placement
from reeltrain.model.adapters.updates import LowRank, Update
from reeltrain.model.precision import autocast
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Weights, read_weights

_SIGNATURE = "token_refiner.blocks.0.attn.qkv_proj.weight"
_SHIFTS = {"scheduler": 12.0, "audio_scheduler": 3.0}
_SCHEDULER = "MiniMaxH3Scheduler"
_FPS = 24
_SPACE = 32  # the rotary positions that a square frame spans
# (diffusers, MiniMax). Layers that MiniMax fuses or reorders are left to `placement`.
_ORIGINAL_NAMES = Renames(
    ("^transformer_blocks", "blocks"),
    ("refiner_blocks", "blocks"),
    ("^time_embedder.linear_1", "time_embedder.proj_in"),
    ("^time_embedder.linear_2", "time_embedder.proj_out"),
    ("^proj_in", "video_patch_proj"),
    ("^audio_proj_in", "audio_patch_proj"),
    ("^context_embedder", "condition_proj"),
    ("^norm_out.norm", "final_layer.norm"),
    ("^norm_out.linear", "final_layer.adaln_proj.linear"),
    ("^proj_out", "final_layer.video_out"),
    ("^audio_proj_out", "final_layer.audio_out"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
    ("to_out.0", "out_proj"),
    ("ff.net.2", "mlp.fc2"),
)
_GATED = "ff.net.0.proj"


def _placement(name: str) -> Placement:
    original = _ORIGINAL_NAMES(name)
    if part := re.search(r"to_([qkv])(?=\.|$)", original):
        fused = original.replace(part[0], "qkv_proj")
        return Placement(fused, fused, ("qkv".index(part[1]),), 3)
    if _GATED in original:  # the gate comes first there
        swapped = original.replace(_GATED, "mlp.fc1")
        return Placement(swapped, swapped, (1, 0), 2)
    return Placement(original, original)


class _Fp32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with autocast(input.device, torch.float32):
            return super().forward(input.type_as(self.weight))


class _Modulation(nn.Module):
    """diffusers' modulation layer, without its cast of the time embedding to the weight's dtype, which may be 8-bit."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.linear, self._width = stock.linear, stock.hidden_size

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:
        return self.linear(functional.silu(time)).view(-1, 6 * self._width).chunk(6, dim=-1)


class MiniMaxH3(DiffusersFamily):
    name = "minimax-h3"
    takes: ClassVar[Mapping[str, str]] = dict.fromkeys(("text", "first_frame"), "MiniMax-H3")
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["transformer_blocks.*.attn", "transformer_blocks.*.ff"],
        "attention": ["transformer_blocks.*.attn"],
    }
    network_class = "MiniMaxH3Transformer3DModel"
    pipeline_class = "MiniMaxH3ModularPipeline"
    released = "MiniMaxAI/MiniMax-H3"
    vae_class = ChunkedVae
    text_length, text_width_key = 1024, "text_dim"
    conditions = frozenset({"text", "first_frame"})
    fixed_fps = _FPS
    placement = staticmethod(_placement)
    original_names = _ORIGINAL_NAMES
    linear_sigmas = True

    audio_encoder: AudioEncoder

    def __init__(self, source: ModelSource) -> None:
        if any(name.endswith("adaln_t_table") for name in source.single_file or ()):
            raise ReeltrainError(
                f"{source.transformer()} is a pruned MiniMax-H3, which diffusers cannot run. Train on the whole model: "
                "a LoRA with the default targets fits the pruned one too."
            )
        self.audio_encoder = WaveVae(source.component("audio_vae", self.released))
        super().__init__(source)
        config, vae = self.network_config, self.autoencoder
        if source.config.from_scratch:
            config["audio_in_channels"] = self.audio_encoder.frame_shape[1]
        self.require_match("vae", vae.channels, config["in_channels"])
        self.require_match("audio_vae", self.audio_encoder.frame_shape[1], config["audio_in_channels"])
        own = vae.geometry if isinstance(vae, ChunkedVae) else self.geometry
        self.geometry = replace(own, patch=self.geometry.patch, alone=True)
        stored = {name: source.root.child(name).config("scheduler_config.json") for name in _SHIFTS if source.root}
        self._shift, audio_shift = (stored.get(name, {}).get("shift", usual) for name, usual in _SHIFTS.items())
        self._audio_ratio = audio_shift / self._shift

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        return super().recognises(source) or any(name.endswith(_SIGNATURE) for name in source.single_file or ())

    def open_text_encoder(self) -> TextEncoder:
        if not (qwen := self.language_model("qwen3_vl", "Qwen3-VL")):
            return super().open_text_encoder()
        return self.source.open_text(QwenVl, qwen, self.source.text_options(self.text_length))

    def defaults(self) -> dict[str, Any]:
        return {
            "data": {"frames": 124, "fps": _FPS, "max_pixels": 768 * 1344},
            "objective": {"shift": self._shift},
            "losses": {"guidance": {} if self.has_weights else None},
            "sampling": {"steps": 49, "guidance": 1.0},
        }

    def scheduler_config(self) -> dict[str, Any]:
        """Returns the flow-matching Euler scheduler, which equals MiniMax's with time and velocity reversed."""
        return {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": self._shift}

    def save_index(self, pipeline: Path, index: dict[str, Any], scheduler: Any) -> None:
        shift = scheduler.config.get("shift") or scheduler.config["flow_shift"]
        for name, own in zip(_SHIFTS, (shift, shift * self._audio_ratio), strict=True):
            write_json(pipeline / name / "scheduler_config.json", {"_class_name": _SCHEDULER, "shift": own})
        modular = index | {name: ["diffusers", _SCHEDULER] for name in _SHIFTS}
        for name, entry in modular.items():
            if isinstance(entry, list):  # diffusers prefers the folders beside the index to the model that it names
                place = {"pretrained_model_name_or_path": self.released, "subfolder": name}
                modular[name] = [*entry, {"type_hint": entry, **place}]
        if index["_class_name"]:
            write_json(pipeline / "modular_model_index.json", modular | {"_blocks_class_name": "MiniMaxH3Blocks"})

    def audio_time(self, time: Tensor, heard: Tensor | None = None) -> Tensor:
        """Converts the video's time to the audio's, by replacing one scheduler's shift with the other's."""
        return self._audio_ratio * time / (1 + (self._audio_ratio - 1) * time)

    def conditionings(self) -> Sequence[Conditioning]:
        return ()

    def own_conditionings(self, config: ConditioningConfig) -> Mapping[str, Conditioning | None]:
        both = CaptionAndFrames(config.text or TextConfig(), config.first_frame, self.text_encoder, self.autoencoder)
        return {"text": both, "first_frame": None}

    def build(self) -> nn.Module:
        network: Any = super().build()
        for name, layer in list(network.named_modules()):
            if isinstance(layer, nn.Linear) and self.keeps_fp32(name):
                network.set_submodule(name, _Fp32Linear(layer.in_features, layer.out_features))
        for block in network.transformer_blocks:
            block.adaln_proj = _Modulation(block.adaln_proj)
        return network

    def predict(self, network: nn.Module, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        """Packs text, keyframes, audio and video into one sequence. The network's time and velocity are reversed."""
        assert batch.audio, "the family has an audio encoder"
        inputs, sound, patch = batch.inputs, batch.audio.inputs["noisy"], self.geometry.patch
        both = torch.cat([inputs["keyframes"], noisy], dim=2)
        sizes = [size for pair in zip(both.shape[2:], patch, strict=True) for size in (pair[0] // pair[1], pair[1])]
        patches = both.reshape(1, -1, *sizes).permute(0, 2, 4, 6, 1, 3, 5, 7)  # [1, T, H, W, C, patch...]
        given = inputs["keyframes"].shape[2] * sizes[2] * sizes[4]
        lengths = [inputs["text"].shape[1], given, sound.shape[1] * sound.shape[2], math.prod(sizes[::2]) - given]
        text_rows, given_rows, sound_rows, own_rows = torch.arange(sum(lengths), device=time.device).split(lengths)

        def by_segment(*values: int) -> Tensor:
            segments = zip(lengths[-len(values) :], values, strict=True)
            return torch.cat([own_rows.new_full((length,), value) for length, value in segments])

        video, audio = network(
            patches.flatten(4).flatten(1, 3),
            sound.flatten(1, 2)[..., 0],
            inputs["text"],
            timestep=1 - torch.cat([time, batch.audio.inputs["time"], time.clamp(max=KEYFRAME_TIME)]),
            timestep_indices=by_segment(0, 2, 1, 0),
            token_tags=torch.cat([inputs["tags"][0], by_segment(VIDEO_TAG, AUDIO_TAG, VIDEO_TAG)]),
            position_ids=self._positions(lengths[0], inputs["ends"][0], sound.shape[2], noisy.shape[2:]),
            video_indices=torch.cat([given_rows, own_rows]),
            audio_indices=sound_rows,
            text_indices=text_rows,
            return_dict=False,
        )
        video = video.view(patches.shape).permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(both.shape)
        return -video[:, :, -noisy.shape[2] :], -audio.view(sound.shape)

    def _positions(self, text: int, ends: Tensor, sound: int, cells: Sequence[int]) -> Tensor:
        """Returns rotary positions [tokens, 3]. Time counts audio latent frames from the end of the text."""
        count, (frames, height, width) = partial(torch.arange, device=ends.device), cells
        rows, columns = (
            _SPACE * (0.5 + (count(0, side, step) - side / 2) / math.sqrt(height * width))
            for side, step in zip((height, width), self.geometry.patch[1:], strict=True)
        )
        cycle, numbers = self.geometry.cycle, count(frames)
        within = numbers % len(cycle) if cycle else numbers
        starts = (within * self.geometry.stride.frames - self.geometry.stride.frames + 1).clamp(min=0)
        starts = starts + numbers // len(cycle) * sum(cycle) if cycle else starts
        per_frame = self.audio_encoder.rate / self.audio_encoder.hop / _FPS
        keyframes = torch.cartesian_prod(
            text + ends * per_frame * (self.geometry.pixel_frames(frames) - 1), rows, columns
        )
        sides = torch.cartesian_prod(
            torch.stack([columns[0], columns[-1]]), rows.new_zeros(1), text + count(sound).float()
        )
        video = torch.cartesian_prod(text + per_frame * starts, rows, columns)
        return torch.cat([functional.pad(count(text)[:, None].float(), (0, 2)), keyframes, sides.flip(1), video])

    def pretrained_weights(self) -> Weights:
        """Reads folders and single files. A file's fused weight holds all of q, then k, then v, as in ComfyUI."""
        return self.single_file_weights(unused=r"rope\.inv_freq$")

    def in_own_order(self, updates: dict[str, Callable[[], Update]], file: Path) -> dict[str, Callable[[], Update]]:
        """Reorders DiffSynth's LoRAs, known by peft's adapter name, which interleave q, k and v for each head."""
        if not any(".lora_B.default." in key for key in read_weights([file])):
            return updates

        def stacked(read: Callable[[], Update]) -> Update:
            if not isinstance(update := read(), LowRank):
                raise ReeltrainError(f"{file} is DiffSynth's, and no plain LoRA. Merge it with DiffSynth.")
            by_head = update.up.unflatten(0, (self.network_config["num_attention_heads"], 3, -1))
            return LowRank(update.down, by_head.transpose(0, 1).flatten(0, 2))

        return {name: partial(stacked, read) if "qkv_proj" in name else read for name, read in updates.items()}

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith("adaln_proj.linear.bias"):
            return open_gates((shape[0] // 3,)).repeat(3)  # for video, text and audio
        if "proj_out." in name or ".linear." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * (
            QUIET_TIME if name.startswith("time_embedder.linear_1") else 1
        )
