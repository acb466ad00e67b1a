"""A dataset of latents gives the run that its footage gives, or is refused."""

import json
import shutil
import tarfile

import pytest

from benchmarks import latents_scale
from reeltrain import ReeltrainError
from reeltrain.data import remote
from reeltrain.runs.folder import RunFolder
from reeltrain.training import trainer
from tests.families.case import every_case
from tests.latents.conftest import KEYS, store, without_encoders
from tests.losses.test_masked import write_mask
from tests.support.clips import write_clip
from tests.support.models import save_wan, save_wan_i2v
from tests.support.ranks import assert_agree, train_all
from tests.support.runs import assert_same_run, metrics, settings, train
from tests.support.sounds import write_sounding_clips
from tests.weights.test_from_the_hub import publish  # noqa: F401

COLOUR = "losses.colour.class=tests.latents.colours:Colour"


@pytest.fixture(scope="module")
def expected(wan, footage, tmp_path_factory):
    return train(wan, footage, tmp_path_factory.mktemp("expected") / "run", *KEYS)


def test_the_run_is_the_footages_with_no_encoder_and_on_resume(bare, latents, expected, tmp_path, caplog):
    keys = [*KEYS, "validation.prompts=null", f"cache.dir={tmp_path / 'cache'}"]
    run = train(bare, latents, tmp_path / "run", *keys, "train.steps=1")
    assert_same_run(train(bare, shutil.copytree(latents, tmp_path / "moved"), run, *keys), expected)
    assert (run / "held_out.jsonl").read_text().splitlines()[-1] == (expected / "held_out.jsonl").read_text().split(
        "\n"
    )[-2]
    assert (run / "first-batch.png").read_bytes() == (expected / "first-batch.png").read_bytes()
    assert "makes no previews" in caplog.text
    assert not list(tmp_path.glob("cache/*/entries/*")) + list(latents.parent.glob("cache/*/entries/*"))
    identities = [RunFolder(each).newest().index["run"]["identity"] for each in (run, expected)]
    assert identities[0] == identities[1]  # so a run may go on with either


def test_the_filter_limit_and_repeats_choose_as_on_the_footage(footage, tmp_path):
    keys = [
        "data.resolution=16",
        "data.window=tiled",
        "data.filter=motion != 3 and frames > 1",
        "data.limit=3",
        "data.video_repeats=2",
    ]
    store("tiny", footage, tmp_path / "out", *keys[:2])
    run = train("tiny", tmp_path / "out", tmp_path / "run", *keys[2:])  # the cut comes from the dataset
    assert_same_run(run, train("tiny", footage, tmp_path / "expected", *keys))
    with pytest.raises(ReeltrainError, match=r"no column 'motoin'.*motion"):
        train("tiny", tmp_path / "out", tmp_path / "typo", "data.filter=motoin > 2")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data.frames=5", "data.frames is 5 here, and was 9"),
        ("data.flip=false", "data.flip is False here"),
        ("cache.latents=false", "cache.latents=false"),
        ("conditioning.shots=true", "conditioning.shots is True here"),
        (COLOUR, "lacks what losses.colour needs"),
        ("model.text_length=7", r"text encoder differs in its settings \(length is 7 here"),
        ("model.vae_tiling=true", "tiling is True here"),
        ("validation.score.count=2", "validation.score"),
    ],
)
def test_a_recipe_that_needs_more_is_refused_by_name(bare, latents, key, message, tmp_path):
    with pytest.raises(ReeltrainError, match=message):
        train(bare, latents, tmp_path / "run", *KEYS, key)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.slow
def test_other_weights_are_refused_on_disk_and_on_the_hub(wan, latents, publish, tmp_path):  # noqa: F811
    other = save_wan(tmp_path / "other", seed=1)
    with pytest.raises(ReeltrainError, match=r"latents encoder differs in its files \(.*vae"):
        train(wan, latents, tmp_path / "a", *KEYS, f"model.vae={other}")
    with pytest.raises(ReeltrainError, match="text encoder differs in its files"):
        train(publish(other)[0], latents, tmp_path / "b", *KEYS)
    train(publish(wan)[0], latents, tmp_path / "c", *KEYS, "train.steps=1")
    assert {file.parent.name for file in tmp_path.glob("hub/*/snapshots/*/*/*.safetensors")} == {"transformer"}


