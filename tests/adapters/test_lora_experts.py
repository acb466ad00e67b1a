"""Which of Wan 2.2's two experts a LoRA goes on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import reeltrain
from reeltrain import Recipe, ReeltrainError
from reeltrain.model.adapters.header import expert_in_names
from tests.support.loras import Q, header_of, plain_lora, plus, weights_of, write
from tests.support.models import save_wan
from tests.support.runs import train

FOLDERS = {"high": "transformer", "low": "transformer_2"}
STILL = ["optimizer.lr=1e-12", "train.steps=1"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_wan(tmp_path_factory.mktemp("experts") / "a14b", two_experts=True)


@pytest.fixture(scope="module")
def pair(base, clips, tmp_path_factory):
    options = ["model.expert=both", "lora.rank=2", "optimizer.lr=0.1", "train.steps=2", "data.trigger=ohwx"]
    return train(base, clips, tmp_path_factory.mktemp("pair") / "char", *options, "data.held_out=0.3")


@pytest.fixture
def experts(command, tmp_path):
    def merged(source, *arguments):
        shutil.rmtree(out := tmp_path / "merged", ignore_errors=True)
        code, _, errors = command("export", source, *arguments, "--format", "model", "--out", out)
        assert code == 0, errors
        return both(out)

    return merged


def both(model):
    return {expert: {n: w.clone() for n, w in weights_of(model, folder).items()} for expert, folder in FOLDERS.items()}


def with_delta(base, delta, *where):
    return {expert: plus(weights, {Q: delta} if expert in where else {}) for expert, weights in both(base).items()}


def test_our_file_goes_on_the_expert_in_its_header_whatever_its_name(base, pair, experts, tmp_path):
    for file, expert in (("final/low_noise.safetensors", "low"), ("high/loras/step-2_high_noise.safetensors", "high")):
        header = header_of(pair / file)
        assert (header["reeltrain.expert"], header["reeltrain.trigger"]) == (expert, "ohwx")
    renamed = shutil.copy(pair / "final/low_noise.safetensors", tmp_path / "high_noise.safetensors")
    assert_close(experts(base, "--lora", renamed), both(base) | {"low": experts(pair)["low"]})


def test_a_pair_loads_as_a_folder_a_run_or_two_files(command, base, pair, experts, tmp_path):
    expected, files = experts(pair), [pair / f"final/{expert}_noise.safetensors" for expert in FOLDERS]
    for arguments in ([pair / "final"], [pair], [files[1], "--lora", files[0]]):
        assert_close(experts(base, "--lora", *arguments), expected)
    assert_close(experts(base, "--lora", pair / "best"), experts(pair / "best"))
    written = command("export", base, "--lora", pair / "final", "--out", tmp_path / "x.safetensors")[1].split()
    assert [header_of(file)["reeltrain.expert"] for file in written] == ["high", "low"]
    assert [Path(file).name for file in written] == ["x_high_noise.safetensors", "x_low_noise.safetensors"]


def test_a_sample_uses_both_files(base, pair):
    def video(source, lora=None):
        model = reeltrain.load(source, lora=lora, overrides=["train.precision=fp32"])
        return model.sample("a cat", steps=3, frames=1, height=32, width=32).frames.astype(int)

    expected = video(pair)
    assert np.abs(video(base, pair / "final") - expected).max() <= 1
    assert np.abs(video(base, pair / "final/high_noise.safetensors") - expected).max() > 1


@pytest.mark.parametrize(
    ("name", "options", "suffix", "where"),
    [
        ("Wan22_LowNoise.safetensors", {}, "", ["low"]),
        ("a.safetensors", {"header": {"modelspec.timestep_range": "0,875"}}, "", ["low"]),
        ("a.safetensors", {"stem": "transformer_2.blocks.0.attn1.to_q"}, "", ["low"]),
        ("high_noise.safetensors", {}, ":low", ["low"]),
        ("a.safetensors", {}, ":1:both", ["high", "low"]),
    ],
)
def test_a_foreign_file_goes_where_it_or_the_user_tells(base, experts, tmp_path, name, options, suffix, where):
    delta = plain_lora(tmp_path / name, **options)
    assert_close(experts(base, "--lora", f"{tmp_path / name}{suffix}"), with_delta(base, delta, *where))


def test_one_file_may_hold_both(base, experts, tmp_path):
    low = plain_lora(tmp_path / "a.safetensors", "transformer_2.blocks.0.attn1.to_q")
    high = plain_lora(tmp_path / "b.safetensors", "transformer.blocks.0.attn1.to_q", seed=1)
    file = write(
        tmp_path / "c.safetensors", load_file(tmp_path / "a.safetensors") | load_file(tmp_path / "b.safetensors")
    )
    expected = {"high": with_delta(base, high, "high")["high"], "low": with_delta(base, low, "low")["low"]}
    assert_close(experts(base, "--lora", file), expected)


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        ("wan2.2_i2v_A14b_high_noise_lora_rank64_lightx2v_4step_1022", "high"),
        ("Wan2.2-Lightning_T2V-A14B-4steps-lora_LOW_fp16", "low"),
        ("high_heels_low_noise", "low"),
        ("cat-high-000010", "high"),
        ("catLow", "low"),
        ("low_noise_model/adapter_model", "low"),
        ("char/low/loras/step-4", "low"),
        ("high_heels", None),
        ("yellow_glow_v2", None),
        ("low-angle", None),
        ("cat_high_low_noise", None),
    ],
)
def test_what_a_name_tells(name, expert):
    assert expert_in_names(Path(f"/files/{name}.safetensors"), {}) == expert


def test_if_nothing_tells_the_user_is_asked(command, base, clips, pair, experts, tmp_path):
    delta = plain_lora(file := tmp_path / "cat.safetensors")
    for source in (base, pair):
        code, _, errors = command("sample", source, "--lora", file, "--prompt", "a", "--out", tmp_path / "a.mp4")
        assert (code, "cat.safetensors:low" in errors) == (1, True)
    assert_close(experts(base, "--lora", file, "model.expert=low"), with_delta(base, delta, "low"))
    for keys, said in (
        ([f"model.loras={file}", "model.expert=both"], "cat.safetensors:low"),
        ([f"lora.init_from={file}"], "Set model.expert"),
        ([f"lora.init_from={file}", "model.expert=both"], "is one LoRA"),
    ):
        with pytest.raises(ReeltrainError, match=said):
            train(base, clips, tmp_path / "run", *keys)


def test_a_pair_that_stopped_in_its_first_turn_gives_one_lora(base, pair, experts, tmp_path):
    early = shutil.copytree(pair, tmp_path / "early", ignore=shutil.ignore_patterns("final", "low"))
    assert_close(experts(base, "--lora", early), both(base) | {"high": experts(pair)["high"]})


def test_a_pair_is_refused_for_a_single_network(command, wan, pair, tmp_path):
    code, _, errors = command("export", wan, "--lora", pair / "final", "--out", tmp_path / "a.safetensors")
    assert (code, "Name one file" in " ".join(errors.split())) == (1, True)


def test_training_continues_a_pair(base, clips, pair, experts, tmp_path):
    again = train(base, clips, tmp_path / "run", "model.expert=both", f"lora.init_from={pair}", *STILL)
    assert_close(experts(again), experts(pair))


def test_one_file_chooses_the_expert_that_continues_it_also_on_resume(base, clips, pair, experts, tmp_path):
    start = f"lora.init_from={pair / 'final/low_noise.safetensors'}"
    run = train(base, clips, tmp_path / "run", start, *STILL)
    train(base, clips, run, start, *STILL, "train.steps=2")
    assert Recipe.load(run / "recipe.yaml").model.expert == "low"
    assert_close(experts(run), both(base) | {"low": experts(pair)["low"]})


def test_the_expert_that_is_not_trained_has_its_frozen_lora_too(base, clips, pair, experts, tmp_path):
    run = train(base, clips, tmp_path / "run", "model.expert=low", f"model.loras={pair / 'final'}", *STILL)
    assert_close(experts(run / "final"), experts(pair))
