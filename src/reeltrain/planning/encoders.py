"""The memory of the encoders. That of a VAE at work follows a rule of thumb for each kind."""

from collections.abc import Iterable

from reeltrain.api.encoder import Autoencoder
from reeltrain.api.geometry import Shape
from reeltrain.families.family import Family
from reeltrain.recipe.schema import Recipe

_TILING_SHARE = 0.5
_BETWEEN_STEPS = 0.3
_TILE_PIXELS = 256 * 256
_BYTES_PER_CLIP_PIXEL = 2 * 3 * 4  # the clip in fp32, and its pieces before they are joined


def needs_tiling(autoencoder: Autoencoder, shape: Shape, memory: float) -> bool:
    return working_bytes(autoencoder, shape, tiled=False) > _TILING_SHARE * memory


def tiles_in_training(recipe: Recipe, autoencoder: Autoencoder, shapes: Iterable[Shape], memory: float) -> bool:
    """What `auto` means. Live encoding has only the room that the run leaves between its steps."""
    room = memory if recipe.cache.latents else _BETWEEN_STEPS * memory
    return any(needs_tiling(autoencoder, shape, room) for shape in shapes)


def working_bytes(autoencoder: Autoencoder, shape: Shape, *, tiled: bool) -> int:
    pixels = shape.height * shape.width
    at_once = min(pixels, _TILE_PIXELS) if tiled else pixels
    return autoencoder.bytes_per_pixel * at_once + _BYTES_PER_CLIP_PIXEL * shape.volume


def resident_bytes(recipe: Recipe, family: Family) -> int:
    """Of the encoders that stay on the device because they encode at every step."""
    live = not (recipe.cache.latents or recipe.model.offload_encoders)
    stays = (e for e in family.encoders if (recipe.lora.text_encoder if e is family.text_encoder else live))
    return sum(encoder.weight_bytes() for encoder in stays)
