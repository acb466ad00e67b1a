"""Where a run's encoded tensors come from: the cache, or encoders that stay loaded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from reeltrain.cache.cache import Cache, encode_finite
from reeltrain.data.samples import Fetch
from reeltrain.interfaces.encoder import Encoding, Tensors, TextEncoder


@dataclass(frozen=True)
class Supply:
    cache: Cache
    device: torch.device
    live: bool = False
    """Whether pictures are encoded at every step. Text is the same each time, so it is cached either way."""
    offload: bool = False
    """Whether live encoders leave the device after each use."""

    def is_cached(self, encoding: Encoding) -> bool:
        return not self.live or isinstance(encoding.encoder, TextEncoder)

    def decode_ahead(self, encodings: Iterable[Encoding]) -> Fetch:
        """Do now what needs no device. The returned function does the rest, and belongs on the main thread if live."""
        if not self.live:
            return self.cache.get
        values: dict[str, Any] = {
            encoding.key: encoding.load() for encoding in encodings if not self.is_cached(encoding)
        }
        results: dict[tuple[str, str], Tensors] = {}

        def fetch(encoding: Encoding) -> Tensors:
            if self.is_cached(encoding):
                return self.cache.get(encoding)
            encoder = encoding.encoder
            if (encoder.role, encoding.key) not in results:
                with encoder.in_use:
                    encoder.load(self.device)
                    results[encoder.role, encoding.key] = encode_finite(encoder, values[encoding.key])
                    if self.offload:
                        encoder.load(torch.device("cpu"))
            return results[encoder.role, encoding.key]

        return fetch
