"""CUDA graphs. The pretend CUDA replays a record of the operators, which also shows what comes from the host."""

import os

import numpy as np
import pytest
import torch

from reeltrain.model.replay import Capturer
from reeltrain.training import graphs
from reeltrain.training.contract import Contract, figures
from tests.cuda.on_device.test_runs import AS_USERS_DO, after_each_block
from tests.families.case import every_case
from tests.support.gpus import syncs_by_step
from tests.support.pretend_cuda import PRETEND

KEYS = ["lora.rank=4", "optimizer.lr=1e-4", "train.steps=2", "train.batch_size=16", "train.micro_batch_tokens=1"]
ON = "train.cuda_graphs=true"
# test_runs.py has shown that no family syncs, and the CPU that each replays.
CASES = [case for case in every_case() if not PRETEND or os.environ.get("EVERY_CHECK")]
only_real = pytest.mark.skipif(PRETEND, reason="it needs real graphs")


@pytest.fixture(autouse=True)
def _agreements_are_logged(caplog):
    caplog.set_level("INFO", graphs.logger.name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_family_replays(case, tmp_path, caplog):
    runs = Contract([*KEYS, *case.save(tmp_path)], tmp_path, device="cuda")
    run = runs.run("graphs", *AS_USERS_DO, ON)
    assert "agrees with the plain pass" in caplog.text
    assert "without CUDA graphs" not in caplog.text
    np.testing.assert_allclose(figures(run), figures(runs.run("plain", *AS_USERS_DO)), rtol=0.05)


def test_a_checked_graph_leaves_one_sync_in_a_step_and_outlasts_a_preview(wan, tmp_path, caplog):
    runs = Contract([*KEYS, f"model.name={wan}"], tmp_path, device="cuda")
    keys = ["train.steps=5", "train.batch_size=4", "validation.prompts=null", "validation.every=3", *AS_USERS_DO]
    with syncs_by_step() as steps:
        run = runs.run("graphs", *keys, ON)
    assert len(steps[-1]) == 1
    assert "without CUDA graphs" not in caplog.text
    np.testing.assert_allclose(figures(run), figures(runs.run("plain", *keys, "validation.prompts=[]")), rtol=0.05)


@only_real
@pytest.mark.parametrize(
    "fault",
    [lambda x: x if x.isfinite().all() else 0, lambda x: (torch.cuda.synchronize(), x)[1]],
    ids=["refused by torch", "refused by CUDA"],
)
def test_a_run_goes_on_after_a_failed_capture(fault, wan, tmp_path, caplog):
    runs = Contract([*KEYS, f"model.name={wan}"], tmp_path, device="cuda")
    with after_each_block(fault):
        run = runs.run("graphs", ON, "validation.prompts=null")
    assert caplog.text.count("Going on without CUDA graphs") == 1
    np.testing.assert_allclose(figures(run), figures(runs.run("plain")), rtol=1e-2)


def test_a_tensor_from_the_host_is_not_captured():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match=r"host and the device|synchroniz|CPU and CUDA"):
        Capturer(x.device, []).capture(lambda: x.add_(torch.arange(3.0).to("cuda")))
