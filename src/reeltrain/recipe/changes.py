"""Which keys may change when a run is resumed, and when a finished model is used."""

import json
from typing import NamedTuple

from reeltrain.errors import ReeltrainError
from reeltrain.families.config import COMPONENTS
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten

# Changing one of these would leave a run that is neither the old one nor the new one.
_FIXED = (
    "model.",
    "lora.",
    "objective.",
    "conditioning.",
    "optimizer.name",
    "train.batch_size",
    "train.seed",
    "train.weights",
    "train.start_",
)
# Exceptions. A model may move, because its weights are compared by content.
_FREE = (
    *(f"model.{key}" for key in (*COMPONENTS, "revision", "variant")),
    "conditioning.references.folder",
    "conditioning.inpaint.sampling_noise",
    *(f"model.{key}" for key in ("vae_tiling", "vae_precision", "vae_frames_per_pass", "text_encoder_precision")),
    "model.offload_encoders",
    "model.vae_tile_overlap",
    *(f"data.{key}" for key in ("path", "root", "more", "layout", "encoding", "workers", "allow_changes")),
)
_DATA = ("data.", "cache.latents", "cache.variants")


class Change(NamedTuple):
    key: str
    old: object
    new: object

    def __str__(self) -> str:
        old, new = (json.dumps(value, ensure_ascii=False) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"

    @property
    def corrupts(self) -> bool:
        if self.key == "ema.decay":
            return bool(self.old) != bool(self.new)
        return self.key.startswith(_FIXED) and self.key not in _FREE and not self.key.endswith(".dropout")

    @property
    def alters_data(self) -> bool:
        return self.key.startswith(_DATA) and self.key not in _FREE


def changes(old: Tree, new: Tree) -> list[Change]:
    before, after = flatten(old), flatten(new)
    found = [Change(key, before.get(key), after.get(key)) for key in {**before, **after}]
    return [
        change for change in found if (change.old or None, change.old == 0) != (change.new or None, change.new == 0)
    ]


_DESCRIBING = ("model.", "objective.", "conditioning.")
_READ = {
    "sample": (
        *_DESCRIBING,
        "sampling.",
        "train.device",
        "train.precision",
        "train.swap_blocks",
        "data.fps",
        "data.stride",
    ),
    "eval": (*_DESCRIBING, "data.", "cache.", "train.device", "train.precision"),
    "export": (*_DESCRIBING, "sampling."),
}
_ONLY_FOR_RUNNING = ("model.quantize", "model.vae_", "model.text_encoder_precision", "model.offload_encoders")
_INSTEAD = {"data.frames": "--frames", "data.resolution": "--height and --width", "train.seed": "--seed"}


def require_read(overrides: Tree, command: str) -> Tree:
    """Refuse a key that `command` would ignore, or that would make it misread the model's weights."""
    Recipe.from_dict(overrides)  # a key that does not exist gets its own message
    for key in flatten(overrides):
        if key.startswith("lora."):
            raise ReeltrainError(f"{key} is fixed once a LoRA is trained. Remove it; --lora-strength scales a LoRA.")
        if not key.startswith(_READ[command]) or (command == "export" and key.startswith(_ONLY_FOR_RUNNING)):
            remedy = f"Use {_INSTEAD[key]}" if command == "sample" and key in _INSTEAD else "Remove it"
            raise ReeltrainError(f"{key} has no effect on `{command}`. {remedy}.")
    return overrides
