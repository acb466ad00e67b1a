"""Files of prompts, as people and other tools write them."""

import csv

import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.recipe.prompts import holds_prompts, read_prompts

TWO = [{"prompt": 'a "cat", surfing', "seed": 7, "guidance": 4.5}, {"prompt": "007"}]


@pytest.fixture
def read(tmp_path):
    def keywords(name, text, encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return [entry.keywords for entry in read_prompts(tmp_path / name, **options)]

    return keywords


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", '# two prompts\r\na "cat", surfing --d 7 --l 4.5\r\n\r\n 007 '),
        ("a.csv", 'prompt,seed,guidance\n"a ""cat"", surfing",7,4.5\n007,,\n'),
        ("a.CSV", 'sep=;\nPrompts;;\n;;\nCaption;Seed;Guidance Scale\na "cat", surfing;7,0;4,5\n;;\n007\n'),
        ("a.tsv", 'seed\tprompt\tcfg\n7\ta "cat", surfing\t4.5E+00\n\t007\t\n'),
        ("a.jsonl", '{"prompt": "a \\"cat\\", surfing", "seed": 7, "guidance": 4.5}\n{"text": "007", "seed": null}'),
        ("a.json", '{"prompts": [{"prompt": "a \\"cat\\", surfing", "seed": "7", "guidance": 4.5}, "007"]}'),
        ("a.yaml", "-\xa0{prompt: 'a \"cat\", surfing', seed: 7, guidance: 4.5}\n- 007\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_prompts(read, name, text, encoding, caplog):
    assert read(name, text, encoding) == TWO
    assert not caplog.text


def test_text_stays_text(read, tmp_path):
    lines = ["#1 dad", "[a cat]", '["a", "b"]', "{cat|dog} --ar 16:9", "no", "prompt", "猫, a.png"]
    assert read("a.txt", "\n".join(lines)) == [{"prompt": line} for line in lines]
    lines = ["two\nlines", '"quoted" start', "a;b|c\td", "text"]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt"], *([line] for line in lines)])
    assert [entry.keywords["prompt"] for entry in read_prompts(tmp_path / "a.csv")] == lines


def test_paths_start_from_the_file_and_a_dataset_gives_only_its_conditions(read, tmp_path, caplog):
    [row] = read("a.csv", "prompt,image,references\na,in\\a.png,\"['b.png', 'c.png']\"\n")
    assert row["image"] == str(tmp_path / "in" / "a.png")
    assert row["references"] == [str(tmp_path / "b.png"), str(tmp_path / "c.png")]
    assert read("a.json", '[{"path": "a.mp4", "cap": ["a", "b"], "fps": 60}]') == [{"prompt": "a"}]
    assert "are not used: path, fps" in caplog.text
    assert read("a.csv", "video,prompt\na.mp4,a\n") == [{"prompt": "a"}]
    assert read("a.csv", "video,prompt\na.mp4,a\n", inpaints=True)[0]["video"] == str(tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n# nothing\n", "has no prompts"),
        ("a.txt", "a\nb --fs 3", "line 2: --fs"),
        ("a.txt", "a --w wide", "line 1: the width is"),
        ("a.csv", "a cat\na dog\n", "no header row"),
        ("a.csv", "prompt,sed\na,1\n", "Call it seed"),
        ("a.csv", "prompt,seed\na,1\nb,1.000\n", "line 3: the seed is '1.000'"),
        ("a.csv", "prompt,seed\na cat, a dog,1\n", "line 2: the row has 3 cells"),
        ("a.csv", "prompt,caption\na,b\n", "could each be the prompt"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b}\n', "line 2"),
        ("a.json", '[{"title": "a"}]', "no prompt among"),
        ("a.yaml", "- a sign: hello", "no prompt among"),
        ("a.xlsx", "PK", "Save it as"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, name, text, message):
    with pytest.raises(ReeltrainError, match=message):
        read(name, text)


@pytest.mark.parametrize("cell", ["\"['a cat', 'a pet']\"", '"[""a cat"",\xa0""a pet""]"', "\"['', 'a cat']\""])
def test_a_list_of_captions_in_a_cell_gives_its_first(read, cell):
    assert read("a.csv", f"path,caption\na.mp4,{cell}\nb.mp4,[a dog]\n") == [{"prompt": "a cat"}, {"prompt": "[a dog]"}]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "prompt,image\n,a.png\na dog,b.png", True),
        ("a.jsonl", '{"image": "a.png"}\n{"prompt": "a dog", "image": "b.png"}', True),
        ("a.txt", "a cat opens photo.png\na dog\na hen", True),
        ("a.txt", "a cat --i a.png", True),
        ("a.csv", "path,caption\n,a cat\nb.mp4,a dog", False),
        ("a.jsonl", '{"disk_path": "a.mp4", "text": "a cat"}\n{"disk_path": ', False),
        ("a.csv", "chosen_video,rejected_video,prompt\na.mp4,b.mp4,a cat", False),
        ("a.txt", "My clips\na.MP4 a cat\nb.mp4 a dog", False),
        ("a.txt", '"my clips/a.mp4"', False),
        ("data.txt", "clips,rows.json", False),
    ],
)
def test_prompts_are_told_from_a_manifest_of_clips(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert holds_prompts(tmp_path / name) is expected
