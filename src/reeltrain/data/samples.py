"""From an example to a batch of one: its latents and its conditions, from the cache or encoded on the spot."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from reeltrain.interfaces.batch import Batch
from reeltrain.interfaces.conditioning import Conditioning
from reeltrain.interfaces.encoder import Autoencoder, Encoding, Tensors
from reeltrain.interfaces.example import Example
from reeltrain.interfaces.geometry import Geometry
from reeltrain.rng import Slot

Fetch = Callable[[Encoding], Tensors]


@dataclass(frozen=True)
class SampleBuilder:
    geometry: Geometry
    autoencoder: Autoencoder
    conditionings: Sequence[Conditioning]
    drops: bool = True
    """Whether conditionings draw at random, as in training."""

    def clip_encodings(self, example: Example) -> list[Encoding]:
        """One for each shot, so that the VAE blends none into the next."""
        return [Encoding(self.autoencoder, part.clip.key, part.clip.load) for part in example.parts if part.clip]

    def encodings(self, example: Example, *, with_clip: bool = True) -> Iterator[Encoding]:
        for conditioning in self.conditionings:
            yield from conditioning.encode(example).values()
        if with_clip:
            yield from self.clip_encodings(example)

    def build(self, example: Example, fetch: Fetch, slot: Slot | None) -> Batch:
        """With no slot, as in sampling, nothing is drawn or dropped and the latents start as zeros."""
        if slot is None:
            latents = torch.zeros(self.geometry.channels, *self.geometry.latent_shape(example.shape))
        else:
            parts = [fetch(encoding) for encoding in self.clip_encodings(example)]
            rng = slot.generator("posterior") if "std" in parts[0] else None
            latents = torch.cat([self.autoencoder.latents(part, rng) for part in parts], dim=1)
        batch = Batch(latents[None], ids=(slot.index if slot else 0,))
        for conditioning in self.conditionings:
            results = _OnDemand(conditioning.encode(example), fetch)
            batch = conditioning.apply(
                batch, example, results, slot.generator(conditioning.name) if slot and self.drops else None
            )
        return batch


class _OnDemand(Mapping[str, Tensors]):
    """Of a clip's several captions, only the one that is drawn is read."""

    def __init__(self, encodings: Mapping[str, Encoding], fetch: Fetch) -> None:
        self._encodings = encodings
        self._fetch = fetch

    def __getitem__(self, name: str) -> Tensors:
        return self._fetch(self._encodings[name])

    def __contains__(self, name: object) -> bool:
        return name in self._encodings

    def __iter__(self) -> Iterator[str]:
        return iter(self._encodings)

    def __len__(self) -> int:
        return len(self._encodings)
