"""The journey's steps on the data screens."""

import csv
import io

import av
import numpy as np

from reeltrain import Recipe
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.stages import read_stages
from reeltrain.ui.uploads import CHUNK_BYTES
from tests.prepare.reels import barred, scene, write
from tests.ui.serving import agree, click, expect, type_in, until

CAPTION = '</textarea><b id="bold">a cat</b> & "猫"'


def manifest(root):
    with open(root / "datasets/cat/metadata.csv", encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.DictReader(file) if "reel" in row["path"]]


def add_and_prepare(page, server, folder):
    shots = np.concatenate([scene(seed, length) for seed, length in enumerate((30, 10, 30, 30))])
    reel, broken = write(folder / "reel & co.mp4", barred(shots, down=12)), folder / "broken.mp4"
    broken.write_bytes(np.random.default_rng(0).bytes(CHUNK_BYTES + 5))
    page.get_by_label("Files").set_input_files([reel, broken])
    page.get_by_label("Name").fill("cat")
    click(page, "Upload")
    page.get_by_label("Captioner").select_option("none")
    for file in (reel, broken):
        assert (server.root / "footage/cat" / file.name).read_bytes() == file.read_bytes()
    page.get_by_label("Trigger word").fill("ohwx")
    click(page, "Prepare")
    expect(page.locator("header .state")).to_have_text("Finished, with 1 warning")
    expect(page.locator(".warnings")).to_contain_text("footage/cat/broken.mp4")
    expect(page.locator(".command code")).to_have_text(
        "reeltrain prepare footage/cat --out datasets/cat --trigger ohwx --captioner none"
    )


def edit_clips(page, server):
    expect(page.locator(".reason")).to_contain_text(["unreadable", "too short"])
    first, _, second, third = (page.locator(".clip:has(video)").nth(place) for place in range(4))
    first.locator(".tile").hover()
    until(lambda: first.locator("video").evaluate("video => video.currentTime > 0"))
    assert first.locator("video").evaluate("video => [video.videoHeight, video.duration]") == [66, 30 / 25]
    type_in(first.get_by_label("Caption", exact=True), CAPTION)
    for card in (second, third):
        click(card, "Drop")
        expect(card.locator(".reason")).to_be_visible()
    click(second, "Restore")
    expect(page.locator(".clip.kept")).to_have_count(2)
    page.get_by_label("Show").select_option("kept")
    expect(page.locator(".clip")).to_have_count(2)
    page.get_by_text("Edit many").click()
    page.get_by_label("Change").select_option("after")
    page.get_by_label("New text").fill(", drifting")
    click(page, "Apply")
    assert "change 2 clips?" in agree(page)
    expect(page.get_by_label("Caption", exact=True).first).to_have_value(f"{CAPTION}, drifting")
    assert page.locator("#bold").count() == 0
    assert [(row["caption"], bool(row["left_out"])) for row in manifest(server.root)] == [
        (f"{CAPTION}, drifting", False),
        ("ohwx", True),
        ("ohwx, drifting", False),
        ("ohwx", True),
    ]


def play_as_the_model_will(page, server):
    click(page, "Preview the clips")
    expect(page.locator("#view .state")).to_contain_text("Finished")
    card = page.locator(".clip.kept").first
    expect(card.locator(".treated")).to_contain_text("Trains as 5 frames")
    with av.open(io.BytesIO(server.client.get(card.locator("video").get_attribute("src")).content)) as video:
        shown = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(int)
        assert video.streams.video[0].average_rate == 16
    recipe = Recipe.load(server.root / "recipes/cat.yaml", [f"data.path={server.root / 'datasets/cat'}"])
    dataset = read_stages(*resolve(recipe))[-1].dataset
    trained, other = (dataset.clip_sampler.clip(item, 0).read(item) for item in dataset.items)
    assert np.abs(shown - trained).mean() < 8 < np.abs(shown - other).mean() / 2
    page.go_back()
