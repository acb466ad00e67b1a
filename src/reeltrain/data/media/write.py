"""Writes frames as a video, a GIF or a contact sheet, and lays out text for them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter
from PIL import Image, ImageFont
from PIL.PngImagePlugin import PngInfo

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import atomic_file

_MATRIX_BT709 = 1
_AAC_RATE = 48_000
_THREADS, _VALUES_FOR_THREADS = 8, 10_000_000
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
_DRAFT = {"crf": "22", "preset": "ultrafast", "g": "12"}
_FINE_TICK = Fraction(1, 90_000)
_GIF_TICKS_PER_SECOND = 100
_GIF_SHORTEST_TICKS = 2  # browsers stretch anything shorter to a tenth of a second


class Sound(NamedTuple):
    samples: np.ndarray
    """Stereo, [2, samples], float32 in [-1, 1]."""
    rate: int


def check_video_path(path: Path) -> None:
    """Refuses a suffix that `write_video` cannot write."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise ReeltrainError(f"Cannot write {path}: unknown format. End the name in {', '.join(OUTPUT_SUFFIXES)}.")


def write_video(
    path: Path, frames: np.ndarray, fps: float, sound: Sound | None = None, tags: Mapping[str, str] = {}
) -> None:
    """Write uint8 RGB frames [T, H, W, 3] in the format that the suffix names. Only an .mp4 holds the sound.

    `tags` become the metadata of an .mp4 or a .png, and the comment of a .gif.
    """
    check_video_path(path)
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or frames.size == 0:
        raise ValueError(f"Frames must be uint8 [T, H, W, 3], not {frames.dtype} {list(frames.shape)}.")
    if not 0 < fps < math.inf:
        raise ValueError(f"The frame rate must be positive, not {fps}.")
    tags = {name: text.replace("\0", " ").encode(errors="replace").decode() for name, text in tags.items()}
    with _writing(path) as partial:
        if sound and path.suffix.lower() == ".mp4":
            _write_mp4(partial, frames, fps, sound, tags)
        else:
            _WRITERS[path.suffix.lower()](partial, frames, fps, tags=tags)


def stream_mp4(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    sound: Sound | None = None,
    *,
    draft: bool = False,
    times: Sequence[float] | None = None,
) -> None:
    """`write_video` for frames that would not fit in memory together.

    A `draft` is quick to write and to seek in. `times` gives each frame's second, for a variable frame rate.
    """
    with _writing(path) as partial:
        _write_mp4(partial, frames, fps, sound, draft=draft, times=times)


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        with atomic_file(path) as partial:
            yield partial
    except (OSError, av.FFmpegError) as error:
        raise ReeltrainError(f"Cannot write {path}: {first_line(error)}. Check the path and the free space.") from error


def contact_sheet(frames: np.ndarray) -> np.ndarray:
    """Tiles frames [T, H, W, 3] in a square grid. Spare cells are black."""
    count, height, width, channels = frames.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.pad(frames, ((0, rows * columns - count), (0, 0), (0, 0), (0, 0)))
    grid = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return grid.reshape(rows * height, columns * width, channels)


