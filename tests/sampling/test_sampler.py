"""Several videos in one pass."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import reeltrain
from reeltrain.parallel.world import World
from reeltrain.recipe.sections import Prompt
from reeltrain.recipe.wiring import sample_builder
from reeltrain.runs.trained import TrainedModel
from reeltrain.sampling.requests import Request, guidance_branches, requested_example
from reeltrain.sampling.sampler import Sampler, by_expert
from tests.families.latte.models import save_latte_1

CPU = torch.device("cpu")


@pytest.mark.parametrize("scheduler", ["auto", "ddpm"])
def test_a_video_does_not_depend_on_its_batch(wan, scheduler, tmp_path):
    name = wan if scheduler == "auto" else save_latte_1(tmp_path)
    sampling = {"frames": 5, "height": 32, "width": 32, "scheduler": scheduler}
    model = TrainedModel.open(name, overrides={"sampling": sampling})
    recipe, family, sizes = model.recipe, model.family, []
    for encoder in family.encoders:
        encoder.load(CPU)
    denoiser = model.load(CPU, torch.float32)
    denoiser.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    asked = [("a cat", 1, 3), ("the red dog moving left", 2, 3), ("a cat", 3, 3), ("a dog", 4, 2)]
    requests = [
        Request(guidance_branches(recipe, requested_example(recipe, family, Prompt(prompt=text))), seed, steps)
        for text, seed, steps in asked
    ]
    sampler = Sampler(
        recipe,
        family,
        sample_builder(recipe, family),
        lambda request: request.encoder.encode(request.load()),
        by_expert(family, denoiser, lambda: None),
        lambda shape: nullcontext(family.autoencoder),
        World(CPU),
        batch_tokens=2 * family.geometry.tokens(requests[0].example.shape),
    )
    videos = list(sampler.generate(requests))
    assert sizes == [2] * 6 + [1] * 10
    alone = reeltrain.load(
        name, overrides=["train.precision=fp32", *(f"sampling.{k}={v}" for k, v in sampling.items())]
    )
    for video, (text, seed, steps) in zip(videos, asked, strict=True):
        assert np.abs(video.frames.astype(int) - alone.sample(text, seed=seed, steps=steps).frames).max() <= 1
