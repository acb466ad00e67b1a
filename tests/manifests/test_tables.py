import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.manifests.rows import MAX_CAPTION_CHARACTERS, MAX_ROW_CHARACTERS

TWO_CLIPS = [("v/a.mp4", "A kite, red."), ("b.png", "A café.")]


@pytest.mark.parametrize(
    "content",
    [
        'video,prompt\nv/a.mp4,"A kite, red."\nb.png,A café.',
        '\ufeff"File Name" , Caption \r\nv\\a.mp4 , "A kite, red."\r\n./b.png,A café.\r\n',
        "path;text\nv/a.mp4;A kite, red.\nb.png;A café.\n".encode("cp1252"),
        "file_path\tcap\r\nv/a.mp4\tA kite, red.\r\nb.png\tA café.\r\n".encode("utf-16"),
        "sep=^\nfilePath^TEXT\nv/a.mp4^A kite, red.\nb.png^A café.\n",
        "Video;;\nMade on Monday, by Ann;;\n;;\nvideo;text;\n\nv/a.mp4;A kite, red.;\n;;\nb.png;A café.;\n",
        ',video,prompt\n0,v/a.mp4,"A kite, red."\n,video,prompt\n0,b.png,A café.\n',
        "v/a.mp4|A kite, red.\nb.png|A café.\n",
        'image,video,prompt\nfirst.png,v/a.mp4,"A kite, red."\nb.png,,A café.\n',
        'path,text,caption\nv/a.mp4,"A kite, red.","A kite, red."\nb.png,,A café.\n',
        'path,short_caption\nv/a.mp4,"A kite, red."\nb.png,A café.\n',
    ],
)
def test_tables_as_people_save_them(tree, content):
    listing = tree.read("clips.csv", content)
    assert tree.captions(listing) == TWO_CLIPS
    assert listing.skipped == []


@pytest.mark.parametrize(
    "text",
    ["NA", "null", "None", "nan", "007", "1e5", "True", "[wide shot] a cat", "[1, 2]", '"Hi" she said', '5" cat'],
)
def test_a_caption_stays_as_typed(tree, text):
    assert tree.captions(tree.read("m.tsv", f"path\ttext\na.mp4\t{text}\n")) == [("a.mp4", text)]


@pytest.mark.parametrize("cell", ['"[\'a cat\', ""it\'s grey""]"', '"[""a cat"", ""it\'s grey""]"'])
def test_a_list_in_a_cell_is_several_captions(tree, cell):
    assert tree.captions(tree.read("m.csv", f"path,cap\na.mp4,{cell}\n")) == [("a.mp4", "a cat", "it's grey")]


def test_no_break_spaces_become_spaces(tree):
    assert tree.captions(tree.read("m.csv", "path,text\na.mp4,a\xa0cat\xa0\n")) == [("a.mp4", "a cat")]


def test_a_quoted_caption_may_span_lines(tree):
    listing = tree.read("m.csv", 'text,path\r\n"one,\r\n\r\n""two""",a.mp4\r\nthree,b.mp4\r\n')
    assert tree.captions(listing) == [("a.mp4", 'one,\n\n"two"'), ("b.mp4", "three")]


@pytest.mark.parametrize("last", ["third", 'he is 5"', '"third"'])
def test_an_unclosed_quote_costs_only_its_row(tree, last):
    listing = tree.read("m.csv", f'path,text\na.mp4,"first\nb.mp4,second\nc.mp4,{last}\n')
    assert [row[0] for row in tree.captions(listing)] == ["b.mp4", "c.mp4"]
    assert listing.records[0].captions == ("second",)
    assert 'line 2: a quote (") opens a cell' in tree.skips(listing)["a.mp4"]


def test_bad_rows_are_named_and_shift_nothing(tree):
    rows = ["a.mp4,red, then blue", ",no file", "https://example.com/c.mp4,far", "d.mp4", "e.mp4,fifth"]
    rows.append("f.mp4," + "x" * (MAX_CAPTION_CHARACTERS + 1))
    listing = tree.read("m.csv", "\n".join(["path,text", *rows]))
    assert tree.captions(listing) == [("d.mp4",), ("e.mp4", "fifth")]
    skips = tree.skips(listing)
    assert list(skips) == ["a.mp4", "m.csv:3", "m.csv:4", "f.mp4"]
    for reason, cause in zip(skips.values(), ["unquoted ','", "names no file", "URL", "limit of 100,000"], strict=True):
        assert cause in reason


def test_comment_lines_are_not_clips(tree):
    listing = tree.read("m.csv", "path,text\n# redo these\n#1.mp4,first\n```\n")
    assert tree.captions(listing) == [("#1.mp4", "first")]
    assert ["comment" in skip.reason for skip in listing.skipped] == [True, True]


def test_start_and_end_frames(tree):
    rows = ["a.mp4;10;20", "a.mp4;20.0;", "a.mp4;NA;1 200", "b.mp4;5;5", "c.mp4;-3;9", "d.mp4;1.5;9", "e.mp4;1.000;"]
    listing = tree.read("m.csv", "\n".join(["path;start_frame;end_frame", *rows]))
    assert [(record.start_frame, record.end_frame) for record in listing.records] == [(10, 20), (20, None), (0, 1200)]
    assert list(tree.skips(listing)) == ["b.mp4", "c.mp4", "d.mp4", "e.mp4"]


def test_own_column_names_and_root(tree):
    tree.touch("media/a.mp4")
    columns = {"path": "Clip", "caption": "was passiert", "label": "text"}
    content = "Clip,Was passiert,text,prompt\na.mp4,ein Hund,007,other\n"
    listing = tree.read("lists/m.csv", content, root=tree.root / "media", columns=columns)
    assert tree.captions(listing) == [("media/a.mp4", "ein Hund")]
    assert listing.records[0].label == "007"


def test_an_unknown_caption_column_is_pointed_out(tree):
    listing = tree.read("m.csv", "path,story\na.mp4,a cat\n")
    assert tree.captions(listing) == [("a.mp4",)]
    assert "'story'" in listing.notes[0]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("path,text,prompt\na.mp4,x,x\nb.mp4,x,y\n", {}, r"line 3: .*'text' and 'prompt'.*data\.columns\.caption"),
        ("clip,text\na.mp4,x\n", {}, r"line 1: .*'clip', 'text'.*data\.columns\.path"),
        ("path,story\na.mp4,x\n", {"columns": {"caption": "storry"}}, "Did you mean story"),
        ("path\na.mp4\n", {"encoding": "klingon"}, r"data\.encoding"),
        ("a.mp4,x,3\n", {}, "no header row"),
        ("", {}, "has no rows"),
        ("path,text\n", {}, "no usable videos"),
        ("path,text\na.mp4,x,y\n", {}, "(?s)no usable videos.*unquoted"),
        (b"PK\x03\x04\0\0", {}, "Excel"),
    ],
)
def test_an_unusable_table_is_explained(tree, content, options, message):
    with pytest.raises(ReeltrainError, match=message):
        tree.read("m.csv", content, **options)


def test_an_endless_line_is_refused(tree):
    with pytest.raises(ReeltrainError, match=r"line 2: .*limit of 16,000,000"):
        tree.read("m.csv", "path,text\n" + "x" * (MAX_ROW_CHARACTERS + 1))
