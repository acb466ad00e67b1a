"""`reeltrain compare`: one page with the curves, differing settings and samples of several runs."""

import json
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.progress import count_of
from reeltrain.recipe.changes import upgraded
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten
from reeltrain.results.report.charts import METRICS, Chart, Line, figure, short_number, smoothed
from reeltrain.results.report.curves import Curve, LogCurves, Points
from reeltrain.results.report.gallery import Previews, samples_by_prompt
from reeltrain.results.report.markup import Content, Markup, json_block, section, table, tag, write_page
from reeltrain.results.report.page import clipped, duration, time_unit
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows

logger = logging.getLogger(__name__)


_HUES = ("blue", "orange", "teal", "violet", "rose", "olive", "sky", "slate")
_COLOURS = [f"{hue} {stroke}".strip() for stroke in ("", "dashed", "dotted") for hue in _HUES]
HELD_OUT = "held-out loss"


class Prompt(NamedTuple):
    title: str
    repeat: int
    """Tells apart equal prompts of one run, which have different seeds."""


@dataclass(frozen=True)
class ComparedRun:
    """One network's run. A pair counts as two."""

    name: str
    colour: str
    folder: RunFolder

    @cached_property
    def curves(self) -> dict[str, Curve]:
        metrics, held_out = LogCurves(self.folder.metrics, None), LogCurves(self.folder.held_out, None)
        scores = LogCurves(self.folder.scores, ("kvd", "fvd"))  # unlike the metrics, it has step 0
        for log in (metrics, held_out, scores):
            log.catch_up()
        renamed = {HELD_OUT if key == "loss" else key: curve for key, curve in held_out.curves.items()}
        return metrics.curves | scores.curves | renamed

    @cached_property
    def protocol(self) -> str | None:
        """Hash of the detector, real clips and sampling settings behind the run's scores."""
        return next(read_rows(self.folder.scores), {}).get("protocol")

    @cached_property
    def _clock(self) -> tuple[np.ndarray, np.ndarray]:
        steps, seconds = self.curves.get("step_seconds", Curve()).running_total()
        return np.append(0, steps), np.append(0, seconds)

    @property
    def last_step(self) -> int:
        return max((curve.last_step for curve in self.curves.values()), default=0)

    @property
    def seconds(self) -> float:
        return float(self._clock[1][-1])

    def seconds_at(self, steps: np.ndarray | int) -> np.ndarray:
        """Returns the time spent in steps up to these, without pauses, validation and saving."""
        return np.asarray(np.interp(steps, *self._clock))

    @cached_property
    def settings(self) -> Tree:
        """The flattened recipe. Keys that are newer than the run have the values that match its behaviour."""
        stored = upgraded(read_yaml(self.folder.recipe))
        try:
            stored = Recipe.from_dict(stored).to_dict()
        except ReeltrainError as error:  # as when its plug-in is not installed here
            logger.warning("%s is compared as it is written: %s.", self.folder.recipe, first_line(error))
        return {key: value for key, value in flatten(stored).items() if key != "out"}

    @cached_property
    def samples(self) -> dict[Prompt, dict[int, Path]]:
        seen, samples = Counter[str](), {}
        for (_, title), files in sorted(samples_by_prompt(self.folder, self.last_step).items()):
            samples[Prompt(title, seen[title])] = {step: self.folder.samples / name for step, name in files.items()}
            seen[title] += 1
        return samples


def open_runs(paths: Sequence[Path]) -> list[ComparedRun]:
    places = [Path(os.path.abspath(path.expanduser())) for path in paths]
    if twice := next((place for place, count in Counter(map(Path.resolve, places)).items() if count > 1), None):
        raise ReeltrainError(f"{twice} is named twice. Name each run once.")
    folders: list[tuple[str, RunFolder]] = []
    for path, place, name in zip(paths, places, _names(places), strict=True):
        if not RunFolder(place).is_run:
            raise ReeltrainError(f"{path} is not a run folder. Name the folders that `train` was given as --out.")
        for part, run in RunFolder(place).networks.items():
            pair = RunFolder(run.path.parent)
            shares = pair.is_pair and pair.samples.is_dir()  # the first release kept each run's samples apart
            if run.exists:
                folders.append((f"{name}/{part}" if part else name, RunFolder(run.path, pair if shares else None)))
    for name, folder in folders:
        if not folder.recipe.is_file():
            raise ReeltrainError(f"{name} has no {folder.recipe.name}, so it has not started yet. Leave it out.")
    if len(folders) > len(_COLOURS):
        raise ReeltrainError(f"A page compares at most {len(_COLOURS)} runs, and these are {len(folders)}. Name fewer.")
    return [ComparedRun(name, colour, folder) for (name, folder), colour in zip(folders, _COLOURS, strict=False)]


def _names(places: Sequence[Path]) -> list[str]:
    """Returns the shortest path endings that tell the runs apart."""
    for depth in range(1, max(len(place.parts) for place in places) + 1):
        names = ["/".join(place.parts[-depth:]) for place in places]
        if len(set(names)) == len(names) and set(names).isdisjoint(("high", "low")):
            break
    return names


