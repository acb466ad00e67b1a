"""The time around the step, phase by phase: python -m benchmarks.start_up [--against OTHER/src]

It runs the real commands on Wan 1.3B at its released widths: `plan`, `train` up to step 1 with an empty cache, `sample`
and `export`. The weights are fp32 files of zeros that take no room on disk, so reading them costs what it does from a
warm page cache. On a GPU, the default command is:
--clip 81 480 832 --blocks 30 --text-layers 24 --steps 20 --compile
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from transformers import UMT5Config, UMT5EncoderModel

import reeltrain
from reeltrain.model.weights.writing import split_by_size
from tests.support.clips import write_clip
from tests.support.configs import write_wan_configs
from tests.support.files import save_sparse

CLIPS, SHARD_BYTES, POLL_SECONDS = 4, 5_000_000_000, 0.05


def write_model(folder: Path, blocks: int, text_layers: int, changes: dict[str, dict[str, int]]) -> Path:
    folder.mkdir()
    write_wan_configs(folder, "1.3B")
    parts = {
        "transformer": (WanTransformer3DModel.from_config, {"num_layers": blocks}),
        "vae": (AutoencoderKLWan.from_config, {}),
        "text_encoder": (lambda config: UMT5EncoderModel(UMT5Config(**config)), {"num_layers": text_layers}),
    }
    for part, (build, own) in parts.items():
        config = json.loads((folder / part / "config.json").read_text()) | own | changes.get(part, {})
        (folder / part / "config.json").write_text(json.dumps(config))
        with torch.device("meta"):
            weights = dict(build(config).named_parameters())
        shards = split_by_size({name: weight.nbytes for name, weight in weights.items()}, SHARD_BYTES)
        stem, files = "model" if part == "text_encoder" else "diffusion_pytorch_model", {}
        for number, names in enumerate(shards, start=1):
            file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
            save_sparse(folder / part / file, {name: list(weights[name].shape) for name in names}, "F32")
            files |= dict.fromkeys(names, file)
        (folder / part / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def timed(source: Path, arguments: list[object], run: Path | None = None) -> Counter[str]:
    """Returns a command's seconds: by the phases in the status file up to step 1, if it makes a `run`."""
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "reeltrain", *map(str, arguments)]
        process = psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=log, stderr=log)
        seconds, title, last, used = Counter[str](), "Imports", time.perf_counter(), 0.0
        while process.poll() is None:
            time.sleep(POLL_SECONDS)
            if title != "Training":
                seconds[title] += (now := time.perf_counter()) - last
                with suppress(OSError, ValueError, psutil.Error):
                    last, used = now, sum(process.cpu_times()[:4])
                    phases = json.loads((run / "logs/status.json").read_text())["phases"] if run else []
                    title = phases[-1]["title"] if phases else "Between phases"
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    return Counter((seconds if run else {}) | {"all": seconds.total(), "all, in CPU seconds": used})


def measure(source: Path, models: Path, folder: Path, options: argparse.Namespace) -> dict[str, float]:
    frames, *size = options.clip
    run, model = folder / "run", models / "model"
    keys = [f"data.frames={frames}", f"data.resolution={size}", f"cache.dir={folder / 'cache'}", "train.steps=2"]
    keys += [f"validation.steps={options.steps}", f"train.compile={options.compile}".lower()]
    # On a CPU, the budget makes the run trace its step and try it once, as every run on a GPU does.
    keys += [] if torch.cuda.is_available() else ["train.memory_gib=12"]
    commands: dict[str, list[object]] = {
        "plan, 1.3B on an H100": ["plan", "--model", models / "1.3B", "--device", "h100"],
        "plan, 14B in 24 GB": ["plan", "--model", models / "14B", "--device", "4090"],
        "train": ["train", "--model", model, "--data", models / "clips", "--out", run, *keys],
        "sample": ["sample", run, "--prompt", "a cat", "--steps", min(options.steps, 4), "--out", folder / "a.mp4"],
        "export": ["export", run, "--out", folder / "lora.safetensors"],
    }
    return {
        f"{name}: {part}": seconds
        for name, arguments in commands.items()
        if arguments[0] in options.commands
        for part, seconds in timed(source, arguments, run if name == "train" else None).items()
    }


def main(arguments: list[str] | None = None, changes: dict[str, dict[str, int]] | None = None) -> None:
    """`changes` to the configs of the model's parts make it small enough for a test."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the src folder of another version")
    parser.add_argument("--commands", nargs="+", default=["plan", "train", "sample", "export"])
    parser.add_argument("--clip", nargs=3, type=int, default=[5, 64, 64], metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--text-layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1, help="of a preview")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args(arguments)
    sources = {"This version": Path(reeltrain.__file__).parents[1]}
    sources = ({str(options.against): options.against.absolute()} if options.against else {}) | sources
    with tempfile.TemporaryDirectory() as scratch:
        models = Path(scratch)
        write_model(models / "model", options.blocks, options.text_layers, changes or {})
        for size in ("1.3B", "14B"):
            (models / size).mkdir()
            write_wan_configs(models / size, size)
        for number in range(CLIPS):
            write_clip(models / f"clips/{number}.mp4", "a cat", options.clip[0], options.clip[1:], seed=number)
        columns = [measure(source, models, models / str(n), options) for n, source in enumerate(sources.values())]
    print(f"| Seconds | {' | '.join(sources)} |\n|---|{'---|' * len(sources)}")
    for row in dict.fromkeys(row for column in reversed(columns) for row in column):
        print(f"| {row} | {' | '.join(f'{column.get(row, 0):.1f}' for column in columns)} |")


if __name__ == "__main__":
    main()
