"""How starting and planning grow with the dataset: python -m benchmarks.data_scale FOLDER

The first run fills FOLDER with small videos, scans them and caches them, which takes a while. Later runs reuse it.
"""

import argparse
import json
import os
import resource
import struct
import subprocess
import sys
import time
from pathlib import Path

SIZES = (100, 10_000, 100_000)
ROWS = (100_000, 1_000_000)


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
    import tempfile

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
    from reeltrain.data.order import ItemOrder

    started, wan = time.time(), Geometry(16, Shape(4, 8, 8), Shape(1, 2, 2))
    config = DataConfig(path=manifest, trust_manifest=True, fps=16, resolution=632)
    dataset = load_dataset(config, wan, ConditioningConfig(text={}), CacheFolder(work / "cache"))
    buckets = dataset.buckets(1)
    visits = ItemOrder([item.repeats for item in dataset.items], 512, seed=0).visits(1)
    Packer(wan, 32_768).plan([dataset.clip_sampler.clip(dataset.items[visit.item], 0).shape for visit in visits], 64)
    return {"seconds": time.time() - started, "items": len(dataset.items), "buckets": len(buckets)}


def in_new_process(task: str, path: Path, work: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.data_scale", str(work), "--task", task, "--path", str(path)]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--task", choices=["first_step", "plan"], help=argparse.SUPPRESS)
    parser.add_argument("--path", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work = arguments.folder.absolute()
    if arguments.task:
        result = {"first_step": first_step, "plan": plan}[arguments.task](arguments.path, work)
        print(json.dumps(result | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}))
        return
    for count in SIZES:
        write_videos(work / str(count), count)
    manifests = [write_manifest(work / "rows", work / str(SIZES[-1]), rows) for rows in ROWS]
    if not (work / "warm").exists():
        for count in SIZES:
            in_new_process("first_step", work / str(count), work)
        (work / "warm").touch()
    jobs = [("first_step", work / str(count)) for count in SIZES] + [("plan", manifest) for manifest in manifests]
    for task, path in jobs:
        figures = ", ".join(f"{name} {value:,.6g}" for name, value in in_new_process(task, path, work).items())
        print(f"{task} {path.name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