_MOST_PROMPTS, _MOST_VIDEOS = 8, 64
_ONLY_BY_STEP = ("lr", "grad_norm", "step_seconds", "tokens_per_second")
_STEP_KEYS = {*METRICS, "epoch", "skipped", "tokens", "stage"}
_TITLES = {HELD_OUT: "Held-out loss", "loss": "Training loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_TITLES |= {"step_seconds": "Seconds per step", "tokens_per_second": "Tokens per second"}
_CHANGE_THE_LOSS = ("objective.", "model.name", "model.vae", "model.expert", "data.", "losses.", "method.", "stages")


def write_comparison(paths: Sequence[Path], out: Path) -> None:
    runs = open_runs(paths)
    if any(out.resolve() == folder.report.resolve() for run in runs for folder in (run.folder, run.folder.shown_in)):
        raise ReeltrainError(f"--out: {out} is a run's own report. Name another file.")
    logged = dict.fromkeys(key for run in runs for key in run.curves)
    terms = [key for key in logged if key.startswith("loss/")]
    scores = [key for key in logged if key not in {*_STEP_KEYS, *terms, HELD_OUT}] + [HELD_OUT] * (HELD_OUT in logged)
    differing = _differing(runs)
    caveat = any(key.startswith(_CHANGE_THE_LOSS) for key in differing) and (
        "These runs differ in their model, objective or data, so their losses may not be on one scale."
    )
    unlike = len({run.protocol for run in runs} - {None}) > 1 and (
        "Their samples were scored with different detectors, clips or sampling settings."
    )
    title = f"Comparing {count_of(len(paths), 'run')}"
    note = f"Times leave out start-up, validation and pauses \u00b7 written {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    write_page(
        out,
        title,
        tag("header", tag("h1", title), (tag("p", text) for text in (note, caveat, unlike) if text)),
        tag("div", _figures(runs, scores), class_="card runs", id="figures"),
        section("Settings that differ", [tag("div", _settings(runs, differing), class_="card runs", id="settings")]),
        section("Validation", [_by_step_and_time(runs, key, is_score=True) for key in scores], "rows"),
        section("Samples", [_samples(runs)]),
        section("Training", [_by_step_and_time(runs, key) for key in ("loss", *terms)], "rows"),
        section("Optimizer and speed", [_chart(runs, key) for key in _ONLY_BY_STEP], "grid"),
    )


def _key(run: ComparedRun) -> Markup:
    return tag("span", run.name, class_=f"key {run.colour}")


def _title(key: str) -> str:
    if key.startswith("loss/"):
        return f"Loss: {key[5:]}"
    return _TITLES.get(key) or " ".join(word.upper() if word in ("fvd", "kvd") else word for word in key.split("/"))


