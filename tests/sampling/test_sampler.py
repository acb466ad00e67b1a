"""Several videos in one pass."""

from itertools import count, islice

import numpy as np
import pytest
import torch

import reeltrain
from reeltrain.core.encoder import Encoder
from reeltrain.core.geometry import Shape
from reeltrain.recipe.sections import Prompt
from reeltrain.results.trained import TrainedModel
from reeltrain.sampling.pipeline import Pipeline, request_maker
from reeltrain.sampling.sampler import Sampler
from tests.families.latte.models import save_latte_1

CPU = torch.device("cpu")


@pytest.mark.parametrize("scheduler", ["auto", "ddpm"])
def test_a_video_does_not_depend_on_its_batch(wan, scheduler, tmp_path):
    name = wan if scheduler == "auto" else save_latte_1(tmp_path)
    sampling = {"frames": 5, "height": 32, "width": 32, "scheduler": scheduler}
    model = TrainedModel.open(name, overrides={"sampling": sampling})
    tokens = model.family.geometry.tokens(Shape(5, 32, 32))
    model.recipe.train.micro_batch_tokens, model.recipe.train.precision = 2 * tokens, "fp32"
    pipeline, maker, sizes = Pipeline(model), request_maker(model), []
    asked = [("a cat", 1, 3), ("the red dog moving left", 2, 3), ("a cat", 3, 3), ("a dog", 4, 2)]
    requests = [maker.of_prompt(Prompt(prompt=text), seed, steps) for text, seed, steps in asked]
    with pipeline.networks(requests[0]) as (denoiser, _):
        denoiser.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    videos = list(pipeline.videos(requests))
    assert sizes == [2] * 6 + [1] * 10
    alone = reeltrain.load(
        name, overrides=["train.precision=fp32", *(f"sampling.{k}={v}" for k, v in sampling.items())]
    )
    for video, (text, seed, steps) in zip(videos, asked, strict=True):
        assert np.abs(video.frames.astype(int) - alone.sample(text, seed=seed, steps=steps).frames).max() <= 1


SMALL = {"frames": 5, "height": 32, "width": 32, "steps": 2}


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that is denoised."""
    sizes, denoise = [], Sampler.denoise
    monkeypatch.setattr(
        Sampler, "denoise", lambda self, batch, *rest: sizes.append(len(batch)) or denoise(self, batch, *rest)
    )
    return sizes


def test_a_list_gives_the_videos_of_single_calls_in_batches(wan, passes, caplog):
    model = reeltrain.load(wan, overrides=["train.precision=fp32"])
    asked = [{"prompt": "a cat", "seed": 1}, {"prompt": "the red dog moving left", "seed": np.int64(2)}, "a dog"]
    asked += [{"prompt": "a dog", "width": 50}, {"prompt": "a cat", "width": 50}, {"prompt": "a dog", "guidance": 2}]
    videos = list(model.sample_many(asked, **SMALL, seed=7))
    assert passes == [3, 2, 1]
    assert caplog.text.count("cannot make") == 1
    for video, request in zip(videos, asked, strict=True):
        alone = model.sample(**SMALL | {"seed": 7} | (request if isinstance(request, dict) else {"prompt": request}))
        assert np.abs(video.frames.astype(int) - alone.frames).max() <= 1
    assert np.abs(videos[0].frames.astype(int) - videos[1].frames).max() > 10


def test_an_endless_list_is_read_in_rounds_and_loads_each_encoder_once(wan, passes, monkeypatch):
    monkeypatch.setattr("reeltrain.sampling.pipeline._CHUNK_VIDEOS", 3)
    loads, load = [], Encoder.load
    monkeypatch.setattr(Encoder, "load", lambda self, to: (self.module or loads.append(self.role), load(self, to))[1])
    model, seeds = reeltrain.load(wan, overrides=["train.micro_batch_tokens=16"]), count()  # 8 tokens a video
    videos = model.sample_many(({"prompt": "a cat", "seed": seed} for seed in seeds), **SMALL)
    assert len(list(islice(videos, 5))) == 5
    assert (passes, next(seeds), loads) == ([2, 1, 2], 6, ["text", "latents"])


def test_a_batch_that_runs_out_of_memory_is_halved(wan, monkeypatch):
    sizes, denoise = [], Sampler.denoise

    def crowded(self, batch, *rest):
        sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return denoise(self, batch, *rest)

    monkeypatch.setattr(Sampler, "denoise", crowded)
    assert len(list(reeltrain.load(wan).sample_many(["a cat"] * 5, **SMALL))) == 5
    assert sizes == [5, 2, 2, 1]


def test_a_mistake_late_in_a_list_is_found_at_the_call(wan):
    model = reeltrain.load(wan)
    for wrong, message in [
        ({"prompt": "a", "sed": 1}, "Did you mean seed"),
        ({"prompt": "a", "seed": 1.5}, "whole number"),
        ({"label": 1}, "no classes"),
        (3, "neither a prompt"),
    ]:
        with pytest.raises(reeltrain.ReeltrainError, match=rf"requests\[1\].*{message}"):
            model.sample_many(["a cat", wrong], **SMALL)
    with pytest.raises(reeltrain.ReeltrainError, match="takes a list"):
        model.sample_many("a cat")


def test_loaded_blocks_are_not_counted_twice_against_an_encoders_room_on_the_host(wan, monkeypatch):
    model = reeltrain.load(wan)
    pipeline, vae = model._pipeline, model._trained.family.autoencoder
    monkeypatch.setattr("reeltrain.sampling.pipeline.has_own_memory", lambda kind: True)
    monkeypatch.setattr("reeltrain.sampling.pipeline.free_host_memory", lambda: (vae.weight_bytes() + 8) / 0.7)
    assert not pipeline._host_has_room_for(vae)
    model.sample("a cat", **SMALL)
    assert vae.module is not None
