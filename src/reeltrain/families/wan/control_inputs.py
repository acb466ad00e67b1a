"""Control videos, with the masks, frames and references that go with them, as Wan VACE and Fun control take them."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.conditioning.config import ConditioningConfig, ControlVideoConfig
from reeltrain.conditioning.first_frame import FIRST_ONLY, frame_request, outcomes, require_first_only, with_clean_start
from reeltrain.conditioning.inpaint import require_video_with_mask
from reeltrain.conditioning.references import References
from reeltrain.core.batch import Batch
from reeltrain.core.conditioning import Conditioning
from reeltrain.core.encoder import Autoencoder, Encoder, EncodeRequest, Tensors
from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.core.example import Example, Known, Pixels
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.rng import generator

_LATER_FRAMES = 4
"""How many later frames of a clip are cached as its possible references."""


class ControlInputs(NamedTuple):
    """The parts of an example that one pass gives the network."""

    shape: Shape
    clip: Pixels | None
    control: Pixels | None
    known: Known
    references: tuple[Pixels, ...] = ()

    @property
    def mask_key(self) -> str:
        first, last, mask = self.known
        return f"{self.shape} {first} {last} {mask and mask.key}"

    @property
    def keeps_nothing(self) -> bool:
        return not any(self.known)

    def mask(self) -> Tensor:
        """Returns the mask [T, H, W]: 1 where the video is generated, 0 where it is kept, or a grey between."""
        first, last, file = self.known
        mask = (file.load().mean(0) + 1) / 2 if file else torch.ones(self.shape)
        mask[[0] * first + [-1] * last] = 0
        return mask

    def kept(self, autoencoder: Autoencoder) -> EncodeRequest:
        """The clip, grey where it is generated."""
        return self._part(autoencoder, None if self.keeps_nothing else self.clip, generated=False)

    def guide(self, autoencoder: Autoencoder) -> EncodeRequest:
        """The control video, grey where the clip is kept."""
        if self.control and self.keeps_nothing:
            return EncodeRequest(autoencoder, self.control.key, self.control.load)
        return self._part(autoencoder, self.control, generated=True)

    def _part(self, autoencoder: Autoencoder, video: Pixels | None, *, generated: bool) -> EncodeRequest:
        if video is None:
            return EncodeRequest(autoencoder, f"grey {self.shape}", partial(torch.zeros, 3, *self.shape))
        key = f"{video.key} {'inside' if generated else 'outside'} {self.mask_key}"
        return EncodeRequest(autoencoder, key, lambda: video.load() * ((self.mask() > 0.5) == generated))


class Control(Conditioning):
    """A control video. It also covers `conditioning.first_frame` and `references`, which share its channels."""

    name = "control_video"
    reads_paired: Collection[str] = ("control", "mask")
    takes_mask = True
    """Whether the network takes a masked video, and so a last frame."""

    def __init__(self, config: ConditioningConfig, autoencoder: Autoencoder, geometry: Geometry) -> None:
        self._config, self._frames = config.control_video or ControlVideoConfig(), config.first_frame
        require_first_only(config.first_frame, self.takes_mask)
        if config.references and config.references.is_changed("positions"):
            raise ReeltrainError(
                "conditioning.references.positions: this model has its own place for references. Remove the key."
            )
        self.request_inputs = ["image", "last_image", *["video", "mask"] * self.takes_mask]
        self.request_inputs += ["references"] * bool(config.references)
        self._autoencoder = autoencoder
        self._references = References(config.references, autoencoder, geometry) if config.references else None

    @abstractmethod
    def requests(self, inputs: ControlInputs) -> dict[str, EncodeRequest]: ...

    @abstractmethod
    def with_condition(self, batch: Batch, parts: Mapping[str, Tensors], references: list[Tensor]) -> Batch:
        """Add the network's inputs. `parts` answer the `requests`, and `references` are latents [C, 1, H, W]."""

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        frames, options = self._frames, [self._drawn(example, None)]
        if example.known is None:
            options += [
                self._chosen(example, control, first, last)
                for control in outcomes(1 - self._config.dropout)
                for first in outcomes(1 - frames.dropout if frames else 0)
                for last in outcomes(frames.last if frames and first else 0)
            ]
            options += [self._chosen(example, True, False, False, (view,)) for view in options[0].references]
        own = {_name(request): request for inputs in options for request in self.requests(inputs).values()}
        return own | (self._references.encode(example) if self._references else {})

    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        inputs = self._drawn(example, rng)
        parts = {part: encoded[_name(request)] for part, request in self.requests(inputs).items()}
        return self.with_condition(batch, parts, [encoded[view.key]["mean"] for view in inputs.references])

    def pictures(self, example: Example) -> list[Tensor]:
        inputs = self._drawn(example, None)
        pictures = [inputs.control.load()] if inputs.control else []
        pictures += [] if inputs.keeps_nothing else [inputs.kept(self._autoencoder).load()]
        return pictures + (self._references.pictures(example) if self._references else [])

    def check_request(self, given: Mapping[str, Any]) -> None:
        refuse(("last_image" in given and not self.takes_mask, FIRST_ONLY))
        require_video_with_mask("video" in given, "mask" in given)

    def _drawn(self, example: Example, rng: np.random.Generator | None) -> ControlInputs:
        frames, drawn = self._frames, self._references.drawn(example, rng) if self._references else ()
        views = tuple(view for views in drawn for view in views)
        if rng is None:
            return self._chosen(example, True, frames is not None, frames is not None and frames.last > 0, views)
        control, first, last = rng.random(3).tolist()
        has_first = frames is not None and first >= frames.dropout
        has_last = frames is not None and has_first and last < frames.last
        return self._chosen(example, control >= self._config.dropout, has_first, has_last, views)

    def _chosen(
        self, example: Example, with_control: bool, first: bool, last: bool, views: tuple[Pixels, ...] = ()
    ) -> ControlInputs:
        moves = example.shape.frames > 1  # the first frame of a still would leave nothing to learn
        mask = example.paired.get("mask") if "mask" in self.reads_paired else None
        known = Known(first and moves, last and moves, mask) if example.known is None else example.known
        return ControlInputs(
            example.shape, example.clip, example.paired.get("control") if with_control else None, known, views
        )


