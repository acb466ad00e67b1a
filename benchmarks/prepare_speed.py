"""What `prepare --captioner none` costs beside decoding alone, and its memory for one minute of footage and for ten.

    python -m benchmarks.prepare_speed OUT VIDEO... [--size 1280 720] [--minutes 1 10]

Twenty seconds of H.264 are spliced from the VIDEOs, with cuts and bars, and repeated in the new folder OUT. Each side
is a whole process, start-up included, and is timed in CPU seconds, which other work on the machine disturbs least.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import av

from tests.prepare.reels import FPS, barred, decode, write

DECODE = """
import av, sys
with av.open(sys.argv[1]) as container:
    container.streams.video[0].thread_count = 1
    for frame in container.decode(video=0):
        pass
"""
FRAMES, SHOT = 20 * FPS, 4 * FPS


def splice(videos: list[Path], size: tuple[int, int], file: Path) -> None:
    shots = (decode(videos[number % len(videos)], end=SHOT, size=size) for number in range(FRAMES))
    frames = (frame for shot in shots for frame in barred(shot, down=size[1] // 16 * 2))
    write(file, (frame for _, frame in zip(range(FRAMES), frames, strict=False)), crf=18)


def repeat(file: Path, longer: Path, minutes: int) -> None:
    with av.open(str(file)) as source, av.open(str(longer), "w") as target:
        stream, own = target.add_stream_from_template(source.streams.video[0]), source.streams.video[0]
        for turn in range(minutes * 60 * FPS // FRAMES):
            source.seek(0)
            for packet in (packet for packet in source.demux(own) if packet.size):
                shift = turn * int(FRAMES / FPS / own.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                target.mux(packet)


def measured(*arguments: object) -> tuple[float, float]:
    """CPU seconds, and the peak of resident memory in MB."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720))
    parser.add_argument("--minutes", type=int, nargs="+", default=(1, 10))
    parser.add_argument("--splice", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    out = arguments.out
    if arguments.splice:
        splice(arguments.videos, tuple(arguments.size), out / "reel.mp4")
        return
    out.mkdir(parents=True)
    measured("-m", __spec__.name, *sys.argv[1:], "--splice")  # apart, since children inherit this one's peak
    for minutes in arguments.minutes:
        repeat(out / "reel.mp4", file := out / f"{minutes}.mp4", minutes)
        alone, _ = measured("-c", DECODE, file)
        seconds, peak = measured("-m", "reeltrain", "prepare", file, "--out", out / f"{minutes}", "--captioner", "none")
        print(
            f"{minutes} min at {file.stat().st_size * 8e-6 / 60 / minutes:.1f} Mbit/s: decoding {alone:.1f} s, "
            f"prepare {seconds:.1f} s, ratio {seconds / alone:.2f}; peak memory {peak:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
