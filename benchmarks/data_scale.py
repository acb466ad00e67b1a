"""How starting and planning grow with the dataset: python -m benchmarks.data_scale FOLDER [--only PART]

The first run fills FOLDER with small videos, scans them and caches them, which takes a while. Later runs reuse it.
"""

import argparse
import io
import json
import os
import resource
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

STARTED = time.time()
SHARDED = {"indexed": (1_000_000, 10_000_000), "served": (10_000, 100_000, 1_000_000), "waiting": (100_000,)}
SIZES = (100, 10_000, 100_000)
ROWS = (100_000, 1_000_000)
SHORT = ["model.name=tiny", "model.vae=pixels", "data.resolution=16", "validation.prompts=[]"]


def write_videos(folder: Path, count: int) -> None:
    """Each has its own content and caption, and so its own cache entries."""
    from tests.support.clips import write_clip

    if (folder.parent / f"{folder.name}.done").exists():
        return
    video = write_clip(folder.parent / "template.mp4", None, frames=2, size=(16, 16), fps=8).read_bytes()
    for number in range(count):
        path = folder / f"{number // 1000:03d}" / f"{number}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(video + struct.pack(">I4sQ", 16, b"free", number))
        path.with_suffix(".txt").write_text(f"clip number {number}")
    (folder.parent / f"{folder.name}.done").touch()


def write_manifest(folder: Path, videos: Path, rows: int) -> Path:
    """Rows of mixed sizes and lengths, each with a file of its own, which planning looks at but does not open."""
    manifest = folder / f"{rows}.csv"
    if not manifest.exists():
        lines = ["path,text,width,height,fps,num_frames"]
        for row in range(rows):
            link, number = folder / f"{row // 1000:04d}" / f"{row}.mp4", row % SIZES[-1]
            if not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(videos / f"{number // 1000:03d}" / f"{number}.mp4", link)
            size = f"{320 + row * 7 % 1600},{240 + row * 13 % 840}"
            caption = f"clip number {row} with a caption of about the length that people write for a short video"
            lines.append(f"{link.relative_to(folder)},{caption},{size},{(24, 25, 30)[row % 3]},{20 + row % 300}")
        manifest.write_text("\n".join(lines))
    return manifest


def first_step(data: Path, work: Path) -> dict[str, float]:
    """One real run of one step, from after the imports, which cost the same at any size."""
    import diffusers.models.transformers  # noqa: F401

    from reeltrain import Recipe, train

    opened = []
    sys.addaudithook(
        lambda event, details: opened.append(1) if event == "open" and str(details[0]).endswith(".mp4") else None
    )
    with tempfile.TemporaryDirectory() as out:
        started = time.time()
        settings = ["model.name=tiny", f"data.path={data}", f"out={out}", f"cache.dir={work / 'cache'}"]
        run = train(Recipe.load(None, [*settings, "data.resolution=16", "train.steps=1", "validation.prompts=[]"]))
        return {"seconds": (run / "metrics.jsonl").stat().st_mtime - started, "videos opened": len(opened)}


def plan(manifest: Path, work: Path) -> dict[str, float]:
    """Read the rows, give each its bucket, shuffle an epoch, and pack an update for 64 ranks."""
    from reeltrain.conditioning.config import ConditioningConfig
    from reeltrain.core.geometry import Geometry, Shape
    from reeltrain.data.cache.folder import CacheFolder
    from reeltrain.data.config import DataConfig
    from reeltrain.data.dataset import load_dataset
    from reeltrain.data.loader import Packer

    started, wan = time.time(), Geometry(16, Shape(4, 8, 8), Shape(1, 2, 2))
    config = DataConfig(path=manifest, trust_manifest=True, fps=16, resolution=632)
    dataset = load_dataset(config, wan, ConditioningConfig(text={}), CacheFolder(work / "cache"))
    buckets = dataset.buckets(1)
    visits = dataset.order(512, seed=0).visits(1)
    Packer(wan, 32_768).plan([dataset.clip_sampler.clip(dataset.items[visit.item], 0).shape for visit in visits], 64)
    return {"seconds": time.time() - started, "items": len(dataset.items), "buckets": len(buckets)}


