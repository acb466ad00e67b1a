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

from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import AudioEncoder, TextEncoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_json
from reeltrain.families.minimax.captions import KEYFRAME_TIME, CaptionAndFrames, CaptionAndReferences
from reeltrain.families.minimax.encoders import AUDIO_TAG, VIDEO_TAG, ChunkedVae, QwenVl, WaveVae
from reeltrain.families.minimax.files import TABLE, TABLE_ROWS, audio_vae_file, transformer_sizes
from reeltrain.families.minimax.layers import Fp32Linear, MinimaxBlock, Modulation, prune
from reeltrain.families.scratch import QUIET_TIME, open_gates
from reeltrain.families.source import ModelSource, has_settings
from reeltrain.families.stock import DiffusersFamily, shapes_in
from reeltrain.model.adapters.fusing import Placement
from reeltrain.model.adapters.updates import LowRank, Update
from reeltrain.model.weights.names import Renames
from reeltrain.model.weights.reading import Weights, read_weights

_SIGNATURE = "token_refiner.blocks.0.attn.qkv_proj.weight"
_SHIFTS = {"scheduler": 12.0, "audio_scheduler": 3.0}
_REFERENCES = "transformer_ref"
_SCHEDULER = "MiniMaxH3Scheduler"
_FPS = 24
_SPACE = 32  # the rotary positions that a square frame spans
# (diffusers, MiniMax). Layers that MiniMax fuses or reorders are left to `placement`.
_ORIGINAL_NAMES = Renames(
    ("^transformer_blocks", "blocks"),
    ("refiner_blocks", "blocks"),
    ("^time_embedder.linear_1", "time_embedder.proj_in"),
    ("^time_embedder.linear_2", "time_embedder.proj_out"),
    ("^time_embedder.table", TABLE),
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


def _transformer_folder(source: ModelSource) -> str:
    """References have a transformer of their own, whose tensors look like the other's."""
    if not source.is_asked_for("references"):
        has_no_other = source.root and source.root.has(_REFERENCES) and not source.root.has("transformer")
        return _REFERENCES if has_no_other else "transformer"
    location = source.transformer(_REFERENCES)
    name = Path(str(location)).name.lower()
    if not (location and (location.is_file or location.config())) or ("fl2va" in name and "ref2va" not in name):
        raise ReeltrainError(
            f"conditioning.references needs MiniMax-H3's {_REFERENCES} folder or a ref2va file, and {location} has "
            "neither. Download one, and name it as model.transformer."
        )
    return _REFERENCES


class MiniMaxH3(DiffusersFamily):
    name = "minimax-h3"
    takes: ClassVar[Mapping[str, str]] = dict.fromkeys(("text", "first_frame", "references"), "MiniMax-H3")
    presets: Mapping[str, Sequence[str]] = {
        "projections": ["transformer_blocks.*.attn", "transformer_blocks.*.ff"],
        "attention": ["transformer_blocks.*.attn"],
    }
    network_class = "MiniMaxH3Transformer3DModel"
    pipeline_class: str | None = "MiniMaxH3ModularPipeline"
    released = "MiniMaxAI/MiniMax-H3"
    vae_class = ChunkedVae
    text_length, text_width_key = 1024, "text_dim"
    conditions = frozenset({"text", "first_frame", "references"})
    fixed_fps = _FPS
    placement = staticmethod(_placement)
    original_names = _ORIGINAL_NAMES
    linear_sigmas = True

    audio_encoder: AudioEncoder

    def __init__(self, source: ModelSource) -> None:
        self._folder = _transformer_folder(source)
        self._stored = source.transformer_config(self._folder)
        if not (source.config.partial and self._stored):
            self._stored = self._stored | transformer_sizes(shapes_in(source.single_file))
        fits = has_settings(_class_name=WaveVae.class_name)
        self.audio_encoder = WaveVae(source.component("audio_vae", self.released, [audio_vae_file], fits))
        super().__init__(source)
        self.location = source.transformer(self._folder)
        self._table_rows = 0 if source.config.from_scratch else self._stored.get(TABLE_ROWS, 0)
        if self._table_rows:  # which diffusers cannot run
            self.network_config[TABLE_ROWS], self.pipeline_class = self._table_rows, None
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
        in_file = any(name.endswith(_SIGNATURE) for name in source.single_file or ())
        classes = (source.transformer_config(folder).get("_class_name") for folder in ("transformer", _REFERENCES))
        return in_file or cls.network_class in classes

    def stored_config(self) -> dict[str, Any]:
        return dict(self._stored)

    def open_text_encoder(self) -> TextEncoder:
        if not (qwen := self.language_model("qwen3_vl(_text)?", "Qwen3-VL", width=self._stored.get("text_dim"))):
            return super().open_text_encoder()
        return self.source.open_text(QwenVl, qwen, self.source.text_options(self.text_length), default=self.released)

    def defaults(self) -> dict[str, Any]:
        references = {"dropout": 0.0}  # the model has no guidance that would steer away from none
        return {
            "data": {"frames": 124, "fps": _FPS, "max_pixels": 768 * 1344},
            "conditioning": {"references": references} if self.source.is_asked_for("references") else {},
            "objective": {"shift": self._shift, "still_shift": 1.0},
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
        kind = CaptionAndReferences if config.references else CaptionAndFrames
        return {"text": kind(config, self.text_encoder, self.autoencoder), "first_frame": None, "references": None}

    def build(self) -> nn.Module:
        network = self._class.from_config({key: v for key, v in self.network_config.items() if key != TABLE_ROWS})
        if self._table_rows:
            prune(network, self._table_rows)
        for block in network.transformer_blocks:
            block.adaln_proj = Modulation(block.adaln_proj, is_pruned=bool(self._table_rows))
        network.transformer_blocks = nn.ModuleList(map(MinimaxBlock, network.transformer_blocks))
        for name, layer in list(network.named_modules()):
            if isinstance(layer, nn.Linear) and self.keeps_fp32(name):
                network.set_submodule(name, Fp32Linear(layer.in_features, layer.out_features))
        return network

    def keeps_fp32(self, name: str) -> bool:
        return super().keeps_fp32(name) or bool(self._table_rows and ".linear." in name)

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
            position_ids=self._positions(lengths[0], inputs, sound.shape[2], noisy.shape[2:]),
            video_indices=torch.cat([given_rows, own_rows]),
            audio_indices=sound_rows,
            text_indices=text_rows,
            return_dict=False,
        )
        video = video.view(patches.shape).permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(both.shape)
        return -video[:, :, -noisy.shape[2] :], -audio.view(sound.shape)

    def _positions(self, text: int, inputs: Mapping[str, Tensor], sound: int, cells: Sequence[int]) -> Tensor:
        """Returns rotary positions [tokens, 3]. Time counts audio latent frames, after the text and the references."""
        count, (frames, height, width) = partial(torch.arange, device=inputs["text"].device), cells
        rows, columns = (
            _SPACE * (0.5 + (count(0, side, step) - side / 2) / math.sqrt(height * width))
            for side, step in zip((height, width), self.geometry.patch[1:], strict=True)
        )
        cycle, numbers = self.geometry.cycle, count(frames)
        within = numbers % len(cycle) if cycle else numbers
        starts = (within * self.geometry.stride.frames - self.geometry.stride.frames + 1).clamp(min=0)
        starts = starts + numbers // len(cycle) * sum(cycle) if cycle else starts
        per_frame = self.audio_encoder.rate / self.audio_encoder.hop / _FPS
        if "ends" in inputs:
            start, given = text, inputs["ends"][0] * per_frame * (self.geometry.pixel_frames(frames) - 1)
        else:  # each reference takes one unit of time
            start, given = text + inputs["keyframes"].shape[2], count(inputs["keyframes"].shape[2]).float()
        keyframes = torch.cartesian_prod(text + given, rows, columns)
        sides = torch.cartesian_prod(
            torch.stack([columns[0], columns[-1]]), rows.new_zeros(1), start + count(sound).float()
        )
        video = torch.cartesian_prod(start + per_frame * starts, rows, columns)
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

    def in_order_of(self, format_name: str, updates: dict[str, Update]) -> dict[str, Update]:
        def by_head(update: Update) -> Update:
            if not isinstance(update, LowRank):  # which the format refuses
                return update
            stacked = update.up.unflatten(0, (3, self.network_config["num_attention_heads"], -1))
            return LowRank(update.down, stacked.transpose(0, 1).flatten(0, 2))

        fused = [name for name in updates if "qkv_proj" in name and format_name == "diffsynth"]
        return updates | {name: by_head(updates[name]) for name in fused}

    def fp32_in_original(self, weights: Weights) -> dict[str, Tensor]:
        """ComfyUI reads the rotary frequencies from the file, where diffusers computes them."""
        count, base = self.network_config["rope_freq_dim"], self.network_config["rope_theta"]
        table = {TABLE: weights[TABLE].float()} if self._table_rows else {}
        return table | {"rope.inv_freq": 1 / base ** (torch.arange(count) / count)}

    def save_network(self, pipeline: Path, weights: Weights, dtype: torch.dtype) -> dict[str, Any]:
        entry = super().save_network(pipeline, weights, dtype)["transformer"]
        (pipeline / "transformer").rename(pipeline / self._folder)
        return {self._folder: entry}

    def initial_weight(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        if name.endswith("adaln_proj.linear.bias"):
            return open_gates((shape[0] // 3,)).repeat(3)  # for video, text and audio
        if "proj_out." in name or ".linear." in name:
            return torch.zeros(shape)
        return super().initial_weight(name, shape, rng) * (
            QUIET_TIME if name.startswith("time_embedder.linear_1") else 1
        )
