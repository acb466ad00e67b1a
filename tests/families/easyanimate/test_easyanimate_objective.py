import pytest

from reeltrain.core.errors import ReeltrainError
from reeltrain.families.easyanimate.family import objective_defaults


@pytest.mark.parametrize(
    "scheduler", [{}, {"prediction_type": "flow_prediction"}, {"beta_schedule": "sigmoid"}, {"trained_betas": [0.1]}]
)
def test_v5_refuses_a_scheduler_without_a_known_noise_schedule(scheduler):
    with pytest.raises(ReeltrainError, match=r"scheduler_config\.json"):
        objective_defaults(scheduler, "model", is_v5=True)
