"""Several LoRAs at once: in `sample` and `export`, and under a run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import WanPipeline
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import reeltrain
from reeltrain import Recipe, ReeltrainError
from reeltrain.results.export.hub import model_card
from reeltrain.results.trained import TrainedModel
from tests.support.loras import exported, header_of, plain_lora, plus, random, weights_of, write
from tests.support.runs import assert_same_run, metrics, train

SHARED, OTHER = "blocks.1.attn2.to_out.0.weight", "blocks.1.attn1.to_k.weight"
OPTIONS = ["lora.rank=2", "optimizer.lr=0.05", "train.steps=2", "data.trigger=ohwx"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two LoRAs that share a layer, and what the first at 3 and the second at -2 add."""
    a, b = (tmp_path_factory.mktemp("files") / f"{name}.safetensors" for name in "ab")
    down, up = random(3, 24, seed=5), random(24, 3, seed=6)
    more = {"blocks.1.self_attn.k.lora_A.weight": down, "blocks.1.self_attn.k.lora_B.weight": up}
    first = plain_lora(a, "transformer.blocks.1.attn2.to_out.0", header={"modelspec.trigger_phrase": "zxc"})
    second = plain_lora(b, "blocks.1.cross_attn.o", rank=3, seed=1, more=more)
    return [f"{a}:3", f"{b}:-2"], {SHARED: 3 * first - 2 * second, OTHER: -2 * up @ down}


@pytest.fixture(scope="module")
def summed(wan, files, tmp_path_factory):
    """The base model with those two added by hand."""
    model = shutil.copytree(wan, tmp_path_factory.mktemp("summed") / "model")
    write(model / "transformer/diffusion_pytorch_model.safetensors", plus(weights_of(wan), files[1]))
    return model


@pytest.fixture(scope="module")
def on_top(wan, clips, files, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("on-top"), *OPTIONS, f"model.loras={json.dumps(files[0])}")


def flags(loras):
    return [word for lora in loras for word in ("--lora", lora)]


def video(model, **options):
    return model.sample("a cat", steps=2, frames=1, height=32, width=32, **options).frames.astype(int)


def load(source, **options):
    return reeltrain.load(source, overrides=["train.precision=fp32"], **options)


def test_several_add_up_in_a_sample_at_each_strength(wan, files, summed):
    model, expected, base = load(wan, lora=files[0]), video(load(summed)), video(load(wan))
    assert np.abs(video(model) - expected).max() <= 1 < np.abs(base - expected).max()
    assert np.array_equal(video(model, lora_strength=0), base)


def test_the_sample_command_takes_them_all(command, wan, files, summed, tmp_path):
    def still(source, *more):
        sizes = ["--steps", 2, "--frames", 1, "--height", 32, "--width", 32, "train.precision=fp32"]
        sizes += ["--guidance", 5, "--negative-prompt", "", "sampling.shift=1"]
        assert command("sample", source, "--prompt", "a cat", *sizes, *more, "--out", tmp_path / "a.png")[0] == 0
        return np.array(Image.open(tmp_path / "a.png")).astype(int)

    expected = still(summed)
    assert np.abs(still(wan, *flags(files[0])) - expected).max() <= 1
    assert np.abs(still(wan, *flags(files[0][1:])) - expected).max() > 1


def test_several_become_one_file_that_diffusers_loads_although_its_ranks_differ(command, wan, files, summed, tmp_path):
    assert_close(exported(command, tmp_path, wan, *flags(files[0])), weights_of(summed))
    assert command("export", wan, *flags(files[0]), "--out", tmp_path / "one.safetensors")[0] == 0
    stock = WanPipeline.from_pretrained(wan)
    stock.load_lora_weights(tmp_path / "one.safetensors")
    stock.fuse_lora()
    stock.unload_lora_weights()
    assert_close(dict(stock.transformer.state_dict()), weights_of(summed))


@pytest.mark.parametrize("kind", ["lora.kind=lora", "lora.kind=dora", "lora.rank=0"])
def test_they_go_on_top_of_a_run_and_its_final_folder(command, wan, clips, files, tmp_path, kind):
    run = train(wan, clips, tmp_path / "run", *OPTIONS, kind, "train.steps=1")
    expected = plus(exported(command, tmp_path, run), files[1])
    for source in (run, run / "final"):
        assert_close(exported(command, tmp_path, source, *flags(files[0])), expected)
    loaded = TrainedModel.open(run, lora=files[0]).load(torch.device("cpu"), torch.float32)
    assert_close(dict(loaded.transformer.state_dict()), expected)
    one = tmp_path / "one.safetensors"
    assert command("export", run, *flags(files[0]), "--out", one)[0] == 0
    assert header_of(one)["modelspec.trigger_phrase"] == "ohwx, zxc"
    base = [f"model.transformer={one}"] if kind == "lora.rank=0" else ["--lora", one]
    assert_close(exported(command, tmp_path, wan, *base), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\loras\a.safetensors", (r"C:\loras\a.safetensors", 1, None)),
        (r"C:\loras\a.safetensors:.5:low", (r"C:\loras\a.safetensors", 0.5, "low")),
        ("a:b.safetensors:high:-1e-1", ("a:b.safetensors", -0.1, "high")),
        ("take:2", ("take:2", 1, None)),
        ("take:2:3", ("take:2", 3, None)),
    ],
)
def test_a_colon_may_belong_to_the_path(tmp_path, monkeypatch, text, expected):
    monkeypatch.chdir(tmp_path)
    Path("take:2").mkdir()
    [lora] = Recipe.load(None, [f"model.loras={text}"]).model.loras
    assert (str(lora.file), lora.strength, lora.expert) == expected


