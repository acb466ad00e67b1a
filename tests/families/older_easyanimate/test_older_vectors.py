"""Outputs of the original code, through the loaders and the `predict` that training uses."""

import re

import pytest
import torch

from reeltrain.core.batch import Batch
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import build_denoiser, load_denoiser
from reeltrain.families.easyanimate.hunyuan_dit import frame_rotary
from reeltrain.families.registry import open_family
from tests.families.older_easyanimate.models import save_bert, save_clip, save_text
from tests.families.opensora.test_opensora_vectors import assert_matches, tensors
from tests.support.runs import shared

CPU = torch.device("cpu")
RUNS = ["", "resized.", "frame."]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    save_text(folder / "pixart", 20)
    save_clip(folder, 20, 24)
    save_bert(folder, 20)
    save_text(folder, 16, "_2")
    return folder


def pixart_family(case, encoders, vae="vectors/easyanimate-v3-vae", **model):
    model |= {"image_encoder": str(encoders)} if "inpaint" in case else {}
    model |= {"transformer": str(shared(case) / "motion_module.safetensors")} if case.endswith("v1") else {}
    text = str(encoders / "pixart")
    return open_family(ModelConfig(name=str(shared(case)), vae=str(shared(vae)), text_encoder=text, **model))


def v4_family(case, encoders, **model):
    parts = dict.fromkeys(("text_encoder", "text_encoder_2", "image_encoder"), str(encoders))
    vae = str(shared("vectors/easyanimate-v4-vae"))
    return open_family(ModelConfig(name=str(shared(case)), vae=vae, **parts, **model))


def predicted(denoiser, io, **inputs):
    inputs |= {"text": io["encoder_hidden_states"], "text_mask": io["text_embedding_mask"].bool()}
    if "inpaint_latents" in io:
        tokens = io["clip_encoder_hidden_states"]
        inputs |= {"inpaint_latents": io["inpaint_latents"], "clip_below": 2.0 * io["clip_attention_mask"][:, 0]}
        inputs["clip_tokens"] = tokens.view(len(tokens), -1, tokens.shape[-1])
    return denoiser(io["hidden_states"], io["timestep"].float() / 1000, Batch(io["hidden_states"], inputs))


@pytest.mark.parametrize("case", ["vectors/easyanimate-v1", "vectors/easyanimate-v2", "vectors/easyanimate-v3-inpaint"])
def test_v1_to_v3(case, encoders):
    denoiser = load_denoiser(pixart_family(case, encoders), torch.float32, CPU)
    for run in RUNS:
        io = tensors(shared(case), run)
        assert_matches(predicted(denoiser, io), io["output"])
    table = tensors(shared(case), "")["initial_pe"]
    assert_matches(denoiser.family.initial_weight("pos_encoder.pe", table.shape, None), table)


@pytest.mark.parametrize(("case", "blocks"), [("vectors/easyanimate-v2", 5), ("vectors/easyanimate-v3-inpaint", 6)])
def test_long_skips(case, blocks, encoders):
    denoiser = build_denoiser(pixart_family(case, encoders, config={"num_layers": 28}), torch.float32)
    stored, io = denoiser.family.pretrained_weights(), tensors(shared(case), "deep.")
    weights = {
        f"transformer.{name}": stored[re.sub(r"(?<=^transformer_blocks\.)\d+", lambda n: str(int(n[0]) % blocks), name)]
        for name in denoiser.transformer.state_dict()
    }
    denoiser.materialise(weights, CPU)
    assert_matches(predicted(denoiser, io), io["output"])


@pytest.mark.parametrize(("output", "config"), [("output_release", {}), ("output", {"rotate_first_block": False})])
def test_v4(output, config, encoders):
    case = "vectors/easyanimate-v4-inpaint"
    denoiser = load_denoiser(v4_family(case, encoders, config=config), torch.float32, CPU)
    for run in RUNS:
        io = tensors(shared(case), run)
        second = {"text_2": io["encoder_hidden_states_t5"], "text_2_mask": io["text_embedding_mask_t5"].bool()}
        assert_matches(predicted(denoiser, io, image_sizes=io["image_meta_size"], **second), io[output])
        rows, columns = (side // 2 for side in io["hidden_states"].shape[3:])
        for name, table in frame_rotary(1, rows, columns, 12, CPU)._asdict().items():
            assert_matches(table[0, :, 0].repeat_interleave(2, dim=1), io[f"rope_{name}"])
    table = tensors(shared(case), "")["initial_pe"]
    assert_matches(denoiser.family.initial_weight("t_embed.pe", table.shape, None), table)


@pytest.mark.parametrize(
    ("case", "runs"),
    [
        ("vectors/easyanimate-v2-vae", RUNS),
        ("vectors/easyanimate-v3-vae", [*RUNS, "tiled."]),
        ("vectors/easyanimate-v4-vae", RUNS),
    ],
)
def test_vae(case, runs, encoders):
    vae = pixart_family("vectors/easyanimate-v2", encoders, vae=case).autoencoder
    vae.load(CPU)
    for run in runs:
        io = tensors(shared(case), run)
        posterior = vae.posterior(io["video"][0])
        assert_matches(posterior["mean"] / 0.18215, io["mean"][0])
        assert_matches(2 * (posterior["std"] / 0.18215).log(), io["logvar"][0])
        assert_matches(vae.unsmoothed(io["latent"]), io["decoded"])
