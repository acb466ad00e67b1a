from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from reeltrain.section import Count, Natural, Positive, Section, Texts, UserPath


class LoraConfig(Section):
    """Adapters on a frozen model."""

    kind: Literal["lora", "dora", "lokr"] = "lora"
    """DoRA also learns the length of each row of a weight. LoKr's update is a Kronecker product, with fewer weights."""
    rank: Natural = 0
    """0 trains the weights themselves. The default is 32 on a pretrained model, and 0 from scratch."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. The default is the rank."""
    factor: Count | None = None
    """LoKr: the side of the smaller matrix, at most. A lower one gives more weights. Null is the square root."""
    targets: Texts = Field(default=["projections"], min_length=1)
    """Patterns or presets for the linear layers to adapt. `projections` is the blocks' attention and feed-forward."""
    text_encoder: bool = False
    """Also adapt the text encoder's linear layers. Captions are then encoded at every step."""
    init_from: UserPath | None = None
    """A LoRA file to continue from, in any format that `export` writes. Its kind and rank are then the default."""

    only_with: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {"factor": ("kind", ("lokr",))}

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
