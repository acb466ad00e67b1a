from tests.families.case import Case
from tests.families.minimax.models import save_minimax


def with_frames(folder):
    frames = ["conditioning.first_frame.dropout=0.3", "conditioning.first_frame.last=0.5"]
    return [f"model.name={save_minimax(folder / 'h3')}", *frames]


CASES = [Case("minimax-h3", with_frames)]
