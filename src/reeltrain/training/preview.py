"""A picture of a run's first batch."""

from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from reeltrain.core.encoder import thumbnail
from reeltrain.core.files import atomic_file
from reeltrain.data.loader import Loader
from reeltrain.data.media.write import legible, wrapped

_MOST_SAMPLES = 16
_CELL = 128
_TEXT_WIDTH = 420
_GAP = 6
_FONT_SIZE, _LINE = 13, 18


def write_first_batch(loader: Loader, path: Path) -> None:
    """A row for each sample: its first, middle and last frames as the encoder got them, its file and its caption."""
    visits = loader.order.visits(1)[:_MOST_SAMPLES]
    left = 3 * (_CELL + _GAP) + _GAP
    sheet = Image.new("RGB", (left + _TEXT_WIDTH, len(visits) * (_CELL + _GAP) + _GAP), "white")
    for row, visit in enumerate(visits):
        example, item, top = loader.example(visit), loader.dataset.items[visit.item], _GAP + row * (_CELL + _GAP)
        thumbnails = [
            loader.source.cache.get(encoding)["thumbnail"]
            if loader.source.is_cached(encoding)
            else thumbnail(encoding.load())
            for encoding in loader.builder.clip_encodings(example)
        ]
        frames = torch.cat(thumbnails)
        frames = frames[sorted({0, len(frames) // 2, len(frames) - 1})]
        for column, frame in enumerate(frames.numpy()):
            sheet.paste(_fitted(frame), (_GAP + column * (_CELL + _GAP), top))
        name = f"{Path(str(item.record.source)).name} ({example.shape})"
        caption = " / ".join(" | ".join(part.captions) for part in example.parts)
        below = _write(sheet, name, (left, top), lines=2)
        _write(sheet, caption, (left, below), lines=5)
    with atomic_file(path) as partial:
        sheet.save(partial)


def _write(sheet: Image.Image, text: str, corner: tuple[int, int], lines: int) -> int:
    """Returns where the next line would be."""
    text, font = legible(text, _FONT_SIZE)
    shown = list(islice(wrapped(text, font, _TEXT_WIDTH - 4 * _GAP), lines + 1))
    if shown[lines:]:
        shown[lines - 1 :] = [shown[lines - 1] + " ..."]
    for number, line in enumerate(shown):
        ImageDraw.Draw(sheet).text((corner[0], corner[1] + number * _LINE), line, "black", font)
    return corner[1] + len(shown) * _LINE


def _fitted(frame: np.ndarray) -> Image.Image:
    return ImageOps.contain(Image.fromarray(frame), (_CELL, _CELL), Image.Resampling.NEAREST)
