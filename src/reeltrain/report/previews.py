"""Small copies of samples, for inside the page and for trackers that take no video file."""

import io
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
from av.video.stream import VideoStream
from PIL import Image

from reeltrain.files import atomic_file

SMALL_BYTES = 200_000
_VIDEO_PIXELS = 512 * 288
_STILL_PIXELS = 768 * 768
_GIF_PIXELS = 320 * 180
_GIF_FPS = 12


class Previews:
    """Each copy is made once, and kept in `folder` for as long as its sample is unchanged."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, sample: Path) -> Path:
        """A sample that is small already is its own copy."""
        stat = sample.stat()
        if stat.st_size <= SMALL_BYTES:
            return sample
        is_video = sample.suffix == ".mp4"
        copy = self._folder / f"{sample.stem}-{stat.st_size}-{stat.st_mtime_ns}.{'mp4' if is_video else 'jpg'}"
        if not copy.exists():
            with atomic_file(copy) as partial:
                (_shrink_video if is_video else _shrink_still)(sample, partial)
        return copy


def _fitted(width: int, height: int, pixels: int) -> tuple[int, int]:
    """By area, so that a wide strip stays readable. The sides are even, as H.264 needs."""
    scale = min(1, math.sqrt(pixels / (width * height)))
    return max(int(width * scale) // 2 * 2, 2), max(int(height * scale) // 2 * 2, 2)


def _shrink_still(sample: Path, copy: Path) -> None:
    with Image.open(sample) as image:
        image.convert("RGB").resize(_fitted(*image.size, _STILL_PIXELS)).save(copy, quality=80)


def _shrink_video(sample: Path, copy: Path) -> None:
    # Without the prefix, FFmpeg reads a colon in the path as the end of a protocol's name.
    with (
        av.open(f"file:{sample}") as reader,
        av.open(f"file:{copy}", "w", format="mp4", container_options={"movflags": "+faststart"}) as writer,
    ):
        source = reader.streams.video[0]
        rate = source.average_rate or Fraction(_GIF_FPS)
        # The encoder may spend its buffer on top of its rate, so the two share the allowance.
        bits = 8 * SMALL_BYTES
        limits = {"maxrate": str(int(0.7 * bits * rate / max(source.frames, 1))), "bufsize": str(int(0.3 * bits))}
        stream: VideoStream = writer.add_stream("libx264", rate, {"crf": "24", "preset": "veryfast", **limits})
        stream.width, stream.height = _fitted(source.width, source.height, _VIDEO_PIXELS)
        for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(stream.codec_context, name, getattr(source.codec_context, name))
        for number, frame in enumerate(reader.decode(source)):
            small = frame.reformat(stream.width, stream.height, "yuv420p", interpolation="AREA")
            small.pts, small.time_base = number, 1 / rate
            writer.mux(stream.encode(small))
        writer.mux(stream.encode(None))


def as_gif(video: Path) -> bytes:
    def frames(every: int) -> Iterator[Image.Image]:
        for number, frame in enumerate(reader.decode(source)):
            if number % every == 0:
                yield Image.fromarray(frame.to_ndarray(width=width, height=height, format="rgb24")).quantize(method=2)

    with av.open(f"file:{video}") as reader:
        source = reader.streams.video[0]
        rate = source.average_rate or _GIF_FPS
        width, height = _fitted(source.width, source.height, _GIF_PIXELS)
        every = math.ceil(rate / _GIF_FPS)
        first, *others = frames(every)
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=round(1000 * every / rate), loop=0)
    return file.getvalue()
