"""Frame rates from timestamps."""

from collections.abc import Sequence

import numpy as np


def time_tolerance(tick: float, fps: float) -> float:
    """How far rounding moves a timestamp: a tick of its clock, and a millisecond if it once passed through Matroska."""
    return min(tick + 0.001, 0.3 / fps)


def constant_rate(times: np.ndarray, tick: float, declared: Sequence[float] = ()) -> float | None:
    """The cleanest rate that gives two or more rising `times` when rounded to `tick`; None if the rate varies."""
    numbers = np.arange(len(times))

    def spread(fps: float) -> float:
        return float(np.ptp(times - numbers / fps))

    measured = float(numbers[-1] / (times[-1] - times[0]))
    # A short clip fits several rates, such as 24 and 23.976, so the order of the candidates decides.
    candidates = [standard for fps in declared for standard in _standard_rates(fps) if abs(standard - fps) < 1e-4]
    if np.ptp(np.diff(times)) < tick / 2:
        candidates += [*(fps for fps in _standard_rates(measured) if abs(fps - measured) < 1e-4), round(measured, 9)]
    candidates += [*sorted(_standard_rates(measured), key=spread), *declared, round(measured, 2), measured]
    return next((fps for fps in candidates if fps > 0 and spread(fps) <= time_tolerance(tick, fps)), None)


def _standard_rates(near: float) -> list[float]:
    """The nearest whole rate, and the nearest of NTSC's."""
    whole, ntsc = max(1, round(near)), max(1, round(near * 1.001))
    return [float(whole), *([ntsc * 1000 / 1001] if ntsc % 3 == 0 else [])]
