"""The recipe's `lora` section, and LoRAs that are applied frozen."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from reeltrain.core.section import Count, Natural, Positive, Section, Texts, UserPath


class LoraConfig(Section):
    """Adapters on a frozen model."""

    kind: Literal["lora", "dora", "lokr"] = "lora"
    """DoRA also learns the length of each row of a weight. LoKr's update is a Kronecker product, with fewer weights."""
    rank: Natural = 0
    """The LoRA rank; 0 is full fine-tuning. The default is 32 on a pretrained model, and 0 from scratch."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. The default is the rank."""
    factor: Count | None = None
    """LoKr's factor: the largest side of its smaller matrix. A lower one gives a larger adapter. Null is the square
    root of the layer's side."""
    targets: Texts = Field(default=["projections"], min_length=1)
    """Patterns or presets for the linear layers to adapt. `projections` is the blocks' attention and feed-forward."""
    text_encoder: bool = False
    """Adapt the text encoder's linear layers too. Captions are then encoded at every step."""
    init_from: UserPath | None = None
    """A LoRA to continue from: a file, a run, or a folder with a pair. Its kind and rank are then the default."""

    only_with: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {"factor": ("kind", ("lokr",))}

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


_SUFFIXES = {
    "expert": re.compile(r"high|low|both"),
    "strength": re.compile(r"[+-]?(\d+\.?\d*|\.\d+|nan|inf)(e[+-]?\d+)?", re.IGNORECASE),
}


class AppliedLora(Section):
    """A frozen LoRA, which can be written as `FILE[:STRENGTH][:EXPERT]`."""

    file: UserPath
    """A file, a run, or a folder with one LoRA or a pair."""
    strength: float = 1.0
    """The scale: 0 is no effect, and 1 is as trained."""
    expert: Literal["high", "low", "both"] | None = None
    """The Wan 2.2 expert to apply it to. The default comes from the file's header or name."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """Parses the short form. A path that exists is taken whole, since a colon may belong to it."""
        if isinstance(value, Path):
            return {"file": value}
        if not isinstance(value, str):
            return value
        keys: dict[str, str] = {}
        while not os.path.exists(os.path.expanduser(value)):
            rest, _, last = value.rpartition(":")
            key = next((key for key, form in _SUFFIXES.items() if form.fullmatch(last)), None)
            if not rest or key is None or key in keys:
                break
            keys[key], value = last, rest
        return {"file": value, **keys}

    def __str__(self) -> str:
        strength = None if self.strength == 1 else f"{self.strength:g}"
        return ":".join(filter(None, [str(self.file), strength, self.expert]))
