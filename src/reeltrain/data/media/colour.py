"""Converts decoded frames to the RGB that a player shows. HDR follows ITU-R BT.2100, BT.2390 and BT.2408."""

import struct

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from reeltrain.data.media.source import Crop

HDR_TRANSFERS: dict[int, str] = {ColorTrc.SMPTE2084: "PQ", ColorTrc.ARIB_STD_B67: "HLG"}
WHITE_NITS = 203.0
"""HDR's reference white, which becomes the SDR display's peak."""
PEAK_NITS = 1000.0
"""The brightest light that keeps detail. It is fixed, so that all clips are mapped alike."""

_DISPLAY_GAMMA = 2.4
_D65 = (0.3127, 0.3290)
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C, _HLG_SYSTEM_GAMMA = 0.17883277, 0.28466892, 0.55991073, 1.2


def _to_xyz(*primaries: tuple[float, float]) -> np.ndarray:
    """The matrix from linear RGB to XYZ, for these chromaticities and a D65 white."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])


_BT709 = _to_xyz((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_WIDE_PRIMARIES = {
    ColorPrimaries.BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    ColorPrimaries.SMPTE432: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
WIDE_GAMUTS: dict[int, np.ndarray] = {name: _to_xyz(*primaries) for name, primaries in _WIDE_PRIMARIES.items()}
_BT2020 = WIDE_GAMUTS[ColorPrimaries.BT2020]


def named_primaries(chromaticities: np.ndarray) -> int:
    """Returns the H.273 code of these chromaticities, by default BT.709's."""
    near = (name for name, rgb in _WIDE_PRIMARIES.items() if np.allclose(chromaticities, (_D65, *rgb), atol=0.003))
    return next(near, ColorPrimaries.BT709)


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in HDR_TRANSFERS or primaries in WIDE_GAMUTS


