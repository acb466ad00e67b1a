"""The memory that the encoders' weights take, and the room that a run leaves them."""

from typing import NamedTuple

from reeltrain.core.encoder import Encoder
from reeltrain.encoders.text import PretrainedText
from reeltrain.families.family import Family
from reeltrain.planning.memory import whole_state
from reeltrain.planning.sizes import WeightSizes
from reeltrain.recipe.schema import Recipe

LEAST_BETWEEN_STEPS = 0.3
"""The share of the memory that is free between the steps of a run that fills it."""


class EncoderSize(NamedTuple):
    loaded: int
    as_read: int
    """In host memory, before it is quantised."""

    @classmethod
    def of(cls, encoder: Encoder) -> "EncoderSize":
        size = encoder.weight_bytes()
        if isinstance(encoder, PretrainedText) and encoder.options.int8:
            return cls(size, encoder.weight_bytes(as_read=True))
        return cls(size, size)


def room_between_steps(recipe: Recipe, weight_sizes: WeightSizes, memory: float) -> float:
    """For live encoding, beside the run's state and its gradients."""
    state = whole_state(recipe, weight_sizes)
    held = (sum(state.values()) + state["trained weights"]) / recipe.parallel.shard
    return max(memory - held, LEAST_BETWEEN_STEPS * memory)


def resident_bytes(recipe: Recipe, family: Family, sizes: dict[str, EncoderSize]) -> int:
    """Of the encoders that stay on the device because they encode at every step."""
    live = not (recipe.cache.latents or recipe.model.offload_encoders)
    stays = (e for e in family.encoders if (recipe.lora.text_encoder if e is family.text_encoder else live))
    return sum(sizes[encoder.role].loaded for encoder in stays)
