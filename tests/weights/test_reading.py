import pytest
import torch
from safetensors.torch import save_file

from reeltrain.core.errors import ReeltrainError
from reeltrain.model.weights.reading import read_tensor


def test_a_file_that_moves_between_its_header_and_its_tensors_is_named(tmp_path, monkeypatch):
    save_file({"weight": torch.ones(2)}, file := tmp_path / "a.safetensors")
    mapped = torch.UntypedStorage.from_file

    def moved_first(*arguments, **options):
        file.rename(tmp_path / "elsewhere")
        return mapped(*arguments, **options)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", moved_first)
    with pytest.raises(ReeltrainError, match=r"Cannot read .*a\.safetensors: unable to open file"):
        read_tensor(file, "weight")
