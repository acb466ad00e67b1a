"""The optional tidying of web-scraped captions, in the manner of Open-Sora-Plan and Latte."""

import html
import re
import unicodedata

import ftfy

_MARKUP = re.compile(r"</?[a-z][^<>]*>|<!--[^<>]*-->")
_ADDRESS = re.compile(
    r"""(?:https?://|ftp://|www\.)[!-~]+
      | (?<![a-z0-9_.+-])[a-z0-9_.+-]+@[a-z0-9-]+\.[a-z0-9.-]+
      | (?<![a-z0-9.-])[a-z0-9.-]+\.(?:com|net|org|edu|gov|io|ru)(?![a-z0-9])(?:/[!-~]*)?
      | (?<![a-z0-9])@[a-z0-9_]+
    """,
    re.VERBOSE,
)
_FILE_NAME = re.compile(r"(?<![a-z0-9_-])[a-z0-9_-]+\.(?:jpe?g|png|webp|gif|bmp|mp4|mov|avi|mkv|webm)(?![a-z0-9])")
_STRAY = re.compile(r"\\n|#\d+|[#*_~|\\^{}\[\]<>@\u2022]+|\.{2,}")
_DASH = re.compile("[\u2010-\u2015\u2212]")
_SPACE_BEFORE_MARK = re.compile(r" (?=[,.;:!?](?: |$))")


def clean_caption(text: str) -> str:
    """Lower-case `text` and strip its addresses, markup and stray symbols. Words in any script are kept."""
    # Twice, because removing one layer (an escaped tag, say) uncovers the next.
    return _clean_once(_clean_once(text))


def _clean_once(text: str) -> str:
    text = html.unescape(ftfy.fix_text(text)).lower().replace("<person>", "person")
    for noise in (_MARKUP, _ADDRESS, _FILE_NAME, _STRAY):
        text = noise.sub(" ", text)
    text = "".join(" " if _is_ornament(character) else character for character in _DASH.sub("-", text))
    return _SPACE_BEFORE_MARK.sub("", " ".join(text.split())).strip(" ,;:-")


def _is_ornament(character: str) -> bool:
    """Emoji with their selector, trade marks, box drawing and the like. The degree sign carries meaning."""
    return character == "\ufe0f" or (unicodedata.category(character) in ("So", "Co") and character != "\xb0")
