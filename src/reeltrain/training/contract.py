"""What every family, adapter, objective, conditioning and loss must do, as checks that a plug-in can run too."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reeltrain.core.batch import collate
from reeltrain.core.objective import collate_draws
from reeltrain.core.plugins import import_named_classes
from reeltrain.data.loader import MicroBatch
from reeltrain.data.media.write import Sound, write_video
from reeltrain.model.adapters.formats import FORMATS
from reeltrain.parallel.world import World
from reeltrain.planning.gpus import find_target
from reeltrain.planning.plan import make_plan
from reeltrain.planning.tracing import meta_method
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.results.export.model import export_model
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows
from reeltrain.sampling.pipeline import load
from reeltrain.training.setup import load_data
from reeltrain.training.trainer import train

_SHORT = ["train.steps=4", "train.batch_size=3", "optimizer.lr=1e-2", "optimizer.warmup_steps=0", "data.frames=9"]
_SHORT += ["validation.prompts=[]", "validation.steps=2", "sampling.steps=2"]
# Adam would magnify a difference in rounding, so runs that are compared up to rounding take few and small steps.
_GENTLE = ["train.steps=2", "optimizer.lr=1e-4"]


def check_contract(settings: Iterable[str], checks: Iterable[str] | None = None) -> None:
    """Raise `AssertionError` unless a small model behaves as reeltrain promises. It takes about a minute on a CPU.

    `settings` are `key=value` changes that name the model and turn the plug-in on. Without `data.path`, the data is
    four clips of up to 9 x 32 x 32. `checks` chooses among "resume", "export", "packing", "precision", "meta_device",
    "plan" and "ranks".
    """
    with tempfile.TemporaryDirectory() as folder:
        contract = Contract(list(settings), Path(folder))
        for name in CHECKS if checks is None else checks:
            if name not in CHECKS:
                raise ValueError(f"There is no check {name!r}. There are: {', '.join(CHECKS)}.")
            getattr(contract, f"check_{name}")()


def launch_two_ranks(settings: Sequence[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, "-m", "reeltrain", "train"]
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    job = subprocess.run([*command, *settings], capture_output=True, text=True, env=os.environ | environment)
    # torchrun's own report comes last, and says only that a rank has failed.
    cause = re.search(r"\w*Error: .*", job.stderr)
    require(job.returncode == 0, f"The run on two ranks failed: {cause[0] if cause else ''}\n{job.stderr[-4000:]}")


class Contract:
    """Short runs of one recipe in fp32, each under its own name in `folder`, and the checks on them."""

    def __init__(
        self,
        settings: Sequence[str],
        folder: Path,
        launch: Callable[[Sequence[str]], object] = launch_two_ranks,
        device: str = "cpu",
    ) -> None:
        self.folder, self._launch = folder, launch
        self._exact = [f"train.device={device}", "train.precision=fp32"]
        self.settings = [f"data.path={folder / 'data'}", *_SHORT, *settings, *self._exact, "train.tf32=false"]
        self.settings.append(f"cache.dir={folder / 'cache'}")
        asked = Recipe.load(None, self.settings)
        import_named_classes(asked.given())
        self.recipe, self.family = resolve(asked)
        self._runs: dict[str, Path] = {}
        _write_clips(
            folder / "data", captioned=self.recipe.conditioning.label is None, heard=bool(self.family.audio_encoder)
        )

    def run(self, name: str = "unbroken", *changes: str) -> Path:
        if name not in self._runs or changes:
            self._runs[name] = train(Recipe.load(None, self._settings(name, *changes)))
        return self._runs[name]

    def video(self, source: Path, *changes: str, **options: Any) -> np.ndarray:
        conditioning = self.recipe.conditioning
        options |= {"prompt": "a cat"} if conditioning.text else {"label": 0} if conditioning.label else {}
        return load(source, overrides=[*self._exact, *changes]).sample(**options, seed=3).frames.astype(int)

    def check_resume(self) -> None:
        """A run that is resumed and validated equals an unbroken one bit for bit, and its final/ samples alike."""
        unbroken, halfway = self.run(), stored_state(self.run("resumed", "train.steps=2"))
        resumed = self.run("resumed", "validation.prompts=null")
        require(figures(resumed) == figures(unbroken), "The resumed run has other losses than the unbroken one.")
        torch.testing.assert_close(stored_state(resumed), stored_state(unbroken), rtol=0, atol=0)
        require(not any(row["skipped"] for row in read_rows(RunFolder(resumed).metrics)), "A step was not finite.")
        changed = (name for name, now in stored_state(resumed).items() if not torch.equal(now, halfway[name]))
        require(any(name.startswith("weights/") for name in changed), "Training changed no weight.")
        require(any(RunFolder(resumed).samples.glob("step-*")), "Validation wrote no sample.")
        self._require_same_video(self.video(unbroken), self.video(RunFolder(unbroken).final), "final/")

    def check_export(self) -> None:
        run = self.run("strong", "optimizer.lr=0.05") if self.recipe.lora.rank else self.run()
        model, video, merged = TrainedModel.open(run), self.video(run), self.folder / "merged"
        export_model(model, merged, "model", "fp32", 1.0)
        self._require_same_video(video, self.video(merged), "The merged model")
        export_model(model, file := self.folder / "original.safetensors", "original", "fp32", 1.0)
        self._require_same_video(video, self.video(merged, f"model.transformer={file}"), "The original format")
        if not self.recipe.lora.rank:
            return
        require(np.abs(video - self.video(run, lora_strength=0)).max() > 1, "The LoRA changes no video.")
        (denoiser, expected), base = TrainedModel.open(merged).merged(), model.without_adapters()[1]
        for name, style in FORMATS.items():
            if self.recipe.lora.kind in style.kinds:
                export_model(model, file := self.folder / f"{name}.safetensors", name, "fp32", 1.0)
                updates = {f"{layer}.weight": update for layer, update in denoiser.read_lora(file).items()}
                for weight in expected:
                    found = updates[weight].merged(base[weight]) if weight in updates else base[weight]
                    torch.testing.assert_close(found, expected[weight], msg=f"{weight} differs in the {name} format.")

    def check_packing(self) -> None:
        """A sample does not depend on its micro-batch, nor on gradient checkpointing."""
        alone = self.run("alone", *_GENTLE, "train.micro_batch_tokens=1", "train.recompute=all")
        self._require_close(alone, "one sample a pass with gradient checkpointing")

    def check_precision(self) -> None:
        exact, rounded = figures(self.run())[0], figures(self.run("bf16", "train.steps=1", "train.precision=bf16"))[0]
        message = f"The first loss and gradient norm are {rounded} in bf16, and {exact} in fp32."
        require(rounded != exact and abs(rounded[0] / exact[0] - 1) < 0.05, message)

    def check_meta_device(self) -> None:
        """Every trained weight gets a gradient. The meta device refuses tensors left on the CPU, and any host sync."""
        data, meta = load_data(self.recipe, self.family), World(torch.device("meta"))
        method = meta_method(data.recipe, data.family, torch.float32).to(meta.device)
        for visit in data.order.visits(1) + data.order.visits(2):
            example = data.dataset.example(data.dataset.items[visit.item], 0)
            one = data.builder.build(example, data.source.cache.get, visit.slot)
            draw = method.objective.draw(one.latents.shape, visit.slot)
            copies = 1 if data.geometry.alone else 2
            batch, draw, _ = MicroBatch(collate([one] * copies), collate_draws([draw] * copies)).placed(meta)
            method.zero_grad()
            method.trial(batch, draw)
            trained = (method.optimizers()[phase.network] for phase in method.phases(1))
            unused = [name for each in trained for name, weight in each.items() if weight.grad is None]
            require(not unused, f"These trained weights take no part in a pass: {', '.join(unused[:5])}.")

    def check_plan(self) -> None:
        """`plan` can trace the step, and counts the weights that a run then stores."""
        estimator = make_plan(self.recipe, self.family, find_target(self.recipe, "H100", 1)).estimator
        require(estimator.trace.note is None, str(estimator.trace.note))
        planned = estimator.weight_sizes.trained_values
        stored = sum(weight.numel() for name, weight in stored_state(self.run()).items() if name.startswith("weights/"))
        require(planned == stored, f"`plan` counts {planned:,} trained weights, and the run has {stored:,}.")

    def check_ranks(self) -> None:
        """Two replicas, and two shards, give the run of one process."""
        self.compare_two_ranks("replicas", "parallel.shard=1")
        self.compare_two_ranks("shards", "parallel.shard=2")

    def compare_two_ranks(self, name: str, layout: str) -> None:
        self._launch(self._settings(name, *_GENTLE, layout))
        self._require_close(self.folder / name, f"two {name}")

    def _settings(self, name: str, *changes: str) -> list[str]:
        return [*self.settings, f"out={self.folder / name}", *changes]

    def _require_close(self, run: Path, how: str) -> None:
        found, expected = figures(run), figures(self._runs.get("gentle") or self.run("gentle", *_GENTLE))
        message = f"With {how}, the losses and gradient norms are {found}, and otherwise {expected}."
        require(len(found) == len(expected) and np.allclose(found, expected, rtol=1e-4, atol=0), message)

    def _require_same_video(self, video: np.ndarray, other: np.ndarray, what: str) -> None:
        require(video.shape == other.shape and np.abs(video - other).max() <= 1, f"{what} gives another video.")


CHECKS = [name.removeprefix("check_") for name in vars(Contract) if name.startswith("check_")]


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def figures(run: Path) -> list[tuple[float, float]]:
    return [(row["loss"], row["grad_norm"]) for row in read_rows(RunFolder(run).metrics)]


def stored_state(run: Path) -> dict[str, torch.Tensor]:
    folder = RunFolder(run)
    checkpoint = Checkpoint.open(folder.checkpoint_path(folder.steps()[-1]))
    groups = ("weights", "ema", "optimizer")
    return {f"{group}/{name}": tensor.clone() for group in groups for name, tensor in checkpoint.group(group).items()}


def write_waves(file: Path, shape: tuple[int, int, int], seed: int, *, tones: bool = False) -> None:
    frames, height, width = map(np.arange, shape)
    grid = np.stack(np.meshgrid(frames / 4, height / 9, width / 9, indexing="ij"), -1)
    waves = np.sin(grid[..., None, :] + np.random.default_rng(seed).uniform(0, 6, (3, 3))).sum(-1)
    tone = np.sin(np.arange(shape[0] * 1000) / (3 + seed)).astype(np.float32) / 2
    write_video(file, (waves * 40 + 128).astype(np.uint8), 16, Sound(np.stack([tone, tone]), 16_000) if tones else None)


def _write_clips(folder: Path, *, captioned: bool, heard: bool) -> None:
    """Write clips of three lengths and two classes. One video is always silent."""
    for number, (name, frames) in enumerate([("cat/0.mp4", 9), ("dog/1.mp4", 9), ("dog/2.mp4", 5), ("cat/3.png", 1)]):
        write_waves(folder / name, (frames, 32, 32), number, tones=heard and number in (0, 2))
        if captioned:
            (folder / name).with_suffix(".txt").write_text(f"a {name[:3]}" + " moving" * number)
