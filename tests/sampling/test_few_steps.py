"""Few-step models: given noise levels, the renoising sampler, and distilled checkpoints."""

import json
import shutil

import pytest
import torch

import reeltrain
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.flow import RectifiedFlow
from reeltrain.diffusion.rollout import rollout
from reeltrain.diffusion.schedulers import SchedulerSteps, choose_scheduler
from reeltrain.families.denoiser import Denoiser
from reeltrain.recipe.resolve import resolve
from reeltrain.results.trained import TrainedModel
from tests.support.runs import train

SMALL = {"frames": 1, "height": 16, "width": 16}
FOUR = [1, 0.9375, 0.8333, 0.625]


@pytest.fixture
def times(monkeypatch):
    """The noise level of each forward pass."""
    seen, forward = [], Denoiser.forward
    monkeypatch.setattr(Denoiser, "forward", lambda *given: seen.append(given[2][0].item()) or forward(*given))
    return seen


def test_renoising_follows_its_formula_for_picture_and_sound():
    config = ObjectiveConfig()
    objective = RectifiedFlow(config)
    scheduler = choose_scheduler(config, objective.scheduler_config(), {}, "lcm", 5.0, False)
    start = torch.randn(1, 2, 1, 2, 2), torch.randn(1, 3, 4, 1, 1)
    schedule = SchedulerSteps(objective, scheduler, 4, [torch.Generator().manual_seed(3)], {}, lambda time: time**2)
    found = rollout(lambda latents, time: tuple(each.sin() * time for each in latents), start, schedule)

    expected, generator, levels = list(start), torch.Generator().manual_seed(3), [1, 15 / 16, 5 / 6, 5 / 8, 0]
    for index in range(4):
        for stream, power in enumerate((1, 2)):
            now, later, noisy = levels[index] ** power, levels[index + 1] ** power, expected[stream]
            clean = noisy - now * noisy.sin() * levels[index]
            expected[stream] = (1 - later) * clean + later * torch.randn(noisy.shape, generator=generator)
    torch.testing.assert_close(list(found), expected)


@pytest.mark.parametrize("scheduler", ["auto", "lcm", "unipc"])
def test_the_network_sees_the_given_noise_levels(wan, times, scheduler, caplog):
    keys = ["sampling.sigmas=[1,0.8,0.3,0]", "sampling.guidance=1", f"sampling.scheduler={scheduler}"]
    model = reeltrain.load(wan, overrides=keys)
    model.sample("a cat", **SMALL)
    assert times == pytest.approx([1, 0.8, 0.3], abs=2e-3 if scheduler == "unipc" else 1e-6)
    assert "spread" not in caplog.text
    model.sample("a cat", steps=6, **SMALL)
    assert times[3:] == pytest.approx([1, 0.9, 0.8, 0.55, 0.3, 0.15], abs=2e-3)
    assert "3 noise levels, so 6 steps are spread" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["sampling.sigmas=[0.5,1]"], "sampling.sigmas.*below the one before"),
        (["sampling.sigmas=[0]"], "sampling.sigmas"),
        (["sampling.sigmas=[1000,750]"], "sampling.sigmas"),
        (["sampling.sigmas=[1,0.5]", "sampling.shift=3"], "sampling.shift has no effect with sampling.sigmas"),
        (["sampling.sigmas=[1,0.5]", "sampling.scheduler=dpm"], "cannot follow sampling.sigmas"),
        (["sampling.sigmas=[1,0.5]", "objective.kind=ddpm"], "for flow objectives"),
        (["sampling.scheduler=lcm", "objective.kind=ddpm"], "for flow objectives"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(wan, keys, message):
    with pytest.raises(reeltrain.ReeltrainError, match=message):
        resolve(reeltrain.Recipe.load(None, [f"model.name={wan}", *keys]))


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("FastWan2.1-T2V-1.3B-Diffusers", [], (3, 1, [1, 0.757, 0.522], "lcm")),
        ("Wan2.1-T2V-14B-StepDistill-CfgDistill", [], (4, 1, FOUR, "lcm")),
        ("Self-Forcing", ["sampling.shift=8"], (4, 1, None, "lcm")),
        ("distilled/Wan2.1-T2V-14B", [], (50, 5, None, "auto")),
    ],
)
def test_a_distilled_wan_is_known_by_its_name(wan, tmp_path, name, keys, expected):
    recipe, _ = resolve(reeltrain.Recipe.load(None, [f"model.name={shutil.copytree(wan, tmp_path / name)}", *keys]))
    sampling = recipe.sampling
    assert (sampling.steps, sampling.guidance, sampling.sigmas, sampling.scheduler) == expected


def test_a_run_on_a_distilled_checkpoint_warns_and_previews_on_its_schedule(wan, clips, tmp_path, times, caplog):
    model = shutil.copytree(wan, tmp_path / "wan-lightx2v")
    run = train(model, clips, tmp_path / "run", "train.steps=1", "validation.prompts=a cat", "lora.rank=2")
    assert "is a distilled checkpoint" in caplog.text
    assert times[-4:] == pytest.approx(FOUR)
    assert TrainedModel.open(run / "final").recipe.sampling.sigmas == FOUR

    notes = json.loads((run / "final/reeltrain.json").read_text())
    del notes["defaults"]["sampling"]["sigmas"]  # as before there was such a key
    (run / "final/reeltrain.json").write_text(json.dumps(notes))
    assert TrainedModel.open(run / "final").recipe.sampling.sigmas is None
