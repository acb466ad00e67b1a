"""`reeltrain doctor` as a command. The tests choose a few quick checks, since all of them take minutes."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from reeltrain.cli.doctor.checks import CHECKS
from reeltrain.cli.doctor.command import examine, without_paths
from reeltrain.cli.doctor.testbed import Testbed
from reeltrain.families.wan import network

# A program that breaks the machine in three ways, and then is the command.
FAULTY = """
import faulthandler
from pathlib import Path
from reeltrain.cli.app import main
from reeltrain.cli.doctor.checks import CHECKS
from reeltrain.model import offloading, products

def refuse(guest):
    raise OSError(f"cannot map {Path.home()}/secret/weights.bin")

right = products._input_gradient
products._input_gradient = lambda *arguments: (0.8 if arguments[-1] else 1) * right(*arguments)  # if quantised
offloading._SwappedBlock.fetch = refuse
CHECKS["precision/bf16"] = lambda testbed: faulthandler._sigsegv()

if __name__ == "__main__":
    main()
"""


def doctor(folder, program, *arguments):
    (folder / "program.py").write_text(program)
    (folder / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(folder / "tmp"), "RANK": "1", "WORLD_SIZE": "2"}
    command = [sys.executable, folder / "program.py", "doctor", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment, cwd=folder)


@pytest.mark.slow
def test_planted_faults_fail_their_own_checks_and_no_others(tmp_path):
    chosen = ["precision/bf16", "attention/cudnn", "recompute/all", "swap/blocks", "quantize/int8"]
    job = doctor(tmp_path, FAULTY, "--json", *(f"--only={name}" for name in chosen))
    checks = {check["name"]: (check["result"], check["detail"]) for check in json.loads(job.stdout)["checks"]}
    assert job.returncode == 1
    assert {name: result for name, (result, _) in checks.items()} == dict(
        zip(chosen, ["failed", "skipped", "passed", "failed", "failed"], strict=True)
    )
    assert "Segmentation fault" in checks["precision/bf16"][1]
    assert "CUDA GPU" in checks["attention/cudnn"][1]
    assert "OSError at model/offloading.py" in checks["swap/blocks"][1]
    assert "in gradients" in checks["quantize/int8"][1]
    assert f"{Path.home()}/" not in job.stdout
    assert not list(tmp_path.glob("tmp/reeltrain*"))


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    return Testbed(tmp_path_factory.mktemp("testbed"))


def test_a_sound_machine_passes(testbed):
    for name in ("training", "attention/math", "quantize/int8"):
        assert CHECKS[name](testbed)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda x: torch._dynamo.graph_break(), "runs eagerly, since torch.compile cannot compile it whole"),
        (lambda x: [1] * x.shape[1], "was recompiled during training"),  # it ties the graph to one length
        (lambda x: None, "No block was compiled"),  # the next demand, which this test's backend cannot meet
    ],
    ids=["graph break", "recompilation", "neither"],
)
@pytest.mark.slow
def test_the_compile_check_fails_on_a_graph_break_or_a_recompilation(fault, complaint, testbed, tmp_path, monkeypatch):
    gated, base = network._gated, testbed.base
    monkeypatch.setattr(network, "_gated", lambda x, *rest: (fault(x), gated(x, *rest))[1])
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    fresh = Testbed(tmp_path)
    fresh.base = base
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    with pytest.raises(AssertionError, match=complaint):
        CHECKS["compile"](fresh)


def test_the_table_names_the_versions_and_no_folder(command):
    code, table, _ = command("doctor", "--only", "precision/tf32", "--only", "wan-1.3b")
    assert code == 0
    assert f"torch {torch.__version__}" in " ".join(table.split())
    assert "| precision/tf32  | skipped | " in table
    assert table.endswith("0 passed, 0 failed, 4 skipped.\n")
    assert sys.prefix not in table


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="only a forked worker inherits the fault")
def test_a_check_that_hangs_fails(monkeypatch):
    monkeypatch.setitem(CHECKS, "training", lambda testbed: time.sleep(600))
    monkeypatch.setattr("reeltrain.cli.doctor.command.SECONDS_FOR_A_CHECK", 3)
    checks = examine(["training", "precision/tf32"]).checks
    assert [check.result for check in checks] == ["failed", "skipped"]
    assert "had not ended" in checks[0].detail


def test_an_unknown_check_is_refused(command):
    code, table, errors = command("doctor", "--only", "atention")
    assert (code, table) == (1, "")
    assert "Did you mean attention?" in errors


def test_a_broken_installation_is_a_result(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('/opt/someone/lib/libcudnn.so.9: cannot open it')")
    job = doctor(tmp_path, "from reeltrain.cli.app import main\nif __name__ == '__main__': main()", "--json")
    [check] = json.loads(job.stdout)["checks"]
    assert (job.returncode, check["name"], check["result"]) == (1, "start", "failed")
    assert check["detail"].endswith(": libcudnn.so.9: cannot open it")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no file '/data/anna/run/a.bin' here", "no file 'a.bin' here"),
        (r"C:\Users\anna\cl.exe: not found", "cl.exe: not found"),
        (f"{Path.home()}/client/x.so", "x.so"),
        ("at model/swapping.py:4, 1/2 of final/", "at model/swapping.py:4, 1/2 of final/"),
    ],
)
def test_paths_lose_their_folders(text, shown):
    assert without_paths(text) == shown
