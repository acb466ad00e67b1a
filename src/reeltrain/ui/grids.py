"""A run's videos as grids, with a row for each saved step and its LoRA to download."""

from pathlib import Path

from reeltrain.core.progress import count_of, size_text
from reeltrain.results.report.gallery import samples_by_prompt
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.runs.samples import Titles
from reeltrain.ui import players
from reeltrain.ui import widgets as w
from reeltrain.ui.request import int_param, param, url
from reeltrain.ui.run_state import Run
from reeltrain.ui.samples import Samples

_STEPS_IN_VIEW = 6
_PROMPTS_IN_VIEW = 4
_MOST_GRIDS = 4
_MOST_SINGLES = 8


def download(file: Path, name: str, label: str = "Download") -> Markup:
    size = tag("small", size_text(file.stat().st_size))
    link = url("/file", file, name=name)
    return tag("a", label, " ", size, href=link, download=True, title=name, aria_label=name, class_="button download")


class _Headings:
    """Each row's step, with its LoRA. A pair has a file for each expert."""

    def __init__(self, run: Run | None) -> None:
        self._name = run.folder.path.name if run else ""
        self._files = {part: folder.lora_files() for part, folder in run.folder.networks.items()} if run else {}

    def of(self, step: int | None, start: str = "Untrained") -> Content:
        links = [
            download(
                files[step],
                "-".join(filter(None, [self._name, part and f"{part}_noise", f"step-{step}.safetensors"])),
                f"{part.title()} noise" if part else "LoRA",
            )
            for part, files in self._files.items()
            if step in files
        ]
        return [tag("b", "" if step is None else f"Step {step:,}" if step else start), links]


def previews(run: Run) -> Markup | None:
    """Returns the samples that the run made as it trained, newest first, and every save even if it has none."""
    found = samples_by_prompt(run.folder, run.furthest_step)
    steps = sorted({*run.saves, *(step for row in found.values() for step in row)}, reverse=True)
    if not steps:
        return None
    prompts, first = sorted(found), int_param("prompt")
    shown = prompts[first : first + _PROMPTS_IN_VIEW]
    last = int_param("upto", steps[0])
    headings, start = _Headings(run), Titles.read(run.folder).start

    def cells(step: int) -> list[Markup]:
        names = (found[key].get(step) for key in shown)
        return [players.cell(run.folder.samples / name) if name else players.gap("No sample") for name in names]

    rows = [(step, headings.of(step, start), cells(step)) for step in steps if step <= last][:_STEPS_IN_VIEW]
    by_step = {"": "The latest steps"} | {str(step): f"Up to step {step:,}" for step in steps[1:]}
    starts = range(0, len(prompts), _PROMPTS_IN_VIEW)
    by_prompt = {str(at): f"Prompts {at + 1} to {min(at + _PROMPTS_IN_VIEW, len(prompts))}" for at in starts}
    choices = [
        w.select("upto", by_step, param("upto"), aria_label="Steps") if len(steps) > _STEPS_IN_VIEW else None,
        w.select("prompt", by_prompt, str(first), aria_label="Prompts") if len(by_prompt) > 1 else None,
    ]
    choice = tag("form", w.hidden(path=run.name), choices, action="/results#saves", class_="row", data_auto=True)
    content = [choice if any(choices) else None, players.grid([title for _, title in shown], rows)]
    return players.together(content, id="previews") if found else w.card(None, content, id="previews")


def of_result(cells: list[Samples], run: Run | None, *, is_live: bool) -> Content:
    """Returns steps by strengths for each prompt. A single cell's videos stand side by side."""
    present = {each.folder: each.present() for each in cells}
    headings, rows = _Headings(run), cells[0].videos

    def cell(samples: Samples | None, name: str, caption: str | None = None) -> Markup:
        if samples and name in present[samples.folder]:
            return players.cell(samples.folder / name, caption)
        return players.gap("Waiting" if is_live else "Not made")

    def rest(shown: int) -> Markup | None:
        return tag("p", f"Its folder has {count_of(len(rows) - shown, 'more sample')}.") if len(rows) > shown else None

    if len(cells) == 1 and len(rows) > 1:
        singles = (cell(cells[0], row["file_name"], title_of(row)) for row in rows[:_MOST_SINGLES])
        return [w.row(headings.of(cells[0].step)), tag("div", singles, class_="strip"), rest(_MOST_SINGLES)]
    at = {(each.step, each.strength): each for each in cells}
    steps, strengths = (sorted({*side}, key=lambda value: value or 0) for side in zip(*at, strict=True))
    columns = ["" if value is None else f"Strength {value:g}" + " (base model)" * (not value) for value in strengths]
    grids = [
        [
            tag("p", title_of(row)) if len(rows) > 1 else None,
            players.grid(
                columns,
                (
                    (step, headings.of(step), [cell(at.get((step, value)), row["file_name"]) for value in strengths])
                    for step in steps
                ),
            ),
        ]
        for row in rows[:_MOST_GRIDS]
    ]
    return [grids, rest(_MOST_GRIDS)]


def title_of(row: dict[str, object]) -> str:
    return str(row.get("prompt") or row.get("label") or "")
