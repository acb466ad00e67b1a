"""Reels with known cuts, spliced from real clips or from scenes made here. Only PyAV and Pillow touch their pixels."""

from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
from PIL import Image

FPS = 25
NO_SHOT = ("black", "fade", "dissolve", "flash", "blend")
# The shots of the real clips: file, first frame and end.
SHARED_SHOTS = [("bigbuckbunny.mp4", 0, 132), ("carphone.mp4", 0, 120)]
SHARED_SHOTS += [("bikes.mp4", *shot) for shot in ((0, 30), (30, 76), (76, 137), (137, 187), (187, 242))]


def decode(path, start=0, end=None, size=(320, 180)):
    with av.open(str(path)) as container:
        numbered = zip(range(end or 10**9), container.decode(video=0), strict=False)
        return np.stack(
            [f.to_ndarray(width=size[0], height=size[1], format="rgb24") for n, f in numbered if n >= start]
        )


def resized(frames, width, height):
    if frames.shape[1:3] == (height, width):
        return frames
    return np.stack([Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR) for frame in frames])


def scene(seed, frames=40, size=(160, 90), speed=1.0):
    """A pan over overlapping patches of all sizes, whose statistics are near a photograph's, with one that moves."""
    draw, (width, height) = np.random.default_rng(seed), size
    pace = draw.uniform(0.4, 1) * speed * width / 160
    world = np.full((height, width + int(pace * frames) + 1, 3), draw.integers(60, 200, 3), np.uint8)
    tint = draw.integers(50, 200, 3)
    for radius in np.sort(height / 24 / draw.uniform(0.008, 1, 200 * world.shape[1] // width) ** 0.5)[::-1]:
        y, x = draw.integers(0, world.shape[:2])
        rows, columns = (slice(max(int(at - radius * draw.uniform(0.5, 1)), 0), int(at + radius)) for at in (y, x))
        world[rows, columns] = (tint + draw.normal(0, 40) + draw.normal(0, 20, 3)).clip(30, 240)
    clip = np.stack([world[:, int(pace * number) :][:, :width] for number in range(frames)])
    colour, phase = draw.integers(30, 255, 3), draw.uniform(0, 6)
    for number, frame in enumerate(clip):
        y = int(height * (0.4 + 0.3 * np.sin(phase + number / 9)))
        frame[y : y + height // 5, width // 3 : width // 2] = colour
    return clip


def crossing(seed, frames=110, size=(160, 90)):
    """A fixed camera on a plain floor, which two or three things with dark centres cross, one soon after another."""
    draw, (width, height) = np.random.default_rng(seed), size
    rows, columns = np.mgrid[:height, :width]
    tone = draw.uniform(40, 220) + draw.normal(0, 5, 3)
    floor = tone + (draw.uniform(-12, 12) * columns / width + draw.normal(0, draw.uniform(0, 4), rows.shape))[..., None]
    clip = floor.clip(0, 255).astype(np.uint8)[None].repeat(frames, 0)
    for number in range(draw.integers(2, 4)):
        radii, power = draw.permutation(draw.uniform((0.1, 0.2), (0.2, 0.4))) * height, draw.choice([2, 8])
        start, end = ((draw.uniform((0.1, 0.6), (0.2, 0.7)) + 0.08 * number) * frames).astype(int)
        axis, middle = draw.integers(2), draw.uniform(0.15, 0.85, 2) * (height, width)
        outer, inner = (tone + draw.normal(-25, 40, 3)).clip(0, 255), draw.integers(0, 40, 3)
        way = np.linspace(-radii[axis], (height, width)[axis] + radii[axis], end - start)[:: draw.choice([1, -1])]
        for frame, middle[axis] in zip(clip[start:end], way, strict=True):
            distance = (
                np.abs((rows - middle[0]) / radii[0]) ** power + np.abs((columns - middle[1]) / radii[1]) ** power
            )
            frame[distance < 1], frame[distance < 0.4**power] = outer, inner
    return clip


def barred(frames, across=0, down=0):
    """Squeezed between bars that are so wide at the left and right, and so high at the top and bottom."""
    height, width = frames.shape[1:3]
    inner = resized(frames, width - 2 * across, height - 2 * down)
    return np.pad(inner, ((0, 0), (down, down), (across, across), (0, 0)))


def write(path, frames, fps=FPS, times=None, rotation=0, crf=26):
    """`times` gives each frame's second, for a variable rate."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=fps, options={"crf": str(crf), "preset": "veryfast", "g": "50"})
        stream.codec_context.thread_count = 1
        stream.codec_context.time_base = tick = Fraction(1, fps if times is None else 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = number if times is None else round(times[number] * 1000), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@dataclass
class Reel:
    frames: list = field(default_factory=list)
    joins: list = field(default_factory=list)
    """Kind, the first frame that is not purely the old shot, and the first that is purely the new one."""
    shots: list = field(default_factory=list)
    """First frame, end, what was done to it, and its bars."""


def splice(takes, seed, count, bars=((0, 0),)):
    """Shots from `takes`, some fast, dark, flashed or on twos, joined by cuts, jump cuts, dissolves and fades."""
    draw, reel, last = np.random.default_rng(seed), Reel(), None
    while len(reel.shots) < count:
        kind = draw.choice(["cut", "jump", "dissolve", "fade"], p=[0.55, 0.15, 0.15, 0.15]) if last else "cut"
        length, overlap = int(draw.integers(28, 50)), int(draw.integers(8, 25)) * (kind in ("dissolve", "fade"))
        if kind == "jump":  # the same take and look, a second or two later
            take, style, start, bar = last[0], last[1], last[2] + int(draw.integers(25, 50)), last[3]
        else:
            take, style = int(draw.integers(len(takes))), draw.choice(["plain", "fast", "dark", "flash", "twos"])
            start, bar = int(draw.integers(max(len(takes[take]) - 60, 1))), bars[draw.integers(len(bars))]
        numbers = start + np.arange(length + overlap) * (3 if style == "fast" else 1)
        numbers = numbers // 2 * 2 if style == "twos" else numbers
        if (kind == "jump" and numbers[-1] >= len(takes[take])) or (kind != "jump" and last and take == last[0]):
            continue
        top = len(takes[take]) - 1
        shot = takes[take][top - np.abs(numbers % (2 * top) - top)].astype(np.float32)  # back and forth
        shot *= 0.2 if style == "dark" else 1
        if style == "flash":
            at, strength = overlap + int(draw.integers(5, 15)), draw.uniform(0.4, 1)
            for offset, decay in enumerate([1, 0.6, 0.25][: draw.integers(1, 4)]):
                lit = shot[at + offset]
                lit += strength * decay * (255 - lit if strength > 0.7 else 2 * lit + 30)
        shot = list(barred(shot.clip(0, 255).astype(np.uint8), *bar))
        first = clean = len(reel.frames)
        if overlap:
            overlap = min(overlap, reel.shots[-1][1] - reel.shots[-1][0] - 16)
            first, ramp = first - overlap, np.arange(1, overlap + 1) / (overlap + 1)
            for offset, share in enumerate(ramp):
                old, new = reel.frames[first + offset] * (1 - share), shot[offset] * share
                reel.frames[first + offset] = (old + new if kind == "dissolve" else old).round().astype(np.uint8)
                shot[offset] = new.round().astype(np.uint8)
            shot = shot[overlap:] if kind == "dissolve" else [0 * shot[0]] * int(draw.integers(0, 6)) + shot
            clean = clean if kind == "dissolve" else clean + len(shot) - len(numbers) + overlap
            reel.shots[-1] = (reel.shots[-1][0], first, *reel.shots[-1][2:])
        if last:
            reel.joins.append((str(kind), first, clean))
        reel.frames += shot
        reel.shots.append((clean, len(reel.frames), str(style), bar))
        last = take, style, int(numbers[-1]), bar
    return reel


def judge(reel, shots):
    """The joins that `shots` (first, end) miss, and their own gaps that are at no join.

    A cut must be found within a frame. A shot may keep a quarter of a dissolve or fade, which is faint there.
    """
    gaps = [(before[1], after[0]) for before, after in pairwise(shots)]

    def is_found(kind, first, clean):
        if first == clean:
            return any(abs(start - first) <= 1 and abs(end - first) <= 1 for start, end in gaps)
        faint = (clean - first) / 4
        return any(start <= first + faint and end >= clean - faint for start, end in gaps)

    missed = [join for join in reel.joins if not is_found(*join)]
    false = [
        gap for gap in gaps if not any(gap[0] <= clean + 1 and gap[1] >= first - 1 for _, first, clean in reel.joins)
    ]
    return missed, false


def bars_left(reel, row):
    """The pixels of bar that a row keeps on each side; negative where it loses some of the picture."""
    middle, (height, width) = (row.start_frame + row.end_frame) // 2, reel.frames[0].shape[:2]
    across, down = min(reel.shots, key=lambda shot: max(shot[0] - middle, middle - shot[1] + 1))[3]
    left, top, wide, high = row.crop or (0, 0, width, height)
    return across - left, across - (width - left - wide), down - top, down - (height - top - high)