def write_shards(work: Path, clips: int, each: int) -> Path:
    """Links one real shard and its index many times. Its clips differ in content, caption, length and crop."""
    from tests.support.clips import write_clip

    if not (first := work / f"shard-of-{each}.tar").exists():
        video = write_clip(work / "long.mp4", None, frames=40, size=(32, 32), fps=8).read_bytes()
        with tarfile.open(first, "w") as tar:
            for number in range(each):
                cells = {"motion": number % 7, "end_frame": 5 + number % 36}
                cells |= {"crop_width": 16 + number % 17, "crop_height": 16 + number % 13}
                files = {"mp4": video + struct.pack(">I4sQ", 16, b"free", number), "json": json.dumps(cells).encode()}
                files["txt"] = f"clip {number}, with a caption as long as a captioning model writes them. ".encode() * 7
                for ending, content in files.items():
                    (member := tarfile.TarInfo(f"{number:06d}.{ending}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    if not Path(f"{first}.index").exists():
        subprocess.check_output([sys.executable, "-m", "reeltrain", "index", first, f"cache.dir={work / 'cache'}"])
    if not (folder := work / f"shards-{clips}-{each}").exists():
        folder.mkdir()
        for number in range(clips // each):
            for ending in ("", ".index"):
                os.link(f"{first}{ending}", folder / f"{number:06d}.tar{ending}")
    return folder


def run_on(data: str, *settings: str) -> dict[str, float]:
    """Trains with an empty cache, as on a new machine."""
    from reeltrain import Recipe, train

    with tempfile.TemporaryDirectory() as folder:
        where = [f"data.path={data}", f"out={folder}/run", f"cache.dir={folder}/cache"]
        metrics = train(Recipe.load(None, [*SHORT, *where, "data.frames=9", *settings])) / "metrics.jsonl"
        rows = [json.loads(line) for line in metrics.read_text().splitlines()]
        return {
            "seconds to the last step": metrics.stat().st_mtime - STARTED,
            **{name: sum(row[name] for row in rows) for name in ("data_seconds", "step_seconds")},
            "files": sum(len(names) for _, _, names in os.walk(folder)),
        }


def indexed(shards: Path, *settings: str) -> dict[str, float]:
    """From the start of Python to the end of step 1, of 8 clips."""
    figures = run_on(str(shards), "train.steps=1", "train.batch_size=8", *settings)
    return {"seconds": figures["seconds to the last step"], "files": figures["files"]}


def served(shards: Path, *settings: str, delay: float = 0.0) -> dict[str, float]:
    """Counts the requests of five steps of 8 clips, over HTTP."""
    from tests.support.stores import proxying, web_server

    with web_server(shards) as origin, proxying(origin, delay=delay) as proxy:
        url = f"{proxy.url}/{{000000..{len(list(shards.glob('*.tar'))) - 1:06d}}}.tar"
        figures = run_on(url, "train.steps=5", "train.batch_size=8", *settings)
    counts = {"requests": len(proxy.requests), "MB": proxy.sent / 1e6, "files": figures["files"]}
    return figures if delay else counts


def waiting(shards: Path, *settings: str) -> dict[str, float]:
    """Reads 16 clips at each step, with 50 ms added to each request. A pause makes each step last half a second.

    A run's `data_seconds` also hold the live encoding, so the wait for the loader's threads is timed apart.
    """
    from reeltrain.data import loader
    from reeltrain.training import trainer

    train_step, prefetch, waits = trainer.train_step, loader.prefetch, []

    def timed(*arguments: object) -> Iterator[object]:
        started = time.perf_counter()
        for result in prefetch(*arguments):
            waits.append(time.perf_counter() - started)
            yield result
            started = time.perf_counter()

    def slow_step(*arguments: object) -> object:
        end, result = time.perf_counter() + 0.5, train_step(*arguments)
        time.sleep(max(end - time.perf_counter(), 0))
        return result

    trainer.train_step, loader.prefetch = slow_step, timed
    figures = served(shards, "train.steps=200", "train.batch_size=16", "cache.latents=false", *settings, delay=0.05)
    percent = 100 / figures["step_seconds"]
    return {"waiting %": sum(waits) * percent, "with encoding %": figures["data_seconds"] * percent}


TASKS = {task.__name__: task for task in (first_step, plan, indexed, served, waiting)}


def in_new_process(task: str, path: Path, work: Path, *settings: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.data_scale", str(work), *settings, "--task", task, "--path", str(path)]
    return json.loads(subprocess.check_output(command))


def show(task: str, path: Path, work: Path, *settings: str) -> None:
    figures = ", ".join(f"{name} {value:,.6g}" for name, value in in_new_process(task, path, work, *settings).items())
    print(f"{task} {path.name}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*", help="Recipe keys for the runs on shards.")
    parser.add_argument("--only", choices=["files", "indexed", "served", "waiting"])
    parser.add_argument("--clips", type=int, nargs="+", help="The sizes of the sharded datasets.")
    parser.add_argument("--each", type=int, default=1000, help="Clips in a shard.")
    parser.add_argument("--task", choices=TASKS, help=argparse.SUPPRESS)
    parser.add_argument("--path", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work = arguments.folder.absolute()
    if arguments.task:
        result = TASKS[arguments.task](arguments.path, *(arguments.settings if arguments.task in SHARDED else [work]))
        print(json.dumps(result | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))
        return
    work.mkdir(parents=True, exist_ok=True)
    for task, sizes in SHARDED.items():
        for clips in (arguments.clips or sizes) if arguments.only in (None, task) else ():
            show(task, write_shards(work, clips, arguments.each), work, *arguments.settings)
    if arguments.only in (None, "files"):
        loose_files(work)


def loose_files(work: Path) -> None:
    for count in SIZES:
        write_videos(work / str(count), count)
    manifests = [write_manifest(work / "rows", work / str(SIZES[-1]), rows) for rows in ROWS]
    if not (work / "warm").exists():
        for count in SIZES:
            in_new_process("first_step", work / str(count), work)
        (work / "warm").touch()
    jobs = [("first_step", work / str(count)) for count in SIZES] + [("plan", manifest) for manifest in manifests]
    for task, path in jobs:
        show(task, path, work)


if __name__ == "__main__":
    main()
