"""What every family must do."""

from functools import partial

import pytest

from reeltrain.contract import CHECKS, Contract
from tests.families.case import every_case
from tests.support.jobs import finish

CASES = every_case()
MODES = {
    "lora": (["lora.rank=4", "lora.alpha=2"], CHECKS),
    "full": (["lora.rank=0"], ["resume", "packing", "precision", "meta_device"]),
    "scratch": (["model.from_scratch=true"], ["resume"]),
}


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def contracts(request, tmp_path_factory):
    model = request.param.save(tmp_path_factory.mktemp("model"))
    return {
        mode: Contract([*model, *keys], tmp_path_factory.mktemp(mode), partial(finish, 2))
        for mode, (keys, _) in MODES.items()
    }


@pytest.mark.parametrize(("mode", "check"), [(mode, check) for mode, (_, checks) in MODES.items() for check in checks])
def test_contract(contracts, mode, check):
    getattr(contracts[mode], f"check_{check}")()
