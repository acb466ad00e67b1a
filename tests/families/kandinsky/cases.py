from tests.families.case import Case
from tests.families.kandinsky.models import save_kandinsky


def image_to_video(folder):
    """With dropout, a micro-batch mixes both tasks."""
    model = save_kandinsky(folder / "model", "i2v")
    return [f"model.name={model}", "data.fps=16", "conditioning.first_frame.dropout=0.4"]


CASES = [Case("kandinsky-5", image_to_video)]
