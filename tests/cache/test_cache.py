import json
import os
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
from PIL import Image

from reeltrain import ReeltrainError
from reeltrain.data.cache.folder import Memo, read_entry
from reeltrain.data.media.write import write_video
from tests.support.clips import pattern, write_clip
from tests.support.models import save_wan
from tests.support.runs import assert_same_run, metrics, settings, start, train

OPTIONS = ["train.batch_size=5", "train.steps=2"]
_opened = []
sys.addaudithook(
    lambda event, arguments: _opened[-1].append(str(arguments[0])) if _opened and event == "open" else None
)


@contextmanager
def watching():
    """Yields the paths that Python opens and the classes of the modules that torch builds."""
    _opened.append([])
    built = []
    hook = torch.nn.modules.module.register_module_module_registration_hook(
        lambda parent, *_: built.append(type(parent).__name__)
    )
    try:
        yield _opened[-1], built
    finally:
        _opened.pop()
        hook.remove()


class Workspace:
    def __init__(self, wan, clips, folder):
        self.model, self.folder, self.runs = wan, folder, 0
        self.data, self.cache = shutil.copytree(clips, folder / "data"), folder / "cache"

    def train(self, *overrides):
        self.runs += 1
        return train(
            self.model, self.data, self.folder / f"run{self.runs}", *OPTIONS, f"cache.dir={self.cache}", *overrides
        )

    def entries(self, role):
        return {path: path.stat().st_mtime_ns for path in self.cache.glob(f"*/entries/{role}/*/*.safetensors")}

    def encoded_by(self, *overrides):
        """How many latents and texts a run encodes."""
        before = [self.entries(role) for role in ("latents", "text")]
        self.train(*overrides)
        return [
            len(self.entries(role).items() - old.items()) for role, old in zip(("latents", "text"), before, strict=True)
        ]


@pytest.fixture
def space(wan, clips, tmp_path):
    return Workspace(wan, clips, tmp_path)


def test_a_warm_run_opens_no_media_and_loads_no_encoder(space):
    seen = []
    for _ in range(2):
        with watching() as (opened, built):
            space.train()
        seen.append(
            [any(path.endswith(".mp4") for path in opened), "AutoencoderKLWan" in built, "UMT5EncoderModel" in built]
        )
    assert seen == [[True] * 3, [False] * 3]
    assert_same_run(space.folder / "run1", space.folder / "run2")


def test_validation_prompts_are_cached_too(space):
    options = ["validation.prompts=the dog", "sampling.negative_prompt=blurry", "validation.steps=1"]
    space.train(*options)
    with watching() as (_, built):
        space.train(*options)
    assert "UMT5EncoderModel" not in built


def test_exactly_what_changed_is_encoded_again(space, tmp_path):
    assert space.encoded_by() == [5, 6]
    assert space.encoded_by("train.seed=5", "lora.rank=2") == [0, 0]
    (space.data / "0.txt").write_text("a yellow circle")
    assert space.encoded_by() == [0, 1]
    (space.data / "1.mp4").rename(space.data / "take.1.mp4")
    (space.data / "1.txt").rename(space.data / "take.1.txt")
    write_clip(space.data / "take.2.mp4", "a blue circle", seed=8)
    assert space.encoded_by() == [1, 0]
    assert space.encoded_by("data.frames=5") == [4, 0]
    other = save_wan(tmp_path / "other", seed=1)
    assert space.encoded_by(f"model.vae={other}") == [6, 0]
    assert space.encoded_by(f"model.text_encoder={other}") == [0, 6]


def test_an_edit_that_keeps_size_and_date_is_noticed(space):
    still = space.data / "5.bmp"
    for seed in (0, 1):
        Image.fromarray(pattern(1, 32, 32, seed + 20)[0]).save(still)
        os.utime(still, (0, 0))
        assert space.encoded_by("data.trigger=a")[0] == (1 if seed else 6)


def test_a_flip_mirrors_pixels_and_not_latents(space):
    for file in list(space.data.iterdir()):
        file.unlink()
    frames = pattern(1, 32, 32, 0)
    write_video(space.data / "a.png", frames, 1)
    assert space.encoded_by("data.flip=true", "data.trigger=a")[0] == 2
    flipped = space.entries("latents")
    write_video(space.data / "a.png", frames[:, :, ::-1].copy(), 1)
    space.train("data.trigger=a")
    (mirror,) = space.entries("latents").keys() - flipped.keys()
    assert sum(torch.equal(read_entry(path)["mean"], read_entry(mirror)["mean"]) for path in flipped) == 1


