"""What a model is told about a clip, built by the same code in training and sampling."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from reeltrain.core.batch import Batch
from reeltrain.core.encoder import EncodeRequest, Tensors
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry
from reeltrain.core.section import Section


class Conditioning(ABC):
    name: str
    """The key under `conditioning` in a recipe. It also keys this conditioning's random draws."""
    Config: ClassVar[type[Section]] = Section
    """A plug-in's own keys, under `conditioning.NAME`."""
    reads_paired: Collection[str] = ()
    """The entries of `Example.paired` to load, such as "control"."""
    request_inputs: Collection[str] = ()
    """The inputs of a sampling request that are read: "prompt", "label", "shots", "image", "last_image", "video",
    "mask" or "references". "control" follows from `reads_paired`. An input that nothing reads is refused."""
    needs_cache = False
    """Whether pixels reach the text encoder, which rules out `cache.latents=false`."""

    def __init__(self, config: Any = None, family: Any = None) -> None:
        """A plug-in gets an instance of its `Config`, and the model's `Family`."""
        self.config, self.family = config, family

    def encode(self, example: Example) -> Mapping[str, EncodeRequest]:
        """Returns what must be encoded for this example. It must be deterministic, since the results are cached."""
        return {}

    @abstractmethod
    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        """Add the condition to a batch of one sample. Sampling passes no generator: nothing is then dropped."""

    def pictures(self, example: Example) -> list[Tensor]:
        """Returns the inputs to show in previews: [3, T, H, W] in [-1, 1]."""
        return []

    def check_request(self, given: Mapping[str, Any]) -> None:
        """Raise `ReeltrainError` if a sampling request with these inputs cannot be served."""
        return

    def negative_example(self, example: Example) -> Example:
        """Returns the example as the negative pass of classifier-free guidance sees it, apart from its caption."""
        return example

    def training_geometry(self, geometry: Geometry) -> Geometry:
        """Returns the geometry with whatever this conditioning adds to each sample, for packing and for `plan`."""
        return geometry

    def context_tokens(self, example: Example) -> int:
        """Returns how many more tokens count towards the scheduler's timestep shift."""
        return 0

    def arrange_noise(self, noise: Tensor, example: Example) -> Tensor:
        """Returns a sample's starting noise [B, C, T, H, W] in the order of the batch's frames."""
        return noise

    def finish_latents(self, latents: Tensor) -> Tensor:
        """Returns the sampled latents [B, C, T, H, W] as they are to be decoded."""
        return latents
