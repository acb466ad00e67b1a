"""Drawing users' text into pictures. Pillow's own font has Latin letters only."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow finds these by name among the system's fonts: of Linux, Windows and macOS.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("arial.ttf", "msyh.ttc", "malgun.ttf"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc"),
)
_NO_CHARACTER = "\U0010ffff"


def legible(text: str, size: int) -> tuple[str, Font]:
    """The font that has most of the text's characters, and the text with the code of each one that it lacks."""
    font = ImageFont.load_default(size)
    if _lacking(font, text):
        font = min([font, *_system_fonts(size)], key=lambda font: len(_lacking(font, text)))
    return text.translate({ord(each): ascii(each)[1:-1] for each in _lacking(font, text)}), font


def wrapped(text: str, font: Font, width: int) -> Iterator[str]:
    """Lines of at most `width` pixels, broken at a space where they have one."""
    line = ""
    for character in " ".join(text.split()):
        while line and font.getlength(line + character) > width:
            head, space, tail = line.rpartition(" ")
            yield head if space else line
            line = tail if space else ""
        line = (line + character).lstrip()
    yield line


@cache
def _system_fonts(size: int) -> list[Font]:
    fonts: list[Font] = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError):  # each system has only some
            fonts.append(ImageFont.truetype(name, size))
    return fonts


def _lacking(font: Font, text: str) -> set[str]:
    box = bytes(font.getmask(_NO_CHARACTER))
    unusual = {each for each in text if not (each.isascii() or each.isspace())}
    return {each for each in unusual if not each.isprintable() or bytes(font.getmask(each)) == box}
