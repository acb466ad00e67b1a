import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_loss_weighting_for_sd3, compute_snr
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from reeltrain import Recipe
from reeltrain.core.batch import Batch
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.objective import Draw
from reeltrain.core.rng import Slot
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.rollout import rollout
from reeltrain.diffusion.schedulers import SchedulerSteps
from reeltrain.diffusion.times import TimeDensity
from reeltrain.recipe.wiring import build_objective, build_scheduler
from tests.support.runs import shared

SHAPE = (1, 2, 3, 4, 4)
KINDS = [("flow", "velocity"), ("flow", "clean"), ("ddpm", "noise"), ("ddpm", "velocity"), ("ddpm", "clean")]


def objective(**keys):
    return build_objective(ObjectiveConfig(**keys))


def times(count=4000, **keys):
    density = objective(**keys).density
    return np.array([density.draw(Slot(0, step, 0, 1)) for step in range(count)])


def reference(kind, prediction, clean, noise, time):
    """The noisy clip and the target, from the papers' formulas and diffusers."""
    if kind == "flow":
        return (1 - time) * clean + time * noise, {"velocity": noise - clean, "clean": clean}[prediction]
    scheduler, step = DDPMScheduler(), (time * 1000).round().long()
    targets = {"noise": noise, "clean": clean, "velocity": scheduler.get_velocity(clean, noise, step)}
    return scheduler.add_noise(clean, noise, step), targets[prediction]


@pytest.mark.parametrize(("kind", "prediction"), KINDS)
@given(step=st.integers(1, 10**9))
def test_an_oracle_has_no_error_and_recovers_the_clip(kind, prediction, step):
    ours = objective(kind=kind, prediction=prediction)
    clean, draw = torch.linspace(-2, 2, 96).view(SHAPE), ours.draw(SHAPE, Slot(0, step, 0, 1))
    noisy, target = reference(kind, prediction, clean, draw.noise, draw.time)
    assert draw.time.dtype == torch.float32
    torch.testing.assert_close(ours.corrupt(clean, draw), noisy, atol=1e-4, rtol=0)
    assert ours.loss(target, Batch(clean), noisy, draw).max() < 1e-8
    torch.testing.assert_close(ours.loss(target + 2, Batch(clean), noisy, draw).mean(), torch.tensor(4.0))
    torch.testing.assert_close(ours.clean_estimate(target, noisy, draw.time), clean, atol=1e-3, rtol=0)


class NoSchedulerOfItsOwn:
    geometry = Geometry(stride=Shape(4, 8, 8))

    def scheduler_config(self):
        return {}


@pytest.mark.parametrize(
    ("kind", "prediction", "scheduler"),
    [
        (kind, prediction, scheduler)
        for kind, prediction in KINDS
        for scheduler in ["auto", "euler", "unipc", "dpm"] + (["ddim", "ddpm"] if kind == "ddpm" else [])
    ],
)
def test_sampling_with_the_exact_denoiser_of_a_gaussian_gives_that_gaussian(kind, prediction, scheduler):
    recipe = Recipe(objective={"kind": kind, "prediction": prediction}, sampling={"scheduler": scheduler})
    ours, mean, deviation = build_objective(recipe.objective), 1.5, 0.5

    def predict(streams, time):
        time = torch.tensor([time])
        signal, spread = ours.coefficients(time)
        surprise = (streams[0] - signal * mean) / (signal**2 * deviation**2 + spread**2)
        return (reference(kind, prediction, mean + signal * deviation**2 * surprise, spread * surprise, time)[1],)

    generator = torch.Generator().manual_seed(0)
    schedule = SchedulerSteps(ours, build_scheduler(recipe, NoSchedulerOfItsOwn()), 200, [generator], {})
    [samples] = rollout(predict, (torch.randn(1, 4, 4, 32, 32, generator=generator),), schedule)
    assert samples.mean().item() == pytest.approx(mean, abs=0.03)
    assert samples.std().item() == pytest.approx(deviation, abs=0.03)


def test_draws_differ_by_seed_step_and_slot_but_not_by_batch_size():
    draws = [objective().draw(SHAPE, Slot(*key, 8)) for key in [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1)]]
    assert len({draw.time.item() for draw in draws}) == len({draw.noise.sum().item() for draw in draws}) == 4
    assert torch.equal(objective().draw(SHAPE, Slot(0, 1, 0, 2)).noise, draws[0].noise)


@pytest.mark.parametrize("density", ["uniform", "logit_normal", "mode"])
def test_time_densities_match_diffusers(density):
    torch.manual_seed(0)
    # diffusers draws an index into a table that runs from noise to data.
    stock = 1 - compute_density_for_timestep_sampling(density, 100_000, logit_mean=-0.7, logit_std=1.3, mode_scale=1.29)
    shifted, shares = 3 * stock / (1 + 2 * stock), [0.1, 0.3, 0.5, 0.7, 0.9]
    ours = times(time_density=density, logit_mean=0.7, logit_std=1.3, shift=3)
    np.testing.assert_allclose(np.quantile(ours, shares), np.quantile(shifted, shares), atol=0.02)


