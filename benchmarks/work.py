"""The work that the speed benchmarks share: a LoRA on Wan 1.3B's blocks, or on a scale model, with one clip."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import psutil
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
    heads: int = 12
    ffn: int = 8960

    def sizes(self) -> dict[str, Any]:
        whole = {"heads": self.heads, "ffn": self.ffn, "text_width": 4096, "text_length": 512, "prompt": 40, "rank": 32}
        shape = [(self.frames + 3) // 4, self.height // 8, self.width // 8]
        return {name: size // self.scale for name, size in whole.items()} | {"layers": self.layers, "latents": shape}


def write_work(folder: Path, work: Work, *, one_block: bool = False) -> list[str]:
    """The recipe keys of a run on it. Its encoders are tiny, since a warm cache never calls them.

    With `one_block`, the file has only the first block's weights, which `stepper` gives to every block.
    """
    sizes = work.sizes()
    own = {"num_attention_heads": sizes["heads"], "ffn_dim": sizes["ffn"], "text_dim": sizes["text_width"]}
    model = save_wan(folder / "model", transformer=WIDTH | own | {"num_layers": 1 if one_block else work.layers})
    config = model / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_layers": work.layers}))
    clip = folder / "clips" / ("clip.mp4" if work.frames > 1 else "still.png")
    write_clip(clip, "cat " * (sizes["prompt"] - 1), work.frames, (work.height, work.width))
    places = [f"model.name={model}", f"data.path={folder / 'clips'}", f"cache.dir={folder / 'cache'}"]
    places += [f"model.text_length={sizes['text_length']}", f"lora.rank={sizes['rank']}"]
    return [*places, "data.max_pixels=null", "validation.prompts=[]", "conditioning.text.dropout=0"]


class WorkerError(Exception):
    """A process ended, or did not answer in time."""


class Process:
    """A child that answers in lines. Leaving its `with` block kills it, with its own children."""

    def __init__(self, command: list[str], log: Path | None = None, variables: dict[str, str] | None = None) -> None:
        self._log, self._lines = log, queue.SimpleQueue[str]()
        environment = os.environ | (variables or {})
        with log.open("w") if log else nullcontext() as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self._process = psutil.Popen(command, **pipes, text=True, env=environment)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put("")

    def read(self, deadline: float | None = None) -> str:
        """Returns the next line. `deadline` is on the clock of `time.monotonic`."""
        try:
            line = self._lines.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise WorkerError("Out of time") from None
        if not line:
            status, said = self._process.wait(), self._log.read_text(errors="replace").strip() if self._log else ""
            print(said[-4000:], file=sys.stderr)
            raise WorkerError(f"Failed with status {status}: {said.rpartition(chr(10))[2][:200]}")
        return line

    def close(self) -> None:
        with suppress(OSError):
            self._process.stdin.close()
        self._process.wait()

    def kill(self) -> None:
        family = []
        with suppress(psutil.NoSuchProcess):
            family = [self._process, *self._process.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Worker(Process):
    def __init__(self, python: str, module: str, task: Any, log: Path | None = None) -> None:
        variables = _KEEP_FREED_MEMORY if DEVICE.type == "cpu" else {}
        super().__init__([python, "-m", f"benchmarks.{module}", json.dumps(task)], log, variables)

    def ask(self, request: str, deadline: float | None = None) -> Any:
        with suppress(BrokenPipeError):  # `read` says why it ended
            print(request, file=self._process.stdin, flush=True)
        return json.loads(self.read(deadline))

    def one_step(self) -> float:
        """Its seconds. The worker then ends, and gives its memory back."""
        with closing(self):
            return self.ask("step")["step_seconds"]


def peer(
    kind: str, work: Work, python: str = sys.executable, *, compiled: bool = False, log: Path | None = None
) -> Worker:
    task = work.sizes() | {"peer": kind, "compiled": compiled, "device": str(DEVICE)}
    return Worker(python, "peers", task | {"dtype": str(DTYPES[PRECISION]).removeprefix("torch.")}, log)


def spread(values: list[float]) -> str:
    """The median, and the range of the middle half."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
