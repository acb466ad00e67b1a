import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import reeltrain
from reeltrain.conditioning.config import ReferencesConfig
from reeltrain.conditioning.references import References
from reeltrain.core.batch import Batch
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.config import ModelConfig
from reeltrain.families.denoiser import load_denoiser
from reeltrain.families.registry import open_family
from reeltrain.sampling.requests import RequestMaker
from tests.support.batches import training_batch
from tests.support.clips import write_clip
from tests.support.models import WAN_NEGATIVE, t5_encoder, wan_vae
from tests.support.runs import assert_same_run, metrics, shared, train

MODES = {
    "off": "after_clip",
    "split1": "later_and_aside",
    "split2": "later",
    "split3": "stacked_aside",
    "split4": "stacked",
    "split5": "side_by_side",
}
ON = ["conditioning.references.identities=2", "conditioning.references.views=2"]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Clips with three, one and two pictures."""
    folder = tmp_path_factory.mktemp("references")
    for seed in range(3):
        write_clip(folder / f"{seed}.mp4", None, frames=5 if seed else 9, seed=seed)
        write_clip(folder / f"pictures/{seed}.png", None, size=(16, 32), seed=seed + 10)
    listed = [[["pictures/0.png", "pictures/1.png"], ["pictures/2.png"]], ["pictures/1.png"]]
    listed.append([["pictures/0.png"], ["pictures/2.png"]])
    rows = [{"path": f"{n}.mp4", "caption": "a cat", "references": entry} for n, entry in enumerate(listed)]
    (folder / "clips.json").write_text(json.dumps(rows))
    return folder / "clips.json"


def filled_places(batch):
    return batch.latents[0, :, -4:].abs().sum((0, 2, 3)).bool().tolist()


@pytest.mark.parametrize("mode", MODES)
def test_matches_the_original_code(mode, wan, tmp_path):
    folder = shared("vectors/wan-references")
    io = load_file(folder / "io.safetensors")
    t5_encoder(width=12).save_pretrained(tmp_path / "text")
    wan_vae(z_dim=12, latents_mean=[0] * 12, latents_std=[1] * 12).save_pretrained(tmp_path / "vae")
    parts = {"vae": str(tmp_path / "vae"), "tokenizer": str(wan), "text_encoder": str(tmp_path / "text")}
    family = open_family(ModelConfig(name=str(folder), text_length=io["context"].shape[1], **parts))
    references = References(ReferencesConfig(positions=MODES[mode]), family.autoencoder, family.geometry)
    batch = references.placed(Batch(io["latents"][:1, :, :2]))
    batch = batch.with_inputs(text=io["context"], text_mask=torch.ones(io["context"].shape[:2], dtype=torch.bool))
    given = (torch.arange(5) >= 2).view(1, 1, 5, 1, 1).expand(len(io["latents"]), -1, -1, -1, -1)
    denoiser = load_denoiser(family, torch.float32, torch.device("cpu"))
    found = denoiser(io["latents"], io["timestep"].float() / 1000, replace(batch, latents=io["latents"], given=given))
    torch.testing.assert_close(found, io[f"output_{mode}"], rtol=0, atol=1e-4)


def test_each_identity_has_its_places_which_are_clean_and_unscored(wan, prepared, manifest):
    run = prepared(wan, manifest, *ON, "conditioning.references.dropout=0")
    batches = [training_batch(run, item) for item in range(3)]
    assert [filled_places(batch) for batch in batches] == [[1, 1, 1, 0], [1, 0, 0, 0], [1, 0, 1, 0]]
    assert batches[0].scored[0, 0, :, 0, 0].tolist() == [True] * 3 + [False] * 4


def test_dropout_and_counts_follow_their_shares(wan, prepared, manifest):
    keys = ["conditioning.references.dropout=0.2", "conditioning.references.count_weights=[0,3,1]"]
    run = prepared(wan, manifest, *ON, *keys)
    counts = [sum(filled_places(training_batch(run, step=step))[:2]) for step in range(500)]
    assert np.bincount(counts) / 500 == pytest.approx([0.2, 0.6, 0.2], abs=0.06)


def test_pictures_are_letterboxed_in_white_and_masked_only_in_training(wan, prepared, manifest):
    keys = ["conditioning.references.patch_mask=0.25", "conditioning.references.patch_size=8"]
    run = prepared(wan, manifest, *ON, *keys)
    example, references = run.dataset.example(run.dataset.items[1], 0), run.builder.conditionings[-1]
    whole, masked = (
        next(iter(references.encode(e).values())).load() for e in (replace(example, variant=None), example)
    )
    picture = torch.from_numpy(np.array(Image.open(manifest.parent / "pictures/1.png"))).permute(2, 0, 1) / 127.5 - 1
    torch.testing.assert_close(whole[:, 0], torch.nn.functional.pad(picture, (0, 0, 8, 8), value=1))
    assert (masked == -1).all(0).float().mean() == 0.25


def test_a_folder_for_each_clip(wan, prepared, tmp_path):
    for name in ("a", "b"):
        write_clip(tmp_path / f"data/{name}.mp4")
    for name in ("her/1", "her/2", "him/1"):
        write_clip(tmp_path / f"data/faces/a/{name}.png", None)
    run = prepared(wan, tmp_path / "data", *ON, f"conditioning.references.folder={tmp_path / 'data/faces'}")
    assert [[len(views) for views in item.references] for item in run.dataset.items] == [[2, 1]]
    assert [skip.reason[:19] for skip in run.dataset.skipped] == ["it has no reference"]


def test_faces_are_chosen_for_differing_pose(wan, prepared, tmp_path):
    def row(name, yaws):
        write_clip(tmp_path / name, None)
        box = {"left": 4, "top": 2, "width": 20, "height": 24}
        faces = [
            [{"detect": box | {"prob": 0.5 if yaw == 90 else 1}, "angle": {"yaw": yaw, "pitch": 0, "roll": 0}}]
            for yaw in yaws
        ]
        return {"path": name, "caption": "a", "facedetect_v1": faces, "facedetect_v1_frame_index": [*range(len(yaws))]}

    (tmp_path / "clips.json").write_text(json.dumps([row("a.mp4", [0, -40, -35, 90, 30]), row("b.mp4", [0, 10, 90])]))
    run = prepared(wan, tmp_path / "clips.json", "conditioning.references.face_side=8")
    assert [(face.frame, face.box) for face in run.dataset.items[0].references[0]] == [
        (frame, (4, 2, 24, 26)) for frame in (1, 4, 0)
    ]
    assert "no two of its faces" in run.dataset.skipped[0].reason


def test_guidance_for_text_and_references_is_separate(wan, prepared, manifest):
    run = prepared(wan, manifest, *ON, "sampling.guidance=5", "sampling.reference_guidance=2")
    terms = (
        RequestMaker(run.recipe, run.family).of_example(run.dataset.example(run.dataset.items[0], 0), 0, 1, "").branches
    )
    # nothing + 5 (text - nothing) + 2 (text and references - text)
    assert [(term.weight, term.example.captions, bool(term.example.references)) for term in terms] == [
        (2, ("a cat",), True),
        (3, ("a cat",), False),
        (-4, (WAN_NEGATIVE,), False),
    ]


def test_trains_the_same_however_batched_and_samples(wan, manifest, tmp_path):
    keys = [*ON, "train.batch_size=3", "conditioning.references.positions=later_and_aside"]
    run = train(wan, manifest, tmp_path / "run", *keys, "validation.prompts=null", "validation.steps=1")
    single = train(wan, manifest, tmp_path / "single", *keys, "train.micro_batch_tokens=1")
    assert metrics(single, "grad_norm") == pytest.approx(metrics(run, "grad_norm"), rel=1e-4)
    train(wan, manifest, tmp_path / "resumed", *keys, "train.steps=2")
    assert_same_run(run, train(wan, manifest, tmp_path / "resumed", *keys))

    model, pictures = reeltrain.load(run / "final"), sorted(manifest.parent.glob("pictures/*"))
    videos = [model.sample("a cat", steps=1, frames=9, references=[picture]).frames for picture in pictures[:2]]
    assert videos[0].shape == (9, 32, 32, 3)
    assert not np.array_equal(*videos)
    with pytest.raises(ReeltrainError, match="room for 2 x 2"):
        model.sample("a cat", references=pictures * 2)
