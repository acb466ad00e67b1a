"""The trackers' real clients, in their offline modes, and what they leave on disk."""

import io
import json
import os
import socket
import struct
import sys
import zipfile
from collections import defaultdict

import pytest
from PIL import Image

from reeltrain import Recipe, ReeltrainError
from reeltrain.results.report.trackers import Trackers
from reeltrain.runs.folder import RunFolder
from tests.support.clips import write_clip
from tests.support.runs import cli, metrics, settings, train

KEYS = {"WANDB_API_KEY": "ab12" * 10, "COMET_API_KEY": "madeUpCometKey" * 2, "HF_TOKEN": "hf_" + "madeUp" * 6}
TRACKED = ["data.held_out=0.2", "validation.prompts=[a dog]", "validation.steps=1", "tracking.layer_norms_every=2"]


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Every address that the clients know is a port of our own, on which nothing listens."""
    home = tmp_path_factory.mktemp("home")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        yield {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "COMET"))} | {
            "HOME": str(home),
            "WANDB_MODE": "offline",
            "WANDB_BASE_URL": address,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": address,
            "COMET_START_ONLINE": "false",
            "COMET_URL_OVERRIDE": f"{address}/clientlib/",
            "COMET_ERROR_TRACKING_ENABLE": "false",
            **KEYS,
        }


@pytest.fixture(scope="module")
def tracked(wan, clips, offline, tmp_path_factory):
    out = tmp_path_factory.mktemp("tracked") / "run"
    trackers = ["tracking.trackers=[tensorboard,wandb,comet]", "tracking.project=cats"]
    result = cli("train", *settings(wan, clips, out, *TRACKED, *trackers), env=offline)
    assert result.returncode == 0, result.stderr
    assert "The tracker" not in result.stderr
    (out / "terminal.txt").write_text(result.stdout + result.stderr)
    return out


def board(files):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [folder] = (files / "tensorboard").iterdir()
    return EventAccumulator(str(folder), {"images": 0}).Reload()


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, holding whole records (kind 1) or their parts (2 to 4)."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        parts, place = parts + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""
        if -place % 32768 < 7:
            place += -place % 32768


def test_tensorboard_gets_curves_layers_and_moving_samples(tracked):
    events = board(tracked / "trackers")
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(metrics(tracked, "loss"))
    assert [event.step for event in events.Scalars("held_out/noise_4")] == [0, 4]
    last = json.loads((tracked / "layer_norms.jsonl").read_text().splitlines()[-1])
    for kind, prefix in (("gradients", "gradient_norm"), ("weights", "weight_norm")):
        layer, norm = max(last[kind].items(), key=lambda pair: pair[1])
        found = {event.step: event.value for event in events.Scalars(f"{prefix}/{layer}")}
        assert list(found) == [2, 4]
        assert found[4] == pytest.approx(norm)
    samples = events.Images("samples/0")
    assert [sample.step for sample in samples] == [0, 4]
    assert Image.open(io.BytesIO(samples[1].encoded_image_string)).n_frames > 1


def test_wandb_gets_curves_the_recipe_and_videos(tracked):
    [folder] = (tracked / "trackers/wandb/wandb").glob("offline-run-*")
    records = list(wandb_records(next(folder.glob("*.wandb"))))
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert losses == list(enumerate(metrics(tracked, "loss"), start=1))
    assert [row["step"] for row in rows if "samples/0" in row] == [0, 4]
    assert {r.run.project for r in records if r.HasField("run")} == {"cats"}
    assert "optimizer" in {item.key or item.nested_key[0] for r in records for item in r.config.update}
    assert (tracked / "samples/step-00000004-0.mp4").read_bytes() in [v.read_bytes() for v in folder.rglob("*.mp4")]


def test_comet_gets_curves_the_recipe_and_videos(tracked):
    [file] = (tracked / "trackers/comet").glob("*.zip")
    with zipfile.ZipFile(file) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    curves = defaultdict(dict)
    for line in contents["messages.json"].splitlines():
        if metric := json.loads(line)["payload"].get("metric"):
            curves[metric["metricName"]][metric["step"]] = metric["metricValue"]
    assert curves["train/loss"] == dict(enumerate(metrics(tracked, "loss"), start=1))
    assert list(curves["held_out/loss"]) == [0, 4]
    assert json.loads(contents["experiment.json"])["project_name"] == "cats"
    assert b"optimizer.lr" in contents["messages.json"]
    assert (tracked / "samples/step-00000004-0.mp4").read_bytes() in contents.values()


def test_no_key_is_written_anywhere(tracked):
    contents = {path: path.read_bytes() for path in tracked.rglob("*") if path.is_file()}
    for path in tracked.rglob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            contents |= {path / name: archive.read(name) for name in archive.namelist()}
    assert [path for path, content in contents.items() if any(key.encode() in content for key in KEYS.values())] == []


def test_a_resumed_run_continues_its_curve_and_replaces_repeated_steps(tmp_path):
    recipe = Recipe.load(None, ["tracking.trackers=tensorboard", f"tracking.dir={tmp_path}/all", "tracking.every=2"])
    for first_step, last_step, loss in ((0, 6, 1.0), (2, 8, 0.5)):
        trackers = Trackers(recipe, RunFolder(tmp_path / "run"), first_step)
        for step in range(first_step + 1, last_step + 1):
            trackers.updated({"step": step, "loss": loss, "mfu": None, "grad_norm": float("nan")})
        trackers.close()
    events = board(tmp_path / "all")
    assert {event.step: event.value for event in events.Scalars("train/loss")} == {2: 1, 4: 0.5, 6: 0.5, 8: 0.5}
    assert len(events.Scalars("train/loss")) == 4
    assert events.Tags()["scalars"] == ["train/loss"]


def test_a_tracker_that_cannot_start_leaves_the_run_alone(wan, clips, tmp_path, caplog):
    (tmp_path / "file").touch()
    run = train(wan, clips, tmp_path / "run", "tracking.trackers=tensorboard", f"tracking.dir={tmp_path}/file")
    assert metrics(run, "step") == [1, 2, 3, 4]
    assert caplog.text.count("The tracker tensorboard failed") == 1


def test_a_tracker_that_fails_later_is_dropped_with_one_warning_and_no_key(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEYS["WANDB_API_KEY"])
    trackers = Trackers(Recipe.load(None, ["tracking.trackers=tensorboard"]), RunFolder(tmp_path), 0)
    trackers.sampled(0, [write_clip(tmp_path / "still.png")])
    for step in (1, 2):
        trackers.updated({"step": step, "loss": 1.0})
        trackers.sampled(step, [tmp_path / f"{KEYS['WANDB_API_KEY']}.mp4"])  # the error quotes this missing file
    trackers.close()
    [warning] = caplog.messages
    assert "tensorboard failed" in warning
    assert "<WANDB_API_KEY>.mp4" in warning
    events = board(tmp_path / "trackers")
    assert [event.step for event in events.Scalars("train/loss")] == [1]
    assert events.Images("samples/0")[0].encoded_image_string == (tmp_path / "still.png").read_bytes()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tracking.trackers=[tensorboard,comet]", "has comet, which needs: pip install comet_ml$"),
        ("tracking.project=cats", "tracking.project has no effect unless tracking.trackers has wandb or comet"),
        ("tracking.every=5", "tracking.every has no effect"),
    ],
)
def test_mistakes_are_found_before_the_model_is_opened(clips, tmp_path, monkeypatch, setting, message):
    monkeypatch.setitem(sys.modules, "comet_ml", None)  # as if it were not installed
    with pytest.raises(ReeltrainError, match=message):
        train(tmp_path / "no-model", clips, tmp_path / "run", setting)
    assert not (tmp_path / "run").exists()
