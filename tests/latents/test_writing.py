"""`cache --out`: resumed, shared, extended and refused."""

import json
import shutil

import pytest
import safetensors.numpy
import safetensors.torch
import torch

from reeltrain import ReeltrainError
from reeltrain.data.cache.folder import read_entry
from reeltrain.data.latents.writing import Writer
from tests.latents.conftest import store, write_footage
from tests.support.clips import write_clip
from tests.support.ranks import torchrun
from tests.support.runs import assert_same_run, settings, train

SMALL = ["data.resolution=16"]


def entries(out, role="latents"):
    """Reads the shards as docs/formats.md says, with safetensors alone."""
    shards = [safetensors.numpy.load_file(file) for file in out.glob(f"shards/{role}-*/*/*.safetensors")]
    return [safetensors.torch.load(entry.tobytes()) for shard in shards for entry in shard.values()]


def test_the_shards_hold_what_the_cache_would(footage, tmp_path, command):
    fill = ["cache", *settings("tiny", footage, "unused", *SMALL, f"cache.dir={tmp_path / 'cache'}")]
    assert "6 items in 2 shards" in command(*fill, "--out", tmp_path / "out")[1]
    assert not list(tmp_path.glob("cache/*/entries/*"))
    command(*fill)
    cached = [read_entry(file)["mean"] for file in tmp_path.glob("cache/*/entries/latents/*/*")]
    assert len(cached) == len(entries(tmp_path / "out")) == 6
    assert all(any(torch.equal(entry["mean"], each) for each in cached) for entry in entries(tmp_path / "out"))
    assert str(footage.parent) not in (tmp_path / "out/reeltrain-index.json").read_text()


def test_a_stopped_job_goes_on_and_more_clips_are_added(small_shards, tmp_path, monkeypatch):
    footage, out, write = write_footage(tmp_path / "clips", 4), tmp_path / "out", Writer._write

    def write_and_stop(*arguments):
        write(*arguments)
        if len(list(out.glob("shards/*/*/*"))) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "_write", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            store("tiny", footage, out, *SMALL)
    with pytest.raises(ReeltrainError, match="unfinished dataset of latents"):
        train("tiny", out, tmp_path / "early")
    kept, torn = sorted(out.glob("shards/*/*/*"))
    torn.write_bytes(torn.read_bytes()[:-9])
    written = kept.stat().st_mtime_ns
    store("tiny", footage, out, *SMALL)
    assert (len(entries(out)), kept.stat().st_mtime_ns) == (4, written)

    rows = json.loads(footage.read_text())
    footage.write_text(json.dumps([{"path": write_clip(footage.parent / "9.mp4", None, seed=9).name, "text": "a"}]))
    with pytest.raises(ReeltrainError, match="holds 4 clips that this data lacks"):
        store("tiny", footage, out, *SMALL)
    footage.write_text(json.dumps([{"path": "9.mp4", "caption": "a"}, *rows]))
    with pytest.raises(ReeltrainError, match=r"data.resolution is 24 here, and was 16"):
        store("tiny", footage, out, "data.resolution=24")
    store("tiny", footage, out, *SMALL)
    assert len(entries(out)) == 5
    assert_same_run(train("tiny", out, tmp_path / "run"), train("tiny", footage, tmp_path / "expected", *SMALL))


def test_a_place_that_is_not_for_it_is_refused(wan, footage, latents, tmp_path):
    with pytest.raises(ReeltrainError, match="holds other files"):
        store("tiny", footage, footage.parent)
    with pytest.raises(ReeltrainError, match="encoder differs in its settings"):
        store("tiny", footage, shutil.copytree(latents, tmp_path / "wan"))
    with pytest.raises(ReeltrainError, match="is a dataset of latents already"):
        store(wan, latents, tmp_path / "again")


def test_a_clip_that_does_not_decode_is_left_out(tmp_path):
    rows = [{"path": f"{n}.mp4", "text": "a", "width": 32, "height": 32, "fps": 16, "num_frames": 9} for n in range(3)]
    for number, frames in enumerate([9, 5, 9]):
        write_clip(tmp_path / f"{number}.mp4", None, frames, seed=number)
    (tmp_path / "list.json").write_text(json.dumps(rows))
    assert "2 items" in store("tiny", tmp_path / "list.json", tmp_path / "out", *SMALL, "data.trust_manifest=true")


@pytest.mark.slow
def test_two_ranks_and_another_job_write_one_dataset_to_a_faulty_store(footage, s3, proxy, tmp_path):
    proxy(s3, drop=0.05)
    program = tmp_path / "small_shards.py"
    program.write_text(
        "import reeltrain.training.caching as caching, reeltrain.cli.app as app\n"
        "caching._MOST_IN_A_CHUNK = 1\napp.main()"
    )
    words = [program, "cache", *settings("tiny", footage, "unused", *SMALL), "--out", f"{s3.url}/latents"]
    for job in [torchrun(ranks, *words, f"cache.dir={tmp_path / str(ranks)}") for ranks in (2, 1)]:
        errors = job.communicate(timeout=300)[1]
        assert job.returncode == 0, errors[-3000:]
    assert len(s3.keys("latents/shards/latents-")) == 6  # both jobs make the same bytes here
    run = train("tiny", f"{s3.url}/latents", tmp_path / "run")
    assert_same_run(run, train("tiny", footage, tmp_path / "expected", *SMALL))
