import json

import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.manifests.rows import MAX_ROW_CHARACTERS

ROWS = [{"video": "a.mp4", "prompt": "one"}, {"video": "b.mp4", "prompt": "two"}]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        json.dumps(ROWS)[:-1] + ",]",
        "\r\n\r\n".join(map(json.dumps, ROWS)),
        "".join(map(json.dumps, ROWS)),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        json.dumps({"version": 1, "data": ROWS}, indent=0),
        {"a.mp4": "one", "b.mp4": {"caption": "two"}},
        {"first": ROWS[0], "second": ROWS[1]},
        {"video": {"0": "a.mp4", "1": "b.mp4"}, "prompt": {"1": "two", "0": "one"}},
        {"video": ["a.mp4", "b.mp4"], "prompt": ["one", "two"]},
        [{"Path": "a.mp4", "cap": ["one"]}, {"text": "two", "file_path": "b.mp4"}],
    ],
)
def test_shapes_of_json_under_any_extension(tree, content):
    listing = tree.read("clips.meta", content)
    assert tree.captions(listing) == [("a.mp4", "one"), ("b.mp4", "two")]
    assert listing.skipped == []


def test_a_single_row(tree):
    assert tree.captions(tree.read("m.jsonl", ROWS[0])) == [("a.mp4", "one")]


def test_numbers_become_their_text(tree):
    values = ["1e5", "2.50", "7", "true", '"null"', "null", "NaN"]
    listing = tree.read("m.jsonl", "\n".join(f'{{"path": "a.mp4", "text": {value}}}' for value in values))
    assert [record.captions for record in listing.records] == [
        ("1e5",),
        ("2.50",),
        ("7",),
        ("true",),
        ("null",),
        (),
        (),
    ]


def test_bad_lines_cost_only_themselves(tree):
    lines = ['{"video": "cut', json.dumps(ROWS[0]), "7", '{"video": "c.mp4", "prompt": {"en": "x"}}']
    lines += [r'{"video": "d.mp4", "prompt": "\ud83d"}', json.dumps(ROWS[1])]
    listing = tree.read("m.jsonl", "\n".join(lines))
    assert tree.captions(listing) == [("a.mp4", "one"), ("b.mp4", "two")]
    assert list(tree.skips(listing)) == ["m.jsonl:1", "m.jsonl:3", "c.mp4", "d.mp4"]


def test_frame_numbers_are_whole(tree):
    cells = ['"start_frame": NaN', '"facedetect_v1_frame_index": ["0", 30.0]', '"start_frame": Infinity']
    listing = tree.read("m.jsonl", "\n".join(f'{{"path": "a.mp4", {cell}}}' for cell in cells))
    assert [record.start_frame for record in listing.records] == [0, 0]
    assert repr(listing.records[1].extras["facedetect_v1_frame_index"]) == "[0, 30]"
    assert "not a frame number" in tree.skips(listing)["a.mp4"]


def test_a_one_line_array_may_be_longer_than_a_row(tree):
    rows = [{"path": f"{index}.mp4", "text": str(index), "pad": "x" * 9973} for index in range(1700)]
    listing = tree.read("m.json", rows)
    assert (tree.root / "m.json").stat().st_size > MAX_ROW_CHARACTERS
    assert tree.captions(listing) == [(f"{index}.mp4", str(index)) for index in range(1700)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"path": "a.mp4"},\n{"path": "v\\a.mp4"}\n]', "line 3.*backslash"),
        ('[\n{"path": "a.mp4"}\n', "closing ] is missing"),
        ('[{"clip": "a.mp4"}]', r"'clip'.*data\.columns\.path"),
        pytest.param("[" * 100_000, "limit of 32 levels", id="deep array"),
        pytest.param('{"path": "a.mp4"}\n{"x": ' + "[" * 40 + "]" * 40 + "}", "line 2.*32 levels", id="deep row"),
    ],
)
def test_unusable_json_is_explained(tree, content, message):
    with pytest.raises(ReeltrainError, match=message):
        tree.read("m.json", content)


def test_an_endless_row_is_refused(tree):
    with pytest.raises(ReeltrainError, match="limit of 16,000,000"):
        tree.read("m.json", '[{"path": "' + "x" * (MAX_ROW_CHARACTERS + 1))
