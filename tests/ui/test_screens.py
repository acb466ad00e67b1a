"""What the screens say of the files, and what is refused or asked before a deletion."""

import json
import os
import re
import shutil

import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import file_digest
from reeltrain.prepare.manifest import Row
from reeltrain.recipe import overwriting
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.ui.serving import Client, dataset_of, serving, stored_run, until


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path)


def write_work(root):
    """Returns a recipe that reads something of each kind, partly through a link."""
    for name in ("footage/a.png", "footage/unused.png", "masks/a.png", "late/b.png"):
        write_clip(root / name, None)
    (root / "door").symlink_to(root / "footage")
    dataset_of(root / "datasets/cat", Row("../../door/a.png", caption="a cat"))
    dataset_of(root / "datasets/dog", Row("../../late/b.png", caption="a dog"))
    stored_run(root / "runs/frozen", {}, saves=[1])
    return {
        "model": {"name": "tiny", "loras": ["runs/frozen/loras/step-1.safetensors"]},
        "data": {"path": "datasets/cat", "mask_folder": "masks"},
        "stages": [{"steps": 1}, {"steps": 1, "data": {"path": "datasets/dog"}}],
    }


NEEDED = {"runs/frozen": "run", "datasets/cat": "dataset", "datasets/dog": "dataset"}
NEEDED |= dict.fromkeys(("footage/a.png", "masks/a.png", "late/b.png"), "footage")


def test_a_stored_run_is_named_and_a_running_one_prevents_it(client):
    run = stored_run(client.root / "runs/top", write_work(client.root))
    for name, kind in NEEDED.items():
        assert "The run runs/top needs it" in client.post(f"/{kind}/delete", path=name)["ask"]
    assert "The dataset datasets/cat needs it" in client.post("/footage/delete", path="footage/a.png")["ask"]
    assert "needs it" not in client.post("/footage/delete", path="footage/unused.png")["ask"]
    with RunFolder(run).locked():
        for name, kind in NEEDED.items():
            assert "runs/top is running" in client.post(f"/{kind}/delete", path=name, confirmed="yes")["error"]
        assert "train runs/top" in client.get("/jobs")
        assert "Nothing is running" not in client.get("/jobs")
    assert all((client.root / name).exists() for name in NEEDED)


def test_a_dataset_that_many_runs_share_is_listed_once(client, monkeypatch):
    recipe, listed, read = write_work(client.root), [], overwriting.read_anywhere
    for name in "abc":
        stored_run(client.root / "runs" / name, recipe)
    monkeypatch.setattr(overwriting, "read_anywhere", lambda path, *a, **k: listed.append(path) or read(path, *a, **k))
    assert client.post("/footage/delete", path="late/b.png")["ask"].count("The run") == 3
    assert 1 <= list(map(str, listed)).count(str(client.root / "datasets/dog")) <= 2  # for the runs, and as a dataset


def test_a_queued_job_keeps_what_it_will_read_and_stays_listed_if_it_is_killed(tmp_path):
    (file := tmp_path / "top.yaml").write_text(json.dumps(write_work(tmp_path) | {"out": "runs/top"}))
    with serving(tmp_path) as server, RunFolder(tmp_path / "busy").locked():
        server.post("/recipe/start", path=file.name, digest=file_digest(file))
        until(lambda: server.jobs[0].is_waiting)
        for name, kind in NEEDED.items():
            assert "`train runs/top` is queued" in server.post(f"/{kind}/delete", path=name, confirmed="yes")["error"]
        file.write_text("model.name: tiny\ndata.path: late\nout: runs\n")
        assert "holds the run" in server.post("/recipe/start", path=file.name, digest=file_digest(file))["error"]
        assert "about to write runs/top" in server.post("/prepare", path="late", out="runs/top")["error"]
        server.post("/job/kill", id=server.jobs[0].id, confirmed="yes")
        until(lambda: not server.jobs[0].is_live)
        assert re.search("runs/top</h3>.*was killed", server.get("/runs").text)


def test_runs_inside_a_run_are_listed_and_are_not_deleted_with_it(client):
    inner = stored_run(stored_run(client.root / "runs", {}) / "cat", {})
    assert "runs/cat" in client.get("/runs")
    assert "also holds the run" in client.post("/run/delete", path="runs", confirmed="yes")["error"]
    assert inner.exists()


@pytest.mark.parametrize(("is_done", "state"), [(True, "Finished"), (False, "Stopped")])
def test_a_refused_start_leaves_the_state_as_it_was(client, is_done, state):
    run = RunFolder(stored_run(client.root / "cat", {}, saves=[1]))
    os.utime(run.recipe, (0, 0))
    if is_done:
        run.final.mkdir()
    with pytest.raises(ReeltrainError), run.locked():
        raise ReeltrainError("train.seed cannot change.")
    assert re.search(f">{state}<.*the run is as it was. train.seed cannot change", client.get("/runs"))


@pytest.mark.parametrize("readable", ["", "ComfyUI", "ComfyUI/models"])
def test_the_models_of_a_comfyui_folder_are_offered(tmp_path, readable):
    wanted = ["diffusion_models/Wan/high.safetensors", "unet/wan-Q4.gguf", "checkpoints/ltx.safetensors"]
    models = tmp_path / "apps/ComfyUI/models"
    for name in (*wanted, "vae/wan.safetensors", "loras/cat.safetensors", "unet/put_unet_files_here"):
        (models / name).parent.mkdir(parents=True, exist_ok=True)
        (models / name).touch()
    shutil.move(models / "unet", tmp_path / "apps/other disk")
    (models / "unet").symlink_to(tmp_path / "apps/other disk")
    write_clip(tmp_path / "page/clips/a.png")
    screen = Client(tmp_path / "page", tmp_path / "apps" / readable).get("/new")
    assert set(re.findall(f'value="{models}/(.*?)"', screen)) == set(wanted)
