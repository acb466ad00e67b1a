"""The page's samples: a row for each prompt, and a column for each of a few steps."""

import logging
import os
import re
from collections import defaultdict
from pathlib import Path

import av

from reeltrain.errors import first_line
from reeltrain.files import read_json
from reeltrain.report.markup import Markup, data_url, json_block, tag
from reeltrain.report.previews import Previews
from reeltrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)

COLUMNS = 6
ROWS = 8
_NAME = re.compile(r"step-(\d{8,})-(\d+)\.(mp4|png)")
_KINDS = {".mp4": "video/mp4", ".png": "image/png", ".jpg": "image/jpeg"}


def prompt_title(titles: list[str], number: int) -> str:
    return (titles[number] if number < len(titles) else "") or f"Prompt {number + 1}"


def read_titles(folder: RunFolder) -> list[str]:
    return [str(title) for title in read_json(folder.prompts)["titles"]] if folder.prompts.exists() else []


class Gallery:
    """The samples in view at first travel inside the page. The page's script finds all others in `samples/`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._previews = Previews(folder.path / ".previews")
        self._unreadable: set[Path] = set()

    def html(self, last_step: int, best_step: int | None) -> Markup | None:
        found = self._find(last_step)
        if not found:
            return None
        titles, steps = read_titles(self._folder), sorted({step for row in found.values() for step in row})
        shown = _overview(steps, best_step)
        rows = [
            tag(
                "div",
                tag("h3", prompt_title(titles, number)),
                tag("div", (self._cell(row[s], s, best_step) for s in shown if s in row), class_="strip"),
                class_="card prompt",
            )
            for number, row in list(found.items())[:ROWS]
        ]
        prompts = [
            {
                "number": number,
                "title": prompt_title(titles, number),
                "mp4": [step for step, name in row.items() if name.endswith("mp4")],
                "png": [step for step, name in row.items() if name.endswith("png")],
            }
            for number, row in found.items()
        ]
        index = {"steps": steps, "overview": shown, "best": best_step, "rows": ROWS, "prompts": prompts}
        return tag(
            "div", tag("div", class_="controls"), tag("div", rows, class_="rows"), json_block(index), id="gallery"
        )

    def _find(self, last_step: int) -> dict[int, dict[int, str]]:
        """File names by prompt and step. Those after `last_step` were left by an attempt that was killed."""
        found: dict[int, dict[int, str]] = defaultdict(dict)
        for name in os.listdir(self._folder.samples) if self._folder.samples.is_dir() else ():
            if (parts := _NAME.fullmatch(name)) and int(parts[1]) <= last_step:
                found[int(parts[2])][int(parts[1])] = name
        return dict(sorted(found.items()))

    def _cell(self, name: str, step: int, best_step: int | None) -> Markup:
        link, copy = f"{self._folder.samples.name}/{name}", self._copy(self._folder.samples / name)
        if name.endswith(".png"):
            media = tag("img", src=copy or link, alt=f"Sample of step {step}")
        else:
            # A browser takes the first source that it can open: the original, or else the copy.
            sources = (tag("source", src=source) for source in (link, copy) if source)
            media = tag("video", sources, autoplay=True, muted=True, loop=True, playsinline=True)
        caption = tag(
            "figcaption", f"Step {step:,}" if step else "Untrained", tag("b", "best") if step == best_step else None
        )
        return tag("figure", media, caption, data_name=name)

    def _copy(self, sample: Path) -> Markup | None:
        try:
            copy = self._previews.of(sample)
            return data_url(_KINDS[copy.suffix], copy.read_bytes())
        except (OSError, av.FFmpegError) as error:
            if sample not in self._unreadable:
                logger.warning("Cannot put a copy of %s into the report: %s.", sample, first_line(error))
            self._unreadable.add(sample)
            return None


def _overview(steps: list[int], best_step: int | None) -> list[int]:
    """The first, the last, the best, and others evenly between."""
    if len(steps) <= COLUMNS:
        return steps
    chosen = [steps[round(column * (len(steps) - 1) / (COLUMNS - 1))] for column in range(COLUMNS)]
    if best_step is not None and best_step in steps and best_step not in chosen:
        chosen.remove(min(chosen[1:-1], key=lambda step: abs(step - best_step)))
        chosen.append(best_step)
    return sorted(chosen)
