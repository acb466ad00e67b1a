"""Text files as people save them: any Unicode form, or a Windows code page where the bytes leave no doubt."""

import codecs
import io
import re
from pathlib import Path
from typing import TextIO

from reeltrain.errors import ReeltrainError

_SAMPLE_BYTES = 1 << 15
_CONFIDENT_SHARE = 0.85
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")
# The byte pairs of each code page's punctuation and everyday characters, which its standard keeps together.
_EVERYDAY = {
    "gbk": re.compile(rb"[\xa1\xa3\xb0-\xd7][\xa1-\xfe]"),
    "cp932": re.compile(rb"[\x81-\x83\x88-\x97].|\x98[\x40-\x72]", re.DOTALL),
    "cp950": re.compile(rb"[\xa1\xa4-\xc5].|\xc6[\x40-\x7e]", re.DOTALL),
    "cp949": re.compile(rb"[\xa1\xa3\xb0-\xc8][\xa1-\xfe]"),
}
_KOREAN_WORDS = re.compile("[\uac00-\ud7a3]{2} [\uac00-\ud7a3]{2}")
_RUSSIAN_FREQUENT = frozenset("\u043e\u0435\u0430\u0438\u043d\u0442\u0441\u0440\u0432\u043b\u043a")
_CYRILLIC_WORD = re.compile("[\u0400-\u045f\u0490\u0491]+")
_UTF8_AS_WESTERN = re.compile("[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac")
# What other alphabets look like when they are read as Windows-1252, and Western text does not.
_NOT_WESTERN = re.compile(
    r"""(?=[^\0-\x7f]{0,3}[\xc0-\xff])[^\0-\x7f\xa0]{4}          # a long run with no plain letter
      | (?<![a-zA-Z\xc0-\xff])[\xc0-\xff]{3}(?![a-zA-Z])         # a word of accents alone
      | [\xc0-\xd6\xd8-\xde][\xa1-\xa8\xaf-\xb3\xb5-\xba\xbc-\xbf]  # a capital, then a sign
      | [\xdf-\xf6\xf8-\xff][\xc0-\xd6\xd8-\xde]                 # a capital inside a word
      | [\xb1\xb3\xb9\xbe][a-z\xe0-\xff] | [a-z]{2}[\xb3\xb9\xbf]  # Polish letters
      | \u201a[^\0-\x7f] | [\u0192\u02c6\u2021\xa4\xa6\xa8\xaf\xb8]  # kana, and signs that nobody types
    """,
    re.VERBOSE,
)


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A file's text, with every line end as a newline. `encoding` is for files that are not in a Unicode form."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise unreadable(path, error) from error
    return decode_text(data, path, encoding)


def open_text(path: str | Path, encoding: str | None = None) -> TextIO:
    """`read_text` as a stream, which for a UTF-8 file never holds the whole text in memory."""
    try:
        if _is_plain_utf8(path):
            return open(path, encoding="utf-8-sig")
    except OSError as error:
        raise unreadable(path, error) from error
    return io.TextIOWrapper(io.BytesIO(read_text(path, encoding).encode()), encoding="utf-8")


def decode_text(data: bytes, name: str | Path, encoding: str | None = None) -> str:
    """The text in `data`, which messages call `name`."""
    text = _decode(data, name, encoding).lstrip("\ufeff").rstrip("\0\x1a")
    if "\0" in text:
        raise ReeltrainError(f"{name} is not a text file, or is damaged: it holds zero bytes. Save it again as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def require_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise ReeltrainError(
            f"data.encoding is {encoding!r}, which is not a text encoding. Use a name such as cp1252, gbk or shift_jis."
        ) from error


def unreadable(path: str | Path, error: OSError) -> ReeltrainError:
    return ReeltrainError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


