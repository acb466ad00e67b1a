from tests.families.case import Case
from tests.families.ltx2.models import TEXT_LENGTH, save_ltx2


def image_to_video(folder):
    """A micro-batch mixes clips with and without a first frame, and with and without sound."""
    model = [f"model.name={save_ltx2(folder / 'ltx', '2.3')}", f"model.text_length={TEXT_LENGTH}"]
    return [*model, "data.fps=16", "conditioning.first_frame.dropout=0.4", 'sampling.negative_prompt=""']


CASES = [Case("ltx-2.3", image_to_video)]
