import threading

import pytest
import torch
from safetensors.torch import save_file

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of, file_digest
from reeltrain.data.cache import folder
from reeltrain.data.cache.cache import Cache
from reeltrain.model.weights import reading
from reeltrain.model.weights.reading import read_ahead, read_weights


def test_a_file_that_moves_between_its_header_and_its_tensors_is_named(tmp_path):
    save_file({"weight": torch.ones(2)}, file := tmp_path / "a.safetensors")
    weights = read_weights([file])
    file.rename(tmp_path / "elsewhere")
    with pytest.raises(ReeltrainError, match=r"Cannot read .*a\.safetensors"):
        weights["weight"]


def test_every_format_reads_as_the_library_reads_it(tmp_path):
    kinds = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64, torch.int8, torch.bool)
    shapes = ((), (0, 3), (3,), (5, 7))
    tensors = {f"{kind} {shape}": (3 * torch.randn(shape)).to(kind) for kind in kinds for shape in shapes}
    save_file(tensors, file := tmp_path / "a.safetensors")
    weights = read_weights([file])
    for (name, expected), found in zip(tensors.items(), read_ahead(weights, tensors), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        assert torch.equal(found.double(), expected.double()), name


def test_a_header_is_parsed_once_and_again_when_the_file_changes(tmp_path, monkeypatch):
    save_file({f"{number}": torch.ones(2) for number in range(9)}, file := tmp_path / "a.safetensors")
    weights = read_weights([file])
    with monkeypatch.context() as patch:
        patch.delattr(reading, "safe_open")
        assert sum(weights.values()).tolist() == [9, 9]
    save_file({"8": torch.full((2,), 5.0)}, file, {"step": "1000"})
    assert weights["8"].tolist() == [5, 5]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ReeltrainError, match="Download or copy it again"):
        weights["8"]


def test_a_models_files_are_hashed_side_by_side_to_the_same_digest(tmp_path, monkeypatch):
    files, together = [tmp_path / f"{number}" for number in range(3)], threading.Barrier(3, timeout=60)
    for file in files:
        file.write_text(file.name)
    expected = digest_of([file_digest(file) for file in files])
    monkeypatch.setattr(folder, "file_digest", lambda file: (together.wait(), file_digest(file))[1])
    cache = Cache(folder.CacheFolder(tmp_path / "cache"))
    assert cache.digest_of_files(files) == expected
    with pytest.raises(FileNotFoundError):
        cache.digest_of_files([*files, tmp_path / "gone"])
