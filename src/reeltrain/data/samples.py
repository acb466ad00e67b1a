"""Builds a batch of one from an example, out of the cache or by encoding on the fly."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import AudioEncoder, Autoencoder, EncodeRequest, Tensors, TextEncoder
from reeltrain.core.example import Example
from reeltrain.core.geometry import Geometry
from reeltrain.core.rng import Slot
from reeltrain.data.cache.cache import Cache, encode_finite
from reeltrain.data.paired import REJECTED
from reeltrain.data.sound import SOUND
from reeltrain.diffusion.path import normal
from reeltrain.encoders.placing import on_device

Fetch = Callable[[EncodeRequest], Tensors]
_STILL_FPS = 24.0


@dataclass(frozen=True)
class SampleBuilder:
    geometry: Geometry
    autoencoder: Autoencoder
    conditionings: Sequence[Conditioning]
    for_losses: Sequence[Conditioning] = ()
    """The conditionings that only training needs: loss masks, and the losses' targets."""
    drops: bool = True
    """Whether conditionings draw at random, as in training."""
    audio_encoder: AudioEncoder | None = None
    with_clips: bool = True
    """False for a method that makes its own videos. The latents are then zeros, as in sampling."""
    with_rejected: bool = False

    def clip_encodings(self, example: Example) -> list[EncodeRequest]:
        """Returns a request for each shot, so that the VAE does not blend shots."""
        parts = example.parts if self.with_clips else ()
        return [EncodeRequest(self.autoencoder, part.clip.key, part.clip.load) for part in parts if part.clip]

    @property
    def paired_roles(self) -> set[str]:
        roles = {role for each in (*self.conditionings, *self.for_losses) for role in each.reads_paired}
        return roles | {
            role for role, is_read in ((SOUND, self.audio_encoder), (REJECTED, self.with_rejected)) if is_read
        }

    def encodings(self, example: Example, *, training: bool = True) -> Iterator[EncodeRequest]:
        for conditioning in (*self.conditionings, *(self.for_losses if training else ())):
            yield from conditioning.encode(example).values()
        if training and self.with_clips:
            yield from self.clip_encodings(example)
            if self.audio_encoder:
                yield _sound_request(self.audio_encoder, example)
            if example.rejected:
                yield from self.encodings(example.rejected)

    def build(self, example: Example, fetch: Fetch, slot: Slot | None) -> Batch:
        """Returns the example's batch. Sampling passes no slot: nothing is then random, and the latents are zeros."""
        if slot is None or not self.with_clips:
            latents = torch.zeros(self.geometry.channels, *self.geometry.latent_shape(example.shape))
        else:
            parts = [fetch(encoding) for encoding in self.clip_encodings(example)]
            rng = slot.generator("posterior") if "std" in parts[0] else None
            latents = torch.cat([self.autoencoder.latents(part, rng) for part in parts], dim=1)
        batch = Batch(latents[None], ids=(slot.index if slot else 0,), slots=(slot,) if slot else ())
        if self.audio_encoder:
            batch = replace(batch, audio=_audio(self.audio_encoder, example, fetch, slot if self.with_clips else None))
        for conditioning in (*self.conditionings, *(self.for_losses if slot else ())):
            results = _OnDemand(conditioning.encode(example), fetch)
            batch = conditioning.apply(
                batch, example, results, slot.generator(conditioning.name) if slot and self.drops else None
            )
        return (
            replace(batch, rejected=self.build(example.rejected, fetch, slot)) if slot and example.rejected else batch
        )


def _audio(encoder: AudioEncoder, example: Example, fetch: Fetch, slot: Slot | None) -> Batch:
    """Returns the audio stream. A clip with no sound gets silence, which the loss skips."""
    if slot is None:
        return Batch(torch.zeros(1, *_audio_shape(encoder, example)), {"heard": torch.tensor([True])})
    latents, is_heard = fetch(_sound_request(encoder, example))["mean"][None], example.sound is not None
    weight, noise = torch.full_like(latents[:, :1], is_heard), normal(latents.shape, slot, "audio noise")
    return Batch(latents, {"heard": torch.tensor([is_heard])}, weight=weight, targets={"noise": noise})


def _audio_shape(encoder: AudioEncoder, example: Example) -> tuple[int, ...]:
    return encoder.latent_shape(example.shape.frames / (example.fps or _STILL_FPS))


def _sound_request(encoder: AudioEncoder, example: Example) -> EncodeRequest:
    sound, samples = example.sound, _audio_shape(encoder, example)[1] * encoder.hop

    def load() -> Tensor:
        wave = sound.load(encoder.rate) if sound else torch.zeros(2, samples)
        return functional.pad(wave, (0, samples - wave.shape[1]))  # to whole latent frames

    return EncodeRequest(encoder, f"{sound.key if sound else 'silence'} {samples}", load)


class _OnDemand(Mapping[str, Tensors]):
    """Fetches lazily, so that only the drawn caption is read."""

    def __init__(self, encodings: Mapping[str, EncodeRequest], fetch: Fetch) -> None:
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


@dataclass(frozen=True)
class EncodingSource:
    cache: Cache
    device: torch.device
    live: bool = False
    """Whether pixels are encoded at every step. Text is always cached."""
    offload: bool = False
    """Whether live encoders leave the device after each use."""

    def is_cached(self, encoding: EncodeRequest) -> bool:
        return not self.live or isinstance(encoding.encoder, TextEncoder)

    def decode_ahead(self, encodings: Iterable[EncodeRequest]) -> Fetch:
        """Decodes the videos, or fetches their stored latents, now. Returns the function that gives the encodings,
        which must run on the main thread if `live`."""
        if not self.live:
            return self.cache.read_ahead(encodings)
        values = {encoding.key: encoding.load() for encoding in encodings if not self.is_cached(encoding)}
        results: dict[tuple[str, str], Tensors] = {}

        def fetch(encoding: EncodeRequest) -> Tensors:
            if self.is_cached(encoding):
                return self.cache.get(encoding)
            encoder = encoding.encoder
            if (encoder.role, encoding.key) not in results:
                with on_device(encoder, self.device, None, then="host" if self.offload else "stay"):
                    results[encoder.role, encoding.key] = encode_finite(encoder, values[encoding.key])
            return results[encoder.role, encoding.key]

        return fetch
