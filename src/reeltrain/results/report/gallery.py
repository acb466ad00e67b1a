"""The report's samples as small copies: a row for each prompt, and a column for each of a few steps."""

import io
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

import av
from av.video.stream import VideoStream
from PIL import Image

from reeltrain.core.errors import first_line
from reeltrain.core.files import atomic_file
from reeltrain.results.report.markup import Markup, data_url, json_block, tag
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.samples import Titles, samples_in

logger = logging.getLogger(__name__)


SMALL_BYTES = 200_000
_VIDEO_PIXELS = 512 * 288
_STILL_PIXELS = 768 * 768
_GIF_PIXELS = 320 * 180
_GIF_FPS = 12


class Previews:
    """Small copies of samples, cached in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unreadable: set[Path] = set()

    def embedded(self, sample: Path) -> Markup | None:
        try:
            copy = self.of(sample)
            return data_url(_KINDS[copy.suffix], copy.read_bytes())
        except (OSError, av.FFmpegError) as error:
            if sample not in self._unreadable:
                logger.warning("Cannot put a copy of %s into the page: %s.", sample, first_line(error))
            self._unreadable.add(sample)
            return None

    def of(self, sample: Path) -> Path:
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
    """Returns a size of at most `pixels` in area, with the even sides that H.264 needs."""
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


COLUMNS = 6
ROWS = 8
_KINDS = {".mp4": "video/mp4", ".png": "image/png", ".jpg": "image/jpeg"}


def samples_by_prompt(folder: RunFolder, last_step: int) -> dict[tuple[int, str], dict[int, str]]:
    """Returns file names by (prompt number, title) and step. Files after `last_step` are from a killed attempt."""
    titles, found = Titles.read(folder), defaultdict[tuple[int, str], dict[int, str]](dict)
    for name, step, number in samples_in(folder):
        if step <= last_step:
            found[number, titles.of(number, name)][step] = name
    return found


class Gallery:
    """Embeds the samples that are visible at first. page.js loads the others from `samples/`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._previews = Previews(folder.path / ".previews")

    def html(self, last_step: int, best_step: int | None) -> Markup | None:
        start, found = Titles.read(self._folder).start, samples_by_prompt(self._folder, last_step)
        found = dict(sorted(found.items(), key=lambda row: (row[0][0], -max(row[1]))))
        if not found:
            return None
        steps = sorted({step for row in found.values() for step in row})
        shown = _overview(steps, best_step)
        rows = [
            tag(
                "div",
                tag("h3", title),
                tag("div", (self._cell(row[s], s, best_step, start) for s in shown if s in row), class_="strip"),
                class_="card prompt",
            )
            for (_, title), row in list(found.items())[:ROWS]
        ]
        prompts = [
            {
                "number": number,
                "title": title,
                "mp4": [step for step, name in row.items() if name.endswith("mp4")],
                "png": [step for step, name in row.items() if name.endswith("png")],
            }
            for (number, title), row in found.items()
        ]
        index = {
            "steps": steps,
            "overview": shown,
            "best": best_step,
            "rows": ROWS,
            "prompts": prompts,
            "start": start,
            "sound": any(_has_sound(self._folder.samples / row[max(row)]) for row in list(found.values())[:ROWS]),
        }
        return tag(
            "div", tag("div", class_="controls"), tag("div", rows, class_="rows"), json_block(index), id="gallery"
        )

    def _cell(self, name: str, step: int, best_step: int | None, start: str) -> Markup:
        link, copy = f"{self._folder.samples.name}/{name}", self._previews.embedded(self._folder.samples / name)
        if name.endswith(".png"):
            media = tag("img", src=copy or link, alt=f"Sample of step {step}")
        else:
            # A browser takes the first source that it can open: the original, or else the copy.
            sources = (tag("source", src=source) for source in (link, copy) if source)
            media = tag("video", sources, autoplay=True, muted=True, loop=True, playsinline=True)
        caption = tag(
            "figcaption", f"Step {step:,}" if step else start, tag("b", "best") if step == best_step else None
        )
        return tag("figure", media, caption, data_name=name)


def _overview(steps: list[int], best_step: int | None) -> list[int]:
    """Returns the first, last and best step, and others evenly between."""
    if len(steps) <= COLUMNS:
        return steps
    chosen = [steps[round(column * (len(steps) - 1) / (COLUMNS - 1))] for column in range(COLUMNS)]
    if best_step is not None and best_step in steps and best_step not in chosen:
        chosen.remove(min(chosen[1:-1], key=lambda step: abs(step - best_step)))
        chosen.append(best_step)
    return sorted(chosen)


@lru_cache(maxsize=64)
def _has_sound(file: Path) -> bool:
    try:
        with av.open(f"file:{file}") as reader:
            return bool(reader.streams.audio)
    except av.FFmpegError:  # the page says which samples it cannot open
        return False
