"""Shot boundary detection: finds cuts, fades and dissolves, but not flashes or fast motion."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CONTEXT_SECONDS = 4.0
"""The context needed on each side of a transition."""

_LONGEST_FLASH = 0.5
_NEARBY_SECONDS = 0.3
_LONGEST_FADE = 3.0
_BLACK, _WHITE = 14, 240
_STILL_LEVELS, _LEAST_BETWEEN = 3, 0.25
_FAINTEST_MIX, _MIX_ERROR = 0.05, 0.03


class Transition(NamedTuple):
    """Frames `start` to `end` belong to neither shot. A cut has none."""

    start: int
    end: int
    kind: str


def find_transitions(luma: np.ndarray, times: np.ndarray) -> tuple[list[Transition], np.ndarray]:
    """Returns the transitions in thumbnails [T, 64, 64], and which frames are all black or white."""
    frames = halved(luma)
    means = frames.mean(axis=(1, 2))
    # Flashes are taken out, so that what comes before one is compared with what comes after it.
    steady, blends = np.flatnonzero(~_flashes(frames, means, times)), list(_blends(frames))
    is_blank = np.zeros(len(frames), bool)
    is_blank[steady] = _blank(luma)[steady]
    frames, means, times = frames[steady], means[steady], times[steady]
    found = list(_fades(frames, is_blank[steady], times))
    in_fade = np.zeros(len(frames) + 1, bool)
    for fade in found:
        in_fade[fade.start : fade.end + 1] = True
    found += [Transition(cut, cut, "cut") for cut in _cuts(frames, times, in_fade)]
    stride = max(round(1 / (30 * _usual_period(times))), 1)
    bounds = [Transition(0, 0, ""), *merged(found), Transition(len(frames), len(frames), "")]
    for start, end in ((before.end, after.start) for before, after in pairwise(bounds)):
        for first, last in find_dissolves(frames[start:end:stride]) if end - start > 3 * stride else ():
            found.append(Transition(start + first * stride, min(start + last * stride, end), "dissolve"))
    numbers = [*steady.tolist(), len(luma)]
    found = [Transition(numbers[s - 1] + 1 if s else 0, numbers[e], kind) for s, e, kind in merged(found)]
    found = [each._replace(kind="flash") if each.kind == "cut" and each.start < each.end else each for each in found]
    for blend, is_sure in blends:
        touching = [each for each in found if each.start <= blend.end and blend.start <= each.end]
        if all(each.kind in ("cut", "blend") for each in touching) and (touching or is_sure):
            found.append(blend)
    return merged(found), is_blank


def merged(transitions: list[Transition]) -> list[Transition]:
    """Sorts the transitions, and joins those that touch."""
    result: list[Transition] = []
    for new in sorted(transitions):
        if result and new.start <= result[-1].end:
            old = result.pop()
            new = Transition(old.start, max(old.end, new.end), max(old, new, key=lambda t: t.end - t.start).kind)
        result.append(new)
    return result


def _usual_period(times: np.ndarray) -> float:
    return float(np.median(np.diff(times))) if len(times) > 1 else 1.0


def _blank(luma: np.ndarray) -> np.ndarray:
    lit = np.count_nonzero(luma > _BLACK, axis=(1, 2))
    white = np.count_nonzero(luma > _WHITE, axis=(1, 2))
    is_blank = lit < 0.003 * luma[0].size
    for number in np.flatnonzero((white > 0.85 * lit) & ~is_blank):  # between bars, perhaps, and their grey edges
        rows, columns = (np.flatnonzero((luma[number] > _WHITE).any(axis=axis)) for axis in (1, 0))
        picture = luma[number, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        is_blank[number] = picture.size > 0.2 * luma[0].size and np.mean(picture > _WHITE) > 0.997
    return is_blank


def _flashes(frames: np.ndarray, means: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Marks flashes, which brighten the same picture at once, darken none of it, and soon end."""
    is_flash = np.zeros(len(frames), bool)
    for start in (np.flatnonzero(np.diff(means) > 2 + 0.06 * means[:-1]) + 1).tolist():
        if is_flash[start]:
            continue
        rise = means[start : np.searchsorted(times, times[start] + _LONGEST_FLASH) + 1] - means[start - 1]
        is_over = rise < 0.3 * np.maximum.accumulate(rise)
        if not is_over.any() or rise[0] < 0.3 * rise.max():
            continue
        length = int(is_over.argmax())
        before, peak = frames[start - 1], frames[start + int(rise[:length].argmax())]
        change = peak - before
        if np.maximum(-change, 0).sum() > 0.1 * np.maximum(change, 0).sum():
            continue
        # Else a few frames of another, brighter shot would pass. The part that a flash lights keeps its edges.
        if np.median(peak[change > 2]) > 190 or _edges_agree(before, peak):
            while length + 1 < len(rise) and rise[length] - rise[length + 1] > max(0.06 * rise.max(), 1):
                length += 1
            is_flash[start : start + length] = True
    return is_flash


