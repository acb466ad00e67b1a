"""`python -m benchmarks.gpu`: its rehearsal on a CPU, and what it counts for a GPU."""

import sys
import time

import pytest
import torch

import reeltrain
from benchmarks import gpu
from benchmarks.profiles import BACKWARD, COPIES, FORWARD, PRODUCTS, REST, group_of
from benchmarks.work import Process, WorkerError
from reeltrain.model.products import project
from reeltrain.model.quantised import EightBitLinear
from tests.model.test_products import adapted

ROWS = 4104  # no multiple of 32


def cells(text):
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:2] == "| ")
    return {title: rest for title, *rest in rows}


@pytest.mark.slow
def test_it_rehearses_and_a_failed_row_loses_no_other(monkeypatch, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "unused")
    monkeypatch.setitem(gpu.ROWS, "exact", gpu.ROWS["exact"]._replace(keys="train.wrong=1"))
    gpu.main(["--row=peer", "--row=exact", "--row=both", "train.compile=false"])
    table = cells(capsys.readouterr().out)
    peer, failed, ours = (table[gpu.ROWS[name].title] for name in ("peer", "exact", "both"))
    assert "train.wrong is not a recipe key" in failed[0]
    assert len(ours) == len(peer) == len(table["Trainer"])
    assert float(ours[1]) == pytest.approx(float(peer[0]) / float(ours[0]), rel=0.1, abs=0.01)
    assert int(ours[3].replace(",", "")) > 100  # launches


def test_every_row_has_valid_keys():
    for row in gpu.ROWS.values():
        assert reeltrain.Recipe.load(None, f"{row.keys or ''} {row.counted}".split())


def test_a_process_that_does_not_answer_is_given_up():
    with Process([sys.executable, "-c", "input()"]) as process, pytest.raises(WorkerError, match="Out of time"):
        process.read(time.monotonic())


@pytest.mark.parametrize(
    ("kernel", "group"),
    [
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16_knob_26_64x64x128_1x4x1", BACKWARD),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, cutlass::bfloat16_t>>", FORWARD),
        ("triton_red_fused__scaled_dot_product_cudnn_attention_backward_mul_3", REST),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", PRODUCTS),
        ("Memcpy DtoD (Device -> Device)", COPIES),
    ],
)
def test_kernels_are_grouped_by_name(kernel, group):
    assert group_of(kernel) == group


def counted(model, run):
    """Returns the kernels of the forward pass, and the tally of both."""
    from benchmarks.counted import fake_weights
    from benchmarks.counting import counting

    with counting() as mode:
        with mode:
            fake_weights(model)
            x = torch.empty(ROWS, 32, dtype=torch.bfloat16, requires_grad=True)
        mode.tally.kernels.clear()
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.compile(lambda x: sum(y.sin().sum() for y in run(x)), fullgraph=True)(x)
        forward = list(mode.tally.kernels)
        loss.backward()
    return forward, mode.tally


@pytest.mark.slow
def test_the_count_sees_the_copy_that_addmm_makes_and_a_lora_makes_none():
    layer = torch.nn.Linear(32, 32, dtype=torch.bfloat16).requires_grad_(False)
    _, plain = counted(layer, lambda x: [torch.addmm(x, x, layer.weight) @ layer.weight])
    assert plain.moved(COPIES) >= 2 * ROWS * 32 * 2
    model = adapted()
    forward, ours = counted(model, lambda x: project(x, *model))
    assert ours.launches(COPIES) == 0
    assert sum(group == PRODUCTS for group, *_ in forward) == 1 + 3 + 3  # down, up and frozen
    frozen, low_rank = 2 * ROWS * 32 * 80, 2 * ROWS * 2 * (3 * 32 + 80)
    assert ours.flops[PRODUCTS]["bf16"] == pytest.approx(2 * frozen + 3 * low_rank - 2 * ROWS * 6 * 32, rel=0.001)


@pytest.mark.slow
def test_fp8_quantises_a_shared_input_once_and_saves_no_second_copy_of_a_weight():
    model = adapted(EightBitLinear, "fp8")
    forward, tally = counted(model, lambda x: project(x, *model))
    assert sum("amax" in name for _, name, _ in forward) == 1
    assert not [name for _, name, _ in forward if "clone" in name]  # the transposed weight
    assert not [name for _, name, _ in tally.kernels if "pad" in name]
    assert tally.flops[PRODUCTS]["fp8"] == 2 * 2 * ROWS * 32 * 80