def _write_mp4(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    sound: Sound | None = None,
    tags: Mapping[str, str] = {},
    *,
    draft: bool = False,
    times: Sequence[float] | None = None,
) -> None:
    first = next(rest := iter(frames))
    # Browsers play only 4:2:0, which needs even sides: an odd one repeats its last row or column.
    height, width = first.shape[:2]
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    rate = Fraction(fps).limit_denominator(1001)
    reformatter = VideoReformatter()
    flags = "+faststart" + "+use_metadata_tags" * bool(tags)
    # Without the prefix, FFmpeg reads a colon in the path as the end of a protocol's name.
    with av.open(f"file:{path}", "w", format="mp4", container_options={"movflags": flags}) as container:
        container.metadata.update(tags)
        # Without the parameter, x264 can give other pixels each time that it encodes the same frames.
        options = {"crf": "15", "x264-params": "cpu-independent=1"} | (_DRAFT if draft else {})
        stream = container.add_stream("libx264", rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
        codec, tick = stream.codec_context, 1 / rate if times is None else _FINE_TICK
        codec.time_base = tick
        codec.colorspace, codec.color_range = _MATRIX_BT709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        # x264's output depends on the number of threads, so that depends on the video alone, and not on the machine.
        is_large = isinstance(frames, np.ndarray) and frames.size >= _VALUES_FOR_THREADS
        codec.thread_type, codec.thread_count = ("FRAME", _THREADS) if is_large else (codec.thread_type, 1)
        if sound:
            track = container.add_stream("aac", rate=_AAC_RATE, layout="stereo", bit_rate=192_000)
            whole = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples), format="fltp", layout="stereo")
            whole.sample_rate, whole.pts, whole.time_base = sound.rate, 0, Fraction(1, sound.rate)
            container.mux([*track.encode(whole), *track.encode(None)])
        for number, pixels in enumerate(chain([first], rest)):
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(np.pad(pixels, padding, mode="edge"), format="rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.FAST_BILINEAR if draft else _EXACT,
                threads=1,
            )
            frame.pts, frame.time_base = number if times is None else round(times[number] / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _write_gif(path: Path, frames: np.ndarray, fps: float, tags: Mapping[str, str]) -> None:
    # Rounding the start times, not the durations, keeps the total right. Above 50 fps, frames must be left out.
    end = max(round(len(frames) * _GIF_TICKS_PER_SECOND / fps), _GIF_SHORTEST_TICKS)
    starts, images = [0], [Image.fromarray(frames[0])]
    for number in range(1, len(frames)):
        start = round(number * _GIF_TICKS_PER_SECOND / fps)
        if starts[-1] + _GIF_SHORTEST_TICKS <= start <= end - _GIF_SHORTEST_TICKS:
            starts.append(start)
            images.append(Image.fromarray(frames[number]))
    milliseconds = (np.diff([*starts, end]) * 1000 // _GIF_TICKS_PER_SECOND).tolist()
    comment = "\n".join(f"{name}: {text}" for name, text in tags.items())
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0, comment=comment)


def _write_png(path: Path, frames: np.ndarray, fps: float, tags: Mapping[str, str]) -> None:
    info = PngInfo()
    for name, text in tags.items():
        info.add_text(name, text)
    Image.fromarray(contact_sheet(frames)).save(path, format="PNG", pnginfo=info)


_WRITERS: dict[str, Callable[..., None]] = {".mp4": _write_mp4, ".gif": _write_gif, ".png": _write_png}
OUTPUT_SUFFIXES = tuple(_WRITERS)


Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's default font has Latin letters only. These are system fonts of Linux, Windows and macOS.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("arial.ttf", "msyh.ttc", "malgun.ttf"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc"),
)
_NO_CHARACTER = "\U0010ffff"


def legible(text: str, size: int) -> tuple[str, Font]:
    """Returns the text with missing glyphs escaped, and the font that has most of its glyphs."""
    font = ImageFont.load_default(size)
    if _lacking(font, text):
        font = min([font, *_system_fonts(size)], key=lambda font: len(_lacking(font, text)))
    return text.translate({ord(each): ascii(each)[1:-1] for each in _lacking(font, text)}), font


def wrapped(text: str, font: Font, width: int) -> Iterator[str]:
    """Wraps the text to `width` pixels, at spaces where possible."""
    line = ""
    for character in " ".join(text.split()):
        while line and font.getlength(line + character) > width:
            head, space, tail = line.rpartition(" ")
            yield head if space else line
            line = tail if space else ""
        line = (line + character).lstrip()
    yield line


@cache
def _system_fonts(size: int) -> list[Font]:
    fonts: list[Font] = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError):  # each system has only some
            fonts.append(ImageFont.truetype(name, size))
    return fonts


def _lacking(font: Font, text: str) -> set[str]:
    box = bytes(font.getmask(_NO_CHARACTER))
    unusual = {each for each in text if not (each.isascii() or each.isspace())}
    return {each for each in unusual if not each.isprintable() or bytes(font.getmask(each)) == box}