@pytest.mark.slow
def test_previews_need_only_the_vae_and_a_full_model_is_written_without_encoders(wan, latents, tmp_path, command):
    model = without_encoders(wan, tmp_path / "model")
    shutil.copytree(wan / "vae", model / "vae", dirs_exist_ok=True)
    keys = [*KEYS, "train.steps=1", "validation.steps=1", "lora.rank=0"]
    with pytest.raises(ReeltrainError, match=r"validation.prompts.*lacks the text encoder's weights"):
        train(model, latents, tmp_path / "new", *keys, "validation.prompts=a new prompt")
    run = train(model, latents, tmp_path / "run", *keys, "validation.prompts=[]", "validation.items=2.mp4")
    assert len(list(run.glob("samples/*.mp4"))) == 2
    assert (run / "final/vae").exists()
    new = train(wan, latents, tmp_path / "whole", *keys, "validation.prompts=a new prompt")
    assert len(list(new.glob("samples/*.mp4"))) == 2
    assert (
        command(
            "sample",
            run / "final",
            f"model.text_encoder={wan}",
            "--prompt",
            "a",
            "--steps",
            1,
            "--out",
            tmp_path / "a.mp4",
        )[0]
        == 0
    )
    assert "9 items" in "".join(command("check", latents)[1:])
    assert command("plan", "--model", model, "--data", latents)[0] == 0


@pytest.mark.slow
def test_from_s3_and_http_with_faults_and_on_two_ranks(bare, latents, expected, s3, web, proxy, tmp_path, monkeypatch):
    url, keys = s3.upload(latents, "latents"), [*KEYS, f"cache.dir={tmp_path / 'cache'}"]
    train_all(2, [settings(bare, url, tmp_path / "two", *keys)])
    assert_agree(tmp_path / "two", expected)
    served = proxy(web(latents.parent), drop=0.1)
    assert_same_run(train(bare, f"{served.url}/out", tmp_path / "http", *keys), expected)
    assert all("Range" in each.headers for each in served.requests if "/shards/" in each.path)

    monkeypatch.setattr(remote, "ATTEMPTS", 2)
    run = tmp_path / "s3"
    failing = proxy(
        s3,
        refuse=1,
        status=403,
        only=lambda _, path: "/shards/" in path and bool(list(run.glob("metrics*"))) and bool(metrics(run)),
    )
    with pytest.raises(ReeltrainError, match="saved at step"):
        train(bare, url, run, *keys, "data.workers=0")
    assert RunFolder(run).steps() == [len(metrics(run))]
    failing.refuse = 0
    assert_same_run(train(bare, url, run, *keys), expected)


def test_a_damaged_shard_is_named(bare, latents, tmp_path):
    copy = shutil.copytree(latents, tmp_path / "copy")
    [shard] = copy.glob("shards/latents-*/*/*")
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(ReeltrainError, match=shard.name):
        train(bare, copy, tmp_path / "run", *KEYS)


