import re

import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.textfile import open_text, read_text

UNICODE_FORMS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
WESTERN = [
    "café",
    "it’s",
    "the dog’s bowl",
    "à",
    "“Größe” – 5 € …",
    "ação, coração",
    "¿Qué pasó? ¡Sí!",
    "« déjà vu »",
    "ÉTÉ à 20°C, 3 m², ½ mile",
    "hyvää päivää",
    "non è una firma",
    "Essayez à nouveau.",
]
CODE_PAGES = [
    ("gbk", "一只猫在跑"),
    ("gbk", "一只橘色的猫在草地上奔跑，阳光明媚。"),
    ("gbk", "video,prompt\na.mp4,一只猫在跑\n"),
    ("cp932", "猫が走っている"),
    ("cp932", "ねこ"),
    ("cp932", "カメラがズームする"),
    ("cp950", "一隻橘色的貓在草地上奔跑，陽光明媚。"),
    ("cp949", "고양이가 달린다"),
    ("cp949", "고양이"),
    ("cp932", "カメラがゆっくりとズームインしています"),
    ("cp1253", "μια γάτα τρέχει στο γρασίδι"),
    ("cp1255", "חתול רץ על הדשא"),
    ("cp1256", "قطة تركض على العشب"),
    ("cp874", "แมววิ่งบนหญ้า"),
    ("cp1251", "кошка бежит"),
    ("cp1251", "video,prompt\na.mp4,Рыжая кошка бежит по зелёной траве.\n"),
]


@pytest.fixture
def saved(tmp_path):
    def save(data):
        path = tmp_path / "caption.txt"
        path.write_bytes(data)
        return path

    return save


@pytest.mark.parametrize("encoding", UNICODE_FORMS)
@pytest.mark.parametrize(
    "text", ["a", "a café 🐈\n", "一只猫在跑", "кошка", "夕暮れの海辺を犬が走っている", "構文エラーです"]
)
def test_every_unicode_form_reads_the_same(saved, text, encoding):
    path = saved(text.encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", text) for text in WESTERN] + CODE_PAGES)
def test_windows_code_pages_are_recognised(saved, encoding, text):
    assert read_text(saved(text.encode(encoding))) == text


def test_a_guess_is_announced_once_and_a_named_encoding_overrules_it(saved, caplog, monkeypatch):
    monkeypatch.setattr("reeltrain.core.textfile._announced", set())
    path = saved("kočka běží".encode("cp1250"))
    assert read_text(path, "cp1250") == "kočka běží"
    assert not caplog.messages
    assert read_text(path) == read_text(path) != "kočka běží"
    [message] = caplog.messages
    assert re.search(r"caption\.txt is not UTF-8.*data\.encoding", message)


def test_the_only_foreign_line_may_come_late(saved):
    text = "a.mp4,a cat\n" * 30_000 + "b.mp4,рыжая кошка\n\x1b"
    assert read_text(saved(text.encode("cp1251"))) == text


def test_a_named_encoding_leaves_unicode_files_alone(saved):
    assert read_text(saved("café".encode()), "cp1251") == "café"
    assert read_text(saved("café".encode("utf-16")), "cp1251") == "café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_line_ends_become_newlines_also_when_streamed(saved, encoding):
    path = saved("é\r\nb\rc\n".encode(encoding))
    with open_text(path) as stream:
        assert stream.read() == read_text(path) == "é\nb\nc\n"


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ("café\n".encode() + "café".encode("cp1252"), None, "line 2: the text is not UTF-8"),
        ("一只橘色的猫在草地上奔跑".encode()[:-1], None, "line 1: the text is not UTF-8"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", None, "not a text file"),
        (b"caf\xe9", "klingon", r"data\.encoding is 'klingon'"),
        (b"caf\xe9", "ascii", "not valid ascii"),
    ],
)
def test_unusable_bytes_are_explained(saved, data, encoding, message):
    with pytest.raises(ReeltrainError, match=message):
        read_text(saved(data), encoding)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ReeltrainError, match=r"Cannot read .*absent\.txt"):
        read_text(tmp_path / "absent.txt")
