"""Every family trains, resumes and samples on CUDA, with no tensor left behind and one host sync in a step."""

import numpy as np
import pytest
import torch
from torch import nn

from reeltrain.model import kernels
from reeltrain.model.blocks import BlockRunner
from reeltrain.runs.folder import RunFolder
from reeltrain.training.contract import Contract, figures
from tests.families.case import every_case
from tests.support.clips import write_clip
from tests.support.gpus import syncs_by_step
from tests.support.models import save_wan_i2v
from tests.support.pretend_cuda import PRETEND
from tests.support.runs import metrics, train

LORA = ["lora.rank=4", "train.batch_size=2", "optimizer.lr=1e-3"]
AS_USERS_DO = ["train.precision=auto", "train.tf32=true"]


def masked(folder):
    for number in range(3):  # the fourth item has none
        write_clip(folder / f"masks/{number}.png", None, seed=number)
    return [f"data.mask_folder={folder / 'masks'}"]


ON_WAN = {
    "dora-masked": lambda folder: ["lora.kind=dora", "train.recompute=keep_attention", *masked(folder)],
    "lokr-swapped": lambda folder: ["lora.kind=lokr", "train.recompute=offload", "train.swap_blocks=2"],
    "sliced": lambda folder: ["train.recompute=offload_attention", "train.slice_tokens=8", "train.swap_blocks=2"],
    "preservation": lambda folder: ["data.trigger=blurry", "losses.preservation.class_word=red"],
    "full-first-frame": lambda folder: [
        f"model.name={save_wan_i2v(folder / 'i2v', 'clip')}",
        "lora.rank=0",
        "ema.decay=0.5",
    ],
}


def require_one_sync(steps):
    assert steps[1:]
    for places in steps[1:]:  # the first has the loading too
        assert len(places) == 1, f"a step must wait for the device once, and did at {places}"


def train_and_resume(settings, folder, *changes):
    runs = Contract([*LORA, *settings], folder, device="cuda")
    runs.run("run", *AS_USERS_DO, "train.steps=1")
    with syncs_by_step() as steps:
        run = runs.run("run", *AS_USERS_DO, "train.steps=3", *changes)
    require_one_sync(steps)
    assert metrics(run, "skipped") == [False] * 3
    return runs, run


def require_the_cpus_figures(runs, run):
    on_cpu = figures(runs.run("cpu", "train.steps=3", "train.device=cpu"))
    assert figures(run) != on_cpu, "the run was not in 16 bits"
    np.testing.assert_allclose(figures(run), on_cpu, rtol=0.1)


@pytest.mark.parametrize("case", every_case(), ids=lambda case: case.name)
def test_a_family(case, tmp_path):
    runs, run = train_and_resume(case.save(tmp_path), tmp_path)
    video = runs.video(run / "final", "train.precision=auto")
    assert video.std() > 0
    if not PRETEND or case.name == "wan":  # the pretend CUDA's kernels are the CPU's, so one comparison will do
        require_the_cpus_figures(runs, run)
        ours, on_cpu = (  # unguided, since guidance multiplies rounding errors
            runs.video(run / "final", change, guidance=1) for change in ("train.precision=auto", "train.device=cpu")
        )
        assert np.abs(ours - on_cpu).mean() < 4


@pytest.mark.parametrize("feature", ON_WAN)
def test_a_feature(feature, wan, tmp_path):
    settings = [f"model.name={wan}", *ON_WAN[feature](tmp_path)]
    runs, run = train_and_resume(settings, tmp_path, "validation.prompts=null")
    assert any(run.glob("samples/step-00000003-*"))
    if not PRETEND:
        require_the_cpus_figures(runs, run)


def after_each_block(change):
    def hook(module, inputs, output):
        return change(output) if isinstance(module, BlockRunner) and output.is_cuda else None

    return nn.modules.module.register_module_forward_hook(hook)


def test_a_tensor_left_on_the_host_is_caught(wan, clips, tmp_path):
    with after_each_block(lambda x: x + torch.zeros(x.shape[-1])), pytest.raises(RuntimeError, match="same device"):
        train(wan, clips, tmp_path)


def test_a_sync_in_the_network_is_caught(wan, clips, tmp_path):
    with after_each_block(lambda x: x if x.isfinite().all() else 0), syncs_by_step() as steps:
        train(wan, clips, tmp_path, "train.steps=2")
    with pytest.raises(AssertionError, match=r"test_runs\.py"):
        require_one_sync(steps)


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.tolist(), True),
        (lambda x: x[x > 0], True),
        (lambda x: x[[0, 1]], True),
        (lambda x: torch.tensor([1.0], device="cuda"), True),
        (lambda x: torch.ones(3).pin_memory().to("cuda", non_blocking=True), False),
        (lambda x: torch.where(x > 0, x * torch.tensor(2.0), 0.0)[x.long()], False),
    ],
)
def test_what_counts_as_a_sync(action, waits):
    x = torch.ones(3, device="cuda")
    with syncs_by_step() as steps:
        action(x)
        torch.optim.SGD([nn.Parameter(x)]).step()
    assert bool(steps[0]) == waits


def test_the_timed_attention_kernel_is_stored_and_kept(wan, clips, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "FEWEST_TIMED_TOKENS", 1)
    caplog.set_level("INFO")
    chosen = []
    for steps in (1, 2):
        run = train(wan, clips, tmp_path, "train.precision=auto", "train.memory_gib=1", f"train.steps={steps}")
        chosen.append(RunFolder(run).newest().index["run"]["settings"]["chosen"]["attention"])
    assert chosen[0] == chosen[1] in kernels.KERNELS
    assert caplog.text.count("Attention kernels:") == 1


def test_a_sampled_attention_gradient_trains_or_says_why_it_is_exact(wan, tmp_path, caplog):
    write_clip(tmp_path / "clips/0.mp4", "a cat", 9, (96, 96))
    keys = [*LORA, *AS_USERS_DO, "train.device=cuda", "train.steps=2", "data.resolution=96", "train.cuda_graphs=false"]
    exact = train(wan, tmp_path / "clips", tmp_path / "exact", *keys)
    keys += ["train.attention_gradient=sampled", "train.attention_share=0.5"]
    sampled = train(wan, tmp_path / "clips", tmp_path / "sampled", *keys)
    assert ("its Triton kernels do not run here" in caplog.text) == PRETEND
    assert caplog.text.count("falls back") == PRETEND
    assert metrics(sampled, "loss")[0] == pytest.approx(metrics(exact, "loss")[0], rel=0.01)
    assert metrics(sampled, "grad_norm") == pytest.approx(metrics(exact, "grad_norm"), rel=0.02 if PRETEND else 0.3)