def test_a_time_range_cuts_the_density_without_bending_it():
    whole, cut = (times(time_density="logit_normal", shift=5, time_range=limits) for limits in [(0, 1), (0.5, 0.875)])
    assert 0.5 <= cut.min() < cut.max() <= 0.875
    assert np.median(cut) == pytest.approx(np.median(whole[(whole > 0.5) & (whole < 0.875)]), abs=0.01)


@given(step=st.integers(1, 10**6), size=st.integers(1, 40))
def test_stratified_times_cover_the_update(step, size):
    density = objective(stratify=True).density
    assert [int(density.draw(Slot(0, step, slot, size)) * size) for slot in range(size)] == list(range(size))


@pytest.mark.parametrize("weighting", ["sigma_sqrt", "cosmap"])
def test_flow_weights_match_diffusers(weighting):
    time = torch.linspace(0.01, 1, 9)
    torch.testing.assert_close(
        objective(weighting=weighting).weight(time).flatten(), compute_loss_weighting_for_sd3(weighting, time)
    )


def test_bell_weights_match_diffsynths_table():
    share = 1 - torch.tensor([0, 100, 500, 833, 999]) / 1000
    weights = objective(weighting="bell", shift=5).weight(5 * share / (1 + 4 * share)).flatten()
    assert weights.tolist() == pytest.approx([0, 0.1391, 1.0249, 2.0764, 0.0319], abs=1e-4)


@pytest.mark.parametrize("prediction", ["noise", "velocity", "clean"])
def test_min_snr_weights(prediction):
    steps = torch.tensor([0, 50, 400, 999])
    snr = compute_snr(DDPMScheduler(), steps)
    expected = snr.clamp(max=5) / {"noise": snr, "velocity": snr + 1, "clean": 1}[prediction]
    ours = objective(kind="ddpm", prediction=prediction, weighting="min_snr").weight(steps / 1000).flatten()
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "keys",
    [{"beta_schedule": "scaled_linear", "zero_terminal_snr": True}, {"beta_schedule": "cosine"}, {"timesteps": 50}],
)
def test_the_schedule_is_the_samplers(keys):
    ours = objective(kind="ddpm", **keys)
    kept = DDPMScheduler(**ours.scheduler_config()).alphas_cumprod
    signal, _ = ours.coefficients(torch.arange(len(kept)) / len(kept))
    torch.testing.assert_close(signal.flatten() ** 2, kept, atol=1e-5, rtol=0)


def test_shared_noise_keeps_unit_variance_in_every_frame():
    frames = objective(shared_noise=0.5).draw((1, 1, 12, 200, 200), Slot(0, 1, 0, 1)).noise[0, 0].flatten(1)
    assert (frames.var(1) - 1).abs().max() < 0.03
    assert (torch.corrcoef(frames).diagonal(1) - 0.5).abs().max() < 0.02


def test_offset_noise_is_one_constant_for_each_channel():
    plain, offset = (objective(offset_noise=size).draw((1, 2000, 2, 2, 2), Slot(0, 1, 0, 1)).noise for size in (0, 0.3))
    added = (offset - plain)[0].flatten(1)
    assert added.std(1).max() < 1e-6
    assert added[:, 0].std().item() == pytest.approx(0.3, abs=0.02)


def test_input_perturbation_reaches_the_input_but_not_the_target():
    ours, shape = objective(input_perturbation=0.2), (1, 4, 4, 32, 32)
    clean, draw = torch.zeros(shape), ours.draw(shape, Slot(0, 1, 0, 1))
    assert (ours.corrupt(clean, draw) / draw.time - draw.noise).std().item() == pytest.approx(0.2, abs=0.01)
    assert ours.loss(draw.noise, Batch(clean), clean, draw).max() == 0


def test_motion_loss_with_padding_and_stills():
    error, zeros = torch.randn(2, 2, 5, 3, 3), torch.zeros(2, 2, 5, 3, 3)
    real = (torch.arange(5) < torch.tensor([[4], [1]])).view(2, 1, 5, 1, 1).expand(2, 1, 5, 3, 3)
    loss = objective(motion_weight=0.25).loss(error, Batch(zeros, real=real), zeros, Draw(torch.ones(2), zeros))
    clip, still = error[0, :, :4], error[1, :, :1]
    expected = [
        0.75 * clip.square().mean() + 0.25 * (clip[:, 1:] - clip[:, :-1]).square().mean(),
        still.square().mean(),
    ]
    torch.testing.assert_close(Batch(loss, real=real).mean(loss), torch.stack(expected))


