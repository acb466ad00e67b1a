from tests.families.case import Case
from tests.families.latte.models import save_checkpoint, save_latte_1, save_vae


def _class_conditional(folder):
    model = [f"model.name={save_checkpoint(folder / 'latte.pt')}", f"model.vae={save_vae(folder / 'vae')}"]
    return [*model, "model.config.num_heads=2", "data.stride=1", "data.window=first"]


CASES = [
    Case("latte", _class_conditional, brief=True),
    Case("latte-text", lambda folder: [f"model.name={save_latte_1(folder / 'latte-1')}", "data.fps=16"], brief=True),
]
