"""Helpers for loading pretrained encoders from a folder or a file."""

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
from reeltrain.model.weights.location import Location


def library_class(library: str, name: str) -> Any:
    """Returns a library's class, or asks for an upgrade: new models need newer versions than reeltrain does."""
    if (found := getattr(import_module(library), name, None)) is None:
        raise ReeltrainError(f"The installed {library} has no {name}. Run: pip install --upgrade {library}")
    return found


def significant(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config without the bookkeeping keys that saving adds, which do not change the output."""
    notes = ("_name_or_path", "_diffusers_version", "transformers_version", "dtype", "torch_dtype")
    return {key: config[key] for key in sorted(config) if key not in notes}


def component_files(location: Location) -> list[Path]:
    """Returns the config, index and weight files that a copy of the component needs."""
    weights = location.weight_files()
    tag = f".{location.variant}" if location.variant else ""
    indexes = list(location.path.glob(f"*{weights[0].suffix}.index{tag}.json"))
    return [location.path / "config.json", *indexes, *weights]


@contextmanager
def loading(location: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ReeltrainError(f"Cannot load {location}: {first_line(error)}. Download or copy it again.") from error


def read_pretrained(model_class: Any, location: Location, dtype: torch.dtype) -> nn.Module:
    """Calls transformers' `from_pretrained`, but refuses missing weights instead of initialising them at random."""
    location.weight_files()  # downloads them
    with loading(location):
        module, report = model_class.from_pretrained(
            location.path, dtype=dtype, variant=location.variant, output_loading_info=True
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):  # never used here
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
