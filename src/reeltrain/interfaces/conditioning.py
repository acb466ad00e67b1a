"""What a model is told about a clip, built by the same code in training and sampling."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.encoder import Encoding, Tensors
from reeltrain.interfaces.example import Example


class Conditioning(ABC):
    name: str
    """Its key under `conditioning` in a recipe, and the purpose that keys its randomness."""

    def encode(self, example: Example) -> Mapping[str, Encoding]:
        """What must be encoded for this example. It is deterministic, so the results are cached."""
        return {}

    @abstractmethod
    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        """Add the condition to a batch of one sample. Sampling passes no generator: nothing is then dropped."""
