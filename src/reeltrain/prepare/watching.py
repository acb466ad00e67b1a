"""The single decoding pass over a file. Thumbnails go to disk, so memory does not grow with length."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from PIL import Image

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.data.media import read
from reeltrain.data.media.colour import Renderer
from reeltrain.data.media.decoder import Decoder, ffmpeg_errors
from reeltrain.data.media.source import DEFAULT_FPS, Crop, MediaInfo, Source
from reeltrain.prepare.measures import Margins, edge_width, find_margins

SIDE = 64
_BYTES = SIDE * SIDE * 3 // 2
_COARSE = 256, 192
"""A large frame is first point-sampled to this size, which is several times quicker than averaging."""
_SAMPLE_SECONDS = 0.45
_MAX_FRAMES_APART = 60
_PICTURE_SIDE = 256
_LARGEST_STILL = 2048


class CannotStore(ReeltrainError):
    def __init__(self, error: OSError) -> None:
        cause = error.strerror or first_line(error)
        super().__init__(f"Its results cannot be stored ({cause}). Make room, and run the same command again.")


class Sample(NamedTuple):
    """Measurements at full size, taken about twice a second."""

    frame: int
    margins: Margins
    blur: float | None


class Thumbnails:
    """Every frame, upright and squeezed into a square, in full-range YUV."""

    def __init__(self, spool: IO[bytes], count: int, renderer: Renderer) -> None:
        self._spool, self.count, self._renderer = spool, count, renderer

    def _stored(self, start: int, end: int) -> np.ndarray:
        self._spool.seek(start * _BYTES)
        return np.frombuffer(self._spool.read((end - start) * _BYTES), np.uint8).reshape(-1, _BYTES)

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Luma [T, 64, 64] and chroma [T, 2, 32, 32]."""
        luma, chroma = np.split(self._stored(start, end), [SIDE * SIDE], axis=1)
        planes = luma.reshape(-1, SIDE, SIDE), chroma.reshape(-1, 2, SIDE // 2, SIDE // 2)
        luma, chroma = (self._renderer.upright(np.moveaxis(each, (-2, -1), (0, 1))) for each in planes)
        return np.ascontiguousarray(np.moveaxis(luma, (0, 1), (-2, -1))), np.moveaxis(chroma, (0, 1), (-2, -1))

    def frame(self, number: int) -> av.VideoFrame:
        frame = av.VideoFrame.from_ndarray(self._stored(number, number + 1).reshape(-1, SIDE), format="yuv420p")
        frame.color_range = ColorRange.JPEG
        return frame


class Watcher:
    """Measures each frame, and saves a JPEG a second in `pictures`. `tick` is called per sample, and may raise."""

    def __init__(self, spool: IO[bytes], pictures: Path | None, tick: Callable[[float], None]) -> None:
        self.samples: list[Sample] = []
        self.pictured: list[int] = []
        self.size = 0, 0
        """The height and width that the samples' margins refer to."""
        self._spool, self._pictures, self._tick = spool, pictures, tick
        self._count, self._sampled_at, self._duration = 0, 0.0, 0.0
        self._aspect, self._crop = 1.0, Crop()
        self._scalers = {purpose: VideoReformatter() for purpose in ("coarse", "thumbnail", "luma", "picture")}

    def watch(self, source: Source) -> tuple[MediaInfo, Thumbnails]:
        info = read.probe(source, self._decoded)
        if not self._count:
            scale = min(_LARGEST_STILL / max(info.height, info.width), 1)
            size = max(round(info.height * scale), 1), max(round(info.width * scale), 1)
            with ffmpeg_errors(source):
                for number, pixels in enumerate(read.each_frame(source, info, range(info.frames), size)):
                    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
                    self._duration = info.frames / (info.fps or DEFAULT_FPS)
                    self._see(frame, number / (info.fps or DEFAULT_FPS))
        return info, Thumbnails(self._spool, self._count, self._renderer)

    def _decoded(self, decoder: Decoder, stamp: int | None, frame: av.VideoFrame) -> None:
        if not self._count:
            self._crop, self._aspect = decoder.crop(), float(decoder.stream.sample_aspect_ratio or 1)
            self._duration = (decoder.container.duration or 0) / av.time_base
            self._origin = stamp or 0
        self._see(
            frame, self._count / decoder.declared_rates[0] if stamp is None else (stamp - self._origin) * decoder.tick
        )

    def _see(self, frame: av.VideoFrame, seconds: float) -> None:
        try:
            self._measure(frame, seconds)
        except OSError as error:  # or the reader would blame the source file
            raise CannotStore(error) from error

    def _measure(self, frame: av.VideoFrame, seconds: float) -> None:
        if not self._count:
            self._renderer, self._stored_size = Renderer(frame, Crop()), (frame.width, frame.height)
        is_large = frame.width * frame.height > 8 * _COARSE[0] * _COARSE[1]
        coarse = self._scaled("coarse", frame, *_COARSE, Interpolation.POINT) if is_large else frame
        thumbnail = self._scalers["thumbnail"].reformat(
            coarse, SIDE, SIDE, "yuv420p", dst_color_range=ColorRange.JPEG, interpolation=Interpolation.AREA, threads=1
        )
        self._spool.write(thumbnail.to_ndarray().data)
        is_due = not self.samples or self._count - self.samples[-1].frame >= _MAX_FRAMES_APART
        if is_due or abs(seconds - self._sampled_at) >= _SAMPLE_SECONDS:
            self._tick(seconds / self._duration if self._duration else 0)
            self._sampled_at = seconds
            self._sample(frame)
            if len(self.samples) % 2:
                self.save_picture(self._count, frame)
        self._count += 1

    def _scaled(self, purpose: str, frame: av.VideoFrame, width: int, height: int, how: Interpolation) -> av.VideoFrame:
        return self._scalers[purpose].reformat(frame, width, height, "yuv420p", interpolation=how, threads=1)

    def _sample(self, frame: av.VideoFrame) -> None:
        is_plain = frame.format.name in ("yuv420p", "yuvj420p") and (frame.width, frame.height) == self._stored_size
        if not is_plain:
            frame = self._scalers["luma"].reformat(
                frame, *self._stored_size, "yuv420p", dst_color_range=ColorRange.MPEG, threads=1
            )
        plane = frame.planes[0]
        luma = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        left, top, right, bottom = self._crop.box(plane.width, plane.height) or (0, 0, plane.width, plane.height)
        luma = self._renderer.upright(luma[top:bottom, left:right])
        self.size = luma.shape
        margins = find_margins(luma, 0 if frame.color_range == ColorRange.JPEG else 16)
        left, right, top, bottom = (margin.edge for margin in margins)
        blur = edge_width(luma[top : luma.shape[0] - bottom, left : luma.shape[1] - right])
        self.samples.append(Sample(self._count, margins, blur))

    def save_picture(self, number: int, frame: av.VideoFrame) -> None:
        if self._pictures is None:
            return
        width, height = self._stored_size[0] * self._aspect, self._stored_size[1]
        width, height = (max(round(side * _PICTURE_SIDE / max(width, height) / 2), 1) * 2 for side in (width, height))
        small = self._scaled("picture", frame, width, height, Interpolation.AREA)
        pixels = self._renderer.render(small, (width, height) if self._renderer.transposed else (height, width))
        Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=80)
        (self._pictures / f"{number}.jpg").write_bytes(content.getbuffer())
        self.pictured.append(number)
