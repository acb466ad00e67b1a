"""Runs that a shell has started, their status, and the queue."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from reeltrain.core import status
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import file_digest
from reeltrain.core.progress import progress
from reeltrain.model.weights.hub import HubFile
from reeltrain.runs.folder import RunFolder
from reeltrain.training.stopping import StopRequest
from tests.support import hub
from tests.support.runs import logged_steps, train
from tests.ui.serving import serving, until

SMALL = ["train.batch_size=1", "data.resolution=16", "model.config.num_layers=1"]


@pytest.fixture(scope="module")
def server(clips, tmp_path_factory):
    with serving(root := tmp_path_factory.mktemp("page")) as server:
        train("tiny", shutil.copytree(clips, root / "clips"), root / "done", *SMALL)
        yield server


def state(server, name):
    return re.search(r'class="state \w+">(\w+)', server.get("/run", path=name).text)[1]


def test_a_run_from_a_shell_is_seen_and_stopped_with_a_save(server):
    run = server.root / "deep/er/shell"

    def stop():
        try:
            until(lambda: logged_steps(run) and "of 1,000,000 \u00b7 loss" in server.get("/runs").text)
            return state(server, "deep/er/shell"), server.post("/run/delete", path="deep/er/shell", confirmed="yes")
        finally:
            server.post("/run/stop", path="deep/er/shell")

    with ThreadPoolExecutor() as pool:
        seen = pool.submit(stop)
        with pytest.raises(ReeltrainError, match="Stopped by a STOP file at step") as stopped:
            train("tiny", server.root / "clips", run, *SMALL, "train.steps=1000000")
    assert seen.result() == ("Running", {"error": "It is running. Stop it first."})
    assert (stopped.value.exit_code, state(server, "deep/er/shell")) == (143, "Stopped")
    assert RunFolder(run).steps()[-1] == logged_steps(run)


def test_a_stop_file_that_was_left_does_not_stop_the_next_start_and_a_failure_is_shown(server):
    run = shutil.copytree(server.root / "done", server.root / "again")
    (run / "STOP").touch()
    with RunFolder(run).locked():
        assert (state(server, "again"), (run / "STOP").exists()) == ("Running", False)
    with pytest.raises(ReeltrainError, match=r"train\.seed"):
        train("tiny", server.root / "clips", run, *SMALL, "train.seed=5")
    assert state(server, "again") == "Finished"
    assert "train.seed" in server.get("/runs").text


def test_a_stop_file_ends_at_once_what_has_nothing_to_save(tmp_path):
    def fill_a_cache():
        with StopRequest(None).listening(), RunFolder(tmp_path).locked(), progress("Caching", 5, 2):
            until(lambda: [(each.title, each.done) for each in status.read_status(tmp_path).phases] == [("Caching", 2)])
            (tmp_path / "STOP").touch()
            until(lambda: False)

    with pytest.raises(ReeltrainError, match="Stopped by a STOP file before the next step"):
        fill_a_cache()
    assert (status.read_status(tmp_path).outcome, (tmp_path / "STOP").exists()) == ("stopped", False)


def test_curves_follow_a_log_that_a_resume_has_cut_back(server):
    run = RunFolder(shutil.copytree(server.root / "done", server.root / "cut"))
    for losses in ([1, 2, 3], [1, 2, 3, 4], [1, 7, 8, 9, 6]):
        run.metrics.write_text("".join(json.dumps({"step": n + 1, "loss": x}) + "\n" for n, x in enumerate(losses)))
        chart = re.search(r'application/json">(.*?)</script>', server.get("/run", path="cut").text)[1]
        assert json.loads(chart)["lines"][0]["values"] == losses


def test_jobs_take_turns_behind_a_run_from_a_shell(server):
    def start(name):
        (file := server.root / f"{name}.yaml").write_text(f"model.name: tiny\ndata.path: clips\nout: {name}\n")
        return server.post("/recipe/start", path=file.name, digest=file_digest(file))

    def waits(name, other):
        return until(lambda: f"after train {other}" in server.get("/run", path=name).text)

    with RunFolder(server.root / "busy").locked():
        assert state(server, "done") == "Finished"
        assert "Give a later one" in server.post("/run/resume", path="done", steps="4")["error"]
        server.post("/run/resume", path="done", steps="9", settings="optimizer.lr=1e-5")
        start("second")
        start("third")
        third, second, longer = server.jobs
        assert longer.words == ["train", "done", "optimizer.lr=1e-5", "train.steps=9"]
        waits("done", "busy")
        waits("third", "done")
        assert state(server, "third") == "Queued"
        assert "queued already" in start("third")["error"]
        assert "is queued" in server.post("/recipe/key", path="third.yaml", key="train.steps", value="1")["error"]
        assert "is queued" in server.post("/recipe/delete", path="third.yaml", confirmed="yes")["error"]
        server.post("/job/stop", id=longer.id)
        waits("third", "second")
        server.post("/job/kill", id=second.id, confirmed="yes")
        waits("third", "busy")
        (server.root / "third.yaml").write_text("out: ../elsewhere\n")
    until(lambda: state(server, "third") == "Failed")
    assert "third.yaml has changed since" in server.get("/runs").text
    assert (state(server, "done"), logged_steps(server.root / "done")) == ("Finished", 4)
    assert [job.state for job in server.jobs] == ["Failed", "Stopped", "Stopped"]
    assert "has ended" in server.post("/job/start", id=third.id)["error"]


def test_a_run_from_another_folder_resumes_with_the_clips_that_came_along(server):
    run = RunFolder(shutil.copytree(server.root / "done", server.root / "moved"))
    run.recipe.write_text(run.recipe.read_text().replace(str(server.root), "/rented/machine"))
    with RunFolder(server.root / "busy").locked():
        refusal = server.post("/run/resume", path="moved", settings="checkpoint.mirror=s3://KEY:hidden@bucket/run")
        assert "the page would store these credentials" in refusal["error"]
        assert "checkpoint.mirror" in server.post("/run/resume", path="moved", settings="checkpoint.mirror=..")["error"]
        assert "error" not in server.post("/run/resume", path="moved", steps="5")
        assert server.jobs[0].about["data"] == str(server.root / "clips")
        server.post("/job/kill", id=server.jobs[0].id, confirmed="yes")


def test_runs_are_compared_by_the_command(server):
    shutil.copytree(server.root / "done", server.root / "-odd=name")
    server.post("/compare", run=["done", "-odd=name"])
    until(lambda: not server.jobs[0].status.is_live)
    assert server.jobs[0].error == ""
    link = re.search(r'href="(/file[^"]+html)"', server.get("/results", path="done").text)[1]
    assert "-odd=name" in server.client.get(link).text


def test_a_download_counts_its_bytes(tmp_path, monkeypatch):
    from huggingface_hub import constants

    class Seen(list):
        def remove(self, phase):
            """So that it can be looked at afterwards."""

    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights.bin").write_bytes(bytes(3000))
    monkeypatch.setattr(status, "_phases", seen := Seen())
    with hub.serving("own/model", tmp_path / "model") as address:
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        HubFile("own/model", hub.COMMIT, "weights.bin").download()
    assert [(each.title, each.done, each.total) for each in seen] == [("Downloading own/model/weights.bin", 3000, 3000)]
