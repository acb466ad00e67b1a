from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.conditioning.config import FirstFrameConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning, FrameInput
from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, Tensors
from reeltrain.core.example import Example, Pixels


class FirstFrame(Conditioning):
    """Gives the network a clean first latent frame, or "condition_latents" [B, stride + C, T, H, W].

    Those are a mask channel for each frame of a latent frame, then the latents of a clip that is grey but for the
    given frames; or, where the first frame goes `alone`, one mask channel and its latent, with zeros in later frames.
    A network with an image encoder also gets "image_tokens" [B, L, D].
    """

    name = "first_frame"

    def __init__(self, config: FirstFrameConfig, autoencoder: Autoencoder, form: FrameInput) -> None:
        self._config = config
        self._autoencoder = autoencoder
        self._form = form

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        encodings = {}
        if (encoder := self._form.image_encoder) and _has_pixels(example):
            encodings["first tokens"] = _frame(encoder, example, 0)
            if self._form.encodes_last:
                encodings["last tokens"] = _frame(encoder, example, -1)
        if not _is_given(example):
            return encodings
        if not self._form.takes_last:
            return encodings | {"first": _frame(self._autoencoder, example, 0)}
        for with_last in self._endings(example):
            for number, (part, kept) in enumerate(_kept_frames(example, with_last)):
                key = f"{part.clip.key} only {kept}" if kept and part.clip else f"grey {part.shape}"
                encodings[f"{with_last} {number}"] = EncodeRequest(self._autoencoder, key, partial(_only, part, kept))
        return encodings

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        given = _is_given(example) and not (rng is not None and rng.random() < self._config.dropout)
        if not self._form.in_channels:
            return with_clean_start(batch, encoded["first"]["mean"]) if given else batch
        if self._form.alone:
            return self._with_first_alone(batch, encoded) if given else batch
        if self._form.image_encoder:
            tokens = torch.cat([encoded[name]["tokens"] for name in ("first tokens", "last tokens") if name in encoded])
            batch = batch.with_inputs(image_tokens=tokens[None] * given)
        if not given:
            _, channels, *cells = batch.latents.shape
            return batch.with_inputs(condition_latents=torch.zeros(1, self._stride + channels, *cells))
        with_last = self._endings(example)[-1] and (rng is None or rng.random() < self._config.last)
        parts = [
            self._with_mask(encoded[f"{with_last} {number}"]["mean"], part.shape.frames, kept)
            for number, (part, kept) in enumerate(_kept_frames(example, with_last))
        ]
        return batch.with_inputs(condition_latents=torch.cat(parts, dim=1)[None])

    def pictures(self, example: Example) -> list[Tensor]:
        if not _is_given(example):
            return []
        ends = (0, -1) if self._endings(example)[-1] else (0,)
        return [_one_frame(_clip_at(example, end), end) for end in ends]

    @property
    def _stride(self) -> int:
        return self._autoencoder.stride.frames

    def _endings(self, example: Example) -> list[bool]:
        """The possible answers to whether the last frame is given."""
        if example.known is not None:
            return [example.known.last]
        return outcomes(self._config.last)

    def _with_first_alone(self, batch: Batch, encoded: Mapping[str, Tensors]) -> Batch:
        first = encoded["first"]["mean"]
        marked = torch.cat([torch.ones_like(first[:1]), first])
        inputs = {"condition_latents": functional.pad(marked, (0, 0, 0, 0, 0, batch.latents.shape[2] - 1))[None]}
        if self._form.image_encoder:
            inputs["image_tokens"] = encoded["first tokens"]["tokens"][None]
        return batch.with_inputs(**inputs)

    def _with_mask(self, latents: Tensor, frames: int, kept: list[int]) -> Tensor:
        mask = torch.zeros(frames)
        mask[kept] = 1
        # The first frame has a latent frame to itself, and so fills all of that one's channels.
        channels = torch.cat([mask[:1].expand(self._stride - 1), mask]).view(-1, self._stride).T
        return torch.cat([channels[:, :, None, None].expand(-1, -1, *latents.shape[2:]), latents])


def _has_pixels(example: Example) -> bool:
    return example.known is None or example.known.first


def _is_given(example: Example) -> bool:
    """Giving the first frame of a still would leave nothing to learn."""
    return example.shape.frames > 1 if example.known is None else example.known.first


def with_clean_start(batch: Batch, first: Tensor) -> Batch:
    given = torch.zeros_like(batch.latents[:, :1], dtype=torch.bool)
    given[:, :, 0] = True
    return replace(batch, latents=torch.cat([first[None], batch.latents[:, :, 1:]], dim=2), given=given)


def _kept_frames(example: Example, with_last: bool) -> list[tuple[Example, list[int]]]:
    parts = example.parts
    return [(part, [0] * (n == 0) + [-1] * (with_last and n == len(parts) - 1)) for n, part in enumerate(parts)]


def _only(part: Example, kept: list[int]) -> Tensor:
    grey = torch.zeros(3, *part.shape)
    if kept and part.clip:
        grey[:, kept] = part.clip.load()[:, kept]
    return grey


def _clip_at(example: Example, end: int) -> Pixels:
    clip = example.parts[end].clip
    assert clip is not None, "an example whose frames are known has pixels"
    return clip


def _one_frame(clip: Pixels, index: int) -> Tensor:
    return clip.load()[:, [index]]


def _frame(encoder: Encoder, example: Example, end: int) -> EncodeRequest:
    return frame_request(encoder, _clip_at(example, end), end)


def outcomes(chance: float) -> list[bool]:
    """What a draw with this chance can give."""
    return [False] * (chance < 1) + [True] * (chance > 0)


def frame_request(encoder: Encoder, clip: Pixels, end: int) -> EncodeRequest:
    return EncodeRequest(encoder, f"{clip.key} frame {end}", partial(_one_frame, clip, end))