def to_sdr(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Map non-linear float RGB [H, W, 3] in [0, 1] to uint8 BT.709."""
    if transfer in HDR_TRANSFERS:
        nits = _pq_to_nits(signal) if transfer == ColorTrc.SMPTE2084 else _hlg_to_nits(signal)
        gamut = _BT709 if primaries == ColorPrimaries.BT709 else WIDE_GAMUTS.get(primaries, _BT2020)
        light = _roll_off(_to_bt709(nits, gamut)) / WHITE_NITS
    else:
        light = _to_bt709(signal**_DISPLAY_GAMMA, WIDE_GAMUTS[primaries])
    return np.rint(255 * np.minimum(light, 1) ** (1 / _DISPLAY_GAMMA)).astype(np.uint8)


def still_to_srgb(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """`to_sdr` for a still, with sRGB's curve in place of a plain gamma."""
    if transfer in HDR_TRANSFERS:
        return to_sdr(signal, transfer, primaries)
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return encode_srgb(_to_bt709(light, WIDE_GAMUTS[primaries]))


def encode_srgb(light: np.ndarray) -> np.ndarray:
    light = light.clip(0, 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal).astype(np.uint8)


def colour_notes(transfer: int, primaries: int) -> list[str]:
    if transfer in HDR_TRANSFERS:
        return [f"HDR ({HDR_TRANSFERS[transfer]}) is tone-mapped to SDR."]
    return ["Wide-gamut colours are converted to BT.709."] if primaries in WIDE_GAMUTS else []


def _to_bt709(light: np.ndarray, gamut: np.ndarray) -> np.ndarray:
    return np.maximum(np.stack([_mix(light, row) for row in np.linalg.solve(_BT709, gamut)], axis=-1), 0)


def _mix(light: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Not a matrix product, whose rounding may depend on the number of BLAS threads.
    red, green, blue = weights.tolist()
    return red * light[..., 0] + green * light[..., 1] + blue * light[..., 2]


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / _PQ_M2)
    return 10_000 * (np.maximum(power - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * power)) ** (1 / _PQ_M1)


def _nits_to_pq(nits: np.ndarray) -> np.ndarray:
    power = (nits / 10_000) ** _PQ_M1
    return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    return PEAK_NITS * _mix(scene, _BT2020[1])[..., None] ** (_HLG_SYSTEM_GAMMA - 1) * scene


def _roll_off(nits: np.ndarray) -> np.ndarray:
    """BT.2390's tone curve: keeps mid-tones and bends the peak down to white, with one gain per pixel."""
    white, peak = _nits_to_pq(np.array([WHITE_NITS, PEAK_NITS])).tolist()
    knee = 1.5 * white - 0.5 * peak
    brightest = np.maximum(nits.max(axis=-1, keepdims=True), 1e-6)
    level = _nits_to_pq(brightest)
    t = np.clip((level - knee) / (peak - knee), 0, 1)
    bent = white - (white - knee) * (1 - t) ** 3  # the standard's Hermite spline, simplified for this knee
    return nits * np.where(level > knee, _pq_to_nits(bent) / brightest, 1)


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
    """Crops, scales, converts and rotates the frames of one video. Not thread-safe."""

    def __init__(self, first: av.VideoFrame, crop: Crop) -> None:
        # The display matrix sends (x, y) to (ax + cy, bx + dy). Other angles snap to the nearest quarter turn.
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix is not None else (1, 0, 0, 0, 1)
        self.transposed = abs(b) > abs(a)
        across, down = (c, b) if self.transposed else (a, d)
        self._flips = tuple(axis for axis, sign in enumerate((down, across)) if sign < 0)
        self._crop = crop
        self._reformatter, self._for_cropping = VideoReformatter(), VideoReformatter()

    def visible_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Returns the cropped height and width, before rotation."""
        left, top, right, bottom = self._crop.box(frame.width, frame.height) or (0, 0, frame.width, frame.height)
        return bottom - top, right - left

    def render(self, frame: av.VideoFrame, size: tuple[int, int]) -> np.ndarray:
        height, width = size[::-1] if self.transposed else size
        if _has_alpha(frame):
            pixels = self._over_black(frame, height, width)
        elif needs_mapping(frame.color_trc, frame.color_primaries):
            pixels = _mapped(self._convert(frame, "gbrp16le", height, width) / np.float32(65535), frame)
        else:
            pixels = self._convert(frame, "rgb24", height, width)
        return self.upright(pixels)

    def stored_rgba(self, frame: av.VideoFrame, size: tuple[int, int]) -> np.ndarray:
        """Returns the frame with its transparency, and without tone mapping."""
        return self.upright(self._convert(frame, "rgba", *(size[::-1] if self.transposed else size)))

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Rotates stored pixels [H, W, ...] as a player does."""
        return np.flip(pixels.swapaxes(0, 1) if self.transposed else pixels, self._flips)

    def _over_black(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        # Before scaling, so that the colours hidden under transparent pixels cannot bleed out.
        rgba = Image.fromarray(self._convert(frame, "rgba", *self.visible_size(frame)))
        flat = Image.new("RGB", rgba.size)
        flat.paste(rgba, mask=rgba)
        pixels = np.asarray(flat.resize((width, height), Image.Resampling.BICUBIC))
        if needs_mapping(frame.color_trc, frame.color_primaries):
            return _mapped(pixels / np.float32(255), frame)
        return pixels

    def _convert(self, frame: av.VideoFrame, layout: str, height: int, width: int) -> np.ndarray:
        if box := self._crop.box(frame.width, frame.height):
            # In RGB, where an edge may fall between the pixels that share a colour sample.
            whole = _scale(self._for_cropping, frame, layout, frame.height, frame.width)
            frame = av.VideoFrame.from_ndarray(whole[box[1] : box[3], box[0] : box[2]].copy(), format=layout)
        return _scale(self._reformatter, frame, layout, height, width)


def deep_signal(frame: av.VideoFrame) -> np.ndarray:
    """Returns a frame's stored RGB [H, W, 3] in [0, 1], at full bit depth."""
    return _scale(VideoReformatter(), frame, "gbrp16le", frame.height, frame.width) / np.float32(65535)


def _scale(reformatter: VideoReformatter, frame: av.VideoFrame, layout: str, height: int, width: int) -> np.ndarray:
    # swscale scales the two fields of an interlaced frame apart. Keeping one leaves no combing.
    fields = 2 if frame.interlaced_frame else 1
    converted = reformatter.reformat(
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
    notes = colour_notes(frame.color_trc, frame.color_primaries)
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
    """Returns the YUV matrix, guessed as players do if untagged. None leaves it to swscale."""
    if frame.format.is_rgb or frame.format.has_palette:
        return None
    if frame.colorspace not in _UNTAGGED:
        return _MATRICES.get(frame.colorspace)
    if frame.color_trc in HDR_TRANSFERS:
        return Colorspace.BT2020
    return Colorspace.ITU709 if frame.width >= 1280 or frame.height > 576 else Colorspace.ITU601
