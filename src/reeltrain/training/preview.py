"""A picture of a run's first batch."""

import textwrap
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from reeltrain.data.loader import Loader
from reeltrain.files import atomic_file
from reeltrain.interfaces.encoder import thumbnail

_MOST_SAMPLES = 16
_CELL = 128
_TEXT_WIDTH = 420
_GAP = 6


def write_first_batch(loader: Loader, path: Path) -> None:
    """A row for each sample: its first, middle and last frames as the encoder got them, its file and its caption."""
    picks = loader.stream.picks(1)[:_MOST_SAMPLES]
    left = 3 * (_CELL + _GAP) + _GAP
    sheet = Image.new("RGB", (left + _TEXT_WIDTH, len(picks) * (_CELL + _GAP) + _GAP), "white")
    for row, pick in enumerate(picks):
        example, item, top = loader.example(pick), loader.dataset.items[pick.item], _GAP + row * (_CELL + _GAP)
        thumbnails = [
            loader.supply.cache.get(encoding)["thumbnail"]
            if loader.supply.is_cached(encoding)
            else thumbnail(encoding.load())
            for encoding in loader.builder.clip_encodings(example)
        ]
        frames = torch.cat(thumbnails)
        frames = frames[sorted({0, len(frames) // 2, len(frames) - 1})]
        for column, frame in enumerate(frames.numpy()):
            sheet.paste(_fitted(frame), (_GAP + column * (_CELL + _GAP), top))
        caption = textwrap.fill(" / ".join(" | ".join(part.captions) for part in example.parts), 62, max_lines=5)
        text = f"{Path(str(item.record.source)).name}  ({example.shape})\n{caption}"
        ImageDraw.Draw(sheet).multiline_text((left, top), text, "black", ImageFont.load_default(13))
    with atomic_file(path) as partial:
        sheet.save(partial)


def _fitted(frame: np.ndarray) -> Image.Image:
    return ImageOps.contain(Image.fromarray(frame), (_CELL, _CELL), Image.Resampling.NEAREST)
