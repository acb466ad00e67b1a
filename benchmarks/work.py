"""The work that the speed benchmarks share: a LoRA on Wan 1.3B's blocks, or on a scale model, with one clip."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from reeltrain.model.precision import DTYPES
from reeltrain.parallel.devices import best_precision, device_name, find_device
from tests.support.clips import write_clip
from tests.support.models import save_wan

WIDTH = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "freq_dim": 256, "text_dim": 4096}
PROMPT = "cat " * 39
DEVICE = find_device("auto")
PRECISION = best_precision(DEVICE)
HARDWARE = f"{device_name(DEVICE)}, {torch.get_num_threads()} threads, {PRECISION}, torch {torch.__version__}"
DIFFSYNTH_HELP = "the python of an environment with: pip install diffsynth==2.1.12"

# A GPU's allocator keeps what is freed. This makes glibc do the same, or page faults would drown the differences.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Work(NamedTuple):
    layers: int
    frames: int
    height: int
    width: int
    scale: int = 1
    """Divides the widths, the text and the rank. With as many times fewer tokens, attention keeps its share."""

    def sizes(self) -> dict[str, Any]:
        whole = {"heads": 12, "ffn": 8960, "text_width": 4096, "text_length": 512, "prompt": 40, "rank": 32}
        shape = [(self.frames + 3) // 4, self.height // 8, self.width // 8]
        return {name: size // self.scale for name, size in whole.items()} | {"layers": self.layers, "latents": shape}


def write_work(folder: Path, work: Work) -> list[str]:
    """The recipe keys of a run on it. Its encoders are tiny, since a warm cache never calls them."""
    sizes = work.sizes()
    own = {"num_attention_heads": sizes["heads"], "ffn_dim": sizes["ffn"], "text_dim": sizes["text_width"]}
    model = save_wan(folder / "model", transformer=WIDTH | own | {"num_layers": work.layers})
    write_clip(folder / "clips/clip.mp4", "cat " * (sizes["prompt"] - 1), work.frames, (work.height, work.width))
    places = [f"model.name={model}", f"data.path={folder / 'clips'}", f"cache.dir={folder / 'cache'}"]
    places += [f"model.text_length={sizes['text_length']}", f"lora.rank={sizes['rank']}"]
    return [*places, "data.max_pixels=null", "validation.prompts=[]", "conditioning.text.dropout=0"]


class Worker:
    def __init__(self, python: str, module: str, task: Any) -> None:
        command = [python, "-m", f"benchmarks.{module}", json.dumps(task)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | _KEEP_FREED_MEMORY
        )

    def ask(self, request: str) -> Any:
        print(request, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()

    def one_step(self) -> float:
        """Its seconds. The worker then ends, and gives its memory back."""
        with closing(self):
            return self.ask("step")["step_seconds"]


def peer(kind: str, work: Work, python: str = sys.executable, *, compiled: bool = False) -> Worker:
    task = work.sizes() | {"peer": kind, "compiled": compiled, "device": str(DEVICE)}
    return Worker(python, "peers", task | {"dtype": str(DTYPES[PRECISION]).removeprefix("torch.")})


def spread(values: list[float]) -> str:
    """The median, and the range of the middle half."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
