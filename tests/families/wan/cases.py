from tests.families.case import Case
from tests.support.models import save_wan

CASES = [Case("wan", lambda folder: [f"model.name={save_wan(folder / 'wan')}"])]
