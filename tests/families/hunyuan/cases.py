from tests.families.case import Case
from tests.families.hunyuan.models import save_hunyuan


def image_to_video(folder):
    """With dropout, a micro-batch mixes both tasks."""
    return [f"model.name={save_hunyuan(folder / 'i2v', 'i2v')}", "data.fps=16", "conditioning.first_frame.dropout=0.4"]


CASES = [Case("hunyuan-video-1.5", image_to_video)]
