"""The frozen networks whose features are compared (I3D, V-JEPA 2, DINOv2), and the cache of those features."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of, file_digest
from reeltrain.core.progress import progress
from reeltrain.core.threads import prefetch
from reeltrain.data.cache.folder import CacheFolder, claim, read_entry, write_entry
from reeltrain.data.media.read import DECODER_VERSION
from reeltrain.data.media.source import MediaError
from reeltrain.data.records import Skip
from reeltrain.encoders.pretrained import read_pretrained, significant
from reeltrain.model.precision import autocast, tf32
from reeltrain.model.weights.location import Location, locate
from reeltrain.sampling.metrics import i3d
from reeltrain.sampling.metrics.clips import Cut
from reeltrain.sampling.metrics.i3d import read_i3d

_VERSION = 1
"""Part of each detector's digest. Raise it when the features change, to invalidate cached ones."""
_FRAMES_AT_ONCE = 128
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def central_square(clip: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Converts uint8 [T, H, W, 3] to [T, 3, S, S] in [0, 1]."""
    height, width = clip.shape[1:3]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    frames = torch.as_tensor(np.array(clip[:, top : top + side, left : left + side]))
    return frames.to(device).permute(0, 3, 1, 2) / 255


def normalised(frames: Tensor) -> Tensor:
    mean, deviation = (frames.new_tensor(values).view(3, 1, 1) for values in _IMAGENET)
    return (frames - mean) / deviation


class Detector(ABC):
    """A feature extractor. Its weights load with the first clip, and leave the device on `unload`."""

    kind: ClassVar[str]
    fewest_frames: ClassVar[int] = 2
    side: int
    """The side of the network's largest input."""

    def __init__(self, location: Location, device: torch.device) -> None:
        self.location, self.device = location, device
        self._network: nn.Module | None = None

    @cached_property
    def digest(self) -> str:
        weights = [file_digest(file) for file in self.location.weight_files()]
        return digest_of(_VERSION, self.kind, weights, significant(self.location.config()))

    def require_frames(self, frames: int, key: str) -> None:
        if frames < self.fewest_frames:
            raise ReeltrainError(
                f"{key}: {self.location} needs {self.fewest_frames} frames or more, not {frames}. Score longer clips."
            )

    def batch_size(self, frames: int) -> int:
        """Returns 1 on a CPU, where batching gains nothing and would change the features' last bits."""
        return 1 if self.device.type == "cpu" else max(_FRAMES_AT_ONCE // frames, 1)

    @torch.no_grad()
    def features(self, clips: Iterable[np.ndarray | Tensor]) -> np.ndarray:
        """uint8 [N, T, H, W, 3], or a list of such clips, to float32 [N, D]. Only the central square is seen."""
        if self._network is None:
            self._network = self._read().requires_grad_(False).eval().to(self.device)
        rows = []
        with autocast(self.device, torch.float32), tf32(False):  # so that a score means the same on every card
            for shape, alike in groupby(clips, lambda clip: tuple(clip.shape)):
                group, size = list(alike), self.batch_size(shape[0])
                for first in range(0, len(group), size):
                    pixels = torch.stack(
                        [self._resized(central_square(clip, self.device)) for clip in group[first : first + size]]
                    )
                    rows.append(self._embed(self._network, pixels).cpu())
        features = torch.cat(rows)
        if not features.isfinite().all():
            raise ReeltrainError(f"{self.location} gave NaN or infinity. Download or copy it again.")
        return features.numpy()

    def unload(self) -> None:
        if self._network is not None and self.device.type != "cpu":
            self._network = None
            torch.get_device_module(self.device).empty_cache()

    def _resized(self, frames: Tensor) -> Tensor:
        side = self._input_side(frames.shape[-1])
        is_larger = frames.shape[-1] > side
        return normalised(functional.interpolate(frames, (side, side), mode="bilinear", antialias=is_larger))

    def _input_side(self, side: int) -> int:
        return self.side

    @abstractmethod
    def _read(self) -> nn.Module: ...

    @abstractmethod
    def _embed(self, network: Any, pixels: Tensor) -> Tensor:
        """[B, T, 3, S, S] to [B, D]."""


class Kinetics(Detector):
    """The 400 logits of I3D, on which FVD is defined."""

    kind = "i3d"
    fewest_frames = i3d.FEWEST_FRAMES
    side = i3d.SIDE

    def _read(self) -> nn.Module:
        return i3d.I3D(read_i3d(self.location.weight_files()[0]))

    def _resized(self, frames: Tensor) -> Tensor:
        """Resizes without antialiasing, as the papers do."""
        return functional.interpolate(frames, (self.side, self.side), mode="bilinear") * 2 - 1

    def _embed(self, network: Any, pixels: Tensor) -> Tensor:
        return network(pixels.transpose(1, 2))


class VideoJepa(Detector):
    """The output of V-JEPA 2's attentive pooler, as in the JEDi metric; with no pooler, the mean token."""

    kind = "vjepa2"

    def __init__(self, location: Location, device: torch.device) -> None:
        super().__init__(location, device)
        config = location.config()
        self.side = config["crop_size"]
        self._has_pooler = "VJEPA2ForVideoClassification" in config.get("architectures", ())

    def _read(self) -> nn.Module:
        from transformers import VJEPA2ForVideoClassification, VJEPA2Model

        model_class = VJEPA2ForVideoClassification if self._has_pooler else VJEPA2Model
        return read_pretrained(model_class, self.location, torch.float32)

    def _embed(self, network: Any, pixels: Tensor) -> Tensor:
        encoder = network.vjepa2 if self._has_pooler else network
        tokens = encoder(pixel_values_videos=pixels, skip_predictor=True).last_hidden_state
        return _normalised(network.pooler(tokens) if self._has_pooler else tokens.mean(1))


class Dino(Detector):
    """DINOv2 sees single frames: its class token gives the appearance, and the changes of its patches the motion."""

    kind = "dinov2"
    _FEWEST_PATCHES, _MOST_PATCHES = 8, 16  # along a side

    def __init__(self, location: Location, device: torch.device) -> None:
        super().__init__(location, device)
        self._patch = location.config()["patch_size"]
        self.side = self._MOST_PATCHES * self._patch

    def _read(self) -> nn.Module:
        from transformers import AutoModel

        return read_pretrained(AutoModel, self.location, torch.float32)

    def _input_side(self, side: int) -> int:
        """Returns a side near the frames', since enlarging them further would add work and no detail."""
        return min(max(-(-side // self._patch), self._FEWEST_PATCHES), self._MOST_PATCHES) * self._patch

    def _embed(self, network: Any, pixels: Tensor) -> Tensor:
        grid = pixels.shape[-1] // self._patch
        tokens = _normalised(network(pixel_values=pixels.flatten(0, 1)).last_hidden_state)
        tokens = tokens.unflatten(0, pixels.shape[:2])  # [B, T, class and registers and patches, C]
        patches = tokens[:, :, -grid * grid :].unflatten(2, (grid, grid))
        return torch.cat([tokens[:, :, 0].mean(1), motion_features(patches)], dim=1)


def _normalised(features: Tensor) -> Tensor:
    """Scales features as KVD's kernel expects."""
    return functional.layer_norm(features, features.shape[-1:])


_CHANNEL_GROUPS = 32
_LONG_LAG = 4
_NOISE = 0.05  # a change this small is that of compression
# The typical value of dinov2-small on real footage, and a weight that balances motion and appearance.
_CHANGE, _JERK, _DRIFT = (0.5, 6.0), (0.55, 12.0), (0.0, 10.0)


def motion_features(patches: Tensor) -> Tensor:
    """[B, T, H, W, C] to [B, 128]: for groups of channels, how much they change, how smoothly, and which way.

    Jerk is the change over one frame as a share of that over four. Drift is Reichardt's detector: what one patch
    holds now, its neighbour holds next. It changes sign when a clip is played backwards.
    """

    def pooled(values: Tensor) -> Tensor:
        means = functional.adaptive_avg_pool1d(values.mean((1, 2, 3)), _CHANNEL_GROUPS)
        return means.sign() * means.abs().sqrt()

    lags = (1, min(_LONG_LAG, patches.shape[1] - 1))
    short, long = (pooled((patches[:, lag:] - patches[:, :-lag]).square()) for lag in lags)
    parts = [(long, _CHANGE), (short / (long + _NOISE), _JERK)]
    moving = patches - patches.mean(1, keepdim=True)
    for along in (moving, moving.transpose(2, 3)):
        now, then = along[:, :-1], along[:, 1:]
        parts.append((pooled(now[:, :, :-1] * then[:, :, 1:] - now[:, :, 1:] * then[:, :, :-1]), _DRIFT))
    return torch.cat([(values - usual) * weight for values, (usual, weight) in parts], dim=1)


_BY_MODEL_TYPE: dict[str, type[Detector]] = {"vjepa2": VideoJepa, "dinov2": Dino, "dinov2_with_registers": Dino}


def load_detector(name: str | Path, device: torch.device | str = "cpu", key: str = "--features") -> Detector:
    """Opens an I3D file, or a V-JEPA 2 or DINOv2 model on disk or on the hub. `key` names the option in errors."""
    location = locate(str(name), key)
    detector = Kinetics if location.is_file else _BY_MODEL_TYPE.get(location.config().get("model_type", ""))
    if detector is None:
        raise ReeltrainError(
            f"{key}: {name} is not a detector that reeltrain knows. Name an I3D file (i3d_torchscript.pt), or a "
            "V-JEPA 2 or DINOv2 model in the layout of transformers, such as facebook/dinov2-small."
        )
    return detector(location, torch.device(device))


_ROLE = "features"


class ClipFeatures(NamedTuple):
    cuts: list[Cut]
    features: np.ndarray  # [N, D], a row for each cut that could be decoded
    skipped: list[Skip]


@dataclass
class FeatureCache:
    """Extracts each clip's features once. Only one batch, and one clip per worker, are in memory."""

    detector: Detector
    folder: CacheFolder
    workers: int
    _failures: dict[str, str] = field(default_factory=dict)

    def describe(self, cuts: Sequence[Cut], title: str) -> ClipFeatures:
        keys = [self._key(cut) for cut in cuts]
        rows = {key: entry[_ROLE].numpy() for key in keys if (entry := read_entry(self.folder.entry(_ROLE, key)))}
        missing = {key: cut for key, cut in zip(keys, cuts, strict=True) if not (key in rows or key in self._failures)}
        rows |= self._extract(missing, title)
        found = [(cut, rows[key]) for cut, key in zip(cuts, keys, strict=True) if key in rows]
        skipped = [Skip(cut.name, self._failures[key]) for cut, key in zip(cuts, keys, strict=True) if key not in rows]
        return ClipFeatures([cut for cut, _ in found], np.array([row for _, row in found], np.float32), skipped)

    def keep(self, cuts: Sequence[Cut], owner: Path) -> None:
        """Protects these entries from `cache --prune` for as long as `owner` exists."""
        keys = list(map(self._key, cuts))
        claim(self.folder, owner.absolute(), f"{_ROLE} {digest_of(keys)}", keys)

    def _key(self, cut: Cut) -> str:
        return digest_of(self.detector.digest, DECODER_VERSION, cut.key)

    def _extract(self, missing: dict[str, Cut], title: str) -> dict[str, np.ndarray]:
        rows: dict[str, np.ndarray] = {}
        batch: dict[str, np.ndarray] = {}
        with (
            progress(title, len(missing)) as advance,
            closing(prefetch(_read, missing.values(), self.workers)) as clips,
        ):
            for number, ((key, cut), clip) in enumerate(zip(missing.items(), clips, strict=True), start=1):
                if isinstance(clip, MediaError):
                    self._failures[key] = clip.reason
                else:
                    batch[key] = clip
                if batch and (number == len(missing) or len(batch) >= self.detector.batch_size(cut.clip.shape.frames)):
                    rows |= self._store(dict(zip(batch, self.detector.features(batch.values()), strict=True)))
                    batch.clear()
                advance()
        return rows

    def _store(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            for key, row in rows.items():
                write_entry(self.folder.entry(_ROLE, key), {_ROLE: torch.tensor(row)})
        except OSError as error:
            raise self.folder.unwritable(error) from error
        return rows


def _read(cut: Cut) -> np.ndarray | MediaError:
    try:
        return cut.read()
    except MediaError as error:
        return error
