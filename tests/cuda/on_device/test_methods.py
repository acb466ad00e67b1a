"""Every post-training method trains, previews and resumes on CUDA, with no tensor left behind."""

import pytest

from reeltrain.training.contract import Contract
from tests.methods.test_contract import CASES, METHODS, SMALL_CARD, write_pairs
from tests.support.models import save_wan, save_wan_i2v
from tests.support.runs import metrics

MODELS = {
    "small-card": lambda folder: [f"model.name={save_wan(folder)}", "model.quantize=int8", *SMALL_CARD],
    "full-first-frame": lambda folder: [f"model.name={save_wan_i2v(folder, 'clip')}", "lora.rank=0", "ema.decay=0.5"],
    "pair": lambda folder: [f"model.name={save_wan(folder, two_experts=True)}", "model.expert=low"],
    "sound": lambda folder: [*CASES["ltx-2.3"].save(folder), "sampling.negative_prompt="],
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("kind", METHODS)
def test_a_method(kind, model, tmp_path):
    (folder := tmp_path / "model").mkdir()
    settings = ["lora.rank=4", *MODELS[model](folder), f"method.kind={kind}", *METHODS[kind]]
    if kind == "dpo":
        settings.append(f"data.path={write_pairs(tmp_path, heard=True)}")
    runs = Contract(settings, tmp_path, device="cuda")
    runs.run("run", "train.precision=auto", "train.steps=1", "train.memory_gib=20")
    run = runs.run("run", "train.precision=auto", "train.steps=2", "validation.prompts=null", "validation.steps=2")
    assert metrics(run, "skipped") == [False] * 2
    assert any(run.glob("samples/step-00000002-*"))
