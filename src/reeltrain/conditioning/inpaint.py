"""Inpainting, with the kinds of mask that EasyAnimate trains on."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.conditioning.config import InpaintConfig
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example, Known, Pixels
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.rng import generator

_HIDDEN = -1.0
_LOG_NOISE_MEAN, _LOG_NOISE_STD = -3.0, 0.5


class _Mask(NamedTuple):
    key: str
    load: Callable[[], Tensor]
    """[T, H, W], true where hidden."""


class Inpaint(Conditioning):
    """Gives the network "inpaint_latents" [B, 1 + C, T, H, W]: where the clip is known, and the masked clip.

    Leaving them out means zeros, which is text to video.
    """

    name = "inpaint"
    request_inputs = ("image", "last_image", "video", "mask")

    def __init__(
        self, config: InpaintConfig, autoencoder: Autoencoder, scale: float = 1.0, noisy: bool = False
    ) -> None:
        """`scale` is the mask channel's value where the clip is known. A `noisy` model saw noise on known pixels."""
        self._config = config
        self._autoencoder = autoencoder
        self._resizer = MaskResizer(autoencoder.stride)
        self._scale = scale
        self._noisy = noisy if config.noise == "auto" else config.noise

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        if example.clip is None:
            return {}
        mask = self._mask(example, example.clip)
        if mask is None:
            blank = partial(torch.full, (3, *example.shape), _HIDDEN)
            return {"clip": EncodeRequest(self._autoencoder, f"hidden {example.shape}", blank)}
        noise = self._noise_level(example, mask)
        key = f"{example.clip.key} masked by {mask.key} with noise {noise}"
        return {
            "clip": EncodeRequest(self._autoencoder, key, partial(_masked, example.clip, mask, noise)),
            "mask": EncodeRequest(self._resizer, mask.key, mask.load),
        }

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        shows_something = "mask" in encoded and encoded["mask"]["any_known"]
        if not shows_something and (rng is None or rng.random() < self._config.zero_when_hidden):
            return batch
        latents = self._autoencoder.latents(encoded["clip"], rng)
        return batch.with_inputs(inpaint_latents=torch.cat([self._mask_channels(batch, encoded, rng), latents])[None])

    def check_request(self, given: Mapping[str, Any]) -> None:
        require_video_with_mask("video" in given, "mask" in given)

    def _mask_channels(self, batch: Batch, encoded: Mapping[str, Tensors], rng: np.random.Generator | None) -> Tensor:
        known = encoded["mask"]["known"] if "mask" in encoded else torch.zeros(batch.latents.shape[2:])
        return self._scale * known[None]

    def pictures(self, example: Example) -> list[Tensor]:
        if example.clip is None or (mask := self._mask(example, example.clip)) is None:
            return []
        return [example.clip.load().masked_fill(mask.load(), 0.0)]

    def _mask(self, example: Example, clip: Pixels) -> _Mask | None:
        """Returns None if everything is hidden."""
        shape, known = example.shape, example.known
        if known is not None:
            key = f"{shape} {known.first} {known.last} {known.mask and known.mask.key}"
            return _Mask(key, partial(_asked_mask, shape, known))
        weights = dict(self._config.masks)
        if shape.frames == 1:
            weights = {"rectangle": self._config.still_rectangle, "everything": 1 - self._config.still_rectangle}
        if example.variant is None and any(weight for kind, weight in weights.items() if kind != "everything"):
            weights["everything"] = 0  # a validation item is there to show inpainting
        seed = (clip.key, example.variant or 0)
        shares = np.array(list(weights.values()))
        kind = list(weights)[generator(*seed, "mask kind").choice(len(shares), p=shares / shares.sum())]
        if kind == "everything":
            return None
        return _Mask(f"{kind} {seed}", lambda: torch.from_numpy(draw_mask(kind, shape, generator(*seed, "mask"))))

    def _noise_level(self, example: Example, mask: _Mask) -> float:
        if not self._noisy:
            return 0.0
        if example.variant is None:
            return self._config.sampling_noise
        return math.exp(generator(mask.key, "noise level").normal(_LOG_NOISE_MEAN, _LOG_NOISE_STD))


def require_video_with_mask(has_video: bool, has_mask: bool) -> None:
    if has_video != has_mask:
        raise ReeltrainError(
            "A video and a mask go together. Give both (--video and --mask, or `video` and `mask`); white in the mask "
            "is generated anew."
        )


def _asked_mask(shape: Shape, known: Known) -> Tensor:
    hidden = torch.ones(shape, dtype=torch.bool) if known.mask is None else known.mask.load().mean(0) > 0
    hidden[0] &= not known.first
    hidden[-1] &= not known.last
    return hidden


