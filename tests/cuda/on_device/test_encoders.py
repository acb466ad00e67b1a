"""What the encoders do around the step on CUDA."""

import torch

import reeltrain
from reeltrain.encoders.placing import on_device
from reeltrain.encoders.wan import WanVae
from reeltrain.recipe.resolve import resolve
from reeltrain.training import validation
from tests.support.runs import train

CUDA = torch.device("cuda", 0)


def test_an_encoder_goes_back_to_the_host_without_a_copy(wan):
    encoder = resolve(reeltrain.Recipe.load(None, [f"model.name={wan}"]))[1].text_encoder
    weights = list(encoder.load(torch.device("cpu")).parameters())
    places, expected = [weight.data_ptr() for weight in weights], encoder.encode("a cat")["text"]
    held = [weight.detach() for weight in weights]  # so that a copy cannot get the same address
    for _ in range(2):
        with on_device(encoder, CUDA, then="host"):
            assert all(weight.is_cuda for weight in encoder.module.parameters())
            torch.testing.assert_close(encoder.encode("a cat")["text"], expected, atol=1e-2, rtol=1e-2)
        assert [weight.data_ptr() for weight in encoder.module.parameters()] == places
    assert not any(weight.is_cuda for weight in held)


def test_a_preview_is_decoded_whole_if_that_fits_in_what_a_step_takes(wan, clips, tmp_path, monkeypatch):
    tiled, decode = [], WanVae.decode

    def noted(vae, latents):
        tiled.extend([vae.tiling] * latents.is_cuda)  # and not in the plan's trace
        return decode(vae, latents)

    monkeypatch.setattr(WanVae, "decode", noted)
    keys = ["train.device=cuda", "train.memory_gib=4", "train.steps=1", "validation.steps=1"]
    for name, needed in (("roomy", 1), ("tight", 1 << 30)):
        monkeypatch.setattr(validation, "needs_tiling", lambda vae, shapes, room, decoding, size=needed: size > room)
        train(wan, clips, tmp_path / name, *keys, "validation.prompts=['a cat']")
    assert tiled == [False, False, True, True]
