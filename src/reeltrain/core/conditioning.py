"""What a model is told about a clip, built by the same code in training and sampling."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from reeltrain.core.batch import Batch
from reeltrain.core.encoder import Encoder, EncodeRequest, Tensors
from reeltrain.core.example import Example
from reeltrain.core.section import Section


class Conditioning(ABC):
    name: str
    """Its key under `conditioning` in a recipe, and the purpose that keys its randomness."""
    Config: ClassVar[type[Section]] = Section
    """A plug-in's own keys, under `conditioning.NAME`."""
    reads_paired: Collection[str] = ()
    """The entries of `Example.paired` that it needs, such as "control". Others are not read from the data."""

    def __init__(self, config: Any = None, family: Any = None) -> None:
        """How a plug-in is made: from an instance of its `Config`, and the model's `Family`."""
        self.config, self.family = config, family

    def encode(self, example: Example) -> Mapping[str, EncodeRequest]:
        """What must be encoded for this example. It is deterministic, so the results are cached."""
        return {}

    @abstractmethod
    def apply(
        self, batch: Batch, example: Example, encoded: Mapping[str, Tensors], rng: np.random.Generator | None
    ) -> Batch:
        """Add the condition to a batch of one sample. Sampling passes no generator: nothing is then dropped."""

    def pictures(self, example: Example) -> list[Tensor]:
        """What it shows the model when sampling, for people to look at: clips or stills, [3, T, H, W] in [-1, 1]."""
        return []


class FrameInput(NamedTuple):
    """How a network takes the frames that a clip starts or ends with."""

    in_channels: bool
    """As extra channels. Otherwise the first latent frame is clean, and at time zero."""
    image_encoder: Encoder | None = None
    encodes_last: bool = False
    """Whether the image encoder must see the last frame as well as the first."""
    alone: bool = False
    """Whether those channels hold the first frame's latent and then zeros, so that there is no place for a last one."""
    as_tokens: bool = False
    """Whether they are tokens beside the clip's, which the text encoder sees too. Either may then come alone."""

    @property
    def takes_last(self) -> bool:
        return self.as_tokens or (self.in_channels and not self.alone)


class ControlInput(NamedTuple):
    """How a network takes a control video, and with it given frames and references."""

    side_branch: bool
    """Through blocks of their own, as in VACE. Otherwise as extra channels."""
    takes_mask: bool
    clean_start: bool = False
    """Whether a given first frame also takes the place of the noisy one, at time zero."""


class MaskInput(NamedTuple):
    """How a network takes a masked clip."""

    scale: float
    """The value of the mask channel where the clip is known."""
    noisy: bool
    """Whether it was trained with noise on the known pixels."""
    encoded: bool = False
    """Whether the mask goes through the VAE, in place of that one channel."""
    image_encoder: Encoder | None = None
    """Set it along with "clip_image" in the family's `conditions`."""