def test_live_encoding_draws_anew_and_the_cache_keeps_its_variants(space):
    options = ["data.resolution=[16,32]", "data.crop=random", "train.steps=3", "cache.variants=2"]
    cached = space.train(*options)
    assert len(space.entries("latents")) == 10
    live = space.train(*options, "cache.variants=null", "cache.latents=false")
    assert len(space.entries("latents")) == 10
    assert metrics(live, "loss")[:2] == metrics(cached, "loss")[:2]
    assert metrics(live, "loss")[2] != metrics(cached, "loss")[2]


def test_damage_is_noticed_and_repaired_without_changing_the_run(space, caplog):
    first = space.train()
    latents, texts = list(space.entries("latents")), list(space.entries("text"))
    content = bytearray(latents[0].read_bytes())
    content[len(content) // 2] ^= 1
    latents[0].write_bytes(content)
    latents[1].write_bytes(b"")
    shutil.copy(latents[2], latents[3])
    for path in texts:
        os.truncate(path, 40)
    for journal in space.cache.glob("*/memos/*/*.log"):
        journal.write_bytes(journal.read_bytes().replace(b"32", b"64"))
    assert_same_run(space.train(), first)
    assert all(str(path) in caplog.text for path in (latents[0], latents[1], latents[3]))
    assert all(read_entry(path) for path in latents)


@pytest.mark.slow
def test_two_runs_fill_one_cache_at_once(space):
    outs = [space.folder / name for name in "ab"]
    processes = [
        start("train", *settings(space.model, space.data, out, *OPTIONS, f"cache.dir={space.cache}")) for out in outs
    ]
    for process in processes:
        message = process.communicate()[1]
        assert process.returncode == 0, message
    assert_same_run(*outs)
    assert space.encoded_by() == [0, 0]


def test_a_mistyped_cache_folder_is_not_made(tmp_path, command):
    code, _, err = command("cache", f"cache.dir={tmp_path / 'typo'}")
    assert (code, "typo does not exist" in err, (tmp_path / "typo").exists()) == (1, True, False)


def test_the_command_fills_shows_verifies_and_prunes(space, command):
    where = f"cache.dir={space.cache}"
    fill = ["cache", "--model", space.model, "--data", space.data, where]
    assert "5 entries" in command(*fill, "data.frames=9")[1]
    next(iter(space.entries("latents"))).unlink()
    assert space.encoded_by() == [1, 0]

    damaged = next(iter(space.entries("latents")))
    damaged.write_bytes(b"x")
    assert str(damaged) in command("cache", "--verify", where)[1]
    assert space.encoded_by() == [1, 0]

    command(*fill, "data.frames=5", "--prune")
    assert len(space.entries("latents")) == 8  # the runs still claim their three longer clips
    for run in ("run1", "run2"):
        shutil.rmtree(space.folder / run)
    assert "Pruned entries: 3" in command("cache", "--prune", where)[1]
    assert space.encoded_by("data.frames=5") == [0, 0]


def test_a_trusted_row_that_lies_is_named_and_skipped(space):
    rows = [
        {"path": f"{name}.mp4", "text": "a", "width": 32, "height": 32, "fps": 16, "num_frames": 9} for name in "012"
    ]
    (space.data / "list.json").write_text(json.dumps(rows))
    space.data /= "list.json"
    with pytest.raises(ReeltrainError, match=r"(?s)2.mp4.*data.allow_changes"):
        space.train(
            "data.trust_manifest=true",
            "cache.latents=false",
            "train.batch_size=1",
            "train.steps=9",
            "train.seed=1",
            f"cache.dir={space.folder / 'live'}",
        )
    run = space.train("data.trust_manifest=true")
    assert "2.mp4" in (run / "skipped.jsonl").read_text()
    assert metrics(run, "epoch") == [2.5, 5]


def test_memos_of_many_processes_merge_and_forget_changed_files(tmp_path):
    for number in range(20):
        Memo(tmp_path).put(f"odd \t\n name {number}", (1, number), {"value": number})
    memo = Memo(tmp_path)
    assert [memo.get(f"odd \t\n name {number}", (1, number)) for number in range(20)] == [
        {"value": n} for n in range(20)
    ]
    assert memo.get("odd \t\n name 3", (2, 3)) is None
    assert len(list(tmp_path.iterdir())) <= 8


def test_a_new_decoder_encodes_pixels_again_but_no_text(space, monkeypatch):
    latents, _ = space.encoded_by()
    monkeypatch.setattr("reeltrain.data.cache.cache.DECODER_VERSION", 0)
    assert space.encoded_by() == [latents, 0]
