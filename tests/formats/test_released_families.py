"""Runs that releases stored, with their base models and data. The folders must never be changed.

`v1-families/` is from the first release. It holds a LoRA run of two steps on each family, one with references, a pair
of experts and a run of two shards. For each, `expected.json` has the keys that it was given, the losses of an unbroken
run's steps 3 and 4, and the mean colour of each frame of a sample.

`v1-0.1.0/` is from release 0.1.0 (67463fb). Its runs have two steps too, and lack only the pages and logs for people:

- A LoRA on each family that was added, and on Wan with both end frames, Wan with shots, and inpainting.
- `stages`, in the middle of the second of three; `dora`; `lokr`; `frozen-loras`, on top of those two; `text-encoder`;
  `preservation`; and `best`, with validation samples and a held-out loss.
- `scratch`, on the dct autoencoder with an EMA. It trains only the bias of its `detail` head, whose matrices would fill
  6 MB. `scratch-whole` trains everything, and only its losses are stored.
- `experts`, which took turns at every step, and `experts-in-mid-turn`, which a signal stopped at steps 3 and 2.
- A run for each plug-in in `plug-ins/`: the three examples in that release's manual, and the parts that it describes.

Its `expected.json` has the keys, all four losses of an unbroken run, the `steps` that are stored, and for each sample
its request, the mean colour of each frame, and some values of any sound. The frames themselves are side by side in
`frames/`, since a condition can change a random model's picture and hardly move its mean. Some of the models' weights
are scaled up for the same reason. Two files with a large matrix of a fixed size are packed as `.xz`.
"""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reeltrain
from tests.support.plugins import installed
from tests.support.runs import metrics

FIRST, SECOND = "v1-families", "v1-0.1.0"
STORED = Path(__file__).parent / FIRST


def read(release):
    return json.loads((Path(__file__).parent / release / "expected.json").read_text())


def in_the_later_form(name, run):
    request = {"label": "cat"} if name == "latte" else {"prompt": "a cat"}
    if name == "references":
        request["references"] = ["{}/pictures/0/0.png"]
    samples = [{"request": request, "colours": run["colours"]}]
    return run | {"steps": dict.fromkeys(run["losses"], 2), "sources": ["", "final"], "samples": samples}


EXPECTED = {f"{FIRST}/{name}": in_the_later_form(name, run) for name, run in read(FIRST).items()}
EXPECTED |= {f"{SECOND}/{name}": run for name, run in read(SECOND).items()}
# These do not run on the oldest diffusers that `make test-floors` installs.
NEED_LATER_DIFFUSERS = {f"{SECOND}/{name}" for name in ("ltx-2", "ltx-2-control", "minimax-h3", "easyanimate-v3")}
# The oldest transformers does not read the image encoders that a later one saved.
NEED_LATER_TRANSFORMERS = {f"{SECOND}/{name}" for name in ("hunyuan-video-1.5", "wan-image")}
# The keys that undo a default which has changed for new runs.
AS_RELEASED = {f"{SECOND}/ltx-2": ["objective.independent_audio_time=false"]}
AS_RELEASED |= {f"{SECOND}/wan-fun-control": ["conditioning.references.later_frame=null"]}


def placed(value, folder):
    """With the folder in place of `{}` in each text."""
    if isinstance(value, dict):
        return {key: placed(each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [placed(each, folder) for each in value]
    return value.format(folder) if isinstance(value, str) else value


def places(name):
    """The keys that name the model and data of one of the first release's runs."""
    return placed(EXPECTED[f"{FIRST}/{name}"]["places"], STORED)


@pytest.fixture
def stored(run, releases):
    if run in NEED_LATER_DIFFUSERS:
        pytest.importorskip("diffusers", minversion="0.43")
    if run in NEED_LATER_TRANSFORMERS:
        pytest.importorskip("transformers", minversion="5.5")
    return releases / run


@pytest.fixture
def expected(run, stored, tmp_path_factory):
    """The run's entry, with its paths filled in and its plug-in installed."""
    entry, context = EXPECTED[run], nullcontext()
    if plug_in := entry.get("plug_in"):
        code = (stored.parent / f"plug-ins/{plug_in['module']}.py").read_text()
        context = installed(tmp_path_factory.mktemp("site"), plug_in["module"], code, **plug_in["entry_points"])
    with context:
        yield entry | {key: placed(entry[key], stored.parent) for key in ("places", "samples")}


@pytest.mark.parametrize("run", [run for run in EXPECTED if EXPECTED[run]["steps"]])
def test_the_command_that_started_a_run_resumes_it(stored, expected, tmp_path, command):
    out = shutil.copytree(stored, tmp_path / "run")
    keys = [*expected["places"], *expected["given"], "train.steps=4", "parallel.shard=1"]
    code, _, errors = command("train", "--out", out, *keys)
    assert code == 0, errors
    for part, losses in expected["losses"].items():
        step = expected["steps"][part]
        assert f"Resuming from step {step}" in errors
        assert metrics(out / part)[:step] == metrics(stored / part)
        assert metrics(out / part, "loss")[step:] == pytest.approx(losses[step - 4 :], rel=1e-4)


@pytest.mark.parametrize("run", [f"{SECOND}/frozen-loras", f"{SECOND}/experts-in-mid-turn"])
def test_a_run_finds_its_data_and_model_where_they_have_moved_with_it(stored, expected, tmp_path, command):
    for neighbour in set(stored.parent.iterdir()) - {stored}:
        (tmp_path / neighbour.name).symlink_to(neighbour)
    code, _, errors = command("train", out := shutil.copytree(stored, tmp_path / stored.name), "train.steps=4")
    assert code == 0, errors
    for part, losses in expected["losses"].items():
        assert metrics(out / part, "loss")[-1] == pytest.approx(losses[-1], rel=1e-4)


@pytest.mark.parametrize("run", [run for run in EXPECTED if run.startswith(SECOND) and run != f"{SECOND}/experts"])
def test_the_same_keys_give_the_same_run(run, expected, tmp_path, command):
    """The two runs of experts have the same losses, and the one with fewer turns stands for both."""
    keys = [*expected["places"], *expected["given"], *AS_RELEASED.get(run, ())]
    code, _, errors = command("train", "--out", tmp_path, *keys, "train.steps=4")
    assert code == 0, errors
    for part, losses in expected["losses"].items():
        assert metrics(tmp_path / part, "loss") == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(("run", "inside"), [(run, inside) for run in EXPECTED for inside in EXPECTED[run]["sources"]])
def test_it_samples_as_it_did(stored, expected, inside):
    moved = [key for key in expected["places"] if key.startswith("model.") and str(stored.parent) in key]
    model = reeltrain.load(stored / inside, overrides=[*moved, "train.precision=fp32"])
    for number, sample in enumerate(expected["samples"]):
        video = model.sample(**sample["request"], steps=4)
        assert video.frames.mean((1, 2)).ravel().tolist() == pytest.approx(sample["colours"], abs=0.02)
        assert (video.sound is not None) == ("sound" in sample)
        if stored.parent.name != FIRST:
            frames = np.asarray(Image.open(stored.parent / f"frames/{stored.name}-{number}.png"), int)
            assert np.abs(np.concatenate(video.frames, 1) - frames).mean() < 0.02
            assert video.fps == sample["fps"]
        if sound := sample.get("sound"):
            samples = video.sound.samples
            assert (video.sound.rate, list(samples.shape)) == (sound["rate"], sound["shape"])
            assert samples[:, :: samples.shape[1] // 16].ravel().tolist() == pytest.approx(sound["samples"], abs=1e-4)
