"""Jobs on two machines that share no disk."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from reeltrain.runs.folder import RunFolder
from tests.support.jobs import finish
from tests.support.ranks import ROOT, assert_agree
from tests.support.runs import logged_steps, metrics, settings, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses namespaces and forks")]

STEPS = 16
KEYS = ["train.batch_size=3", "lora.rank=4", "optimizer.lr=1e-3", f"train.steps={STEPS}", "checkpoint.every=2"]
ADDRESSES = ("10.213.0.1", "10.213.0.2")


@pytest.fixture(scope="module")
def unbroken(wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("unbroken"), *KEYS)


def test_the_main_rank_collects_the_saves_and_may_change_machines(wan, clips, unbroken, tmp_path):
    def run_on(machines, *keys):
        def place(rank, ranks):
            (disk := tmp_path / machines[rank]).mkdir(exist_ok=True)
            own = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": 1}
            return own | {"HOME": disk, "REELTRAIN_CACHE": disk / "cache"}

        mirror = f"checkpoint.mirror={tmp_path / 'mirror'}"
        finish(2, settings(wan, clips, "~/run", *KEYS, "parallel.shard=2", mirror, *keys), place=place)

    run_on("ab", "train.steps=2", "validation.prompts=['a cat', 'a dog']", "validation.steps=1")
    assert len(list(tmp_path.glob("a/run/samples/step-00000002-*.mp4"))) == 2
    assert not any(tmp_path.glob("b/run/checkpoints/*"))
    shutil.rmtree(tmp_path / "mirror")
    run_on("ba", "train.steps=4")
    assert metrics(tmp_path / "b/run")[:2] == metrics(tmp_path / "a/run")
    run_on("cd")
    assert metrics(tmp_path / "c/run")[:4] == metrics(tmp_path / "b/run")
    assert_agree(tmp_path / "c/run", unbroken)


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@pytest.fixture
def machines():
    """Two new network namespaces, joined to each other by a cable and to nothing else."""
    names = [f"reeltrain-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as made:
        try:
            for name in names:
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"Network namespaces cannot be made here: {getattr(error, 'stderr', error)}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "cable")
            for link in ("lo", "cable"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def test_a_job_restarts_when_a_machine_is_cut_off(machines, wan, clips, unbroken, tmp_path):
    runs, outputs = ([tmp_path / f"{number}{ending}" for number in range(2)] for ending in ("/run", ".log"))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=5"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400"]
    nodes = []

    def wait_until(condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline, [output.read_text() for output in outputs]
            assert not any(node.poll() for node in nodes), [output.read_text() for output in outputs]
            time.sleep(0.01)

    try:
        for name, address, run, output in zip(machines, ADDRESSES, runs, outputs, strict=True):
            own = [f"--local-addr={address}", f"--rdzv-conf=is_host={int(not nodes)},read_timeout=300"]
            keys = ["parallel.shard=2", "parallel.timeout_minutes=0.1", f"cache.dir={run.parent / 'cache'}"]
            job = ["-m", "reeltrain", "train", *settings(wan, clips, run, *KEYS, *keys)]
            with output.open("w") as file:
                environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
                command = ["ip", "netns", "exec", name, *launcher, *own, *job]
                nodes.append(subprocess.Popen(command, env=environment, cwd=ROOT, stderr=file))
        wait_until(lambda: any(RunFolder(run).steps() for run in runs))
        ip("-n", machines[1], "link", "set", "cable", "down")
        workers = [worker for node in nodes for worker in psutil.Process(node.pid).children()]
        assert (len(workers), max(map(logged_steps, runs)) < STEPS) == (2, True)
        wait_until(lambda: all(map(has_ended, workers)))
        ip("-n", machines[1], "link", "set", "cable", "up")
        wait_until(lambda: all(node.poll() == 0 for node in nodes))
    finally:
        for node in nodes:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(node.pid).children(recursive=True) if node.poll() is None else ():
                    process.kill()
            node.kill()
            node.wait()
    assert "Resuming from step" in "".join(output.read_text() for output in outputs)
    [finished] = [run for run in runs if (run / "final").exists()]
    assert_agree(finished, unbroken)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
