"""`checkpoint.mirror`, against a real S3 server."""

import json
import os
import random
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from reeltrain.core.errors import ReeltrainError
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.store import open_store
from reeltrain.runs.uploading import Uploader, read_own
from reeltrain.training.stopping import Stopped, StopRequest
from tests.support.jobs import Job
from tests.support.mirror_drill import MirrorDrill
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, metrics, settings, train
from tests.support.stores import Bucket, proxying, s3_clients_use

KEYS = ["lora.rank=4", "optimizer.lr=1e-2", "checkpoint.every=1", "checkpoint.keep=2"]
SECRET = "wJalr/XUtnFEMI"


def steps_in(bucket, prefix="run"):
    return [int(key.split("/")[-2][5:]) for key in bucket.keys(f"{prefix}/checkpoints/") if key.endswith("index.json")]


def contents(bucket):
    return {key: bucket.read(key) for key in bucket.keys("run/")}


@pytest.fixture
def impatient(monkeypatch):
    """Failed requests are tried again at once, and by `retried` alone."""
    monkeypatch.setattr("tenacity.wait_random_exponential.__call__", lambda *_: 0)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


@pytest.fixture(scope="module")
def first(wan, clips, s3_endpoint, tmp_path_factory):
    """A finished run of four steps, with credentials in its mirror's URL. Tests must not change it."""
    bucket, run = Bucket(s3_endpoint), tmp_path_factory.mktemp("first") / "run"
    url = bucket.url.replace("://", f"://OWNKEY:{SECRET}@") + "/run"
    previews = ["validation.prompts=[a cat]", "validation.steps=1"]
    with proxying(s3_endpoint) as seen, s3_clients_use(seen.url):
        train(wan, clips, run, *KEYS, *previews, f"checkpoint.mirror={url}")
    return SimpleNamespace(run=run, bucket=bucket, files=contents(bucket), requests=seen.requests)


@pytest.fixture
def mirror(first, s3):
    """The URL of a copy of that run's mirror."""
    for key, content in first.files.items():
        s3.write(key, content)
    return f"{s3.url}/run"


def test_a_mirror_holds_the_run_pruned_alike_with_each_index_sent_last(first):
    own = {f"run/{file.relative_to(first.run).as_posix()}": file for file in first.run.rglob("*") if file.is_file()}
    assert {key.rpartition("/")[2] for key in own.keys() - first.files.keys()} <= {
        ".lock",
        "status.json",
        "status.lock",
    }
    differing = {key for key, content in first.files.items() if content != own[key].read_bytes()}
    assert differing <= {"run/reeltrain-mirror.json", "run/logs/rank-0.log"}
    assert steps_in(first.bucket) == [3, 4]

    sent = [request.path.partition("/run/")[2] for request in first.requests if request.method == "PUT"]
    index = sent.index("checkpoints/step-00000004/index.json")
    assert {"metrics.jsonl", "loras/step-3.safetensors", "samples/step-00000000-0.mp4"} <= set(sent[:index])
    assert not [name for name in sent[index + 1 :] if "step-00000004/" in name]
    once = [name for name in sent if name.endswith((".safetensors", ".mp4"))]
    assert len(once) == len(set(once))


def test_credentials_reach_the_store_and_no_file(first):
    assert all("Credential=OWNKEY/" in request.headers["Authorization"] for request in first.requests)
    stored = [*first.files.values(), *(file.read_bytes() for file in first.run.rglob("*") if file.is_file())]
    assert not [content for content in stored if b"XUtnFEMI" in content or b"OWNKEY" in content]
    assert RunFolder(first.run).read_recipe()["checkpoint"]["mirror"] == f"{first.bucket.url}/run"


def test_a_new_machine_goes_on_past_a_damaged_save_with_data_in_a_new_place(first, mirror, s3, wan, clips, tmp_path):
    s3.write(key := s3.keys("run/checkpoints/step-00000004/optimizer")[0], s3.read(key)[:-1] + b"!")
    data = shutil.copytree(clips, tmp_path / "clips", copy_function=shutil.copy)
    keys = [*KEYS, f"checkpoint.mirror={mirror}", f"cache.dir={tmp_path / 'cache'}"]
    run = train(wan, data, tmp_path / "elsewhere", *keys)
    assert_same_run(run, first.run)
    trained, before = metrics(run, "step_seconds"), metrics(first.run, "step_seconds")
    assert (trained[:3] == before[:3], trained[3] == before[3]) == (True, False)
    assert sorted(RunFolder(run).lora_files()) == [1, 2, 3, 4]
    assert (steps_in(s3), s3.read(key)) == ([3, 4], first.files[key])


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("run", ["train.seed=1"], "another run .run., which differs in train.seed: 0 -> 1"),
        ("faster", ["optimizer.lr=1"], "another run .run., which differs in optimizer.lr"),
        ("saved", [], "is the mirror of another run"),
        ("run", ["checkpoint.mirror={}/loras"], "holds step-1.safetensors, and is no mirror"),
        ("run", ["checkpoint.mirror=s3://no-such-bucket/run"], "The bucket of s3://no-such-bucket/run does not exist"),
        ("run", ["checkpoint.mirror=https://me:secret@127.0.0.1/run"], r"cannot be https://127.0.0.1/run\. Name"),
    ],
)
def test_what_is_not_its_own_is_refused(first, s3, proxy, wan, clips, name, keys, message, tmp_path):
    seen, url = proxy(s3), f"{first.bucket.url}/run"
    if name == "saved":
        shutil.copytree(first.run, tmp_path / name, ignore=shutil.ignore_patterns("reeltrain-mirror.json"))
    with pytest.raises(ReeltrainError, match=message):
        train(wan, clips, tmp_path / name, *KEYS, f"checkpoint.mirror={url}", *(key.format(url) for key in keys))
    assert {request.method for request in seen.requests} <= {"GET", "HEAD"}
    assert (tmp_path / name).exists() == (name == "saved")


