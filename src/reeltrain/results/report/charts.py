"""Which charts a run has, their axes, and their drawing as HTML and as PNG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reeltrain.core.files import atomic_file
from reeltrain.results.report.curves import Curve, Points
from reeltrain.results.report.markup import Markup, json_block, tag
from reeltrain.runs.folder import Best

METRICS = ("loss", "lr", "grad_norm", "step_seconds", "data_seconds", "tokens_per_second", "mfu", "peak_memory")
_LOG_SCALE_RATIO = 8


class Line(NamedTuple):
    name: str
    colour: str
    """A CSS class, or a key of `_COLOURS`."""
    points: Points
    dots: bool = False


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool = False

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """Returns each value's position, from 0 at `low` to 1 at `high`."""
        if self.log:
            return np.log(np.asarray(values) / self.low) / math.log(self.high / self.low)
        return np.minimum((np.asarray(values) - self.low) / (self.high - self.low), 1)

    def ticks(self, smallest_gap: float = 0) -> dict[float, str]:
        if self.log:
            first, last = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
            leads = (1, 2, 5) if last - first <= 3 else (1,)
            ticks = [lead * 10.0**power for power in range(first, last + 1, (last - first) // 7 + 1) for lead in leads]
        else:
            rough = max((self.high - self.low) / 6, smallest_gap)
            unit = 10.0 ** math.floor(math.log10(rough))
            gap = next(unit * lead for lead in (1, 2, 5, 10) if unit * lead >= rough)
            ticks = [gap * count for count in range(math.floor(self.low / gap), math.ceil(self.high / gap) + 1)]
        ticks = [tick for tick in ticks if self.low <= tick <= self.high]
        is_small = max(map(abs, ticks), default=0) < 0.01
        return {tick: _scientific(tick) if is_small and tick else short_number(tick) for tick in ticks}


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    end: float
    """The last step, or the last time."""
    from_zero: bool = False
    clips_spikes: bool = False
    """Whether to cap the y axis, since one compiling step would flatten all the others."""
    best: Best | None = None
    time_unit: str | None = None
    """Set if the x axis is time."""

    @cached_property
    def x(self) -> Axis:
        return Axis(0, self.end or 1)

    @cached_property
    def y(self) -> Axis:
        low = min(float(line.points.low.min()) for line in self.lines)
        high = max(float(line.points.high.max()) for line in self.lines)
        if self.clips_spikes:
            high = min(high, 4 * max(float(np.quantile(line.points.mean, 0.9)) for line in self.lines))
        if self.from_zero:
            return Axis(0, high * 1.08 or 1)
        if low > 0 and high > _LOG_SCALE_RATIO * low:
            return Axis(low / 1.15, high * 1.15, log=True)
        margin = max((high - low) * 0.06, abs(high) * 0.002) or 1
        return Axis(low - margin if low < 0 else max(low - margin, 0), high + margin)


def run_charts(
    metrics: Mapping[str, Curve], held_out: Mapping[str, Curve], best: Best | None, step: int
) -> dict[str, Chart]:

    def line(key: str, name: str, colour: str = "blue", scale: float = 1, *, smooth: bool = True) -> list[Line]:
        if key not in metrics:
            return []
        steps, mean, low, high = metrics[key].points()
        return [
            Line(name, colour, Points(steps, (smoothed(mean) if smooth else mean) * scale, low * scale, high * scale))
        ]

    def scores(key: str, name: str, colour: str) -> list[Line]:
        return [Line(name, colour, held_out[key].points(), dots=True)] if key in held_out else []

    def ring(key: str) -> Best | None:
        return best if best and best.key == key else None

    levels = sum(key.startswith("by_noise.") for key in held_out)
    names = {0: "1 (least)", levels - 1: f"{levels} (most)"}
    colours = ("teal", "blue", "violet", "orange")
    by_noise = [
        found
        for level in range(levels)
        for found in scores(f"by_noise.{level}", names.get(level, str(level + 1)), colours[level % len(colours)])
    ]
    seconds = line("step_seconds", "whole step") + line("data_seconds", "waiting for data", "orange")
    terms = [key for key in metrics if key.startswith("loss/")]
    charts = {
        "loss": Chart("Loss", line("loss", "training") + scores("loss", "held-out", "orange"), step, best=ring("loss")),
        **{f"term-{number}": Chart(f"Loss: {key[5:]}", line(key, key[5:]), step) for number, key in enumerate(terms)},
        **{
            f"measure-{number}": Chart(name.replace("_", " ").replace("/", ": ").capitalize(), line(key, name), step)
            for number, key in enumerate(metrics)
            if (name := key.removeprefix("measure/")) != key
        },
        "by-noise": Chart("Held-out loss by noise level", by_noise, step),
        "lr": Chart("Learning rate", line("lr", "rate", smooth=False), step, from_zero=True),
        "grad-norm": Chart("Gradient norm", line("grad_norm", "norm"), step),
        "seconds": Chart("Seconds per step", seconds, step, from_zero=True, clips_spikes=True),
        "tokens": Chart("Tokens per second", line("tokens_per_second", "tokens"), step, from_zero=True),
        "mfu": Chart("Share of peak FLOPs (MFU), %", line("mfu", "MFU", scale=100), step, from_zero=True),
        "memory": Chart(
            "Peak memory, GiB", line("peak_memory", "GiB", scale=2**-30, smooth=False), step, from_zero=True
        ),
    }
    return {key: chart for key, chart in charts.items() if chart.lines}


def score_charts(scores: Mapping[str, Curve], best: Best | None, step: int) -> dict[str, Chart]:
    charts = {}
    for key in ("kvd", "fvd"):
        if key in scores:
            points, errors = scores[key].points(), scores.get(f"{key}_error")
            if errors and errors.count == scores[key].count:
                error = errors.points().mean
                points = points._replace(low=points.low - error, high=points.high + error)
            line, ringed = Line(key.upper(), "violet", points, dots=True), best if best and best.key == key else None
            charts[key] = Chart(f"{key.upper()} of samples, \u00b1 one standard error", [line], step, best=ringed)
    return charts


def smoothed(values: np.ndarray) -> np.ndarray:
    """Returns a centred moving average, whose window narrows at the start to follow the first steep fall."""
    places = np.arange(len(values))
    reach = np.minimum(places // 3, len(values) // 60)
    return np.array([values[place - side : place + side + 1].mean() for place, side in zip(places, reach, strict=True)])


def short_number(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.4g}{letter}"
    return _scientific(value) if 0 < abs(value) < 1e-3 else f"{value:.4g}"


def _scientific(value: float) -> str:
    lead, power = f"{value:.3e}".split("e")
    return f"{float(lead):g}e{int(power)}"


_SIDE = 1000
_MOST_DOTS = 60


def figure(key: str, chart: Chart, *, always_legend: bool = False) -> Markup:
    named, unit = chart.lines if always_legend or len(chart.lines) > 1 else [], chart.time_unit
    legend = [tag("span", line.name, class_=f"key {line.colour}") for line in named]
    marks = [
        *(tag("span", label, class_="y", style=_at(chart, 0, tick)) for tick, label in chart.y.ticks().items()),
        *(
            tag("span", f"{label} {unit}" if unit and tick else label, class_="x", style=_at(chart, tick, chart.y.low))
            for tick, label in chart.x.ticks(chart.x.high / 5 if unit else 1).items()
        ),
    ]
    drawing = tag(
        "svg",
        (_line(chart, line) for line in chart.lines),
        viewBox=f"0 0 {_SIDE} {_SIDE}",
        preserveAspectRatio="none",
        role="img",
        aria_label=chart.title,
    )
    best = chart.best and tag("span", class_="ring", style=_at(chart, chart.best.step, chart.best.value))
    if chart.best:
        legend.append(tag("span", f"best checkpoint, step {chart.best.step:,}", class_="key ringed"))
    values = [
        {
            "name": line.name,
            "steps": (line.points.steps.round(3) if unit else line.points.steps.round().astype(int)).tolist(),
            "values": [float(f"{value:.4g}") for value in line.points.mean],
        }
        for line in chart.lines
    ]
    return tag(
        "figure",
        tag(
            "figcaption",
            tag("h3", chart.title, tag("small", " log scale") if chart.y.log else None),
            tag("div", legend),
        ),
        tag("div", marks, drawing, best, class_="plot"),
        json_block({"last": chart.x.high, "unit": unit, "lines": values}),
        class_="card chart",
        id=f"chart-{key}",
    )


def _at(chart: Chart, step: float, value: float) -> str:
    return f"left:{chart.x.share(step):.2%};top:{1 - chart.y.share(value):.2%}"


def _line(chart: Chart, line: Line) -> Markup:
    def places(values: np.ndarray) -> list[str]:
        xs, ys = chart.x.share(line.points.steps) * _SIDE, (1 - chart.y.share(values)) * _SIDE
        return [f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True)]

    mean = places(line.points.mean)
    parts = [tag("polyline", points=" ".join(mean))]
    if (line.points.low < line.points.mean).any() or (line.points.mean < line.points.high).any():
        parts.insert(0, tag("polygon", points=" ".join(places(line.points.high) + places(line.points.low)[::-1])))
    if len(mean) == 1 or (line.dots and len(mean) <= _MOST_DOTS):
        # A circle would stretch with the SVG, unlike a zero-length line with round caps.
        parts.append(tag("path", d="".join(f"M{place}h0" for place in mean)))
    return tag("g", parts, class_=line.colour)


# Pillow does not antialias lines, so the plot is drawn at twice its size.
_SIZE = (1760, 960)
_LEFT, _TOP, _RIGHT, _BOTTOM = 140, 110, 1690, 850
_COLOURS = {"blue": (37, 99, 235), "orange": (217, 98, 10)}
_INK, _GRID, _BAND = (60, 64, 74), (230, 232, 236), (200, 215, 250)


def write_plot(chart: Chart, path: Path) -> None:
    image = Image.new("RGB", _SIZE, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(28)

    def places(steps: np.ndarray | float, values: np.ndarray | float) -> list[tuple[float, float]]:
        xs = _LEFT + np.atleast_1d(chart.x.share(steps)) * (_RIGHT - _LEFT)
        ys = _BOTTOM - np.atleast_1d(chart.y.share(values)) * (_BOTTOM - _TOP)
        return list(zip(xs.tolist(), ys.tolist(), strict=True))

    for tick, label in chart.y.ticks().items():
        [(_, y)] = places(0, tick)
        draw.line([(_LEFT, y), (_RIGHT, y)], _GRID, 2)
        draw.text((_LEFT - 16, y), label, _INK, font, "rm")
    for tick, label in chart.x.ticks(1).items():
        [(x, _)] = places(tick, chart.y.low)
        draw.text((x, _BOTTOM + 18), label, _INK, font, "mt")
    draw.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 60), "step", _INK, font, "mt")
    draw.text((_LEFT, 56), chart.title + " (log scale)" * chart.y.log, "black", ImageFont.load_default(36), "lm")

    for line in chart.lines:
        steps, mean, low, high = line.points
        if not line.dots:
            outline = places(steps, high) + places(steps, low)[::-1]
            draw.polygon(outline, _BAND)
            draw.line(outline, _BAND, 3)
        draw.line(places(steps, mean), _COLOURS[line.colour], 4, "curve")
        for place in places(steps, mean) if len(steps) == 1 or (line.dots and len(steps) <= 60) else ():
            draw.circle(place, 7, _COLOURS[line.colour])

    legend = [(line.name, _COLOURS[line.colour]) for line in chart.lines]
    if chart.best:
        draw.circle(places(chart.best.step, chart.best.value)[0], 16, outline=_INK, width=4)
        legend.append((f"best checkpoint: step {chart.best.step:,}", _INK))
    right: float = _RIGHT
    for name, colour in reversed(legend):
        draw.text((right, 56), name, colour, font, "rm")
        right -= font.getlength(name) + 44
    with atomic_file(path, durable=False) as partial:
        image.reduce(2).save(partial, compress_level=3)
