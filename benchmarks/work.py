"""The work that the speed benchmarks share: a rank-32 LoRA at Wan 1.3B's width, one clip, a 40-token prompt."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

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


def write_work(folder: Path, layers: int, size: tuple[int, int]) -> list[str]:
    """The recipe keys of a run on it. Its encoders are tiny, since a warm cache never calls them."""
    model = save_wan(folder / "model", transformer=WIDTH | {"num_layers": layers})
    write_clip(folder / "clips/clip.mp4", PROMPT, frames=17, size=size)
    places = [f"model.name={model}", f"data.path={folder / 'clips'}", f"cache.dir={folder / 'cache'}"]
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


def peer(kind: str, layers: int, size: tuple[int, int], python: str = sys.executable) -> Worker:
    work = {"peer": kind, "layers": layers, "latent_shape": [5, size[0] // 8, size[1] // 8], "device": str(DEVICE)}
    return Worker(python, "peers", work | {"dtype": str(DTYPES[PRECISION]).removeprefix("torch.")})


def spread(values: list[float]) -> str:
    """The median, and the range of the middle half."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