class Vace(Control):
    """Gives the network "control_latents" [B, 2 C + cell, T, H, W], and "control_strength" [B].

    The channels are the kept video's latents, the masked control video's, and the mask's pixels. Each reference adds a
    frame to them and to the clip, where it is noised and scored. References are stored after the clip, in reverse, and
    "frame_offsets" moves them before it.
    """

    def __init__(self, config: ConditioningConfig, autoencoder: Autoencoder, geometry: Geometry) -> None:
        super().__init__(config, autoencoder, geometry)
        self._channels = MaskChannels(autoencoder.stride, folds_time=False)

    def requests(self, inputs: ControlInputs) -> dict[str, EncodeRequest]:
        mask = EncodeRequest(self._channels, inputs.mask_key, inputs.mask)
        return {"kept": inputs.kept(self._autoencoder), "guide": inputs.guide(self._autoencoder), "mask": mask}

    def with_condition(self, batch: Batch, parts: Mapping[str, Tensors], references: list[Tensor]) -> Batch:
        control = torch.cat([parts["kept"]["mean"], parts["guide"]["mean"], parts["mask"]["generated"] / 255])
        if references:
            pictures, frames, count = torch.cat(references[::-1], dim=1), control.shape[1], len(references)
            as_control = functional.pad(pictures, (0, 0, 0, 0, 0, 0, 0, len(control) - len(pictures)))
            control = torch.cat([control, as_control], dim=1)
            offsets = torch.tensor([[(count, 0, 0)] * frames + [(-frames, 0, 0)] * count])
            batch = replace(batch, latents=torch.cat([batch.latents, pictures[None]], dim=2))
            batch = batch.with_inputs(frame_offsets=offsets)
        return batch.with_inputs(control_latents=control[None], control_strength=torch.tensor([self._config.strength]))

    def check_request(self, given: Mapping[str, Any]) -> None:
        masks_control = "mask" in given and "control" in given
        require_video_with_mask("video" in given or masks_control, "mask" in given)

    def arrange_noise(self, noise: Tensor, example: Example) -> Tensor:
        """The references come first in time, and so get the first of the noise, as in diffusers."""
        return noise.roll(-sum(map(len, example.references)), 2)