def test_mistakes_in_naming_them(command, wan, files, tmp_path):
    file = files[0][0].removesuffix(":3")
    for lora, out, said in (
        (f"{file}:nan", "o.safetensors", "strength"),
        (f"{file}:strong", "o.safetensors", "FILE[:STRENGTH]"),
        (f"{file}:low", "o.safetensors", "has one"),
        (file, file, "read as --lora"),
    ):
        code, _, errors = command("export", wan, "--lora", lora, "--out", tmp_path / out)
        assert (code, said in " ".join(errors.split())) == (1, True), errors


def test_training_on_top_of_them_is_training_on_the_merged_model(command, clips, summed, on_top, tmp_path):
    plain = train(summed, clips, tmp_path / "run", *OPTIONS)
    assert metrics(on_top, "loss") == pytest.approx(metrics(plain, "loss"), rel=1e-5)
    assert_close(exported(command, tmp_path, on_top), exported(command, tmp_path, plain), rtol=1e-3, atol=1e-3)


def test_they_are_merged_before_the_base_is_quantised(wan, files, summed):
    def state(source, **model):
        trained = TrainedModel.open(source, overrides={"model": {"quantize": "int8", **model}})
        return dict(trained.load(torch.device("cpu"), torch.float32).state_dict())

    assert_close(state(wan, loras=files[0]), state(summed))


def test_exports_and_the_final_folder_say_what_the_run_stands_on(command, wan, summed, on_top, tmp_path):
    whole, file = exported(command, tmp_path, on_top), tmp_path / "own.safetensors"
    assert_close(exported(command, tmp_path, on_top / "final"), whole)
    assert "does not include" in " ".join(command("export", on_top, "--out", file)[2].split())
    assert json.loads(header_of(file)["reeltrain.trained_on_loras"]) == ["a.safetensors:3", "b.safetensors:-2"]
    assert {min(tensor.shape) for tensor in load_file(file).values()} == {2}
    assert_close(exported(command, tmp_path, summed, "--lora", file), whole)
    for arguments, said in (([wan, "--lora", file], "on top of"), ([on_top, "model.loras=[]"], "are not the LoRAs")):
        assert said in " ".join(command("export", *arguments, "--out", tmp_path / "o.safetensors")[2].split())
    card = model_card(TrainedModel.open(on_top), on_top, "me/cat")
    assert "model.loras=[PATH/TO/a.safetensors:3, PATH/TO/b.safetensors:-2]" in card


def test_a_run_resumes_when_they_have_moved_but_not_when_they_differ(wan, clips, files, on_top, tmp_path):
    run = train(wan, clips, tmp_path / "run", *OPTIONS, f"model.loras={json.dumps(files[0])}", "train.steps=1")
    moved, other = (
        shutil.copy(files[0][0].removesuffix(":3"), tmp_path / "moved.safetensors"),
        tmp_path / "a.safetensors",
    )
    plain_lora(other, seed=9)
    for loras in ([f"{moved}:2", files[0][1]], [f"{other}:3", files[0][1]], []):
        with pytest.raises(ReeltrainError, match=r"model\.loras differ"):
            train(wan, clips, run, *OPTIONS, f"model.loras={json.dumps(loras)}")
    assert_same_run(train(wan, clips, run, *OPTIONS, f"model.loras=['{moved}:3', '{files[0][1]}']"), on_top)


def test_a_frozen_lora_on_the_text_encoder_needs_the_live_encoder(wan, clips, tmp_path):
    layer, down, up = "encoder.block.0.layer.0.SelfAttention.v", random(2, 16), random(16, 2)
    file = write(
        tmp_path / "a.safetensors",
        {f"text_encoder.{layer}.lora_{n}.weight": t for n, t in zip("AB", (down, up), strict=True)},
    )
    with pytest.raises(ReeltrainError, match=r"lora\.text_encoder=true"):
        train(wan, clips, tmp_path / "run", f"model.loras={file}")
    run = train(wan, clips, tmp_path / "run", f"model.loras={file}", "lora.text_encoder=true", "train.steps=1")
    encoder = TrainedModel.open(run).load(torch.device("cpu"), torch.float32).text_encoder
    stock = load_file(wan / "text_encoder/model.safetensors")[f"{layer}.weight"]
    assert_close(encoder.get_parameter(f"{layer}.base_layer.weight"), stock + up @ down)


@pytest.mark.parametrize(
    "arguments",
    [
        "sample a --seed 1 --seed=2",
        "sample a --image a.png --image b.png",
        "sample a --ema --no-ema",
        "export a --out b --format kohya --format comfyui",
        "train --data a --data b",
        "plan --model a --model b",
        "check --data a --data b",
        "cache --data a --data b",
        "eval a --data a --data b",
        "import a.sh --ranks 1 --ranks 2",
        "demo --out a --out b --help",
    ],
)
def test_no_repeated_flag_is_dropped(command, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    code, _, errors = command(*arguments.split())
    assert (code, "Keep one." in errors) == (1, True)
