"""Real media files with known pixels, made on the spot."""

from fractions import Fraction

import av
import numpy as np

from reeltrain.data.media.read import probe, read_frames
from reeltrain.data.media.source import Source

COLOURS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [128, 128, 128]], np.uint8)
BITS = 12


def card(height=32, width=48):
    """Red and green above blue and grey."""
    rows, columns = np.indices((height, width))
    return COLOURS[2 * (2 * rows // height) + 2 * columns // width]


def quadrants(pixels):
    height, width = pixels.shape[:2]
    return np.array([pixels[y * height // 4, x * width // 4] for y in (1, 3) for x in (1, 3)], int)


def numbered(number, height=32, width=48):
    """The number as bars of bits, above a moving texture that makes frames depend on each other."""
    rows, columns = np.indices((height, width))
    texture = 128 + 60 * np.sin((columns + number) / 3) + 40 * np.cos((rows - number) / 2)
    bars = 40 + 170 * (number >> (columns * BITS // width) & 1)
    return np.where(rows < height // 4, bars, texture).astype(np.uint8)[..., None].repeat(3, axis=2)


def numbers_in(frames):
    width = frames.shape[2]
    bars = frames[:, 1, (2 * np.arange(BITS) + 1) * width // (2 * BITS), 1] > 125
    return (bars @ (1 << np.arange(BITS))).tolist()


def encode(path, frames, *, codec="libx264", rate=16, pix_fmt="yuv420p", stamps=None, options=None, **more):
    """Write RGB arrays or ready frames. `stamps` count frames at `rate`; `prepare` sees the stream before writing."""
    prepare, audio_seconds = more.pop("prepare", None), more.pop("audio_seconds", 0)
    with av.open(f"file:{path}", "w", **more) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        audio = container.add_stream("aac", rate=8000, layout="mono") if audio_seconds else None
        for number, frame in enumerate(frames):
            if isinstance(frame, np.ndarray):
                frame = av.VideoFrame.from_ndarray(frame, format="rgb24" if frame.shape[2] == 3 else "rgba")
            if number == 0:
                stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, pix_fmt
                stream.codec_context.thread_count = 1
                if prepare:
                    prepare(stream)
            frame = frame.reformat(format=pix_fmt, threads=1)
            frame.pts, frame.time_base = number if stamps is None else stamps[number], 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            add_silence(container, audio, audio_seconds)
    return Source(str(path))


def add_silence(container, stream, seconds):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), format="fltp", layout="mono")
    silence.sample_rate, silence.pts = 8000, 0
    container.mux([*stream.encode(silence), *stream.encode(None)])


def count_to(path, count, **settings):
    return encode(path, map(numbered, range(count)), **settings)


def shown(source):
    """The facts of a source and all its frames, at its own size."""
    source = source if isinstance(source, Source) else Source(str(source))
    info = probe(source)
    return info, read_frames(source, info, range(info.frames), (info.height, info.width))
