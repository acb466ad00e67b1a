"""A run encodes what it will visit, and nothing else."""

import json
import shutil

import pytest

from reeltrain import ReeltrainError
from reeltrain.data.dataset import Dataset
from reeltrain.training import trainer
from tests.families.opensora.cases import CASES as OPEN_SORA
from tests.support.clips import write_clip
from tests.support.runs import assert_same_run, train

KEYS = ["data.trust_manifest=true", "data.resolution=16", "train.batch_size=4", "conditioning.text.dropout=0.3"]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Returns a function that lists 60 clips, of which every `broken`-th has a row that lies about its length."""
    folder = tmp_path_factory.mktemp("many")
    files = [write_clip(folder / f"{frames}.mp4", None, frames) for frames in (9, 5)]

    def manifest(broken=1000):
        rows = []
        for number in range(1, 61):
            name = f"{'bad' if number % broken == 0 else 'good'}-{number}.mp4"
            if not (folder / name).exists():
                shutil.copy(files[number % broken == 0], folder / name)
            rows.append({"path": name, "text": f"clip {number}", "width": 32, "height": 32, "fps": 16, "num_frames": 9})
        (folder / f"{broken}.json").write_text(json.dumps(rows))
        return folder / f"{broken}.json"

    return manifest


def entries(cache, role="latents"):
    return len(list(cache.glob(f"*/entries/{role}/*/*")))


def test_a_short_run_encodes_its_clips_and_a_longer_one_the_rest(many, tmp_path, monkeypatch):
    monkeypatch.setattr(Dataset, "every_example", None)
    keys = [*KEYS, "data.held_out=0.05", "data.flip=true", f"cache.dir={tmp_path / 'cache'}"]
    run = train("tiny", many(), tmp_path / "run", *keys, "train.steps=2")
    assert (entries(tmp_path / "cache"), entries(tmp_path / "cache", "text")) == (8 + 3, 8 + 3 + 1)
    shutil.rmtree(tmp_path / "cache")
    train("tiny", many(), run, *keys, "train.steps=3")
    assert entries(tmp_path / "cache") == 4 + 3
    live = ["cache.latents=false", f"cache.dir={tmp_path / 'live'}", "train.steps=1"]
    train("tiny", many(), tmp_path / "live-run", *KEYS, *live)
    assert (entries(tmp_path / "live"), entries(tmp_path / "live", "text")) == (0, 4 + 1)


def test_a_long_live_run_encodes_its_captions_as_it_goes(many, tmp_path, monkeypatch, caplog):
    keys, cached, step = [*KEYS, "cache.latents=false", "train.steps=3"], [], trainer.train_step
    expected = train("tiny", many(), tmp_path / "expected", *keys)
    monkeypatch.setattr("reeltrain.training.setup._CAPTIONS_AHEAD", 4)
    monkeypatch.setattr(trainer, "train_step", lambda *given: cached.append(entries(tmp_path, "text")) or step(*given))
    assert_same_run(train("tiny", many(), tmp_path / "run", *keys, f"cache.dir={tmp_path}"), expected)
    assert [count - cached[0] for count in cached] == [0, 4, 8]
    assert "Encoding it again" not in caplog.text


def test_stages_and_pooled_stills_are_cached_before_step_1(many, tmp_path, caplog):
    for seed in range(12):
        write_clip(tmp_path / f"stills/{seed}.png", "a still", seed=seed)
    stages = "stages=[{steps: 1, data: {frames: 5}}, {steps: 1}]"
    more = [f"data.more=[{{path: {tmp_path / 'stills'}}}]", "conditioning.stills={count: 1, source: pool}"]
    keys = [*OPEN_SORA[0].save(tmp_path / "model"), *KEYS, *more, stages, "train.steps=2"]
    train("", many(), tmp_path / "run", *keys, f"cache.dir={tmp_path / 'c'}")
    assert entries(tmp_path / "c") == 8 + 8
    assert "Encoding it again" not in caplog.text


def test_clips_that_do_not_decode_get_stand_ins_that_no_resume_or_cache_changes(many, tmp_path, command):
    keys, data = [*KEYS, f"cache.dir={tmp_path / 'cache'}"], many(broken=3)
    unbroken = train("tiny", data, tmp_path / "unbroken", *keys, "train.steps=4")
    assert entries(tmp_path / "cache") <= 16
    skipped = [json.loads(line)["path"] for line in (unbroken / "skipped.jsonl").read_text().splitlines()]
    assert 0 < len(skipped) < 12
    assert all("bad-" in path for path in skipped)
    run = train("tiny", data, tmp_path / "run", *keys, "train.steps=1")
    assert "40 entries" in command("cache", "--model", "tiny", "--data", data, "data.frames=9", *keys)[1]
    assert_same_run(train("tiny", data, run, *keys, "train.steps=4"), unbroken)


def test_data_of_which_nothing_decodes_is_refused(many, tmp_path):
    with pytest.raises(ReeltrainError, match=r"clips in a row do not decode, such as .*bad-"):
        train("tiny", many(broken=1), tmp_path / "run", *KEYS, "train.batch_size=1", "train.steps=1")
