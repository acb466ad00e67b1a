"""`reeltrain score`, on real files."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from reeltrain.data.cache.folder import CacheFolder, delete_unclaimed
from reeltrain.data.media import read
from reeltrain.data.media.source import Source
from reeltrain.data.media.write import write_video
from reeltrain.sampling.metrics.detectors import Detector, load_detector
from reeltrain.sampling.metrics.distances import frechet_distance, kernel_distance
from tests.support.clips import pattern, write_clip
from tests.support.models import save_wan_i2v
from tests.support.runs import shared, train


@pytest.fixture
def score(command, dino):
    def run(*arguments, features=dino):
        code, out, errors = command("score", *arguments, "--features", features, "--json")
        assert code == 0, errors
        return json.loads(out)

    return run


@pytest.fixture
def seen(monkeypatch):
    """The clips that reach a detector."""
    clips, features = [], Detector.features
    monkeypatch.setattr(Detector, "features", lambda self, some: clips.extend(some) or features(self, some))
    return clips


def frames_of(path, count=16):
    info = read.probe(source := Source(str(path)))
    return read.read_frames(source, info, range(count), (info.height, info.width))


def spoilt(clips):
    order = np.random.default_rng(0).permutation(len(clips[0]))
    blur = ImageFilter.GaussianBlur(clips[0].shape[1] / 24)
    return {
        "real": clips,
        "frozen": [clip[[0] * len(clip)] for clip in clips],
        "shuffled": [clip[order] for clip in clips],
        "blurred": [np.stack([Image.fromarray(frame).filter(blur) for frame in clip]) for clip in clips],
    }


def require_real_wins(score, others, real, folder, *options, **named):
    results = {}
    for name, clips in spoilt(others).items():
        for number, clip in enumerate(clips):
            write_video(folder / name / f"{number}.mp4", clip, 25)
        results[name] = score(folder / name, real, *options, **named)
    for key in ("fvd", "kvd"):
        figures = {name: result[key] for name, result in results.items()}
        assert min(figures, key=figures.get) == "real", (key, figures)


def test_real_footage_beats_frozen_shuffled_and_blurred_on_dinov2(score, tmp_path):
    from huggingface_hub import snapshot_download

    actions = shared("actions")
    try:
        snapshot_download("facebook/dinov2-small", allow_patterns=["config.json", "model.safetensors"])
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    (tmp_path / "people").mkdir()
    for person in (1, 2, 3):
        shutil.copy(actions / f"person{person}-jack.mp4", tmp_path / "people")
    others = [frames_of(actions / f"person{person}-jack.mp4", 6) for person in (4, 5, 6)]
    require_real_wins(score, others, tmp_path / "people", tmp_path, "--frames", 6, features="facebook/dinov2-small")


def test_made_up_clips_beat_frozen_shuffled_and_blurred(score, tmp_path):
    def textured(seed):
        grain = np.random.default_rng(seed).integers(-40, 40, (32, 32, 1))
        return (pattern(16, 32, 32, seed) + grain).clip(0, 255).astype(np.uint8)

    for seed in range(8):
        write_video(tmp_path / f"reference/{seed}.mp4", textured(seed), 25)
    require_real_wins(score, [textured(seed) for seed in range(8, 16)], tmp_path / "reference", tmp_path)


def test_both_sides_are_read_alike_and_the_result_says_how(score, dino, real, tmp_path):
    files = [write_clip(tmp_path / f"{seed}.mp4", None, frames=16 + seed, seed=10 + seed) for seed in range(3)]
    write_clip(tmp_path / "short.mp4", None, frames=15)
    result = score(tmp_path, real)
    ours, theirs = (load_detector(dino).features(map(frames_of, some)) for some in (files, sorted(real.glob("*.mp4"))))
    assert (result["fvd"], result["kvd"]) == pytest.approx(
        (frechet_distance(ours, theirs), kernel_distance(ours, theirs))
    )
    assert min(result["fvd_error"], result["kvd_error"]) > 0
    assert (result["generated"]["clips"], result["real"]["clips"], result["features"]["name"]) == (3, 6, str(dino))
    assert (result["protocol"]["frames"], result["protocol"]["size"], result["too_few_for_fvd"]) == (16, 32, True)
    short, few = result["warnings"]
    assert "short.mp4: it gives 15 of the 16 frames" in short
    assert "3 clips are too few for FVD" in few
    assert score(real, real)["fvd"] == pytest.approx(0, abs=1e-6)


def test_real_features_are_cached_by_content_and_outlive_pruning(score, seen, real, tmp_path, monkeypatch):
    monkeypatch.setenv("REELTRAIN_CACHE", str(tmp_path / "cache"))
    copy = shutil.copytree(real, tmp_path / "copy")
    first = score(real, copy)
    assert len(seen) == 6
    assert delete_unclaimed(CacheFolder(tmp_path / "cache")).entries == 0
    assert score(real, copy) == first
    assert len(seen) == 6
    write_clip(copy / "0.mp4", frames=16, seed=99)
    assert score(real, copy)["fvd"] > 1e-3
    assert len(seen) == 7


@pytest.mark.parametrize(("preset", "stride"), [("latte", 3), ("stylegan-v", 1)])
def test_a_preset_cuts_the_real_side_as_its_paper_does(preset, stride, score, seen, tmp_path, monkeypatch):
    """Each frame's grey is its number, and its margins, which a central square leaves out, are white."""
    monkeypatch.setenv("REELTRAIN_CACHE", str(tmp_path / "cache"))
    for side, count in (("generated", 2), ("real", 4)):
        for number in range(count):
            frames = np.full((60 + number + count, 32, 96, 3), 255, np.uint8)
            frames[:, :, 24:72] = 3 * np.arange(len(frames)).reshape(-1, 1, 1, 1)
            write_video(tmp_path / side / f"{number}.mp4", frames, 25)
    result = score(tmp_path / "generated", tmp_path / "real", "--preset", preset, "--no-nearest")
    assert {clip.shape for clip in seen} == {(16, 256, 256, 3)}
    numbers = np.array([clip.mean((1, 2, 3)) / 3 for clip in seen])
    np.testing.assert_allclose(numbers[:4] - numbers[:4, :1], [np.arange(16) * stride] * 4, atol=0.9)
    assert numbers[:4, 0].max() > 2
    np.testing.assert_allclose(numbers[4:], [np.arange(16)] * 2, atol=0.9)
    assert "another detector than I3D" in result["warnings"][-1]
    assert "2 clips in place of 2,048" in result["warnings"][-1]


