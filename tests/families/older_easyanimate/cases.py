from tests.families.case import Case
from tests.families.older_easyanimate.models import save_pixart, save_v4

SMALL = ["data.fps=16", "cache.variants=2"]
CASES = [
    Case("easyanimate-v3", lambda folder: [f"model.name={save_pixart(folder / 'v3', 3)}", *SMALL], brief=True),
    Case("easyanimate-v4", lambda folder: [f"model.name={save_v4(folder / 'v4')}", *SMALL], brief=True),
]
