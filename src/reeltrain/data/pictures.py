"""Reference pictures, and their fitting into a clip's frame."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from reeltrain.data.buckets import Size
from reeltrain.media import read
from reeltrain.media.source import MediaInfo, Source

_WHITE = (255, 255, 255)


class Picture(NamedTuple):
    source: Source
    info: MediaInfo
    digest: str
    frame: int = 0
    box: tuple[int, int, int, int] | None = None
    """Left, top, right and bottom, inside the frame."""

    @property
    def key(self) -> str:
        return f"{self.digest} {self.frame} {self.box}"

    def letterboxed(self, size: Size) -> np.ndarray:
        """[1, H, W, 3] in uint8: all of the picture, as large as fits, in the middle of a white frame."""
        frame = read.read_frames(self.source, self.info, [self.frame], (self.info.height, self.info.width))[0]
        picture = Image.fromarray(frame).crop(self.box)
        scale = min(size[0] / picture.height, size[1] / picture.width)
        fitted = picture.resize([max(round(side * scale), 1) for side in picture.size], Image.Resampling.LANCZOS)
        left, top = (size[1] - fitted.width) // 2, (size[0] - fitted.height) // 2
        border = left, top, size[1] - fitted.width - left, size[0] - fitted.height - top
        return np.array(ImageOps.expand(fitted, border, _WHITE))[None]
