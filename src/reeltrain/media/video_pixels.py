"""From a decoded video frame to the RGB pixels that a player shows."""

import struct

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from PIL import Image

from reeltrain.media.colour import HDR_TRANSFERS, WIDE_GAMUTS, needs_mapping, to_sdr

# Without the flags, swscale is off by several levels, halves the colour resolution and differs between processors.
_SCALING = (
    Interpolation.BICUBIC
    | Interpolation.ACCURATE_RND
    | Interpolation.BITEXACT
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.FULL_CHR_H_INP
)
_MATRICES = {  # by the code points of ITU-T H.273
    1: Colorspace.ITU709,
    4: Colorspace.FCC,
    5: Colorspace.ITU601,
    6: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    9: Colorspace.BT2020,
    10: Colorspace.BT2020,
}
_UNTAGGED = (0, 2, 3)


class Renderer:
    """Scales, converts and turns the frames of one video. Not for sharing between threads."""

    def __init__(self, first: av.VideoFrame) -> None:
        # The display matrix sends (x, y) to (ax + cy, bx + dy). Other angles snap to the nearest quarter turn.
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix is not None else (1, 0, 0, 0, 1)
        self.transposed = abs(b) > abs(a)
        across, down = (c, b) if self.transposed else (a, d)
        self._flips = tuple(axis for axis, sign in enumerate((down, across)) if sign < 0)
        self._reformatter = VideoReformatter()

    def render(self, frame: av.VideoFrame, size: tuple[int, int]) -> np.ndarray:
        height, width = size[::-1] if self.transposed else size
        if _has_alpha(frame):
            pixels = self._over_black(frame, height, width)
        elif needs_mapping(frame.color_trc, frame.color_primaries):
            pixels = _mapped(self._convert(frame, "gbrp16le", height, width) / np.float32(65535), frame)
        else:
            pixels = self._convert(frame, "rgb24", height, width)
        return np.flip(pixels.swapaxes(0, 1) if self.transposed else pixels, self._flips)

    def _over_black(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        # Before scaling, so that the colours hidden under transparent pixels cannot bleed out.
        rgba = Image.fromarray(self._convert(frame, "rgba", frame.height, frame.width))
        flat = Image.new("RGB", rgba.size)
        flat.paste(rgba, mask=rgba)
        pixels = np.asarray(flat.resize((width, height), Image.Resampling.BICUBIC))
        if needs_mapping(frame.color_trc, frame.color_primaries):
            return _mapped(pixels / np.float32(255), frame)
        return pixels

    def _convert(self, frame: av.VideoFrame, layout: str, height: int, width: int) -> np.ndarray:
        # swscale scales the two fields of an interlaced frame apart. Keeping one leaves no combing.
        fields = 2 if frame.interlaced_frame else 1
        converted = self._reformatter.reformat(
            frame,
            width,
            height * fields,
            layout,
            src_colorspace=_matrix(frame),
            dst_color_range=ColorRange.JPEG,
            interpolation=_SCALING,
            threads=1,
        )
        return converted.to_ndarray()[::fields]


def frame_notes(frame: av.VideoFrame) -> list[str]:
    notes = []
    if frame.color_trc in HDR_TRANSFERS:
        notes.append(f"HDR ({HDR_TRANSFERS[frame.color_trc]}) is tone-mapped to SDR.")
    elif frame.color_primaries in WIDE_GAMUTS:
        notes.append("Wide-gamut colours are converted to BT.709.")
    if _has_alpha(frame):
        notes.append("Any transparent parts are shown over black.")
    if frame.interlaced_frame:
        notes.append("The video is interlaced; one field of each frame is used.")
    return notes


def _mapped(signal: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    return to_sdr(signal, frame.color_trc, frame.color_primaries)


def _has_alpha(frame: av.VideoFrame) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def _matrix(frame: av.VideoFrame) -> Colorspace | None:
    """The YUV matrix; for an untagged frame, the one that players assume. None leaves it to swscale."""
    if frame.format.is_rgb or frame.format.has_palette:
        return None
    if frame.colorspace not in _UNTAGGED:
        return _MATRICES.get(frame.colorspace)
    if frame.color_trc in HDR_TRANSFERS:
        return Colorspace.BT2020
    return Colorspace.ITU709 if frame.width >= 1280 or frame.height > 576 else Colorspace.ITU601