def _blends(frames: np.ndarray) -> Iterator[tuple[Transition, bool]]:
    """Yields one or two frames that mix the very different ones around them, as a new frame rate leaves at a cut.

    With each comes whether it shows a cut by itself.
    """
    flat = frames.reshape(len(frames), -1)
    steps = np.pad(np.abs(np.diff(flat, axis=0)).mean(axis=1), 1)  # into each frame
    for width in (1, 2) if len(frames) > 3 else ():
        across = np.abs(flat[width + 1 :] - flat[: -width - 1]).mean(axis=1)
        around = np.maximum(steps[: -width - 2], steps[width + 2 :])
        for start in (np.flatnonzero((across > 2) & (across > 2 * around)) + 1).tolist():
            end = start + width
            change, mixes = flat[end] - flat[start - 1], flat[start:end] - flat[start - 1]
            shares = mixes @ change / (change @ change)
            nearer = np.minimum(shares, 1 - shares)
            errors = ((mixes - shares[:, None] * change) ** 2).sum(axis=1) / (change @ change)
            # Motion alone moves a frame towards any other picture, by about half of its error.
            if np.all((nearer > _FAINTEST_MIX + errors) & (errors < np.maximum(0.7 * nearer**2, _MIX_ERROR))):
                is_sudden = across[start - 1] > 2 * (width + 1) * around[start - 1] and errors.max() < _MIX_ERROR
                is_sure = is_sudden and difference(frames[start - 1], frames[end]).overall > _UNRELATED
                yield Transition(start, end, "blend"), bool(is_sure)


