"""MiniMax-H3's two VAEs, and its text encoder, which also sees the given frames."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.encoder import Tensors, to_bytes
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.encoders.text import PretrainedText, TextOptions, keep_layers
from reeltrain.encoders.vae import DiffusersAudioVae, DiffusersVae
from reeltrain.families.minimax.files import video_vae_file
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.writing import copy_files

VIDEO_TAG, TEXT_TAG, AUDIO_TAG = 0, 1, 2
_LAYERS = 50
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_KEYFRAME_SEED = 42
_LAST_CHUNK = 2  # latent frames
_PIXELS_PER_TOKEN = 32 * 32
_MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
_PROCESSOR = {  # the released one's settings
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


@dataclass(frozen=True)
class ChunkedGeometry(Geometry):
    """A clip is one frame, or whole chunks and the start of one more: 17 n + 5 frames give 5 n + 2 latent frames."""

    def pixel_frames(self, latent_frames: int) -> int:
        chunks, rest = divmod(latent_frames, len(self.cycle))
        return chunks * sum(self.cycle) + sum(self.cycle[:rest])

    def legal_frames(self, frames: int) -> int:
        tail = self.pixel_frames(_LAST_CHUNK)
        return 1 if frames < tail else frames - (frames - tail) % sum(self.cycle)

    def latent_shape(self, shape: Shape) -> Shape:
        frames = 1 if shape.frames == 1 else shape.frames // sum(self.cycle) * len(self.cycle) + _LAST_CHUNK
        return super().latent_shape(shape)._replace(frames=frames)


class ChunkedVae(DiffusersVae):
    class_name = "AutoencoderKLMiniMaxH3"
    from_file = staticmethod(video_vae_file)

    def __init__(self, location: Any, config: dict[str, Any], options: Any) -> None:
        super().__init__(location, config, options)
        frames, side = (math.prod(config[f"{axis}_downsample_factors"]) for axis in ("temporal", "spatial"))
        self.channels, self.stride = config["latent_channels"], Shape(frames, side, side)
        cycle = (1, *[frames] * (config["clip_length"] // frames))
        self.geometry = ChunkedGeometry(self.channels, self.stride, cycle=cycle)

    def with_tiling(self, tiling: bool) -> "ChunkedVae":
        return self

    def set_tiling(self, enabled: bool) -> None:
        """Does nothing: tiling is part of this model, and always on."""

    def placeholder(self, value: Tensor) -> Tensors:
        zeros = torch.zeros(self.channels, *self.geometry.latent_shape(Shape(*value.shape[1:])))
        return {"mean": zeros, "std": zeros}

    def encode_batch(self, pixels: Tensor) -> Tensors:
        mean, std = _by_channel(pixels, _IMAGENET_MEAN, _IMAGENET_STD)
        posterior = self.module.encode(((pixels.float() + 1) / 2 - mean) / std).latent_dist
        mean, std = self._statistics(pixels)
        return {"mean": (posterior.mean.float() - mean) / std, "std": posterior.std.float() / std}

    def decode_batch(self, latents: Tensor) -> Tensor:
        """Repeats the last latent frame of a short clip, since the VAE needs a chunk and the start of the next."""
        length, (mean, std) = latents.shape[2], self._statistics(latents)
        missing = max(len(self.geometry.cycle) + _LAST_CHUNK - length, 0)
        pixels = self.module.decode(functional.pad(latents * std + mean, (0, 0, 0, 0, 0, missing), "replicate")).sample
        mean, std = _by_channel(pixels, _IMAGENET_MEAN, _IMAGENET_STD)
        return 2 * (pixels[:, :, : self.geometry.pixel_frames(length)].float() * std + mean) - 1

    def keyframe(self, encoded: Tensors) -> Tensor:
        """Returns a given frame's latents as MiniMax makes them: a posterior sample with a fixed seed, in fp16."""
        noise = torch.randn(encoded["mean"].shape, generator=torch.Generator().manual_seed(_KEYFRAME_SEED))
        mean, std = self._statistics(noise)
        return (((encoded["mean"] + encoded["std"] * noise) * std + mean).half().float() - mean) / std

    def _statistics(self, like: Tensor) -> list[Tensor]:
        return _by_channel(like, self.config["latents_mean"], self.config["latents_std"])


def _by_channel(like: Tensor, *rows: Any) -> list[Tensor]:
    return [torch.tensor(row, device=like.device).view(-1, 1, 1, 1) for row in rows]