def test_a_copy_of_a_training_clip_shows(command, score, dino, real, tmp_path):
    write_video(tmp_path / "copied.mp4", frames_of(real / "4.mp4"), 16)
    write_clip(tmp_path / "new.mp4", None, frames=16, seed=50)
    result = score(tmp_path, tmp_path, "--training", real)
    copied, new = result["nearest"]
    assert (copied["sample"], copied["clip"]) == (str(tmp_path / "copied.mp4"), str(real / "4.mp4"))
    assert (result["copies"], copied["copy"], new["copy"]) == (1, True, False)
    assert f"copied.mp4 ~ {real / '4.mp4'}  (copy)" in command("score", tmp_path, real, "--features", dino)[1]


def test_a_detector_of_motion_alone_does_not_make_another_person_a_copy(score, tmp_path, monkeypatch):
    """Each clip's features are those of its action, and a trace of its person."""
    actions, names = shared("actions"), ["bend", "jack", "wave1", "wave2"]
    known = {}
    for person in (1, 2):
        (tmp_path / str(person)).mkdir()
        for number, name in enumerate(names):
            file = shutil.copy(actions / f"person{person}-{name}.mp4", tmp_path / str(person))
            known[(person, number)] = frames_of(file).astype(int)
    write_video(tmp_path / "1/copied.mp4", frames_of(tmp_path / "2/person2-jack.mp4"), 25)

    def features(clip):
        distances = {key: np.abs(frames - clip).mean() for key, frames in known.items()}
        person, number = min(distances, key=distances.get)
        return [*np.eye(4)[number], 0.1 * person + 0.001 * min(distances.values())]

    monkeypatch.setattr(Detector, "features", lambda self, clips: np.array([*map(features, clips)], np.float32))
    monkeypatch.setenv("REELTRAIN_CACHE", str(tmp_path / "cache"))
    rows = score(tmp_path / "1", tmp_path / "2", "--size", 64)["nearest"]
    assert all(row["ratio"] < 0.5 for row in rows)
    assert [row["sample"] for row in rows if row["copy"]] == [str(tmp_path / "1/copied.mp4")]


