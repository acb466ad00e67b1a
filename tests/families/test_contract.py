"""What every family must do."""

import os
from functools import cache, partial

import pytest

from reeltrain.training.contract import CHECKS, Contract
from tests.families.case import every_case
from tests.support.jobs import finish

CASES = every_case()
MODES = {
    "lora": (["lora.rank=4", "lora.alpha=2"], CHECKS),
    "full": (["lora.rank=0"], ["resume", "packing", "precision", "meta_device"]),
    "scratch": (["model.from_scratch=true"], ["resume"]),
}


BRIEF = {"lora": ["resume", "packing", "plan"]}
CHOSEN = [
    pytest.param(case, mode, check, id=f"{case.name}-{mode}-{check}")
    for case in CASES
    for mode, (_, checks) in MODES.items()
    for check in (BRIEF.get(mode, []) if case.brief and not os.environ.get("EVERY_CHECK") else checks)
]


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    saved = cache(lambda case: case.save(tmp_path_factory.mktemp("model")))
    return cache(
        lambda case, mode: Contract([*saved(case), *MODES[mode][0]], tmp_path_factory.mktemp(mode), partial(finish, 2))
    )


@pytest.mark.parametrize(("case", "mode", "check"), CHOSEN)
def test_contract(contract, case, mode, check):
    getattr(contract(case, mode), f"check_{check}")()
