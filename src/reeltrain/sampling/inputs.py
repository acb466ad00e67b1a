"""The images, videos and masks that a user gives for one sample, read as training reads its clips."""

from pathlib import Path

import torch
from torch import Tensor

from reeltrain.conditioning.config import ReferencesConfig
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Pixels
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.data.clips import ClipSampler, Item, Picture
from reeltrain.data.config import DataConfig
from reeltrain.data.examples import clip_pixels, picture_pixels
from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from reeltrain.data.paired import pictures_in
from reeltrain.data.records import Record


def open_item(path: Path | str) -> Item:
    source = Source(str(Path(path).absolute()))
    if not Path(path).exists():
        raise ReeltrainError(f"{path} does not exist. Give the path of an image or a video.")
    return Item(Record(source), read.probe(source), read.content_digest(source), ())


def _at_rate_of(data: DataConfig) -> ClipSampler:
    return ClipSampler(DataConfig(fps=data.fps, stride=data.stride), Geometry())


def video_length(item: Item, data: DataConfig) -> int:
    return _at_rate_of(data).available(item)


def fitted(path: Path, shape: Shape, data: DataConfig) -> Pixels:
    """From the file's start, at the data's rate, cropped to fill the frame. A short one holds its last frame."""
    item, clip_sampler = open_item(path), _at_rate_of(data)
    clip = clip_sampler.clip(item, 0, size=shape[1:])
    return clip_pixels(item, clip._replace(shape=shape, window=clip.window._replace(frames=shape.frames)))


def composed(shape: Shape, video: Pixels | None, first: Pixels | None, last: Pixels | None) -> Pixels | None:
    """One clip that holds whatever is given, and is grey elsewhere."""

    def load() -> Tensor:
        clip = video.load() if video else torch.zeros(3, *shape)
        for index, frame in ((0, first), (-1, last)):
            if frame:
                clip[:, index] = frame.load()[:, 0]
        return clip

    keys = [part and part.key for part in (video, first, last)]
    return Pixels(f"{shape} from {keys}", load) if any(keys) else None


def references(
    given: list[Path | list[Path]], config: ReferencesConfig, shape: Shape
) -> tuple[tuple[Pixels, ...], ...]:
    """A list or a folder is one identity. Single pictures fill the places in order."""
    identities: list[list[Path | str]] = []
    is_open = False
    for entry in given:
        if isinstance(entry, list):
            identities.append(list(entry))
        elif entry.is_dir():
            identities.append([source.path for source in pictures_in(entry)])
            if not identities[-1]:
                raise ReeltrainError(f"{entry} holds no pictures. Name pictures, or a folder of them.")
        elif is_open and len(identities[-1]) < config.views:
            identities[-1].append(entry)
        else:
            identities.append([entry])
        is_open = not (isinstance(entry, list) or entry.is_dir())
    if len(identities) > config.identities or any(len(views) > config.views for views in identities):
        raise ReeltrainError(
            f"The model has room for {config.identities} x {config.views} references (identities x views), and "
            f"{' + '.join(str(len(views)) for views in identities)} are given. Give fewer."
        )
    items = [[open_item(path) for path in views] for views in identities]
    return tuple(
        tuple(picture_pixels(Picture(item.record.source, item.info, item.digest), shape[1:]) for item in views)
        for views in items
    )