class WaveVae(DiffusersAudioVae):
    """The audio VAE, which encodes each stereo channel separately. Latents are [2, time, channels, 1]."""

    class_name = "AutoencoderKLMiniMaxH3Audio"

    def __init__(self, location: Location | None) -> None:
        super().__init__(location)
        config = self.config
        self.rate = self.output_rate = config["sampling_rate"]
        self.hop, self.frame_shape = math.prod(config["encoder_rates"]), (2, config["latent_channels"])
        self._mean, self._std = torch.tensor(config["latents_mean"]), torch.tensor(config["latents_std"])

    @torch.no_grad()
    def encode(self, value: Tensor) -> Tensors:
        latents = self.module["audio_vae"].encode(value[:, None].to(self.device)).latent_dist.mean.cpu()
        return {"mean": ((latents.mT - self._mean) / self._std)[..., None].contiguous()}

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        unscaled = (latents[..., 0].cpu() * self._std + self._mean).mT
        return self.module["audio_vae"].decode(unscaled.to(self.device)).sample[:, 0].cpu()


class Captioned(NamedTuple):
    caption: str
    frames: tuple[Tensor, ...] = ()
    """The given frames, each [3, 1, H, W]."""


class QwenVl(PretrainedText):
    """Qwen3-VL's state after 50 layers as "text", with "tags" that mark each token as text or image."""

    class_name = "Qwen3VLForConditionalGeneration"
    can_be_trained = False

    def __init__(self, location: Location, tokenizer: Location, config: dict[str, Any], options: TextOptions) -> None:
        super().__init__(location, tokenizer, config, options)
        self._processor_location = location.parent.child("processor") if location.parent.has("processor") else location
        self.sees_images = "vision_config" in config
        if config.get("text_config", config)["num_hidden_layers"] < _LAYERS:
            raise ReeltrainError(f"model.text_encoder: {location} has under {_LAYERS} layers. Name Qwen3-VL-32B.")

    @cached_property
    def _processor(self) -> Any:
        from transformers import Qwen2VLImageProcessorPil

        if self.location.is_file:
            return Qwen2VLImageProcessorPil(**_PROCESSOR, patch_size=self.config["vision_config"]["patch_size"])
        return Qwen2VLImageProcessorPil.from_pretrained(self._processor_location.path)

    def build(self) -> nn.Module:
        return _shortened(super().build())

    def read_module(self) -> nn.Module:
        qwen: Any = super().read_module()
        qwen.config.image_token_id = self.tokenizer.convert_tokens_to_ids(_MARKS[1])  # a single file does not say
        return _shortened(qwen)

    def token_ids(self, text: str) -> list[int]:
        """Tokenizes an empty caption as a space, since the network needs at least one token."""
        ids = self.tokenizer(text or " ", add_special_tokens=False, max_length=self.length, truncation=True).input_ids
        return ids or [self.tokenizer.pad_token_id]

    def placeholder(self, value: str | Captioned) -> Tensors:
        frames = () if isinstance(value, str) else value.frames
        length = self.length + sum(frame[0].numel() // _PIXELS_PER_TOKEN for frame in frames)
        return {"text": torch.zeros(length, self.width), "tags": torch.full((length,), TEXT_TAG)}

    @torch.no_grad()
    def encode(self, value: str | Captioned) -> Tensors:
        caption, frames = Captioned(value) if isinstance(value, str) else value
        marks = self.tokenizer.convert_tokens_to_ids(_MARKS)
        runs, vision = [], {}
        if frames:
            pictures = [Image.fromarray(to_bytes(frame)[0].numpy()) for frame in frames]
            vision = dict(self._processor(images=pictures, return_tensors="pt").to(self.device, self.dtype))
        for number, grid in enumerate(vision.get("image_grid_thw", ()), start=1):
            pads = [marks[1]] * (int(grid.prod()) // self._processor.merge_size**2)
            runs += [(TEXT_TAG, self.token_ids(f"<Picture {number}>: ")), (VIDEO_TAG, [marks[0], *pads, marks[2]])]
        runs.append((TEXT_TAG, self.caption_ids(caption)))
        ids = torch.tensor([[token for _, run in runs for token in run]], device=self.device)
        vision |= {"mm_token_type_ids": (ids == marks[1]).long() * bool(frames)} if self.sees_images else {}
        text = self.module(ids, torch.ones_like(ids), use_cache=False, **vision)
        return {"text": text.last_hidden_state[0].cpu(), "tags": torch.tensor([tag for tag, run in runs for _ in run])}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        if self.location.is_file:  # diffusers takes no encoder that is cut short, so the folder gets no index
            super().save(pipeline)
            if self.sees_images:
                self._processor.save_pretrained(pipeline / "processor")
            return {}
        folder = self._processor_location.path
        copy_files(
            [file for kind in ("*.json", "*.jinja", "*.txt") for file in folder.glob(kind)], pipeline / "processor"
        )
        return super().save(pipeline) | {"processor": ["transformers", "Qwen3VLProcessor"]}


def _shortened(qwen: Any) -> nn.Module:
    """Drops the head and the unused layers."""
    model = getattr(qwen, "model", qwen)
    keep_layers(getattr(model, "language_model", model), _LAYERS)
    return model
