"""A chart as a PNG file, for places that show no HTML."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reeltrain.files import atomic_file
from reeltrain.report.charts import Chart

# Pillow draws lines without smoothing them, so the picture is drawn at twice its size.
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
        draw.circle(places(*chart.best)[0], 16, outline=_INK, width=4)
        legend.append((f"best checkpoint: step {chart.best.step:,}", _INK))
    right: float = _RIGHT
    for name, colour in reversed(legend):
        draw.text((right, 56), name, colour, font, "rm")
        right -= font.getlength(name) + 44
    with atomic_file(path, durable=False) as partial:
        image.reduce(2).save(partial, compress_level=3)