def test_every_stage_of_a_run_is_searched_for_copies(score, real, tmp_path):
    for seed in (10, 11):
        write_clip(tmp_path / f"first/{seed}.mp4", frames=20, seed=seed)
    stages = [{"steps": 1, "data": {"path": str(tmp_path / "first")}}, {"steps": 1}]
    keys = [
        "model.config.num_layers=1",
        "train.steps=2",
        "data.resolution=16",
        "data.fps=16",
        f"stages={json.dumps(stages)}",
    ]
    run = train("tiny", real, tmp_path / "run", *keys, "sampling.steps=1")
    assert score(run, real, "--count", 2)["training"]["clips"] == 6 + 2


def test_another_rate_or_size_is_pointed_out_with_its_remedy(score, real, tmp_path):
    for seed in range(2):
        write_clip(tmp_path / f"{seed}.mp4", None, size=(16, 24), fps=8, seed=seed)
    *_, rate, size = score(tmp_path, real, "--frames", 8)["warnings"]
    assert "--fps 8 " in rate
    assert "--size 16 " in size
    [_] = score(tmp_path, real, "--frames", 8, "--fps", 8, "--size", 16)["warnings"]


def test_a_run_is_scored_as_the_folder_of_its_videos(score, real, tmp_path):
    keys = ["model.config.num_layers=1", "train.steps=1", "data.resolution=16", "data.fps=16", "data.held_out=0.3"]
    run = train("tiny", real, tmp_path / "run", *keys, "sampling.steps=1")
    result = score(run, real, "--out", tmp_path / "videos")
    assert sorted(row["prompt"] for row in result["nearest"]) == [f"pattern {seed}" for seed in range(6)]
    assert (result["model"]["step"], result["training"]["clips"]) == (1, 4)
    assert result["model"]["sampling"]["frames"] >= 16  # although it trained on 9
    assert result["generated"]["skipped"] == []
    assert score(tmp_path / "videos", real)["kvd"] == result["kvd"]
    for seed in range(2):
        write_clip(tmp_path / f"bare/{seed}.mp4", None, frames=16, seed=seed)
    bare = score(run / "best", tmp_path / "bare", "--count", 3, "sampling.guidance=1")
    assert [row["prompt"][:7] for row in bare["nearest"]] == ["pattern"] * 3
    assert bare["model"]["sampling"]["guidance"] == 1


def test_an_image_to_video_model_starts_from_the_real_clips(score, real, tmp_path):
    model = save_wan_i2v(tmp_path / "model", "clip")
    keys = ["sampling.steps=1", "train.precision=fp32", "--count", 2, "--no-nearest"]
    assert score(model, real, *keys, "--out", tmp_path / "videos")["generated"]["side"] == 32
    rows = [json.loads(line) for line in (tmp_path / "videos/metadata.jsonl").open()]
    assert [row["frames"] for row in rows] == [17, 17]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "REAL"], "GENERATED: nowhere does not exist"),
        (["REAL", "REAL", "--frames", 21], "give --frames 20"),
        (["REAL", "REAL", "sampling.steps=2"], "sampling.steps=2 is for scoring a run"),
        (["REAL", "REAL", "--preset", "latte", "--fps", 8], "both set the rate"),
        (["REAL", "REAL", "--device", "cuda"], "--device: torch finds no cuda"),
    ],
)
def test_mistakes(arguments, message, command, dino, real):
    code, out, errors = command("score", *(real if word == "REAL" else word for word in arguments), "--features", dino)
    assert (code, out) == (1, "")
    assert message in errors
