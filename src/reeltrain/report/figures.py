"""A chart as HTML. Its lines stretch with the screen, while its labels keep their size."""

import numpy as np

from reeltrain.report.charts import Chart, Line
from reeltrain.report.markup import Markup, json_block, tag

_SIDE = 1000
_MOST_DOTS = 60


def figure(key: str, chart: Chart) -> Markup:
    legend = [tag("span", line.name, class_=f"key {line.colour}") for line in chart.lines if len(chart.lines) > 1]
    marks = [
        *(tag("span", label, class_="y", style=_at(chart, 0, tick)) for tick, label in chart.y.ticks().items()),
        *(
            tag("span", label, class_="x", style=_at(chart, tick, chart.y.low))
            for tick, label in chart.x.ticks(1).items()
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
    best = chart.best and tag("span", class_="ring", style=_at(chart, *chart.best))
    if chart.best:
        legend.append(tag("span", f"best checkpoint, step {chart.best.step:,}", class_="key ringed"))
    values = [
        {
            "name": line.name,
            "steps": line.points.steps.round().astype(int).tolist(),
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
        json_block({"last": chart.x.high, "lines": values}),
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
    parts = [
        tag("polygon", points=" ".join(places(line.points.high) + places(line.points.low)[::-1])),
        tag("polyline", points=" ".join(mean)),
    ]
    if len(mean) == 1 or (line.dots and len(mean) <= _MOST_DOTS):
        # A circle would stretch with the drawing. A line of no length with round ends does not.
        parts.append(tag("path", d="".join(f"M{place}h0" for place in mean)))
    return tag("g", parts, class_=line.colour)