def _is_plain_utf8(path: str | Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with open(path, "rb") as file:
        try:
            while chunk := file.read(1 << 20):
                if b"\0" in chunk or chunk.endswith(b"\x1a"):
                    return False
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return True


def _decode(data: bytes, name: str | Path, encoding: str | None) -> str:
    if data[:1] in b"\xff\xfe\xef\0":
        for mark, marked in _MARKS:
            if data.startswith(mark):
                return _decode_as(data, name, marked)
    if _CONTROL.search(data, 0, _SAMPLE_BYTES) and (wide := _wide_encoding(data)):
        return _decode_as(data, name, wide)
    try:
        # Other encodings almost never happen to be valid UTF-8, so a dataset may mix it with `encoding`.
        return data.decode()
    except UnicodeDecodeError as error:
        if encoding is not None:
            require_encoding(encoding)
        found = encoding or _wide_encoding(data) or _code_page(data)
        if found is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise ReeltrainError(
                f"{name}, line {line}: the text is not UTF-8, and its encoding cannot be told for sure. "
                "Save the file as UTF-8, or set data.encoding (such as cp1252, cp1251, gbk or shift_jis)."
            ) from error
    return _decode_as(data, name, found)


def _decode_as(data: bytes, name: str | Path, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ReeltrainError(
            f"{name}, line {line}: the text is not valid {encoding}. Save the file as UTF-8, or correct data.encoding."
        ) from error


def _wide_encoding(data: bytes) -> str | None:
    """The form of UTF-16 or UTF-32, if any, in which bytes without a mark read as ordinary text."""
    has_controls = _CONTROL.search(data, 0, _SAMPLE_BYTES) is not None
    # Without the small bytes that Latin letters and line ends bring, a few pairs can look Chinese by chance.
    if len(data) % 2 or (not has_controls and len(data) < 10):
        return None
    scores = []
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = data[:4096].decode(encoding, "replace")
        share = sum(map(_is_ordinary, text)) / len(text)
        scores.append((share, sum(map(str.isascii, text)), encoding))
    share, _, encoding = max(scores)
    return encoding if share >= (0.7 if has_controls else 0.95) else None


def _is_ordinary(character: str) -> bool:
    if character < "\u1000":
        return character.isprintable() or character in "\t\r\n"
    return (
        "\u2010" <= character <= "\u2026"
        or "\U0001f300" <= character <= "\U0001faff"
        or any(_is_everyday(character, page) for page in ("gbk", "cp932", "cp949"))
    )


def _is_everyday(character: str, page: str) -> bool:
    return _EVERYDAY[page].fullmatch(character.encode(page, "ignore")) is not None


def _code_page(data: bytes) -> str | None:
    """Statistical detectors guess wildly at a one-line caption, so each page must positively look like its language."""
    sample = bytearray()
    for line in io.BytesIO(data):
        if not line.isascii():
            sample += line[:_SAMPLE_BYTES] if not line[:_SAMPLE_BYTES].isascii() else line
            if len(sample) >= _SAMPLE_BYTES:
                break
    if _is_western(sample.decode("cp1252", "replace")):
        return "cp1252"
    shares = {"cp1251": _russian_share(sample.decode("cp1251", "replace"))}
    for page in _EVERYDAY:
        foreign = [character for character in sample.decode(page, "replace") if not character.isascii()]
        shares[page] = sum(_is_everyday(character, page) for character in foreign) / max(len(foreign), 2)
    # Korean bytes are also everyday Chinese, but Chinese has no spaces between its words.
    if shares["cp949"] >= max(shares.values()) and _KOREAN_WORDS.search(sample.decode("cp949", "replace")):
        shares["gbk"] = shares["cp950"] = 0.0
    best, second = sorted(shares, key=shares.__getitem__, reverse=True)[:2]
    return best if shares[best] >= _CONFIDENT_SHARE and shares[best] > shares[second] else None


def _is_western(text: str) -> bool:
    if "\ufffd" in text or _UTF8_AS_WESTERN.search(text):
        return False
    if not re.search("[a-zA-Z]", text) and re.search("[\xc0-\xff]{2}", text):
        return False
    return 20 * len(_NOT_WESTERN.findall(text)) <= len(re.findall(r"[^\0-\x7f]+", text))


def _russian_share(text: str) -> float:
    """The share of non-ASCII letters in well-formed Cyrillic words. Greek and Hebrew fail on letter frequency."""
    words = [word for word in _CYRILLIC_WORD.findall(text) if word.islower() or word.istitle() or word.isupper()]
    letters = "".join(words).lower()
    if len(letters) < 3 or sum(letter in _RUSSIAN_FREQUENT for letter in letters) < 0.55 * len(letters):
        return 0.0
    if 10 * len(re.findall("[a-zA-Z][\u0410-\u044f]|[\u0410-\u044f][a-zA-Z]", text)) > len(words):
        return 0.0
    return len(letters) / len(re.findall("[^\0-\x7f\xa0\xab\xbb\u2013-\u2026\u2116]", text))