def _masked(clip: Pixels, mask: _Mask, noise_level: float) -> Tensor:
    pixels = clip.load().masked_fill(mask.load(), _HIDDEN)
    if not noise_level:
        return pixels
    noise = torch.from_numpy(generator(mask.key, "noise").standard_normal(pixels.shape, dtype=np.float32))
    return torch.where(pixels == _HIDDEN, pixels, pixels + noise_level * noise)  # as in the original, black stays black


class MaskResizer(Encoder):
    """Resizes a mask of hidden pixels to each latent cell's "known" share. An `Encoder`, so that it is cached."""

    role = "masks"

    def __init__(self, stride: Shape) -> None:
        self._geometry = Geometry(stride=stride)

    def settings(self) -> dict[str, Any]:
        return {"stride": self._geometry.stride}

    def encode(self, value: Tensor) -> Tensors:
        cells = self._geometry.latent_shape(Shape(*value.shape))
        # Resizing samples the mask, and so can miss all that is known, such as a last frame.
        return {"known": resize_mask(~value, cells), "any_known": ~value.all()}


def resize_mask(mask: Tensor, cells: Shape) -> Tensor:
    """Resizes `mask` [T, H, W]. As in a causal VAE, its first frame alone makes the first latent frame."""
    parts = [
        functional.interpolate(part[None, None].float(), (length, *cells[1:]), mode="trilinear")[0, 0]
        for part, length in ((mask[:1], 1), (mask[1:], cells.frames - 1))
        if length
    ]
    return torch.cat(parts)


Painter = Callable[[np.ndarray, np.random.Generator], None]

_MOST_KEPT_FRAMES = 4


def draw_mask(kind: str, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Returns a mask [T, H, W] that is true where the clip is hidden."""
    mask = np.zeros(shape, bool)
    _PAINTERS[kind](mask, rng)
    return mask


def _between(low: int, high: int, rng: np.random.Generator) -> int:
    """Draws an integer from `low` to `high`, but at least 1, for very small frames."""
    return int(rng.integers(max(low, 1), max(high, low, 1), endpoint=True))


def _rectangle(mask: np.ndarray, rng: np.random.Generator) -> None:
    spans = []
    for size in mask.shape[1:]:
        side = _between(size // 4, 3 * size // 4, rng)
        start = int(rng.integers(size)) - side // 2
        spans.append(slice(max(start, 0), start + side))
    mask[:, spans[0], spans[1]] = True


def _everything(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[:] = True


def _after_start(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[_between(1, min(_MOST_KEPT_FRAMES, len(mask) - 1), rng) :] = True


def _between_ends(mask: np.ndarray, rng: np.random.Generator) -> None:
    kept = _between(1, min(_MOST_KEPT_FRAMES, (len(mask) - 1) // 2), rng)
    mask[kept:-kept] = True


def _passing_rectangle(mask: np.ndarray, rng: np.random.Generator) -> None:
    middle = len(mask) // 2
    _rectangle(mask[rng.integers(middle) : rng.integers(middle, len(mask))], rng)


def _pixels(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[:] = rng.integers(2, size=mask.shape, dtype=bool)


def _boxes(mask: np.ndarray, rng: np.random.Generator) -> None:
    for frame in rng.permutation(len(mask))[: _between(1, len(mask) // 2, rng)]:
        height, width = (_between(1, size // 4, rng) for size in mask.shape[1:])
        top, left = rng.integers(mask.shape[1] - height + 1), rng.integers(mask.shape[2] - width + 1)
        mask[frame, top : top + height, left : left + width] = True


def _oval(mask: np.ndarray, rng: np.random.Generator, *, is_round: bool) -> None:
    short = min(mask.shape[1:])
    radii = [_between(short // 8, short // 4, rng) for _ in range(2)]
    rows, columns = (
        (np.arange(size) - rng.integers(size)) / (radii[0] if is_round else radius)
        for size, radius in zip(mask.shape[1:], radii, strict=True)
    )
    mask[:] = rows[:, None] ** 2 + columns**2 < 1


def _frames(mask: np.ndarray, rng: np.random.Generator) -> None:
    mask[rng.random(len(mask)) < 0.5] = True


_PAINTERS: dict[str, Painter] = {
    "rectangle": _rectangle,
    "everything": _everything,
    "after_start": _after_start,
    "between_ends": _between_ends,
    "passing_rectangle": _passing_rectangle,
    "pixels": _pixels,
    "boxes": _boxes,
    "ellipse": lambda mask, rng: _oval(mask, rng, is_round=False),
    "disc": lambda mask, rng: _oval(mask, rng, is_round=True),
    "frames": _frames,
}
