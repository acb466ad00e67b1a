"""MiniMax-H3's captions with the given frames or the references, which go through its text encoder together."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from reeltrain.conditioning.captions import pick_caption
from reeltrain.conditioning.config import ConditioningConfig, ReferencesConfig, TextConfig
from reeltrain.conditioning.first_frame import frame_request
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, EncodeRequest, Tensors, TextEncoder
from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.core.example import Example, Pixels
from reeltrain.core.geometry import Geometry
from reeltrain.families.minimax.encoders import TEXT_TAG, Captioned, ChunkedVae, QwenVl

KEYFRAME_TIME = 0.001


class CaptionAndFrames(Conditioning):
    """Gives the network "text", its "tags", "keyframes" [1, C, K, H, W], and "ends" (true for a last frame)."""

    name = "text"

    def __init__(self, config: ConditioningConfig, encoder: TextEncoder, autoencoder: Autoencoder) -> None:
        self._dropout, self._frames = (config.text or TextConfig()).dropout, config.first_frame
        self._encoder, self._autoencoder = encoder, autoencoder
        self.request_inputs = ("prompt", "image", "last_image") if self._frames else ("prompt",)
        self.needs_cache = bool(config.first_frame or config.references)
        if self.needs_cache and isinstance(encoder, QwenVl) and not encoder.sees_images:
            raise ReeltrainError(
                f"model.text_encoder: {encoder.location} has no vision tower, which frames and references need. Put "
                "its mmproj GGUF file beside it, or name ComfyUI's safetensors file."
            )

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        captions, choices = [*(example.captions or ("",)), *[""] * bool(self._dropout)], self._choices(example)
        texts = {f"{ends} {text}": self._request(example, text, ends) for text in captions for ends in choices}
        ends = {end for chosen in choices for end in chosen} if example.clip else set()
        return texts | {str(end): frame_request(self._autoencoder, example.clip, end) for end in ends if example.clip}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        # The frames are drawn first, so that a pass with another caption has the same ones.
        choices, empty = self._choices(example), batch.latents[:, :, :0]
        ends = list(choices)[-1 if rng is None else rng.choice(len(choices), p=list(choices.values()))]
        keyframes = torch.cat([empty, *(self._keyframe(encoded[str(end)], rng)[None] for end in ends)], dim=2)
        dropped = rng is not None and rng.random() < self._dropout
        text = encoded[f"{ends} {'' if dropped else pick_caption(example, rng)}"]
        is_last = torch.tensor([[end == -1 for end in ends]], dtype=torch.bool)
        return batch.with_inputs(**_text_inputs(text), keyframes=keyframes, ends=is_last)

    def pictures(self, example: Example) -> list[Tensor]:
        return [example.clip.load()[:, [end]] for end in list(self._choices(example))[-1] if example.clip]

    def _choices(self, example: Example) -> dict[tuple[int, ...], float]:
        """Returns the probability of each set of given frames, by their indices. The largest set comes last."""
        if example.known is not None:
            return {(0,) * example.known.first + (-1,) * example.known.last: 1.0}
        if (frames := self._frames) is None or example.shape.frames == 1:
            return {(): 1.0}
        given = 1 - frames.dropout
        shares = {(): frames.dropout, (0,): given * (1 - frames.last), (0, -1): given * frames.last}
        return {ends: share for ends, share in shares.items() if share}

    def _request(self, example: Example, caption: str, ends: tuple[int, ...]) -> EncodeRequest:
        if not (ends and (clip := example.clip) and isinstance(self._encoder, QwenVl)):
            return EncodeRequest(self._encoder, caption, lambda: caption)
        key = f"\0{clip.key} frames {ends} {caption}"
        return EncodeRequest(self._encoder, key, lambda: Captioned(caption, clip.load()[:, ends].split(1, dim=1)))

    def _keyframe(self, encoded: Tensors, rng: np.random.Generator | None) -> Tensor:
        vae = self._autoencoder
        latents = vae.keyframe(encoded) if isinstance(vae, ChunkedVae) else encoded["mean"]
        generator = torch.Generator().manual_seed(0 if rng is None else int(rng.integers(2**32)))
        return latents.lerp(torch.randn(latents.shape, generator=generator), KEYFRAME_TIME)


class CaptionAndReferences(CaptionAndFrames):
    """Gives the network "text", its "tags", and the references as "keyframes", in the order that the text has them."""

    def __init__(self, config: ConditioningConfig, encoder: TextEncoder, autoencoder: Autoencoder) -> None:
        super().__init__(config, encoder, autoencoder)
        self._references = references = config.references or ReferencesConfig()
        self.request_inputs = ("prompt", "references")
        refuse(
            (config.first_frame, "MiniMax-H3 takes conditioning.references or conditioning.first_frame. Remove one."),
            *(
                (references.is_changed(key), f"conditioning.references.{key} has no effect on MiniMax-H3. Remove it.")
                for key in ("positions", "count_weights", "patch_mask", "patch_size")
            ),
        )

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        captions, views = [*(example.captions or ("",)), *[""] * bool(self._dropout)], _views(example)
        options = [views, *[()] * bool(self._references.dropout)]
        texts = {f"{len(shown)} {text}": self._with_views(text, shown) for text in captions for shown in options}
        return texts | {f"\0{view.key}": EncodeRequest(self._autoencoder, view.key, view.load) for view in views}

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        views = () if rng is not None and rng.random() < self._references.dropout else _views(example)
        latents = [self._keyframe(encoded[f"\0{view.key}"], rng)[None] for view in views]
        dropped = rng is not None and rng.random() < self._dropout
        text = encoded[f"{len(views)} {'' if dropped else pick_caption(example, rng)}"]
        return batch.with_inputs(**_text_inputs(text), keyframes=torch.cat([batch.latents[:, :, :0], *latents], dim=2))

    def pictures(self, example: Example) -> list[Tensor]:
        return [view.load() for view in _views(example)]

    def training_geometry(self, geometry: Geometry) -> Geometry:
        return replace(geometry, extra_frames=geometry.extra_frames + self._references.slots)

    def _with_views(self, caption: str, views: tuple[Pixels, ...]) -> EncodeRequest:
        if not (views and isinstance(self._encoder, QwenVl)):
            return EncodeRequest(self._encoder, caption, lambda: caption)
        key = f"\0references {[view.key for view in views]} {caption}"
        return EncodeRequest(self._encoder, key, lambda: Captioned(caption, tuple(view.load() for view in views)))


def _views(example: Example) -> tuple[Pixels, ...]:
    return tuple(view for views in example.references for view in views)


def _text_inputs(text: Tensors) -> Tensors:
    return {"text": text["text"][None], "tags": text.get("tags", torch.full((len(text["text"]),), TEXT_TAG))[None]}
