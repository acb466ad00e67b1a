import pytest

from reeltrain.data.items import clean_caption


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A <b>Red</b> Kite, see https://example.com/a?b=1", "a red kite, see"),
        ("&amp;lt;p&amp;gt;Fish &amp; chips&amp;lt;/p&amp;gt;", "fish & chips"),
        ("★ Sunset™ by @ann_1 #123 | shop.example.com IMG_01.JPG 🌅", "sunset by"),
        ("The dogâ€™s bowl — a close-up at 20°C...", "the dog's bowl - a close-up at 20°c"),
        ("一只猫在跑www.example.com。Кошка बिल्ली", "一只猫在跑 。кошка बिल्ली"),
        ("<PERSON> walks 3.5 km.", "person walks 3.5 km."),
    ],
)
def test_cleaning(text, expected):
    assert clean_caption(text) == expected
