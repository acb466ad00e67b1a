"""Real processes that are killed, signalled, or short of disk."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from reeltrain import ReeltrainError
from reeltrain.runs.folder import RunFolder
from reeltrain.training.stopping import Stopped, StopRequest
from tests.support.drill import FAULTS, Drill
from tests.support.jobs import Job, finish
from tests.support.runs import (
    COMMAND,
    assert_same_run,
    cli,
    logged_steps,
    metrics,
    settings,
    start,
    train,
    wait_for_step,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and limits")]

OPTIONS = ["train.batch_size=2", "train.steps=60", "ema.decay=0.9", "lora.rank=4", "optimizer.lr=1e-2"]


@pytest.fixture(scope="module")
def unbroken(wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("unbroken"), *OPTIONS)


def test_a_run_killed_twice_ends_as_the_unbroken_one(wan, clips, unbroken, tmp_path):
    arguments = settings(wan, clips, tmp_path, *OPTIONS, "checkpoint.every=3", "checkpoint.keep=1")
    for step in (12, 29):  # the first is a step at which a save begins
        with Job(1, arguments) as job:
            job.wait_for_step(tmp_path, step)
        assert not (tmp_path / "final").exists()
    finish(1, arguments)
    assert_same_run(tmp_path, unbroken)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000060"]


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_step_and_a_second_writer_is_refused(wan, clips, unbroken, tmp_path, number, exit_code):
    with start("train", *settings(wan, clips, tmp_path, *OPTIONS, "train.steps=100000")) as process:
        wait_for_step(process, tmp_path, 3)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(ReeltrainError, match="Another process is training"):
            train(wan, clips, tmp_path, *OPTIONS)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        message = process.communicate()[1]
    assert process.returncode == exit_code
    assert "Traceback" not in message
    assert RunFolder(tmp_path).steps() == [logged_steps(tmp_path)]
    assert_same_run(train(wan, clips, tmp_path, *OPTIONS), unbroken)


def test_a_time_limit_saves_and_stops(wan, clips, tmp_path):
    with pytest.raises(Stopped) as stopped:
        train(wan, clips, tmp_path, "train.steps=1000000", "train.max_minutes=0.03")
    assert stopped.value.exit_code == 0
    assert (RunFolder(tmp_path).steps() or [0])[-1] == logged_steps(tmp_path)


def test_a_failed_save_is_loud_and_loses_nothing(wan, clips, tmp_path):
    import resource

    options = ["lora.rank=0", "checkpoint.every=1", "checkpoint.keep=1"]
    train(wan, clips, tmp_path, *options, "train.steps=2")
    result = cli(
        "train",
        *settings(wan, clips, tmp_path, *options, "train.steps=6"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000)),
    )
    assert result.returncode == 1
    assert "Saving step 3" in result.stderr
    assert logged_steps(tmp_path) == 6, "it goes on while it cannot save"
    assert "The checkpoint of step 2 is intact" in result.stderr
    assert "Traceback" not in result.stderr
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]
    assert metrics(train(wan, clips, tmp_path, *options), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_disturbed_run_ends_as_the_unbroken_one(drill, fault, tmp_path):
    chance = random.Random(0)
    assert any(drill.disturb_and_resume(tmp_path / str(attempt), fault, chance) for attempt in range(8))


@pytest.fixture(scope="module")
def drill(wan, clips, tmp_path_factory):
    return Drill(wan, clips, tmp_path_factory.mktemp("drill"), 1)


def test_a_closed_terminal_saves_the_step(clips, tmp_path):
    import pty

    terminal, inside = pty.openpty()
    # As a shell does, so that the system itself sends SIGHUP, and refuses all further output.
    own = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.argv[1:])"
    arguments = [*COMMAND, "train", *settings("tiny", clips, tmp_path, "train.steps=100000", "train.batch_size=1")]
    with subprocess.Popen([sys.executable, "-c", own, *arguments], stdin=inside) as process:
        os.close(inside)
        while logged_steps(tmp_path) < 3:
            os.read(terminal, 1 << 16)
        os.close(terminal)
    assert process.returncode == 129
    assert RunFolder(tmp_path).steps()[-1] == logged_steps(tmp_path)


def test_sigusr1_while_the_cache_fills_is_a_planned_stop(wan, clips, tmp_path):
    arguments = settings(wan, clips, tmp_path / "run", f"cache.dir={tmp_path / 'cache'}", "data.resolution=256")
    with Job(1, arguments) as job:
        while not any(tmp_path.glob("cache/*/entries/*")):
            assert job.running, job.output()
            time.sleep(0.002)
        os.kill(job.ranks[0].pid, signal.SIGUSR1)
        assert job.exit_codes() == [0]
        assert "Stopped by SIGUSR1" in job.output()
    assert not (tmp_path / "run/final").exists()


def test_nohup_is_respected():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with (stop := StopRequest(None)).listening():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert stop.cause is None
