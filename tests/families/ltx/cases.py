from tests.families.case import Case
from tests.families.ltx.models import save_ltx

CASES = [Case("ltx-video", lambda folder: [f"model.name={save_ltx(folder / 'ltx')}", "data.fps=16"], brief=True)]
