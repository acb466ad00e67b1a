"""The keys that each use of a finished model reads. Any other would be ignored, or would misread its weights."""

from reeltrain.errors import ReeltrainError
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten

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
    Recipe.from_dict(overrides)  # a key that does not exist gets its own message
    for key in flatten(overrides):
        if key.startswith("lora."):
            raise ReeltrainError(f"{key} is fixed once a LoRA is trained. Remove it; --lora-strength scales a LoRA.")
        if not key.startswith(_READ[command]) or (command == "export" and key.startswith(_ONLY_FOR_RUNNING)):
            remedy = f"Use {_INSTEAD[key]}" if command == "sample" and key in _INSTEAD else "Remove it"
            raise ReeltrainError(f"{key} has no effect on `{command}`. {remedy}.")
    return overrides
