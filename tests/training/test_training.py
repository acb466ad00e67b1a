"""That each key of a run does what it says."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reeltrain
from reeltrain import ReeltrainError
from reeltrain.data.media.read import probe, read_frames
from reeltrain.data.media.source import Source
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, cli, metrics, settings, stored, train

BASE = ["train.batch_size=3", "lora.rank=4", "optimizer.lr=1e-2", "train.steps=3"]
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def plain(wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("plain"), *BASE)


def test_the_run_folder(plain):
    names = {path.name for path in plain.iterdir()}
    assert names >= {"recipe.yaml", "metrics.jsonl", "checkpoints", "final", "loras", "first-batch.png", "logs"}
    assert all(row["step_seconds"] >= row["data_seconds"] > 0 for row in metrics(plain))


@pytest.mark.parametrize(
    "change",
    [
        "train.seed=1",
        "lora.alpha=1",
        "conditioning.text.dropout=0.9",
        "data.trigger=dog",
        "data.flip=true data.seed=1",
        "objective.prediction=clean",
        "objective.kind=ddpm",
        "objective.shift=1",
        "objective.time_density=logit_normal",
        "objective.time_density=mode",
        "objective.time_range=[0.2,0.3]",
        "objective.stratify=true",
        "objective.weighting=bell",
        "objective.offset_noise=0.1",
        "objective.input_perturbation=0.1",
        "objective.shared_noise=0.5",
        "objective.motion_weight=0.25",
        "objective.outlier_cut=1",
        "optimizer.warmup_steps=2",
        "optimizer.betas=[0.5,0.9]",
        "optimizer.eps=1e-3",
        "optimizer.weight_decay=1",
        "optimizer.clip_norm=1e-6",
        "optimizer.scale_lr=sqrt",
        "optimizer.schedule=cosine",
        "model.text_length=8",
        "model.vae_precision=bf16",
        "model.text_encoder_precision=bf16",
    ],
)
def test_a_key_changes_the_run(wan, clips, plain, tmp_path, change):
    assert metrics(train(wan, clips, tmp_path, *BASE, *change.split()), "loss") != metrics(plain, "loss")


@pytest.mark.parametrize(
    "change",
    [
        "data.workers=0",
        "data.workers=5",
        "cache.latents=false",
        "checkpoint.every=1",
        "validation.prompts=a validation.every=1 validation.steps=1",
    ],
)
def test_a_key_leaves_the_run_as_it_is(wan, clips, plain, tmp_path, change):
    assert_same_run(train(wan, clips, tmp_path, *BASE, *change.split()), plain)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_keeps_fp32_weights(wan, clips, plain, tmp_path, precision):
    run = train(wan, clips, tmp_path, *BASE, f"train.precision={precision}")
    assert metrics(run, "loss") != metrics(plain, "loss")
    for key in ("loss", "grad_norm"):
        assert metrics(run, key) == pytest.approx(metrics(plain, key), rel=0.05)
    assert {weight.dtype for weight in stored(run).values()} == {torch.float32}


def test_fp16_skips_overflows_lowers_its_scale_and_resumes(wan, clips, tmp_path):
    options = ["train.precision=fp16", "objective.weighting=sigma_sqrt", "objective.time_range=[0.005,0.006]"]
    unbroken = train(wan, clips, tmp_path / "unbroken", *options, "train.steps=16")
    skipped = metrics(unbroken, "skipped")
    assert skipped[0]
    assert not skipped[-1]
    for steps in (2, 16):
        train(wan, clips, tmp_path / "resumed", *options, f"train.steps={steps}")
    assert_same_run(tmp_path / "resumed", unbroken)


def test_the_average_follows_its_formula_and_sampling_leaves_it_alone(wan, clips, tmp_path):
    options = ["ema.decay=0.7", "ema.start_step=2", "ema.warmup=false", "checkpoint.every=1", "checkpoint.keep=null"]
    run = train(
        wan,
        clips,
        tmp_path,
        *BASE,
        *options,
        "train.steps=4",
        "validation.prompts=a",
        "validation.every=1",
        "validation.steps=1",
    )
    weights = {step: Checkpoint.open(RunFolder(run).checkpoint_path(step)).group("weights") for step in (2, 3, 4)}
    expected = {name: 0.49 * weights[2][name] + 0.21 * weights[3][name] + 0.3 * weights[4][name] for name in weights[2]}
    torch.testing.assert_close(stored(run, "ema"), expected)


def test_a_run_that_is_not_finite_stops_and_saves_no_model(wan, clips, tmp_path, caplog):
    model = shutil.copytree(wan, tmp_path / "model")
    weights = {name: weight.clone() for name, weight in load_file(model / WEIGHTS).items()}
    weights["proj_out.bias"][0] = torch.nan
    save_file(weights, model / WEIGHTS)
    with pytest.raises(ReeltrainError, match="10 updates in a row were not finite"):
        train(model, clips, tmp_path / "run", "train.steps=50")
    assert metrics(tmp_path / "run", "loss") == [None] * 10
    assert str(clips / "3.mp4") in caplog.text
    assert not (tmp_path / "run/final").exists()


def test_validation_runs_at_the_start_at_intervals_and_at_the_end(wan, clips, tmp_path):
    prompts = 'validation.prompts=["a cat", "../../a: dog"]'
    run = train(wan, clips, tmp_path, *BASE, prompts, "validation.every=2", "validation.steps=2", "validation.seed=7")
    names = sorted(path.name for path in run.glob("samples/*.mp4"))
    assert names == [f"step-0000000{step}-{number}.mp4" for step in (0, 2, 3) for number in (0, 1)]
    info = probe(Source(str(run / "samples" / names[-1])))
    assert (info.frames, info.height, info.width, info.fps) == (9, 32, 32, 16)
    again = reeltrain.load(run).sample("../../a: dog", seed=8, steps=2)
    again.save(tmp_path / "again.mp4")
    ours, theirs = (
        read_frames(Source(str(file)), info, range(9), (32, 32))
        for file in (tmp_path / "again.mp4", run / "samples" / names[-1])
    )
    assert abs(ours.astype(int) - theirs).mean() < 0.5


def test_a_later_validation_failure_is_loud_but_keeps_the_run(wan, clips, tmp_path, caplog):
    train(wan, clips, tmp_path, *BASE, "train.steps=1", "validation.prompts=a", "validation.steps=1")
    (tmp_path / "samples/step-00000002-0.mp4/in the way").mkdir(parents=True)
    train(wan, clips, tmp_path, *BASE, "validation.prompts=a", "validation.steps=1", "validation.every=1")
    assert "step 2 failed" in caplog.text
    assert (tmp_path / "samples/step-00000003-0.mp4").is_file()


def test_only_the_chosen_weights_train(wan, clips, tmp_path):
    run = train(wan, clips, tmp_path, "train.weights=[blocks.1.ffn, self_attn.q]", "optimizer.lr=1e-2")
    before, after = load_file(wan / WEIGHTS), load_file(run / "final" / WEIGHTS)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "blocks.1.ffn" in name or "attn1.to_q" in name}


@pytest.mark.parametrize("key", ["train.weights", "lora.targets"])
def test_a_pattern_that_matches_nothing_is_an_error(wan, clips, tmp_path, key):
    with pytest.raises(ReeltrainError, match=f"{key}: 'attn_temp' matches nothing"):
        train(wan, clips, tmp_path, f"{key}=[ffn, attn_temp]")


def test_a_warm_start_reports_what_it_filled(wan, clips, tmp_path, caplog):
    options = ["lora.rank=0", "model.config.num_layers=3", "optimizer.lr=1e-12"]
    with pytest.raises(ReeltrainError, match=r"missing \(blocks.2.*model.partial=true"):
        train(wan, clips, tmp_path / "refused", *options)
    after = load_file(train(wan, clips, tmp_path / "run", *options, "model.partial=true") / "final" / WEIGHTS)
    assert "blocks.2.ffn.net.2.weight" in caplog.text
    before = load_file(wan / WEIGHTS)
    torch.testing.assert_close({name: after[name] for name in before}, before)


@pytest.mark.parametrize("role", ["transformer", "vae", "text_encoder"])
def test_any_component_can_be_replaced(wan, clips, plain, tmp_path, role):
    other = save_wan(tmp_path / "other", seed=1)
    mixed = shutil.copytree(wan, tmp_path / "mixed")
    shutil.copytree(other / role, mixed / role, dirs_exist_ok=True)
    replaced = train(wan, clips, tmp_path / "replaced", *BASE, f"model.{role}={other / role}")
    assert_same_run(replaced, train(mixed, clips, tmp_path / "expected", *BASE))
    assert metrics(replaced, "loss") != metrics(plain, "loss")


@pytest.mark.slow
def test_compiled_blocks_give_the_eager_run_under_the_same_names(wan, clips, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("no C++ compiler")
    options = [
        *BASE,
        "train.batch_size=1",
        "ema.decay=0.5",
        "train.recompute=all",
        "validation.prompts=a",
        "validation.steps=1",
    ]
    eager = train(wan, clips / "0.mp4", tmp_path / "eager", *options)
    result = cli("train", *settings(wan, clips / "0.mp4", tmp_path / "compiled", *options, "train.compile=true"))
    assert "Blocks compiled whole: 2 of 2.\n" in result.stderr
    assert metrics(tmp_path / "compiled", "loss") == pytest.approx(metrics(eager, "loss"), rel=1e-4)
    assert stored(tmp_path / "compiled", "ema").keys() == stored(eager, "ema").keys()


@pytest.mark.slow
def test_with_no_compiler_the_run_is_eager_and_says_so(wan, clips, plain, tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    result = cli("train", *settings(wan, clips, tmp_path / "run", *BASE, "train.compile=true"), env=environment)
    assert "Running eagerly" in result.stderr
    assert_same_run(tmp_path / "run", plain)


def test_a_built_in_size_takes_encoders_by_name(wan, clips, tmp_path):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("google/flan-t5-small", allow_patterns=["config.json"])
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    options = [f"model.vae={wan}", "model.text_encoder=google/flan-t5-small", "model.config.num_layers=1"]
    run = train("small", clips, tmp_path, *options, "data.resolution=32", "train.batch_size=2")
    assert stored(run)["transformer.condition_embedder.text_embedder.linear_1.weight"].shape == (384, 512)
    from_run, from_final = (
        reeltrain.load(source, overrides=["train.precision=fp32"]).sample("a kite", steps=2)
        for source in (run, run / "final")
    )
    assert (from_run.frames == from_final.frames).all()


def test_the_held_out_loss_is_the_same_in_every_run_and_its_best_checkpoint_is_kept(wan, clips, tmp_path):
    keys = [*BASE, "lora.rank=0", "data.held_out=0.4", "validation.every=1", "checkpoint.every=1", "checkpoint.keep=1"]
    train(wan, clips, tmp_path / "ruined", *keys, "train.steps=2")
    ruined = train(wan, clips, tmp_path / "ruined", *keys, "optimizer.lr=30")
    other = train(wan, clips, tmp_path / "other", *keys, "train.seed=7", "train.steps=1")
    losses, others = ([json.loads(row)["loss"] for row in (run / "held_out.jsonl").open()] for run in (ruined, other))
    assert losses[0] == pytest.approx(others[0], rel=1e-6)
    best = min(range(1, len(losses)), key=losses.__getitem__)
    assert best < len(losses) - 1
    assert RunFolder(ruined).steps() == [best, len(losses) - 1]
    assert TrainedModel.open(ruined / "best").step == best
