"""Every layout of ranks against one process, on mixed buckets and a batch size that no rank count divides."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import reeltrain
from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from tests.families.easyanimate.models import save_v51
from tests.families.latte.cases import CASES as LATTE
from tests.families.opensora.cases import CASES as OPEN_SORA
from tests.support.clips import write_clip, write_mixed_clips
from tests.support.detectors import save_dino
from tests.support.loras import speed_up
from tests.support.models import save_wan, save_wan_i2v
from tests.support.ranks import assert_agree, train_all
from tests.support.runs import settings, stored

pytestmark = pytest.mark.slow

COMMON = ["train.batch_size=3", "train.steps=3", "optimizer.lr=3e-3", "optimizer.eps=1e-4", "optimizer.clip_norm=0.05"]
WATCHED = ["ema.decay=0.5", "data.held_out=0.2", "validation.prompts=[a cat,a dog,up]", "validation.steps=2"]
LAYOUTS = {
    "replicated": (2, []),
    "sharded": (2, ["parallel.shard=2", "train.recompute=all"]),
    "sequence": (2, ["parallel.sequence=2", "train.recompute=keep_attention"]),
    "gathered": (2, ["parallel.shard=2", "parallel.keep_gathered=true", "parallel.offload_optimizer=true"]),
    "both": (2, ["parallel.shard=2", "parallel.sequence=2"]),
    "hybrid": (4, ["parallel.shard=2", "train.recompute=keep_attention", "train.slice_tokens=8"]),
    "2x2": (4, ["parallel.shard=4", "parallel.sequence=2", "train.recompute=all"]),
}
RUNS = [
    *((subject, layout) for subject in ("lora", "full") for layout in LAYOUTS if layout != "both"),
    *((subject, "both") for subject in ("conditioned", "ti2v", "open-sora-plan", "easyanimate")),
    ("latte", "sharded"),
    ("text-encoder", "sharded"),
    ("scored", "replicated"),
    ("scored", "both"),
    ("fewer-samples-than-ranks", "replicated"),
]


def write_conditioned(folder):
    write_mixed_clips(folder)
    shots = [{"end_frame": 1, "caption": "a cat"}, {"start_frame": 4, "caption": "the red dog"}]
    rows = [{"path": "0.mp4", "shots": shots}, {"path": "3.mp4", "caption": "a dog"}, {"path": "4.png", "caption": "a"}]
    (folder / "clips.json").write_text(json.dumps([row | {"references": ["4.png"]} for row in rows]))
    return folder / "clips.json"


@pytest.fixture(scope="module")
def recipe(wan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    clips = write_mixed_clips(folder / "clips")
    write_clip(clips / "5.mp4", "a cat", size=(48, 48), seed=5)  # 27 tokens, which no rank count divides
    three_heads = save_wan(folder / "three-heads", transformer={"num_attention_heads": 3})
    stills = ["lora.rank=0", "conditioning.stills.source=clip", "conditioning.stills.count=1"]
    fast = speed_up(folder / "fast.safetensors")
    subjects = {
        "lora": [f"model.name={wan}", "lora.rank=3", *WATCHED, f"validation.loras={fast}:0.2"],
        "full": [f"model.name={three_heads}", "lora.rank=0", *WATCHED],
        "conditioned": [
            f"model.name={wan}",
            f"data.path={write_conditioned(folder / 'conditioned')}",
            "conditioning.shots=true",
            "conditioning.references=true",
        ],
        "ti2v": [f"model.name={save_wan_i2v(folder / 'ti2v', 'ti2v')}", "conditioning.first_frame=true"],
        "open-sora-plan": [*OPEN_SORA[0].save(folder / "osp"), *stills],
        "easyanimate": [f"model.name={save_v51(folder / 'ea', in_channels=9)}", "lora.rank=0", "cache.variants=1"],
        "latte": [*LATTE[-1].save(folder / "latte"), *stills],
        "text-encoder": [f"model.name={wan}", "lora.text_encoder=true"],
        "scored": [
            f"model.name={wan}",
            f"validation.score.features={save_dino(folder / 'dino')}",
            *("validation.score.count=17", "validation.steps=1", "validation.best=kvd"),  # three batches
        ],
        "fewer-samples-than-ranks": [f"model.name={wan}", "train.batch_size=1"],
    }

    def make(subject, name, *overrides):
        keys = [*COMMON, *subjects[subject], f"cache.dir={folder / 'cache'}", *overrides]
        return settings("", clips, folder / f"{subject}-{name}", *keys)

    make.folder = folder
    return make


@pytest.fixture(scope="module")
def runs(recipe):
    """The ranks go first, so that they are the ones to share the scan and fill the cache."""

    def of(ranks):
        return [recipe(subject, name, *LAYOUTS[name][1]) for subject, name in RUNS if LAYOUTS[name][0] == ranks]

    halves = [recipe(subject, "on-1", "parallel.shard=2", "train.steps=2") for subject in ("lora", "full")]
    train_all(2, of(2) + halves)
    for subject in ("lora", "full"):
        shutil.copytree(recipe.folder / f"{subject}-on-1", recipe.folder / f"{subject}-on-4")
        reeltrain.train(reeltrain.Recipe.load(None, recipe(subject, "on-1")))
    train_all(4, [*of(4), recipe("lora", "on-4"), recipe("full", "on-4", "parallel.shard=4")])
    for subject in dict(RUNS):
        reeltrain.train(reeltrain.Recipe.load(None, recipe(subject, "alone")))
    return recipe.folder


def frames_of(path):
    source = Source(str(path))
    info = read.probe(source)
    return read.read_frames(source, info, range(info.frames), (info.height, info.width)).astype(int)


@pytest.mark.parametrize(("subject", "layout"), [*RUNS, *((s, n) for s in ("lora", "full") for n in ("on-1", "on-4"))])
def test_the_run_is_that_of_one_process(runs, subject, layout):
    run, alone = runs / f"{subject}-{layout}", runs / f"{subject}-alone"
    assert_agree(run, alone)
    for group in ("weights", "ema"):
        torch.testing.assert_close(stored(run, group), stored(alone, group), rtol=0, atol=2e-5)


@pytest.mark.parametrize("layout", ["replicated", "both"])
def test_so_is_its_kvd(runs, layout):
    ours, expected = (
        [json.loads(row) for row in (runs / f"scored-{n}/scores.jsonl").open()] for n in (layout, "alone")
    )
    assert [(row["step"], row["generated"]) for row in ours] == [(0, 17), (3, 17)]
    for key in ("kvd", "fvd"):
        assert [row[key] for row in ours] == pytest.approx([row[key] for row in expected], rel=1e-4)


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "both"])
@pytest.mark.parametrize("subject", ["lora", "full"])
def test_so_are_its_samples_scores_and_final_model(runs, subject, layout):
    run, alone = runs / f"{subject}-{layout}", runs / f"{subject}-alone"
    ours, expected = ([json.loads(row)["loss"] for row in (each / "held_out.jsonl").open()] for each in (run, alone))
    assert ours == pytest.approx(expected, rel=1e-4)
    for number in range(3):
        name = f"samples/step-00000003-{number}.mp4"
        assert np.abs(frames_of(run / name) - frames_of(alone / name)).mean() < 2  # the codec magnifies rounding
    name = "pytorch_lora_weights" if subject == "lora" else "transformer/diffusion_pytorch_model"
    ours, expected = (load_file(each / f"final/{name}.safetensors") for each in (run, alone))
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-5)
    assert len(list(run.glob("logs/rank-*.log"))) == LAYOUTS[layout][0]