def _figures(runs: Sequence[ComparedRun], scores: Sequence[str]) -> Markup:
    def score(run: ComparedRun, key: str) -> Content:
        if (curve := run.curves.get(key)) is None:
            return ""
        steps, _, low, _ = curve.points()
        lower_is_better = any(word in key for word in ("loss", "fvd", "kvd"))
        if not lower_is_better or low.min() == curve.last:
            return short_number(curve.last)
        best = f"lowest {short_number(low.min())}, step {round(steps[low.argmin()]):,}"
        return [short_number(curve.last), tag("small", best)]

    def loss(run: ComparedRun) -> str:
        if "loss" not in run.curves:
            return ""
        means = run.curves["loss"].points().mean
        return short_number(means[-len(means) // 10 :].mean())

    rows = (
        [_key(run), f"{run.last_step:,}", duration(run.seconds), *(score(run, key) for key in scores), loss(run)]
        for run in runs
    )
    return table(["Run", "Steps", "Time", *map(_title, scores), "Training loss, last tenth"], rows)


def _differing(runs: Sequence[ComparedRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]
    # A section that is null in one run shows through its keys in the others.
    return [key for key in differing if not any(other.startswith(f"{key}.") for other in differing)]


def _settings(runs: Sequence[ComparedRun], keys: Sequence[str]) -> Markup:
    if not keys:
        return tag("p", "None: the recipes are the same.")
    cells = [[clipped(_as_text(run.settings.get(key))) for key in keys] for run in runs]
    if len(runs) > len(keys):  # a sweep
        return table(["Run", *keys], ([_key(run), *row] for run, row in zip(runs, cells, strict=True)))
    return table(["Key", *map(_key, runs)], zip(keys, *cells, strict=True))


def _as_text(value: Any) -> str:
    def filled(part: Any) -> Any:
        if isinstance(part, dict):
            kept = {key: filled(entry) for key, entry in part.items() if entry not in (None, [])}
            return kept["prompt"] if list(kept) == ["prompt"] else kept
        return list(map(filled, part)) if isinstance(part, list) else part

    return value if isinstance(value, str) and value else json.dumps(filled(value), ensure_ascii=False)


def _by_step_and_time(runs: Sequence[ComparedRun], key: str, *, is_score: bool = False) -> Markup | None:
    charts = [_chart(runs, key, is_score=is_score, by_time=by_time) for by_time in (False, True)]
    return tag("div", charts, class_="grid") if any(charts) else None


def _chart(runs: Sequence[ComparedRun], key: str, *, is_score: bool = False, by_time: bool = False) -> Markup | None:
    """Returns a chart without min-max bands, which would hide each other."""
    shown = [run for run in runs if key in run.curves and (run.seconds or not by_time)]
    if not shown:
        return None
    longest = max(run.seconds for run in shown)
    unit, size = time_unit(longest)
    lines = []
    for run in shown:
        steps, mean, _, _ = run.curves[key].points()
        mean = mean if is_score or key == "lr" else smoothed(mean)
        places = run.seconds_at(steps) / size if by_time else steps
        lines.append(Line(run.name, run.colour, Points(places, mean, mean, mean), dots=is_score))
    chart = Chart(
        _title(key) + (", by time" if by_time else "" if key in _ONLY_BY_STEP else ", by step"),
        lines,
        longest / size if by_time else max(run.last_step for run in shown),
        from_zero=key in ("step_seconds", "tokens_per_second"),
        clips_spikes=key == "step_seconds",
        time_unit=unit if by_time else None,
    )
    return figure(f"{key}-by-{'time' if by_time else 'step'}".replace(" ", "-"), chart, always_legend=True)


_View = dict[tuple[Prompt, str], int]
"""The step to show for each prompt and run."""


def _samples(runs: Sequence[ComparedRun]) -> Markup | None:
    # The runs of a pair make their samples together.
    runs = list({run.folder.samples: run for run in runs if run.samples}.values())
    all_prompts = dict.fromkeys(prompt for run in runs for prompt in run.samples)
    prompts = sorted(all_prompts, key=lambda prompt: -sum(prompt in run.samples for run in runs))
    if not prompts:
        return None
    del prompts[min(_MOST_PROMPTS, _MOST_VIDEOS // len(runs)) :]
    views, cards = _views(runs, prompts), []
    with tempfile.TemporaryDirectory() as folder:
        previews = {run.name: Previews(Path(folder, str(number))) for number, run in enumerate(runs)}
        for number, view in enumerate(views.values()):
            for prompt in prompts:
                cells = [
                    _cell(run, prompt, step, previews[run.name])
                    for run in runs
                    if (step := view.get((prompt, run.name))) is not None
                ]
                content = tag("h3", clipped(prompt.title)), tag("div", cells, class_="strip")
                cards.append(tag("div", content, class_="card prompt", data_view=number, hidden=number > 0))
    rest = (
        len(all_prompts) > len(prompts) and f"{len(prompts)} of {len(all_prompts)} prompts. Each run's report has all."
    )
    return tag(
        "div",
        tag("div", tag("p", rest) if rest else None, class_="controls"),
        tag("div", cards, class_="rows"),
        json_block({"views": list(views)}),
        id="gallery",
    )


def _views(runs: Sequence[ComparedRun], prompts: Sequence[Prompt]) -> dict[str, _View]:
    """Returns the latest samples, which favour the longest run, and the ones nearest to the shortest run's end."""
    newest = {run.name: max(step for files in run.samples.values() for step in files) for run in runs}
    trained = [run for run in runs if newest[run.name]] or runs
    step = min(newest[run.name] for run in trained)
    seconds = min(float(run.seconds_at(newest[run.name])) for run in trained)
    distances = {
        "Latest samples": lambda run, at: -at,
        f"Nearest to step {step:,}": lambda run, at: abs(at - step),
        f"Nearest to {duration(seconds)} of training": lambda run, at: abs(run.seconds_at(at) - seconds),
    }
    views: dict[str, _View] = {}
    for name, distance in distances.items():
        view = {
            (prompt, run.name): min((distance(run, at), at) for at in run.samples[prompt])[1]
            for run in runs
            for prompt in prompts
            if prompt in run.samples
        }
        if view not in views.values():
            views[name] = view
    return views


def _cell(run: ComparedRun, prompt: Prompt, step: int, previews: Previews) -> Markup:
    file = run.samples[prompt][step]
    if (copy := previews.embedded(file)) is None:
        media = tag("p", f"Cannot read {file.name}.", class_="absent")
    elif file.suffix == ".png":
        media = tag("img", src=copy, alt=f"Sample of {run.name} at step {step}")
    else:
        media = tag("video", src=copy, autoplay=True, muted=True, loop=True, playsinline=True)
    name = run.name if run.folder.shown_in is run.folder else run.name.rpartition("/")[0]
    when = f"step {step:,}, {duration(float(run.seconds_at(step)))}"
    caption = tag("figcaption", tag("span", name, class_=f"key {run.colour}"), tag("span", when))
    return tag("figure", media, caption, data_name=file.name)
