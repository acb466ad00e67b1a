from tests.families.case import Case
from tests.families.wan_control.models import save_fun, save_vace
from tests.support.clips import write_clip


def with_conditions(model, folder, references):
    """Of the two clips of one shape, only one has references, and only the other a mask."""
    for seed, name in enumerate(["control/0.mp4", "control/1.mp4", "control/3.png", "masks/1.png", *references]):
        write_clip(folder / name, None, seed=10 + seed)
    folders = {"data.control_folder": "control", "data.mask_folder": "masks", "conditioning.references.folder": "views"}
    return [f"model.name={model}", *(f"{key}={folder / name}" for key, name in folders.items())]


def vace(folder):
    return with_conditions(save_vace(folder / "vace", 2, [0, 1]), folder, ["views/0/a.png", "views/0/b.png"])


def fun(folder):
    return with_conditions(save_fun(folder, "2.2"), folder, ["views/0/a.png"])


CASES = [Case("wan-vace", vace), Case("wan-fun-control", fun, brief=True)]
