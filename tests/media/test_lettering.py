from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFont

from reeltrain.data.media.write import legible, wrapped


def test_a_character_that_no_font_has_is_shown_as_its_code():
    assert legible("a cat \U000f1234 \udcff", 13)[0].encode() == b"a cat \\U000f1234 \\udcff"


def test_no_two_letters_look_the_same():
    lettered = [legible(letter, 13) for letter in "\u732b\u72ac\u0436\u044f\xe9"]
    assert len({bytes(font.getmask(text)) for text, font in lettered}) == 5


@given(st.text("aW i", max_size=120))
def test_wrapping_loses_nothing_and_fits(text):
    font = ImageFont.load_default(13)
    lines = list(wrapped(text, font, 60))
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert all(font.getlength(line) <= 60 for line in lines)