def test_outliers_add_nothing_but_still_count():
    error, zeros = torch.tensor([2.0, -60.0]).view(1, 1, 1, 1, 2), torch.zeros(1, 1, 1, 1, 2)
    assert objective(outlier_cut=50).loss(error, Batch(zeros), zeros, Draw(torch.ones(1), zeros)).mean() == 2


def test_the_bound_is_zero_for_the_true_posterior_and_trains_only_the_variance():
    ours = objective(kind="ddpm", prediction="noise", learned_variance=True)
    clean, draw = torch.randn(SHAPE), Draw(torch.tensor([0.3]), torch.randn(SHAPE))
    noisy = ours.corrupt(clean, draw)
    exact = torch.cat([draw.noise, -torch.ones(SHAPE)], 1)
    assert ours.variational_bound(exact, clean, noisy, draw.time).abs().max() < 1e-6
    wrong = (exact + 0.5).requires_grad_()
    ours.variational_bound(wrong, clean, noisy, draw.time).sum().backward()
    assert wrong.grad[:, :2].abs().max() == 0 < wrong.grad[:, 2:].abs().min()


def test_learned_variance_matches_the_original_code():
    io = load_file(shared("vectors/learned-variance-loss") / "io.safetensors")
    clean, noise, noisy, output = (io[name].transpose(1, 2) for name in ("x0", "noise", "x_t", "model_output"))
    recipe = Recipe(objective={"kind": "ddpm", "prediction": "noise", "learned_variance": True})
    ours, draw, output = build_objective(recipe.objective), Draw(io["t"].float() / 1000, noise), output.requires_grad_()
    torch.testing.assert_close(ours.corrupt(clean, draw), noisy, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        Batch(clean).mean(ours.variational_bound(output, clean, noisy, draw.time)), io["vb"], rtol=1e-4, atol=0
    )
    loss = Batch(clean).mean(ours.loss(output, Batch(clean), noisy, draw))
    torch.testing.assert_close(loss, io["loss"], rtol=1e-4, atol=0)
    torch.testing.assert_close(
        torch.autograd.grad(loss.sum(), output)[0].transpose(1, 2), io["loss_grad"], atol=1e-6, rtol=0
    )

    scheduler = build_scheduler(recipe, NoSchedulerOfItsOwn())
    scheduler.set_timesteps(250)
    assert scheduler.timesteps.flip(0).tolist() == io["timestep_map"].tolist()
    for row, index in enumerate(io["step_index"].tolist()):
        prediction, sample = output.detach()[row, None], noisy[row, None]
        fresh = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0)) * (index > 0)
        mean, log_variance = (io[name].transpose(1, 2)[row, None] for name in ("step_mean", "step_log_variance"))
        step_input = ours.scheduler_input(prediction, sample, scheduler, 249 - index)
        step = scheduler.step(step_input, io["timestep_map"][index], sample, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(step.prev_sample, mean + (log_variance / 2).exp() * fresh, atol=1e-4, rtol=0)


def test_at_low_noise_the_error_becomes_that_of_the_clean_clip():
    ddpm, time = objective(kind="ddpm", prediction="noise", weighting="clean_at_low_noise"), torch.tensor([0.249, 0.25])
    noisy, noise, predicted = torch.randn(3, 2, 1, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    of_clean = ddpm.clean_estimate(predicted, noisy, time) - ddpm.clean_estimate(noise, noisy, time)
    expected = torch.stack([of_clean[0], (predicted - noise)[1]]).square()
    torch.testing.assert_close(ddpm.weight(time) * (predicted - noise).square(), expected)


@pytest.mark.parametrize("tokens", [64, 4096, 30_000])
def test_the_density_by_tokens_is_lightricks_mixture(tokens):
    """Against their recipe for drawing, in float64."""
    generator, mean = torch.Generator().manual_seed(0), 0.95 + 1.1 * (tokens - 1024) / 3072
    normal, uniform, choice = (
        draw(200_000, generator=generator, dtype=torch.float64) for draw in (torch.randn, torch.rand, torch.rand)
    )
    low, high = torch.tensor([mean - 2.5758, mean + 3.0902], dtype=torch.float64).sigmoid()
    stretched = (((normal + mean).sigmoid() - low) / (high - low)).abs().clamp(max=1)
    expected, density = (
        torch.where(choice < 0.1, uniform, stretched),
        TimeDensity(ObjectiveConfig(time_density="by_tokens"), tokens),
    )
    for share in (0.05, 0.3, 0.5, 0.9):
        assert (expected < density.at(share)).double().mean() == pytest.approx(share, abs=0.007)
    ours, slot = objective(time_density="by_tokens"), Slot(0, 1, 0, 1)
    assert ours.draw((1, 1, 1, 1, tokens), slot).time.item() == pytest.approx(density.draw(slot))
