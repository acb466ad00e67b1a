"""What every family must do."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

import reeltrain
from reeltrain.adapters.formats import FORMATS
from reeltrain.api.batch import collate
from reeltrain.api.objective import collate_draws
from reeltrain.data.loader import MicroBatch
from reeltrain.diffusion.objectives import build_objective
from reeltrain.export.exporting import export_model
from reeltrain.model.names import trained_weights
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.runs.trained import TrainedModel
from reeltrain.training.assembly import Skeleton
from reeltrain.training.data import prepare
from reeltrain.training.loop import sample_losses
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, metrics, settings, stored

CASES = [
    case
    for file in sorted(Path(__file__).parent.glob("*/cases.py"))
    for case in importlib.import_module(f"tests.families.{file.parent.name}.cases").CASES
]
MODES = {"lora": ["lora.rank=4", "lora.alpha=2"], "full": ["lora.rank=0"], "scratch": ["model.from_scratch=true"]}


class Subject:
    def __init__(self, case, folder):
        self.overrides = case.save(folder)
        self.data = folder / "data"
        for seed, (name, frames) in enumerate([("cat/0.mp4", 9), ("dog/1.mp4", 9), ("dog/2.mp4", 5), ("cat/3.png", 1)]):
            write_clip(
                self.data / name, None if case.labelled else f"a {name[:3]}" + " moving" * seed, frames, seed=seed
            )

    def recipe(self, out, *overrides):
        own = ["train.batch_size=3", "optimizer.lr=1e-2", "sampling.steps=2", *self.overrides, *overrides]
        return reeltrain.Recipe.load(None, settings("", self.data, out, *own))

    def train(self, out, *overrides):
        return reeltrain.train(self.recipe(out, *overrides))

    def sample(self, model, **options):
        active = resolve(self.recipe("unused")).recipe.conditioning.active
        request = {"prompt": "a cat"} if "text" in active else {"label": 0} if "label" in active else {}
        return model.sample(**request, seed=3, steps=2, frames=9, height=32, width=32, **options).frames.astype(int)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def subject(request, tmp_path_factory):
    return Subject(request.param, tmp_path_factory.mktemp("subject"))


def assert_same_video(first, second):
    assert np.abs(first - second).max() <= 1


@pytest.mark.parametrize("mode", MODES)
def test_trains_resumes_samples_and_reloads(subject, mode, tmp_path):
    unbroken = subject.train(tmp_path / "unbroken", *MODES[mode])
    resumed = subject.train(tmp_path / "resumed", *MODES[mode], "train.steps=2")
    halfway = stored(resumed)
    subject.train(resumed, *MODES[mode], "validation.prompts=null", "validation.steps=2")
    assert_same_run(unbroken, resumed)
    assert not any(metrics(resumed, "skipped"))
    assert any(not torch.equal(halfway[name], weight) for name, weight in stored(resumed).items())
    assert list((resumed / "samples").iterdir())

    exact = ["train.precision=fp32"]
    video = subject.sample(reeltrain.load(unbroken))
    assert video.shape == (9, 32, 32, 3)
    assert_same_video(video, subject.sample(reeltrain.load(unbroken / "final", overrides=exact)))


def test_every_export_gives_the_trained_model(subject, tmp_path):
    run = subject.train(tmp_path / "run", *MODES["lora"], "optimizer.lr=0.05")
    trained, model = TrainedModel.open(run), reeltrain.load(run)
    video = subject.sample(model)
    assert np.abs(video - subject.sample(model, lora_strength=0)).max() > 1

    export_model(trained, tmp_path / "merged", "model", "fp32", 1.0)
    assert_same_video(video, subject.sample(reeltrain.load(tmp_path / "merged", overrides=["train.precision=fp32"])))

    export_model(trained, tmp_path / "original.safetensors", "original", "fp32", 1.0)
    swapped = [f"model.transformer={tmp_path / 'original.safetensors'}", "train.precision=fp32"]
    assert_same_video(video, subject.sample(reeltrain.load(tmp_path / "merged", overrides=swapped)))

    denoiser, _ = TrainedModel.open(tmp_path / "merged").skeleton(torch.float32)
    for name in FORMATS:
        export_model(trained, tmp_path / f"{name}.safetensors", name, "fp32", 1.0)
        adapters = denoiser.read_lora(tmp_path / f"{name}.safetensors")
        assert len(adapters) == len(trained.weights) // 2
        for layer, (down, up) in adapters.items():
            expected = 0.5 * trained.weights[f"{layer}.lora_B.weight"] @ trained.weights[f"{layer}.lora_A.weight"]
            torch.testing.assert_close(up @ down, expected)


def test_packing_and_recomputation_change_nothing(subject, tmp_path):
    common = [*MODES["full"], "train.steps=2", "train.batch_size=4", "optimizer.lr=1e-4"]
    packed = subject.train(tmp_path / "packed", *common)
    single = subject.train(tmp_path / "single", *common, "train.micro_batch_tokens=1", "train.recompute=all")
    for key in ("loss", "grad_norm"):
        assert metrics(single, key) == pytest.approx(metrics(packed, key), rel=1e-4)


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_bf16_stays_close_to_fp32(subject, mode, tmp_path):
    exact, rounded = (
        subject.train(tmp_path / precision, *MODES[mode], "train.steps=1", f"train.precision={precision}")
        for precision in ("fp32", "bf16")
    )
    assert metrics(rounded, "loss") != metrics(exact, "loss")
    assert metrics(rounded, "loss") == pytest.approx(metrics(exact, "loss"), rel=0.05)


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_a_step_runs_on_the_meta_device_and_reaches_every_weight(subject, mode, tmp_path):
    """The meta device refuses tensors left on the CPU, and any read of a value, which would be a host sync."""
    cpu = World(torch.device("cpu"))
    prepared = prepare(*resolve(subject.recipe(tmp_path, *MODES[mode])), cpu)
    prepared.fill_cache(cpu)
    objective = build_objective(prepared.recipe.objective)
    denoiser = Skeleton.build(prepared, torch.float32, None, resuming=False).denoiser.to("meta")
    for visit in prepared.order.visits(1) + prepared.order.visits(2):
        example = prepared.dataset.example(prepared.dataset.items[visit.item], 0)
        batch = prepared.builder.build(example, prepared.source.cache.get, visit.slot)
        draw = objective.draw(batch.latents.shape, visit.slot)
        micro = MicroBatch(collate([batch, batch]), collate_draws([draw, draw])).placed(World(torch.device("meta")))
        denoiser.zero_grad()
        sample_losses(denoiser, objective, micro).sum().backward()
        assert [name for name, weight in trained_weights(denoiser).items() if weight.grad is None] == []
