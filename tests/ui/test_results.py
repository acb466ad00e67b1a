"""The cards of Runs, the grids of Results, and the pairs that are picked there."""

import csv
import json
import math
import re
import shutil
from html import unescape

import pytest

import reeltrain
from tests.support.runs import QUICK, metrics, train
from tests.ui.made import grid_of, samples_of, trained_run
from tests.ui.serving import Client, stored_run

PROMPT = '=1+1, <b>"猫"</b>'


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path)


def manifest(client, name="cat"):
    with open(client.root / f"pairs/{name}/pairs.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def offered(client):
    found = re.search(r'id="pair-(\w+)"', client.get("/pairs", source="runs/cat"))
    return found and found[1]


def decide(client, answer, key=None):
    return client.post("/pairs/decide", source="runs/cat", key=key or offered(client), answer=answer)


def two_seeds(*prompts):
    return [{"prompt": prompt, "seed": seed} for prompt in prompts for seed in (0, 1)]


def test_runs_are_searched_and_sorted_and_a_broken_one_hides_no_other(client):
    def names(**query):
        return re.findall('id="run-(.*?)"', client.get("/runs", **query))

    trained_run(client.root / "b", 30, data={"trigger": "ohwx"})
    trained_run(client.root / "C", 20)
    running, broken = trained_run(client.root / "a", 10), trained_run(client.root / "broken", 0)
    broken.recipe.write_text("- a list")
    assert names(sort="name") == ["a", "b", "C", "broken"]
    assert names(sort="steps") == ["b", "C", "a", "broken"]
    assert names(find="OHWX tiny") == ["b"]
    with running.locked():
        assert (names()[0], names(find="running")) == ("a", ["a"])
    assert "No run matches" in client.get("/runs", find="dog")
    assert "Choose from the list" in client.get("/runs", sort="luck")


def test_a_runs_card_has_its_latest_sample_its_curve_and_its_time_left(client):
    run = trained_run(client.root / "cat", 25, saves=[10, 20, 30])  # the last is of an attempt that was killed
    screen = client.get("/runs")
    assert re.findall('<video src=".*?(step-.*?)"', screen) == ["step-00000020-0.mp4"]
    heights = [float(point.split(",")[1]) for point in re.search('<polyline points="(.*?)"', screen)[1].split()]
    assert (len(heights), heights) == (25, sorted(heights))  # a falling loss goes down the screen
    assert "step 25 of 1,000 \u00b7 2.5 h left" in screen
    run.final.mkdir()
    assert " left" not in client.get("/runs")


def test_a_grid_has_a_row_for_each_step_with_its_lora_and_only_its_own_runs_videos(client):
    steps, strengths = (5, 10, 100, 1000), (-1, 0, 0.25, 1, 10)
    stored_run(client.root / "runs/cat", {"lora": {"rank": 2}}, saves=steps[1:])
    grid_of(client.root / "results/one", "runs/cat", steps, strengths)
    grid_of(client.root / "results/two", "runs/gone", [7], [1])
    (client.root / "results/one/step-100_strength-1/0.mp4").unlink()
    screen = client.get("/results", path="runs/cat").partition('id="saves"')[0]
    assert "<h3>a cat asleep</h3>" in screen
    assert re.findall(r"Strength ([-.\d]+)", screen) == list(map(str, strengths))
    for step, row in zip(steps, re.findall('<tr id="row-.*?</tr>', screen), strict=True):
        cells = [f"step-{step}_strength-{value}" if (step, value) != (100, 1) else "Not made" for value in strengths]
        assert re.findall('(?:src="/file.path=results/one/|"gap">)(.*?)[/<]', row) == cells
        assert re.findall('aria-label="(.*?)"', row) == [f"cat-step-{step}.safetensors"] * (step != 5)
    assert "step-7_strength-1/0.mp4" in client.get("/results", path="runs/gone")


def test_picks_skips_and_undo_write_the_manifest(client):
    folder = samples_of(client.root / "results/one", "runs/cat", two_seeds(PROMPT, "b", "c"))
    decide(client, "right", first := offered(client))
    decide(client, "left", first)  # from another tab: the first answer counts
    decide(client, "skip")
    decide(client, "left", last := offered(client))
    assert offered(client) is None
    assert PROMPT in unescape(screen := client.get("/pairs", source="runs/cat"))
    assert PROMPT not in screen
    shutil.rmtree(folder)
    rows = manifest(client)
    assert list(rows[0]) == ["path", "rejected", "caption"]
    videos = [[(client.root / "pairs/cat" / row[name]).read_text() for name in ("path", "rejected")] for row in rows]
    assert videos == [["1", "0"], ["4", "5"]]
    assert [row["caption"] for row in rows] == [f"'{PROMPT}", "c"]  # no formula for a spreadsheet
    assert "no longer there" in decide(client, "left", first)["error"]
    for _ in range(2):
        client.post("/pairs/undo", source="runs/cat", key=last)
    assert manifest(client) == rows[:1]
    assert len(list((client.root / "pairs/cat/videos").iterdir())) == 2
    assert "pairs/cat, with 1 picked pair and" in client.post("/pairs/delete", source="runs/cat")["ask"]


def test_only_samples_that_differ_in_their_seed_alone_are_a_pair(client):
    rows = [{"prompt": "a", "seed": 0}, {"prompt": "a", "seed": 1, "frames": 9}, {"prompt": "b", "seed": 2}]
    samples_of(client.root / "results/unlike", "runs/cat", rows)
    samples_of(client.root / "results/other", "runs/dog", two_seeds("a"))
    (samples_of(client.root / "results/half", "runs/cat", two_seeds("a")) / "1.mp4").unlink()
    assert offered(client) is None


def test_a_manifest_that_was_edited_keeps_its_edits_or_is_left_alone(client):
    samples_of(client.root / "results/one", "runs/cat", two_seeds("a", "b", "c"))
    decide(client, "left")
    file = client.root / "pairs/cat/pairs.csv"
    file.write_text("path,rejected,caption,note\nx.mp4,y.mp4,mine,good\n")
    decide(client, "left")
    assert [(row["caption"], row["note"]) for row in manifest(client)] == [("mine", "good"), ("b", "")]
    key = offered(client)
    file.write_text(text := "path;rejected;caption\nx.mp4;y.mp4;mine\n")
    assert "Save it as CSV" in decide(client, "left", key)["error"]
    assert file.read_text() == text


@pytest.mark.slow
def test_dpo_trains_on_pairs_of_a_runs_samples(wan, clips, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client, small = Client(tmp_path, wan, clips), ["lora.rank=2", "data.frames=5", "data.resolution=16"]
    train(wan, clips, "runs/cat", *small, "train.steps=1", "optimizer.lr=1e-2")
    assert command("sample", "runs/cat", "--prompt", PROMPT, "--seeds", 2, "--steps", 1, "--out", "shell")[0] == 0
    decide(client, "right")
    button = re.search('action="/recipe/new".*?Train on 1 pair', client.get("/pairs", source="runs/cat"))[0]
    reply = client.post("/recipe/new", **dict(re.findall('name="(.*?)" value="(.*?)"', button)))
    assert reply == {"go": "/recipe?path=recipes/cat-dpo.yaml"}
    run = reeltrain.train(reeltrain.Recipe.load("recipes/cat-dpo.yaml", [*QUICK, *small, "train.steps=2"]))
    first, second = metrics(run, "loss")
    assert first == pytest.approx(math.log(2)) != second
    assert json.loads((run / "items.jsonl").read_bytes())["captions"] == [PROMPT]
    assert "The run runs/cat-dpo needs it" in client.post("/pairs/delete", source="runs/cat")["ask"]