def test_a_run_on_other_data_is_refused_too(first, mirror, s3, wan, clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "clips")
    (data / "0.txt").write_text("something else")
    with pytest.raises(ReeltrainError, match=r"(?s)0\.mp4.*was fetched from s3://.* the mirror of another run"):
        train(wan, data, tmp_path / "run", *KEYS, f"checkpoint.mirror={mirror}")
    assert contents(s3) == first.files


def test_a_store_that_is_down_keeps_a_new_machine_from_starting_over(s3, proxy, impatient, wan, clips, tmp_path):
    proxy(s3, refuse=1, status=403)
    with pytest.raises(ReeltrainError, match=r"failed 6 times: .*does not start from nothing"):
        train(wan, clips, tmp_path / "run", f"checkpoint.mirror={s3.url}/run")


def test_a_store_that_is_down_does_not_end_a_run_which_catches_up_later(
    first, mirror, s3, proxy, impatient, tmp_path, command
):
    run, faults = shutil.copytree(first.run, tmp_path / "run"), proxy(s3, refuse=1, status=403)
    words = ["train", run, "train.steps=5", "validation.prompts=[]", f"checkpoint.mirror={mirror}"]
    code, _, errors = command(*words)
    assert (code, RunFolder(run).steps(), steps_in(s3)) == (0, [4, 5], [3, 4]), errors
    assert "is not up to date" in errors
    assert "failed 6 times" in errors
    faults.refuse = 0
    assert command(*words)[0] == 0
    assert steps_in(s3) == [4, 5]
    assert json.loads(s3.read("run/metrics.jsonl").splitlines()[-1])["step"] == 5


def uploader(run, url, keep=2):
    store = open_store(url)
    return Uploader(store, run, keep, read_own(store))


def save(run, step):
    """Makes it look as if the run had saved another step, and pruned all others."""
    folder = RunFolder(run)
    shutil.copytree(folder.checkpoint_path(folder.steps()[-1]), folder.checkpoint_path(step))
    folder.prune(1)


def test_a_slow_store_gets_the_save_that_was_pruned_meanwhile_and_then_only_the_newest(first, s3, proxy, tmp_path):
    run, reached, released = shutil.copytree(first.run, tmp_path / "run"), threading.Event(), threading.Event()
    proxy(s3, only=lambda method, path: "optimizer-" in path and (reached.set(), released.wait(60)))
    sending = uploader(run, f"{s3.url}/run", keep=None)
    sending.update()
    assert reached.wait(60)
    for step in (5, 6, 7):
        save(run, step)
        sending.update()
    assert (sending.note, steps_in(s3)) == (", mirror 7 steps behind", [])
    released.set()
    sending.finish(60)
    assert (sending.note, steps_in(s3)) == ("", [4, 7])
    assert all(s3.read(key) == content for key, content in first.files.items() if "step-00000004/" in key)


def test_the_best_save_is_kept_and_is_what_best_reads(first, s3, tmp_path, command):
    run = shutil.copytree(first.run, tmp_path / "run")
    (run / "held_out.jsonl").write_text('{"step": 3, "loss": 0.1}\n{"step": 4, "loss": 0.2}\n')
    for step in (5, 6):
        save(run, step)
        (sending := uploader(run, f"{s3.url}/run", keep=1)).update()
        sending.finish(60)
    assert steps_in(s3) == [3, 6]
    for name, source in {"far": f"{s3.url}/run/best", "near": first.run / "checkpoints/step-00000003"}.items():
        assert command("export", source, "--out", tmp_path / f"{name}.safetensors")[0] == 0
    torch.testing.assert_close(
        *(load_file(tmp_path / f"{name}.safetensors") for name in ("far", "near")), rtol=0, atol=0
    )


def test_lost_files_stay_in_the_mirror_and_an_old_machine_stops_writing(first, mirror, s3, tmp_path, caplog):
    old, new = (shutil.copytree(first.run, tmp_path / machine / "run") for machine in ("old", "new"))
    shutil.rmtree(new / "loras")
    replaced = uploader(old, mirror)
    (sending := uploader(new, mirror)).update()
    sending.finish(60)
    assert set(s3.keys()) == first.files.keys()
    save(old, 9)
    replaced.update()
    replaced.finish(60)
    assert steps_in(s3) == [3, 4]
    assert "Another process has taken over the mirror" in caplog.text


