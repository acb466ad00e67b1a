"""Helpers for loading pretrained encoders from a folder or a file."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import write_json
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights, dequantised
from reeltrain.model.weights.writing import copy_files, write_weights


def library_class(library: str, name: str) -> Any:
    """Returns a library's class, or asks for an upgrade: new models need newer versions than reeltrain does."""
    if (found := getattr(import_module(library), name, None)) is None:
        raise ReeltrainError(f"The installed {library} has no {name}. Run: pip install --upgrade {library}")
    return found


def significant(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config without the bookkeeping keys that saving adds, which do not change the output."""
    notes = ("_name_or_path", "_diffusers_version", "transformers_version", "dtype", "torch_dtype")
    return {key: config[key] for key in sorted(config) if key not in notes}


def save_component(location: Location, folder: Path, dtype: torch.dtype, stem: str = "diffusion_pytorch_model") -> None:
    """Copies a component's folder, or writes a single file's network as such a folder, in `dtype`."""
    if location.is_file or location.component:
        write_json(folder / "config.json", location.config())
        write_weights(folder, location.weights(), dtype, stem=stem)
        return
    weights, tag = location.weight_files(), f".{location.variant}" if location.variant else ""
    indexes = list(location.path.glob(f"*{weights[0].suffix}.index{tag}.json"))
    copy_files([location.path / "config.json", *indexes, *weights], folder, location.variant)


@contextmanager
def loading(location: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ReeltrainError(f"Cannot load {location}: {first_line(error)}. Download or copy it again.") from error


def read_pretrained(model_class: Any, location: Location, dtype: torch.dtype, unused: str = r"^pooler\.") -> nn.Module:
    """Calls transformers' `from_pretrained`, but refuses missing weights, unless their names match `unused`."""
    location.weight_files()  # downloads them
    source: dict[str, Any] = {"pretrained_model_name_or_path": location.path, "variant": location.variant}
    if location.is_file:
        state = {name: tensor.to(dtype) for name, tensor in location.weights().items()}
        config = model_class.config_class.from_dict(location.config())
        source = {"pretrained_model_name_or_path": None, "config": config, "state_dict": state}
    with loading(location):
        module, report = model_class.from_pretrained(**source, dtype=dtype, output_loading_info=True)
    if missing := sorted(key for key in report["missing_keys"] if not re.search(unused, key)):
        raise ReeltrainError(f"{location} lacks {len(missing)} weights ({missing[0]}). Download it again.")
    return module


def count_values(build: Callable[[], nn.Module]) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in build().parameters())


def build_with(
    build: Callable[[], nn.Module], weights: Mapping[str, Tensor], dtype: torch.dtype, location: Location
) -> nn.Module:
    """Builds a module from `weights` without initialising it first. A missing or misshapen tensor is an error."""
    with init_empty_weights(include_buffers=False):
        module = build()
    state = {}
    for name, expected in module.state_dict().items():
        tensor = weights.get(name)
        if tensor is None or tensor.shape != expected.shape:
            raise ReeltrainError(
                f"{location} does not fit its config: {name} is missing or has another shape. Download it again."
            )
        state[name] = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
    module.load_state_dict(state, assign=True)
    return module


def file_weights(file: Location, *prefixes: str) -> Weights:
    """Returns a single file's weights, dequantised. In an all-in-one file, they lie under one of `prefixes`."""
    stored = file.weights()
    prefix = next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in stored)), "")
    return dequantised(stored.inside(prefix), str(file))
