"""The VAE's memory against the allocator's own count, and when a run tiles."""

import shutil
from bisect import bisect
from itertools import accumulate

import pytest
import torch

import reeltrain
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.encoders.registry import open_autoencoder
from reeltrain.encoders.vae import VaeOptions
from reeltrain.encoders.wan import WanVae
from reeltrain.model.weights.location import Location
from reeltrain.planning.encoders import needs_tiling, vae_memory
from reeltrain.runs.folder import RunFolder
from reeltrain.training import auto
from tests.families.easyanimate import models as easyanimate
from tests.families.latte import models as latte
from tests.families.ltx.models import save_ltx
from tests.families.opensora import small as opensora
from tests.support.clips import write_clip
from tests.support.models import wan_vae
from tests.support.runs import train

SAVERS = {
    "wan": lambda folder: wan_vae(base_dim=16).save_pretrained(folder / "vae"),
    "magvit": lambda folder: easyanimate.vae().save_pretrained(folder / "vae"),
    "frames": lambda folder: latte.save_vae(folder / "vae", block_out_channels=[16] * 3),
    "causal": lambda folder: opensora.save_vae(folder / "vae"),
    "ltx": save_ltx,
}


def measured(work):
    """The most bytes that tensors hold as an operator ends, which leaves out a kernel's own workspace."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event for event in events if event.name() == "[memory]"]
    times, held = [event.start_ns() for event in changes], [0, *accumulate(event.nbytes() for event in changes)]
    ends = accumulate((event.end_ns() for event in events if event.name().startswith("aten::")), max)
    return max(held[bisect(times, end)] for end in ends)


@pytest.mark.parametrize(
    ("name", "shape", "tiled"),
    [*((name, Shape(25, 32, 32), False) for name in SAVERS), ("wan", Shape(9, 8, 448), True)],
    ids=str,
)
def test_the_estimate_is_that_of_a_real_pass(name, shape, tiled, tmp_path):
    SAVERS[name](tmp_path)
    vae = open_autoencoder(Location(tmp_path / "vae"), VaeOptions(frames_per_pass=4)).with_tiling(tiled)
    cells = Geometry(stride=vae.stride).latent_shape(shape)
    vae.load(torch.device("cpu"))
    for decoding, work in [
        (False, lambda: vae.posterior(torch.zeros(3, *shape))),
        (True, lambda: vae.decode(torch.zeros(vae.channels, *cells))),
    ]:
        size, note = vae_memory(vae, [shape], decoding=decoding)
        assert note is None
        assert 0.95 < size / measured(work) < 1.7


def test_a_larger_frame_counts_even_in_a_smaller_clip(wan):
    vae = open_autoencoder(Location(wan / "vae"), VaeOptions())
    still, long, wide = Shape(1, 136, 136), Shape(81, 64, 64), Shape(13, 128, 128)
    assert vae_memory(vae, [still, long, wide]).size >= vae_memory(vae, [wide]).size > vae_memory(vae, [long]).size


def test_a_vae_that_reads_its_values_gets_a_rough_estimate_that_says_so(wan):
    class Reading(WanVae):
        def encode_batch(self, pixels):
            return super().encode_batch(pixels if pixels.max() < 2 else pixels / 255)

    vae, shape = Reading(Location(wan / "vae"), Location(wan / "vae").config(), VaeOptions()), Shape(81, 480, 832)
    whole, tiled = (vae_memory(vae.with_tiling(tiling), [shape]) for tiling in (False, True))
    assert "rough estimate" in whole.note
    assert whole.size > 4 * tiled.size
    assert needs_tiling(vae, [shape], whole.size)
    assert not needs_tiling(vae, [shape], 2 * whole.size)


SMALL, LARGE = "train.memory_gib=0.001", "train.memory_gib=1"


@pytest.fixture
def run(wan, tmp_path):
    """Returns whether the run tiled, and how many entries of latents the cache then has."""
    write_clip(tmp_path / "data/0.mp4", frames=1, size=(32, 288))

    def run(name, *keys):
        out = train(wan, tmp_path / "data", tmp_path / name, f"cache.dir={tmp_path / 'cache'}", "train.steps=1", *keys)
        chosen = RunFolder(out).newest().index["run"]["settings"]["chosen"]
        return chosen["vae_tiling"], len(list(tmp_path.glob("cache/*/entries/latents/*/*")))

    return run


def test_a_small_card_takes_the_latents_of_a_large_one(run, tmp_path):
    assert run("large", LARGE) == (False, 1)
    write_clip(tmp_path / "data/1.png", size=(16, 16))  # it needs no tiles anywhere
    assert run("small", SMALL, "train.steps=2") == (False, 2)


def test_a_tiled_run_stays_so_on_other_hardware_and_its_latents_are_reused(run, tmp_path, monkeypatch, caplog):
    assert run("small", SMALL) == (True, 1)
    assert run("large", LARGE) == (True, 1)
    assert "model.vae_tiling=false" in caplog.text
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(auto, "device_name", lambda device: "another")
    assert run("small", LARGE, "train.steps=2") == (True, 1)


def test_sampling_decodes_whole_frames_where_they_fit(wan, monkeypatch):
    def sample(room, *keys):
        monkeypatch.setattr("reeltrain.sampling.pipeline.free_memory", lambda device: room)
        return reeltrain.load(wan, overrides=keys).sample("a", steps=1, frames=1, height=32, width=288).frames.tobytes()

    whole, tiled = (sample(0, f"model.vae_tiling={tiling}") for tiling in ("false", "true"))
    assert whole != tiled
    assert (sample(8 << 20), sample(1 << 19)) == (whole, tiled)
