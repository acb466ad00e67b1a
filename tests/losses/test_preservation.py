"""Prior preservation, against a stock pipeline with its LoRA on and off."""

import json
from functools import partial

import pytest
import torch
from diffusers import WanPipeline

import reeltrain
from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.wiring import build_objective
from reeltrain.training.contract import Contract
from reeltrain.training.setup import load_data
from tests.support.clips import write_clip
from tests.support.jobs import finish
from tests.support.memory import tensor_memory
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, metrics, settings, train

WORD = ["data.trigger=7", "losses.preservation.class_word=blue dog"]


@pytest.mark.parametrize("way", ["class word", "dataset"])
def test_the_terms_are_those_of_a_stock_pipeline(wan, way, tmp_path):
    write_clip(tmp_path / "own/a.mp4", "the 7 moving 77")
    write_clip(tmp_path / "prior/b.mp4", "a red cat", seed=1)
    keys = [
        "lora.rank=2",
        "optimizer.lr=0.05",
        "conditioning.text.dropout=0",
        "losses.preservation.weight=3",
        "checkpoint.every=3",
    ]
    keys += WORD if way == "class word" else [f"data.more=[{{path: {tmp_path / 'prior'}, prior: true}}]"]
    keys += ["train.batch_size=2"]
    run = train(wan, tmp_path / "own", tmp_path / "run", *keys)
    data = load_data(*resolve(reeltrain.Recipe.load(None, settings(wan, tmp_path / "own", run, *keys))))
    base, adapted = WanPipeline.from_pretrained(wan), WanPipeline.from_pretrained(wan)
    adapted.load_lora_weights(run / "loras/step-3.safetensors")

    @torch.no_grad()
    def predict(pipeline, caption):
        text = pipeline.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=512)[0]
        return pipeline.transformer(torch.lerp(clean, noise, time), 1000 * time, text).sample

    diffusion = held = 0
    for visit in data.order.visits(4):
        item = data.dataset.items[visit.item]
        clean = data.builder.build(data.dataset.example(item, 0), data.source.cache.get, visit.slot).latents
        time, noise, *_ = build_objective(data.recipe.objective).draw(clean.shape, visit.slot)
        if not item.is_prior:
            diffusion += (predict(adapted, "the 7 moving 77") - (noise - clean)).square().mean().item() / 2
        if caption := "the blue dog moving 77" if way == "class word" else item.is_prior and "a red cat":
            held += 3 * (predict(adapted, caption) - predict(base, caption)).square().mean().item() / 2
    assert metrics(run, "loss/preservation")[0] == pytest.approx(0, abs=1e-9)
    assert metrics(run, "loss/preservation")[3] == pytest.approx(held, rel=1e-3)
    assert metrics(run, "loss/diffusion")[3] == pytest.approx(diffusion, rel=1e-4)


def test_a_heavier_weight_keeps_the_lora_nearer_to_the_base(wan, clips, tmp_path):
    def drift(weight):
        keys = [*WORD, f"losses.preservation.weight={weight}", "train.steps=12", "optimizer.lr=0.01", "lora.rank=4"]
        return sum(metrics(train(wan, clips, tmp_path / str(weight), *keys), "loss/preservation")[-5:]) / weight

    assert drift(100) < drift(1e-4) / 5


@pytest.mark.parametrize("way", ["class word", "dataset"])
@pytest.mark.slow
def test_it_keeps_the_contract(wan, clips, way, tmp_path):
    keys = WORD if way == "class word" else [f"data.more=[{{path: {clips}, prior: true}}]"]
    contract = Contract([f"model.name={wan}", "lora.rank=2", *keys], tmp_path, partial(finish, 2))
    for check in ("resume", "packing", "ranks", *(["meta_device", "plan"] if way == "class word" else [])):
        getattr(contract, f"check_{check}")()


def test_it_is_the_same_with_swapped_blocks_and_works_on_a_trained_text_encoder(clips, tmp_path):
    model, keys = (
        save_wan(tmp_path / "deep", transformer={"num_layers": 4}),
        [*WORD, "lora.text_encoder=true", "optimizer.lr=0.01"],
    )
    plain = train(model, clips, tmp_path / "plain", *keys)
    assert_same_run(
        plain, train(model, clips, tmp_path / "lean", *keys, "train.swap_blocks=4", "train.recompute=offload")
    )
    assert metrics(plain, "loss/preservation")[0] < 1e-9 < metrics(plain, "loss/preservation")[-1]


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_plan_counts_its_passes(recompute, tmp_path, command):
    model = save_wan(tmp_path / "wide", transformer={"num_layers": 4, "attention_head_dim": 48, "ffn_dim": 384})
    write_clip(tmp_path / "clips/a.mp4", size=(192, 192))
    keys = ["lora.rank=2", "model.text_length=8", "train.steps=2", f"train.recompute={recompute}", "data.workers=0"]

    def plan(*more):
        return json.loads(
            command("plan", *settings(model, tmp_path / "clips", tmp_path / "run", *keys, *more), "--json")[1]
        )

    with tensor_memory() as memory:
        train(model, tmp_path / "clips", tmp_path / "run", *keys, *WORD)
    plain, held = plan(), plan(*WORD)
    assert sum(held["device_memory"]["training"].values()) == pytest.approx(memory.peak, rel=0.1)
    assert 2.3 < held["flops_per_step"] / plain["flops_per_step"] < 2.6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["losses.preservation=true"], "nothing to hold"),
        (WORD[1:], "Set data.trigger"),
        ([*WORD, "lora.rank=0"], "this run has none"),
        (["data.prior=true"], "nothing would be learned"),
        (["data.more=[{path: ., prior: true}]", "losses.preservation=false"], "Turn it on"),
    ],
)
def test_what_cannot_work_is_refused(wan, clips, keys, message, tmp_path):
    with pytest.raises(ReeltrainError, match=message):
        train(wan, clips, tmp_path, *keys)