def everything(folder):
    """Shots, references, a mask, a further dataset, two stages and a plug-in's column."""
    rows = [{"path": f"{n}.mp4", "caption": "a cat", "references": ["face.png"], "brightness": n} for n in range(3)]
    rows[0]["shots"] = [{"end_frame": 5, "caption": "a dog"}, {"start_frame": 5}]
    rows[1] |= {"mask": "mask.png", "crop": "24:24:4:4"}
    for seed, name in enumerate(["0.mp4", "1.mp4", "2.mp4", "face.png"]):
        write_clip(folder / name, None, frames=13, seed=seed)
    write_mask(folder / "mask.png")
    write_clip(folder / "more/0.mp4", "the blue square", seed=9)
    (folder / "clips.json").write_text(json.dumps(rows))
    model = [f"model.name={save_wan(folder.parent / 'model')}", f"data.path={folder / 'clips.json'}"]
    more = [f"data.more=[{{path: {folder / 'more'}, repeats: 2, resolution: 16}}]", "data.crop=random"]
    own = f"{{path: {folder / 'more'}, more: []}}"
    stages = f"stages=[{{steps: 1, data: {own}}}, {{steps: 1, data: {{frames: 5}}}}, {{steps: 2}}]"
    on = ["conditioning.shots=true", "conditioning.references.required=false", "data.trigger=sks"]
    return [*model, *more, stages, *on, COLOUR, "losses.bright.class=tests.plugins.unpackaged:Bright"]


def pair(folder):
    write_clip(folder / "0.mp4")
    return [f"model.name={save_wan(folder.parent / 'model', two_experts=True)}", "model.expert=both"]


def image_to_video(folder):
    write_clip(folder / "0.mp4")
    return [f"model.name={save_wan_i2v(folder.parent / 'model', 'clip')}", "conditioning.first_frame.dropout=0.3"]


def sound(folder):
    write_sounding_clips(folder, 9, fps=16)
    return next(case for case in every_case() if case.name == "ltx-2.3").save(folder.parent)


def pooled_stills(folder):
    for seed, name in enumerate(["0.mp4", "1.mp4", "2.png", "3.png", "4.png"]):
        write_clip(folder / name, f"number {seed}", seed=seed)
    model = next(case for case in every_case() if "opensora" in case.name).save(folder.parent)
    return [*model, "conditioning.stills.count=2", "data.flip=true"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [everything, pair, image_to_video, sound, pooled_stills])
def test_conditionings_sound_and_stages_are_those_of_the_footage(make, tmp_path):
    folder = tmp_path / "clips"
    folder.mkdir()
    keys = ["train.batch_size=2", *make(folder)]
    store("", folder, tmp_path / "out", *keys)
    expected = train("", folder, tmp_path / "expected", *keys)
    shutil.rmtree(folder)
    for file in tmp_path.glob("*/*/*.safetensors"):
        if any(word in file.parent.name for word in ("vae", "encoder", "vocoder")):
            file.unlink()
    run = train("", folder, tmp_path / "run", *keys, f"data.path={tmp_path / 'out'}")
    for inside in ("high", "low") if make is pair else ("",):
        assert_same_run(run / inside, expected / inside)


@pytest.mark.slow
def test_requests_grow_with_the_visits_and_not_with_the_dataset(web, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "train_step", trainer.train_step)  # the benchmark replaces it
    monkeypatch.setattr("reeltrain.data.latents.table._MOST_WALKED", 0)
    latents_scale.write_dataset(tmp_path, tmp_path / "out", 1100)
    served = proxy(web(tmp_path))
    latents_scale.run(f"{served.url}/out", 2, 0, "data.filter=motion > 2", "data.held_out=0.005")
    assert len(served.requests) < 2 * (2 * 8 + 2) + 30


@pytest.mark.slow
def test_shards_of_footage_keep_their_order(tmp_path):
    for shard in range(4):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for seed in range(2 * shard, 2 * shard + 2):
                clip = write_clip(tmp_path / f"loose/{seed}.mp4", f"clip {seed}", seed=seed)
                for file in (clip, clip.with_suffix(".txt")):
                    archive.add(file, file.name)
    keys, shards = ["data.resolution=16", "data.shuffle_shards=2", "train.batch_size=2"], tmp_path / "{0..3}.tar"
    store("tiny", shards, tmp_path / "out", *keys)
    run = train("tiny", tmp_path / "out", tmp_path / "run", *keys)
    assert_same_run(run, train("tiny", shards, tmp_path / "expected", *keys))
    assert metrics(run, "loss") != metrics(train("tiny", tmp_path / "out", tmp_path / "all", keys[2]), "loss")
