import pytest
import torch
from safetensors.torch import save_file

from reeltrain.core.errors import ReeltrainError
from reeltrain.model.weights.reading import read_weights


def test_a_file_that_moves_between_its_header_and_its_tensors_is_named(tmp_path):
    save_file({"weight": torch.ones(2)}, file := tmp_path / "a.safetensors")
    weights = read_weights([file])
    file.rename(tmp_path / "elsewhere")
    with pytest.raises(ReeltrainError, match=r"Cannot read .*a\.safetensors"):
        weights["weight"]