def _is_gradual(frames: np.ndarray) -> bool:
    """Whether pixels pass slowly from the first frame to the last, as in a fade or a dissolve.

    Where something crosses a fixed background, each pixel shows the one or the other at any time.
    """
    change = frames[-1] - frames[0]
    weights, middle = np.abs(change), frames[len(frames) // 4 : len(frames) - len(frames) // 4]
    shares = (middle - frames[0]) * change / np.maximum(change**2, 1)
    between = float((((shares > 0.15) & (shares < 0.85)) * weights).sum() / max(weights.sum() * len(middle), 1))
    moved = (frames - frames[0])[:, *lit_part(frames.max(axis=0))]
    moved -= np.median(moved, axis=(1, 2), keepdims=True)  # as when the exposure follows what passes
    still = float(np.mean(np.abs(moved).max(axis=0) < _STILL_LEVELS))
    return between > max(_LEAST_BETWEEN, 0.9 * still)  # the more of the picture stays, the plainer the blend must be


def _edges_agree(first: np.ndarray, second: np.ndarray) -> bool:
    top, bottom = slice(None, len(first) // 2), slice(len(first) // 2, None)
    # A rolling shutter catches a flash in only a part of the frame.
    return min(difference(first[rows], second[rows]).overall for rows in (top, bottom)) < 0.5


def _fades(frames: np.ndarray, is_blank: np.ndarray, times: np.ndarray) -> Iterator[Transition]:
    """Yields each run of blank frames with its ramps. A quick fade may have no blank frame."""
    means, is_low = frames.mean(axis=(1, 2)), is_blank.copy()
    around = np.pad(means, 4, constant_values=255)
    is_dip = (means <= around[3:-5]) & (means <= around[5:-3]) & (means < 0.35 * np.minimum(around[:-8], around[8:]))
    is_low |= is_dip & (len(means) > 8) & (1.2 * means < np.minimum(around[2:-6], around[6:-2]))
    edges = np.flatnonzero(np.diff(is_low, prepend=False, append=False)).tolist()
    reach = int(_LONGEST_FADE / _usual_period(times)) + 3
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        before = _ramp(np.abs(means[start::-1][:reach] - means[start]))
        after = _ramp(np.abs(means[end - 1 :][:reach] - means[end - 1]))
        ramps = frames[max(start - before - 1, 0) : start + 1][::-1], frames[end - 1 : end + after + 1]
        before, after = (
            length * (length < 2 or _is_gradual(ramp)) for length, ramp in zip((before, after), ramps, strict=True)
        )
        yield Transition(start - before, end + after, "fade")


def _ramp(levels: np.ndarray) -> int:
    """Counts the frames after the first, blank one that are still fading in."""
    for frame in range(1, len(levels) - 2):
        if levels[frame + 2] - levels[frame] <= 0.6 * levels[frame] / frame:
            return frame - 1 + int(levels[frame + 1] - levels[frame] > 0.3 * levels[frame] / frame)
    return max(len(levels) - 2, 0) if len(levels) > 3 else 0


def _cuts(frames: np.ndarray, times: np.ndarray, in_fade: np.ndarray) -> Iterator[int]:
    """Yields the frames that differ from the previous one far more than their neighbours do."""
    steps = np.concatenate([[0], np.abs(np.diff(frames, axis=0)).mean(axis=(1, 2))])
    steps[in_fade[:-1]] = 0
    period = _usual_period(times)
    reach = max(round(_NEARBY_SECONDS / period), 3)  # past repeated frames, as in animation
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(steps, reach), 2 * reach + 1).copy()
    nearby[:, reach] = 0
    # Two other cuts may be that near.
    for frame in np.flatnonzero((steps > 0.4) & (steps > 1.5 * np.sort(nearby, axis=1)[:, -3])).tolist():
        # After a flash or dropped frames, the picture has had longer to move.
        span = min(max(round((times[frame] - times[frame - 1]) / period), 1), 2 * reach)
        if _is_cut(frames, steps, frame, reach, span):
            yield frame


def _is_cut(frames: np.ndarray, steps: np.ndarray, frame: int, reach: int, span: int) -> bool:
    """Compares a change with the largest on each side, or with one over `span` frames after a gap."""
    sides = range(max(frame - reach, 1), frame), range(frame + 1, min(frame + reach + 1, len(frames)))
    spans = (max(frame - 1 - span, 0), frame - 1), (frame, min(frame + span, len(frames) - 1))
    pairs = []
    for side, spanned in zip(sides, spans, strict=True):
        largest = max(side, key=steps.__getitem__, default=0)
        options = [(largest - 1, largest)] * bool(steps[largest]) + [spanned] * (span > 1) or [(frame, frame)]
        pairs.append(max((float(np.abs(frames[b] - frames[a]).mean()), a, b) for a, b in options))
    step, (calm, lively) = steps[frame], sorted(size for size, *_ in pairs)
    if step < 8 and step < 1.5 * lively:
        return False
    own = difference(frames[frame - 1], frames[frame])
    if own.local < 0.3:
        return False
    least, most = sorted(difference(frames[a], frames[b]).overall for _, a, b in pairs)
    if own.overall > 0.55:  # unrelated pictures, unless all around it moves as wildly
        return own.overall > 1.25 * most or least < 0.25 or (span == 1 and own.overall > 1.7 * least)
    if own.overall > 0.3 and own.overall > 1.8 * most and step > 1.8 * lively:
        return True
    # A jump cut, or a cut to a like shot: the background stays, and something on it jumps. Motion has no such peak.
    is_peak = step > 1.5 * lively and own.overall > 1.3 * most
    usual_step, usual = (max(low, high / 6) * high for low, high in ((calm, lively), (least, most)))
    return bool(is_peak and step > 2.6 * usual_step**0.5 and own.overall > 2.2 * usual**0.5)


_LENGTHS = (3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 24, 28, 33, 39, 46, 54, 64, 76)
"""The dissolve lengths to try, in frames at about 30 fps or less."""
# Points outside the stretch must be like its ends, or a part of a dissolve would fit as well as all of it.
_POINTS = np.array([-0.3, -0.15, 0.15, 0.3, 0.5, 0.7, 0.85, 1.15, 1.3])
_MIDDLE = slice(3, 6)
_MOST_ALIKE = 0.6
_WORST_PARABOLA = 0.3
_WEIGHT = 2.0
_GOOD_FIT, _FAIR_FIT = 0.8, 1.0
_UNRELATED = 0.5
_GAIN = 1.3
_SHORT = 4
"""Motion easily mimics a dissolve this short, so its misfit counts double."""


class _Fit(NamedTuple):
    misfit: float
    start: int
    end: int
    """`start` and `end` are the unblended frames around the dissolve."""


def find_dissolves(frames: np.ndarray) -> list[tuple[int, int]]:
    """Returns the range of each dissolve in frames [T, 32, 32] without cuts.

    A blend of unrelated pictures loses contrast along a parabola, to half in its middle, however they move.
    """
    rows, columns = lit_part(frames.max(axis=0))
    inner = frames[:, rows, columns]
    steps = inner[:, 2:, 1:-1] - inner[:, :-2, 1:-1] + inner[:, 1:-1, 2:] - inner[:, 1:-1, :-2]
    # Motion blur takes only the detail, and something plain that passes by mostly the tones.
    views = [steps.reshape(len(frames), -1), inner[:, ::2, ::2].reshape(len(frames), -1)]
    views[1] = views[1] - views[1].mean(axis=1, keepdims=True)
    energies = [np.einsum("td,td->t", view, view) + view.shape[1] / 4 for view in views]  # with a floor for noise
    fits = sorted(fit for length in _LENGTHS if length + 4 < len(frames) for fit in _fits(views, energies, length))

    def strength(fit: _Fit) -> float:
        return float(energies[0][fit.start] * energies[0][fit.end])

    found: list[_Fit] = []
    for fit in (fit for fit in fits if fit.misfit * (1 + _SHORT / (fit.end - fit.start)) < _GOOD_FIT):
        is_new = all(fit.end <= other.start or fit.start >= other.end for other in found)
        if is_new and difference(frames[fit.start], frames[fit.end]).overall > _UNRELATED:
            # Where a picture moves, a part fits better than the whole, but its ends have less contrast.
            for wider in sorted(fits, key=lambda fit: fit.end - fit.start):
                covers = wider.start <= fit.start + 1 and wider.end >= fit.end - 1
                if covers and strength(wider) > _GAIN * strength(fit):
                    fit = wider
            found += [fit] * _is_gradual(frames[fit.start : fit.end + 1])
    # Its ends are faint, and hard to place.
    return [(max(start + 1 - (end - start + 5) // 8, 0), end + (end - start + 5) // 8) for _, start, end in found]


def _fits(views: list[np.ndarray], energies: list[np.ndarray], length: int) -> list[_Fit]:
    count = len(energies[0])
    starts = np.arange(count - length)
    offsets = (_POINTS * length).round().astype(int)
    share = (offsets / length).clip(0, 1).astype(np.float32)
    points = starts[:, None] + offsets
    may_be = (points[:, 1] > 0) & (points[:, -2] < count - 1)
    parabola = np.zeros(len(starts))
    for view, energy in zip(views, energies, strict=True):
        first, last, found = energy[:-length, None], energy[length:, None], energy[points.clip(0, count - 1)]
        shared = np.einsum("td,td->t", view[:-length], view[length:])[:, None]
        expected = (1 - share) ** 2 * first + share**2 * last + 2 * share * (1 - share) * shared
        parabola += np.sqrt(np.mean(np.log(found / expected) ** 2, axis=1)) / len(views)
        if view is views[0]:
            may_be &= ((shared < _MOST_ALIKE * np.sqrt(first * last)) & (found[:, 4:5] < 0.4 * (first + last)))[:, 0]
    starts = starts[may_be & (parabola < _WORST_PARABOLA)]
    old, change = views[0][starts], views[0][starts + length] - views[0][starts]
    errors = views[0][points[starts, _MIDDLE]] - old[:, None] - share[_MIDDLE, None] * change[:, None]
    misfits = np.mean(errors**2, axis=(1, 2)) / np.mean(change**2, axis=1) + _WEIGHT * parabola[starts]
    pairs = zip(misfits.tolist(), starts.tolist(), strict=True)
    return [_Fit(misfit, start, start + length) for misfit, start in pairs if misfit < _FAIR_FIT]


_REACH = 4
_BLOCK = 8
_UNLIT = 3
_NOISE = 2.0


class Difference(NamedTuple):
    overall: float
    """The difference after motion compensation, relative to contrast: 0 if equal, over 0.3 if unrelated."""
    local: float
    """The same for the block that differs most."""


def halved(pixels: np.ndarray) -> np.ndarray:
    """[..., H, W] in uint8 to [..., H / 2, W / 2] in float32."""
    rows = pixels[..., ::2, :].astype(np.uint16) + pixels[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) * np.float32(0.25)


def lit_part(brightest: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns inside any black bars, which would make any two pictures look alike."""
    lit, spans = brightest > _UNLIT, []
    for lines in (lit.max(axis=1), lit.max(axis=0)):
        first, end = int(lines.argmax()), len(lines) - int(lines[::-1].argmax())
        # A bar's edge falls inside a pixel.
        spans.append(slice(first + (first > 0), end - (end < len(lines))) if end - first >= _BLOCK + 2 else slice(None))
    return spans[0], spans[1]


def difference(first: np.ndarray, second: np.ndarray) -> Difference:
    """Compares two float32 frames [32, 32] by block matching, after normalising their lighting."""
    inner = lit_part(np.maximum(first, second))
    first, second = _standardised(first[inner]), _standardised(second[inner])
    height, width = first.shape
    rows, columns = (np.arange(side) * (side // _BLOCK) // side for side in first.shape)
    by_row, by_column = (_averaging(blocks) for blocks in (rows, columns))
    shifted = sliding_window_view(_padded(second), (height, width)).reshape(-1, height, width)
    errors = (by_row @ np.abs(shifted - first) @ by_column.T).min(axis=0)
    return Difference(float(errors.mean()), float(errors.max()))


def _standardised(frame: np.ndarray) -> np.ndarray:
    centred = frame - frame.mean()
    return centred / (np.abs(centred).mean() + _NOISE)


def _averaging(blocks: np.ndarray) -> np.ndarray:
    members = (blocks == np.arange(blocks[-1] + 1)[:, None]).astype(np.float32)
    return members / members.sum(axis=1, keepdims=True)


def _padded(frame: np.ndarray) -> np.ndarray:
    rows, columns = (np.arange(-_REACH, side + _REACH).clip(0, side - 1) for side in frame.shape)
    return frame[rows][:, columns]
