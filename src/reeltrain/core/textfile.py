"""Reads text files in any Unicode encoding or Windows code page."""

import codecs
import io
import logging
import re
from pathlib import Path
from typing import TextIO

from reeltrain.core.errors import ReeltrainError

logger = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CODE_PAGES = ("cp1252", "cp932", "cp950", "cp949", "gb18030", "cp1251", "cp1253", "cp1255", "cp1256", "cp874")
_EAST_ASIAN = ("gb2312", "shift_jis", "iso2022_kr")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{3}")
_KANA = re.compile(rb"(?:\x82[\x9f-\xf1]|\x83[\x40-\x96]){4}")
_announced: set[str] = set()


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
    """Decodes `data`. `name` is for error messages."""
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
    if data[:1] in b"\xff\xfe\xef\0" and (mark := next(filter(data.startswith, _MARKS), None)):
        return _decode_as(data, name, _MARKS[mark])
    if _CONTROL.search(data, 0, 4096) and (wide := _unmarked_wide_form(data, share=0.7)):
        return _decode_as(data, name, wide)
    try:
        # Other encodings almost never happen to be valid UTF-8, so a dataset may mix it with `encoding`.
        return data.decode()
    except UnicodeDecodeError as error:
        if encoding is not None:
            require_encoding(encoding)
        found = encoding or (len(data) >= 10 and _unmarked_wide_form(data, share=0.95))
        return _decode_as(data, name, found or _code_page(data, name, error.start))


def _decode_as(data: bytes, name: str | Path, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ReeltrainError(
            f"{name}, line {line}: the text is not valid {encoding}. Save the file as UTF-8, or correct data.encoding."
        ) from error


def _code_page(data: bytes, name: str | Path, first_fault: int) -> str:
    import chardet

    # chardet reads only the start of a file, gives up at a control character, and underrates kana without kanji.
    sample = re.sub(rb"[\0-\x1f]", b" ", b"".join(line for line in io.BytesIO(data) if not line.isascii()))
    # It would also take the lone accents of French and Italian for words of one letter in another alphabet.
    pages = _CODE_PAGES if _FOREIGN_WORD.search(sample) else _CODE_PAGES[:3]
    found = chardet.detect(sample + b"\n", include_encodings=pages, compat_names=False)["encoding"]
    found = "cp932" if _KANA.search(sample) else "cp950" if found == "big5hkscs" else found
    # Several characters of UTF-8 before the fault are no accident: the file is cut short, or was joined from two.
    before = data[:first_fault]
    if found is None or len(before) - len(before.decode()) > (0 if found == "cp1252" else 7):
        line = before.count(b"\n") + 1
        raise ReeltrainError(
            f"{name}, line {line}: the text is not UTF-8, and its encoding cannot be told for sure. "
            "Save the file as UTF-8, or set data.encoding (such as cp1252, cp1251, gbk or shift_jis)."
        )
    if found not in _announced:
        _announced.add(found)
        logger.warning("%s is not UTF-8, and is read as %s. If its text looks wrong, set data.encoding.", name, found)
    return found


def _unmarked_wide_form(data: bytes, share: float) -> str | None:
    """Detects UTF-16 or UTF-32 without a BOM, which chardet misses in short captions."""
    readable = {}
    for form in () if len(data) % 2 else ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = data[:4096].decode(form, "replace")
        rest = [c for c in text if c >= "\u1000" or not (c.isprintable() or c.isspace())]
        odd = min(sum(c < "\u1000" or not c.encode(page, "ignore") for c in rest) for page in _EAST_ASIAN)
        if odd <= (1 - share) * len(text):
            readable[form] = (-odd / len(text), sum(map(str.isascii, text)))
    return max(readable, key=readable.__getitem__, default=None)