class FunControl(Control):
    """Gives the network "condition_latents": those of the control video, and then what is known of the clip.

    For Wan 2.1 that is the first frame's latent, alone. For 2.2 it is a mask channel for each frame of a latent frame,
    and the latents of the masked clip. Whatever is not given is zeros, as are "reference_latents" [B, C, 1, H, W] and
    "image_tokens" [B, L, D], which are CLIP's of the reference, or else of the first frame.
    """

    def __init__(
        self,
        config: ConditioningConfig,
        autoencoder: Autoencoder,
        geometry: Geometry,
        image_encoder: Encoder | None,
        *,
        takes_mask: bool,
        clean_start: bool,
    ) -> None:
        """`clean_start` makes a given first frame replace the noisy one, at time zero."""
        self.takes_mask, self._clean_start, self._image_encoder = takes_mask, clean_start, image_encoder
        super().__init__(config, autoencoder, geometry)
        if config.references and config.references.slots > 1:
            raise ReeltrainError(
                "conditioning.references: this model takes one picture. Set its identities and views to 1."
            )
        self._channels = MaskChannels(autoencoder.stride, folds_time=True)
        self.reads_paired = ("control", "mask") if takes_mask else ("control",)
        self._reference_config = config.references

    def encode(self, example: Example) -> dict[str, EncodeRequest]:
        encodings = super().encode(example)
        for frame in self._own_frames(example):
            encodings[frame.key] = EncodeRequest(self._autoencoder, frame.key, frame.load)
            inputs = self._chosen(example, False, False, False, (frame,))
            encodings |= {_name(request): request for request in self.requests(inputs).values()}
        return encodings

    def _own_frames(self, example: Example) -> list[Pixels]:
        """Returns the frames that may stand in for a missing reference: the first, and one from each later stretch."""
        config, clip, count = self._reference_config, example.clip, example.shape.frames
        if not (config and clip and count > 1) or config.later_frame is None or example.references or example.known:
            return []
        stretches = np.array_split(np.arange(1, count), min(_LATER_FRAMES, count - 1)) if config.later_frame else []
        later = [int(generator(clip.key, "reference", place).choice(each)) for place, each in enumerate(stretches)]
        requests = (frame_request(self._autoencoder, clip, index) for index in (0, *later))
        return [Pixels(request.key, request.load) for request in requests]

    def _drawn(self, example: Example, rng: np.random.Generator | None) -> ControlInputs:
        inputs, config = super()._drawn(example, rng), self._reference_config
        if rng is None or config is None or not (frames := self._own_frames(example)):
            return inputs
        is_later = rng.random() < (config.later_frame or 0)
        frame = frames[rng.integers(1, len(frames)) if is_later else 0]
        if is_later and not self.takes_mask:  # in VideoX-Fun's 2.1, one picture is both reference and start
            inputs = inputs._replace(known=inputs.known._replace(first=False))
        return inputs._replace(references=(frame,) if rng.random() >= config.dropout else ())

    def requests(self, inputs: ControlInputs) -> dict[str, EncodeRequest]:
        autoencoder, control, requests = self._autoencoder, inputs.control, {}
        if control:
            requests["control"] = EncodeRequest(autoencoder, control.key, control.load)
        if self.takes_mask and not inputs.keeps_nothing:
            requests |= {
                "kept": inputs.kept(autoencoder),
                "mask": EncodeRequest(self._channels, inputs.mask_key, inputs.mask),
            }
        elif inputs.clip and inputs.known.first:
            requests["first"] = frame_request(autoencoder, inputs.clip, 0)
        seen = inputs.references[0] if inputs.references else inputs.clip if inputs.known.first else None
        if self._image_encoder and seen:
            requests["image"] = frame_request(self._image_encoder, seen, 0)
        return requests

    def with_condition(self, batch: Batch, parts: Mapping[str, Tensors], references: list[Tensor]) -> Batch:
        zeros = torch.zeros_like(batch.latents[0])
        control = parts["control"]["mean"] if "control" in parts else zeros
        rest = zeros.new_zeros(len(zeros) + self.takes_mask * self._autoencoder.stride.frames, *zeros.shape[1:])
        if "first" in parts:
            rest[:, :1] = parts["first"]["mean"]
        elif "mask" in parts and (known := 1 - parts["mask"]["generated"] / 255).any():
            rest = torch.cat([known, parts["kept"]["mean"]])
            if self._clean_start and known[:, 0].min() == 1 and known.shape[1] > 1:
                batch = with_clean_start(batch, parts["kept"]["mean"][:, :1])
        inputs = {"condition_latents": torch.cat([control, rest])}
        inputs |= {"reference_latents": references[0]} if references else {}
        if encoder := self._image_encoder:
            tokens = parts["image"]["tokens"] if "image" in parts else encoder.placeholder(zeros)["tokens"]
            inputs["image_tokens"] = tokens
        return batch.with_inputs(**{name: value[None] for name, value in inputs.items()})


class MaskChannels(Encoder):
    """Folds a mask [T, H, W] into "generated" channels of the latent's size, 0 to 255. An `Encoder`, to be cached."""

    role = "control-masks"

    def __init__(self, stride: Shape, *, folds_time: bool) -> None:
        """A cell's channels are its frames if it `folds_time`, and else the pixels of one of its frames."""
        self._stride, self._folds_time = stride, folds_time

    def settings(self) -> dict[str, Any]:
        return {"stride": self._stride, "folds": "time" if self._folds_time else "space"}

    def encode(self, value: Tensor) -> Tensors:
        stride, cells = self._stride, Geometry(stride=self._stride).latent_shape(Shape(*value.shape))
        if self._folds_time:
            small = functional.interpolate((value > 0.5).float()[None], cells[1:], mode="bilinear")[0]
            # The first frame has a latent frame to itself, and so fills all of that one's channels.
            frames = torch.cat([small[:1].expand(stride.frames - 1, -1, -1), small])
            by_frame = 255 * frames.unflatten(0, (-1, stride.frames))
        else:
            nearest = functional.interpolate(value[None, None], (cells.frames, *value.shape[1:]), mode="nearest-exact")
            pixels = (255 * nearest[0]).round().to(torch.uint8)  # in fp32, they would be four times the clip's latents
            by_frame = functional.pixel_unshuffle(pixels.transpose(0, 1), stride.height)
        return {"generated": by_frame.transpose(0, 1).contiguous()}


def _name(request: EncodeRequest) -> str:
    return f"{request.encoder.role} {request.key}"