def test_commands_read_a_mirror_and_fetch_only_what_they_need(first, s3, proxy, tmp_path, command, monkeypatch):
    seen, url = proxy(s3), f"{first.bucket.url}/run"
    monkeypatch.setenv("REELTRAIN_CACHE", str(tmp_path / "cache"))

    def fetched(*words):
        seen.requests.clear()
        code, _, errors = command(*words)
        assert code == 0, errors
        names = {request.path.partition("/run/")[2] for request in seen.requests if request.method == "GET"}
        return sorted(name for name in names if name.endswith((".safetensors", ".mp4")))

    assert fetched("compare", url, first.run, "--out", tmp_path / "page.html") == [
        f"samples/step-0000000{step}-0.mp4" for step in (0, 4)
    ]
    asking = ["--prompt", "a cat", "--steps", 1, "--out"]
    assert fetched("sample", url, *asking, tmp_path / "far.mp4") == [
        "checkpoints/step-00000004/weights-00000-000.safetensors"
    ]
    assert command("sample", first.run, *asking, tmp_path / "near.mp4")[0] == 0
    assert (tmp_path / "far.mp4").read_bytes() == (tmp_path / "near.mp4").read_bytes()
    exporting = ["--step", 1, "--format", "comfyui", "--out", tmp_path / "1.safetensors"]
    assert fetched("export", url, *exporting) == ["loras/step-1.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "1.safetensors"), load_file(first.run / "loras/step-1.safetensors"))
    assert fetched("export", f"{url}/final", "--out", tmp_path / "final.safetensors") == [
        "final/pytorch_lora_weights.safetensors"
    ]
    code, _, errors = command("sample", url.replace("://", f"://OWNKEY:{SECRET}@") + "-2", "--prompt", "a cat")
    assert (code, f"There is no run at {url}-2." in errors, "XUtnFEMI" in errors) == (1, True, False)


def test_a_newer_format_is_refused(mirror, s3):
    s3.write("run/reeltrain-mirror.json", b'{"version": 2}')
    with pytest.raises(ReeltrainError, match="has format version 2"):
        read_own(open_store(mirror))


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals")
def test_a_store_that_hangs_holds_up_neither_the_steps_nor_the_stop(s3, proxy, wan, clips, tmp_path):
    released = threading.Event()
    proxy(s3, only=lambda method, path: method == "PUT" and released.wait(600))
    keys = ["train.steps=100000", f"checkpoint.mirror={s3.url}/run", "checkpoint.mirror_wait_minutes=0.01"]
    try:
        with Job(1, settings(wan, clips, tmp_path, *KEYS, *keys)) as job:
            job.wait_for_step(tmp_path, 3)
            os.kill(job.ranks[0].pid, signal.SIGTERM)
            assert job.exit_codes(120) == [143]
            assert "it has no save. The time of checkpoint.mirror_wait_minutes is up." in job.output()
    finally:
        released.set()


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="forks")
def test_a_short_drill_of_lost_machines(wan, clips, s3_endpoint, tmp_path):
    drill = MirrorDrill(wan, clips, tmp_path, s3_endpoint)
    assert all(drill.trial(tmp_path / str(trial), random.Random(f"0 {trial}")) for trial in range(2))


@pytest.mark.slow
def test_a_pair_goes_on_in_mid_turn_from_a_folder(clips, tmp_path, command, monkeypatch):
    base, mirror = save_wan(tmp_path / "base", two_experts=True), tmp_path / "drive/cat"
    keys = [*KEYS, "model.expert=both", "train.steps=2"]
    unbroken = train(base, clips, tmp_path / "unbroken", *keys)
    with monkeypatch.context() as patch, pytest.raises(Stopped):  # noqa: PT012
        patch.setattr(
            StopRequest, "cause", property(lambda _: "SIGTERM" if any(tmp_path.glob("old/*/loras/*")) else None)
        )
        train(base, clips, tmp_path / "old", *keys, "checkpoint.background=false", f"checkpoint.mirror={mirror}")
    assert [run.steps() for run in RunFolder(mirror).networks.values()] == [[1], []]
    with pytest.raises(ReeltrainError, match="another run"):
        train(base, clips, tmp_path / "single", *KEYS, f"checkpoint.mirror={mirror}")
    with pytest.raises(ReeltrainError, match="must not lie in each other"):
        train(base, clips, mirror, *keys, f"checkpoint.mirror={mirror}")

    new = train(base, clips, tmp_path / "new", *keys, f"checkpoint.mirror=file://{mirror}")
    assert metrics(new / "high")[0] == metrics(tmp_path / "old/high")[0]
    for expert in ("high", "low"):
        assert_same_run(new / expert, unbroken / expert)
        assert_same_run(mirror / expert, unbroken / expert)
    code, files, errors = command("export", f"file://{mirror}", "--out", tmp_path / "cat.safetensors")
    assert (code, len(files.split())) == (0, 2), errors
