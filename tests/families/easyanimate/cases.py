from tests.families.case import Case
from tests.families.easyanimate.models import save_v5, save_v51

SMALL = ["data.fps=16", "model.text_length=12"]
CASES = [
    Case("easyanimate-v5.1", lambda folder: [f"model.name={save_v51(folder / 'v51', in_channels=9)}", *SMALL]),
    Case("easyanimate-v5", lambda folder: [f"model.name={save_v5(folder / 'v5', mmdit_layers=1)}", *SMALL], brief=True),
]
