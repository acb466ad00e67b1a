"""Captions the kept rows that have none. Each caption is stored at once, so a crash loses one clip."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import atomic_file, digest_of
from reeltrain.core.threads import prefetch
from reeltrain.data.media import read
from reeltrain.data.media.source import Box, MediaError, Source
from reeltrain.data.prepared import STATE
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.answers import CaptionerDown, CaptionFailed
from reeltrain.prepare.captioners import Captioner
from reeltrain.prepare.instructions import prompt_for, with_trigger
from reeltrain.prepare.manifest import Row
from reeltrain.prepare.watching import CannotStore

Frames = tuple[list[Image.Image], list[float]]

_AREA = 448 * 448
_PATIENCE = 5
"""Captioning stops after the captioner is down for this many clips in a row."""


class Captions:
    """The captions that models wrote for a dataset."""

    def __init__(self, dataset: Path) -> None:
        self._folder = dataset / STATE / "captions"
        self._by_key: dict[str, str] = {}
        self.authors: dict[str, str] = {}
        """Maps each caption to its model."""
        self.reload()

    def reload(self) -> None:
        for file in self._folder.glob("[!.]*.json"):
            if file.stem not in self._by_key:
                with suppress(ValueError, KeyError, TypeError):  # a damaged one is made again
                    stored = json.loads(file.read_bytes())
                    self._by_key[file.stem], self.authors[stored["caption"]] = stored["caption"], stored["model"]

    def get(self, key: str) -> str | None:
        return self._by_key.get(key)

    def put(self, key: str, caption: str, model: str) -> None:
        with atomic_file(self._folder / f"{key}.json") as partial:
            partial.write_text(json.dumps({"caption": caption, "model": model}))
        self._by_key[key], self.authors[caption] = caption, model


class Request(NamedTuple):
    source: Source
    analysis: Analysis
    start: int
    end: int
    crop: Box | None
    prompt: str
    key: str

    @property
    def title(self) -> str:
        return str(self.source) + f", frames {self.start} to {self.end}" * (self.analysis.info.frames > 1)

    @classmethod
    def of(cls, row: Row, source: Source, analysis: Analysis, instruction: str, trigger: str, model: str) -> "Request":
        start, end = row.start_frame, row.end(analysis.info)
        prompt = prompt_for(instruction, trigger, is_still=end - start == 1)
        key = digest_of(analysis.folder.name, start, end, row.crop, prompt, trigger, model)
        return cls(source, analysis, start, end, row.crop, prompt, key)

    def frames(self, count: int) -> Frames:
        """Returns frames of the clip at even intervals of time, and their times."""
        info, crop = self.analysis.info, self.crop
        Row("", self.start, self.end, crop=crop).require_inside(self.source, info)
        times = self.analysis.frames(self.start, self.end)["time"]
        times = times - times[0]
        moments = (np.arange(count) + 0.5) / count * (times[-1] + 1 / self.analysis.fps)
        numbers = self.start + np.unique(times.searchsorted(moments + 1e-6, side="right") - 1)
        whole = crop or info
        scale = min((_AREA * (4 if len(numbers) == 1 else 1) / (whole.width * whole.height)) ** 0.5, 1)
        size = max(round(whole.height * scale), 1), max(round(whole.width * scale), 1)
        frames = read.read_frames(self.source, info, numbers.tolist(), size, crop)
        return list(map(Image.fromarray, frames)), times[numbers - self.start].tolist()


def caption_all(
    requests: list[Request], captioner: Captioner, captions: Captions, trigger: str
) -> Iterator[tuple[Request, ReeltrainError | None]]:
    """Yields each finished request with its error, if any. Raises if the captioner stays down."""

    def prepared(request: Request) -> Frames | MediaError:
        try:
            return request.frames(captioner.frames)
        except MediaError as error:
            return error

    def described(job: tuple[Request, Frames | MediaError]) -> ReeltrainError | None:
        request, frames = job
        if isinstance(frames, MediaError):
            return CaptionFailed(frames.reason.rstrip("."))
        try:
            if not (caption := captioner.describe(*frames, request.prompt).encode(errors="replace").decode()):
                return CaptionFailed(f"{captioner.name} gave an empty answer")
            captions.put(request.key, with_trigger(caption.replace("\0", ""), trigger, respell=True), captioner.name)
        except CaptionFailed as error:
            return error
        except OSError as error:
            return CannotStore(error)
        return None

    down = 0
    with closing(prefetch(prepared, requests, 2)) as frames:
        results = prefetch(described, zip(requests, frames, strict=True), captioner.workers)
        with closing(results), closing(captioner):  # or a thread that waits for the server would hold up the end
            for request, error in zip(requests, results, strict=True):
                yield request, error
                down = down + 1 if isinstance(error, CaptionerDown) else 0
                if down == _PATIENCE or (down and captioner.has_given_up):
                    raise ReeltrainError(f"The captioner keeps failing, so the other clips were not tried: {error}.")
