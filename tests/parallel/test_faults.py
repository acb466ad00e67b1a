"""Ranks that fail, hang, are signalled or are killed."""

import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.parallel.launch import agree_on_attempt
from reeltrain.parallel.world import World
from reeltrain.runs.folder import RunFolder
from tests.support.drill import MOMENTS, Drill
from tests.support.jobs import Job, finish, plain_place
from tests.support.ranks import assert_agree, free_port, torchrun
from tests.support.runs import logged_steps, metrics, settings, train, wait_for_step

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals")]

KEYS = ["train.batch_size=3", "lora.rank=4", "optimizer.lr=1e-3", "train.steps=30"]
ENDLESS = [*KEYS, "train.steps=100000"]


@pytest.fixture(scope="module")
def unbroken(wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("unbroken"), *KEYS)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_short_fault_drill(wan, clips, ranks, tmp_path):
    drill, chance = Drill(wan, clips, tmp_path, ranks), random.Random(ranks)
    assert any([drill.kill_and_resume(tmp_path / moment, moment, chance) for moment in MOMENTS[ranks - 1 :]])  # noqa: C419


def test_a_signal_to_one_rank_makes_all_save_the_same_step(wan, clips, unbroken, tmp_path):
    with Job(2, settings(wan, clips, tmp_path, *ENDLESS, "parallel.shard=2")) as job:
        job.wait_for_step(tmp_path, 2)
        os.kill(job.ranks[1].pid, signal.SIGUSR1)
        assert job.exit_codes() == [0, 0]
    assert RunFolder(tmp_path).steps() == [logged_steps(tmp_path)]
    assert_agree(train(wan, clips, tmp_path, *KEYS), unbroken)


def test_one_ranks_error_ends_the_job_and_is_named(wan, clips, tmp_path):
    (tmp_path / "file").touch()

    def place(rank, ranks):
        return plain_place(rank, ranks) | ({"REELTRAIN_CACHE": tmp_path / "file/cache"} if rank else {})

    with Job(2, settings(wan, clips, tmp_path / "run"), place) as job:
        assert job.exit_codes(60) == [1, 1]
        assert re.search(r"\[rank 1\] Error: .*file/cache", job.output(1))
        assert "Another rank has failed" in job.output(0)
        assert "Traceback" not in job.output(0) + job.output(1)


def test_a_hang_is_reported_with_the_stack(wan, clips, tmp_path):
    with Job(2, settings(wan, clips, tmp_path, *ENDLESS, "parallel.timeout_minutes=0.1")) as job:
        job.wait_for_step(tmp_path, 2)
        os.kill(job.ranks[1].pid, signal.SIGSTOP)
        job.ranks[0].join(60)
        assert job.ranks[0].exitcode == 1
        assert "the job has hung" in job.output(0)
    assert "reeltrain/training/trainer.py" in (tmp_path / "logs/rank-0.log").read_text()


def test_an_update_that_is_not_finite_is_skipped_on_all_ranks(wan, clips, tmp_path):
    keys = settings(wan, clips, tmp_path, *KEYS, "train.steps=4", "optimizer.lr=1e30", "parallel.shard=2")
    with Job(2, keys) as job:
        assert job.exit_codes() == [1, 1]
    assert metrics(tmp_path, "skipped") == [False, True, True, True]
    for rank in (0, 1):
        assert re.search(r"Step 2 is skipped.*\.mp4", (tmp_path / f"logs/rank-{rank}.log").read_text())


def test_slurm_variables_are_enough(wan, clips, unbroken, tmp_path):
    def place(rank, ranks):
        return {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_STEP_NUM_TASKS": ranks, "SLURM_JOB_ID": 7}

    finish(2, settings(wan, clips, tmp_path, *KEYS), place=place)
    assert (tmp_path / "logs/rank-1.log").exists()
    assert_agree(tmp_path, unbroken)


def test_ranks_agree_on_a_new_name_for_each_attempt():
    store, places = torch.distributed.HashStore(), [World(rank=rank, size=3) for rank in range(3)]
    store.set("reeltrain/asking/1", "of an attempt that died")
    with ThreadPoolExecutor(3) as ranks:
        attempts = [set(ranks.map(partial(agree_on_attempt, store), places)) for _ in range(3)]
    assert [len(names) for names in attempts] == [1, 1, 1]
    assert len(set.union(*attempts)) == 3


def test_two_nodes_recover_by_themselves_when_a_worker_is_killed(wan, clips, unbroken, tmp_path):
    launcher = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    launcher += ["--local-addr=127.0.0.1", "--rdzv-conf=last_call_timeout=1", "--shutdown-timeout=1"]
    keys = settings(wan, clips, tmp_path, *KEYS, "checkpoint.every=2", "parallel.shard=2")
    nodes = [torchrun(1, "-m", "reeltrain", "train", *keys, launcher=launcher) for _ in range(2)]
    try:
        wait_for_step(nodes[0], tmp_path, 5)
        # A stopped worker stands for one that waits in NCCL: its node restarts without having seen a failure.
        waiting, dying = (psutil.Process(node.pid).children()[0] for node in nodes)
        waiting.suspend()
        dying.kill()
        outputs = [node.communicate(timeout=240)[1] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "Resuming from step" in "".join(outputs)
    assert_agree(tmp_path, unbroken)


@pytest.mark.parametrize("name", ["adamw_8bit", "prodigy", "came", "muon"])
def test_an_optimizer_that_needs_whole_weights_is_refused(wan, clips, name, tmp_path):
    with pytest.raises(ReeltrainError, match=r"optimizer\.name=adamw,"):
        train(wan, clips, tmp_path, "parallel.shard=2", f"optimizer.name={name}")
