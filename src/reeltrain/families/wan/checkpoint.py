"""A Wan transformer's stored weights, whichever tool wrote them."""

from collections.abc import Iterable

from reeltrain.errors import ReeltrainError
from reeltrain.families.wan import names
from reeltrain.weights.fp8 import dequantised
from reeltrain.weights.location import Location
from reeltrain.weights.reading import Weights, read_weights

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "pipe.dit.")
# The start of a weight's name, and the variant that has it.
_VARIANTS = {
    "vace_": "VACE",
    "casual_audio_encoder.": "S2V",
    "audio_injector.": "S2V",
    "face_adapter.": "Animate",
    "control_adapter.": "Fun camera control",
    "ref_conv.": "Fun control",
}


def read_transformer(location: Location) -> Weights:
    """Under the names of diffusers, and dequantised."""
    stored = dequantised(read_weights(location.weight_files()), str(location))
    return stored.renamed(network_names(stored).get)


def network_names(stored: Iterable[str]) -> dict[str, str]:
    """From stored names to those of diffusers. An all-in-one checkpoint's other components are left out."""
    stored = list(stored)
    prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in stored)), "")
    return {
        name: names.from_original(name.removeprefix(prefix))
        for name in stored
        # Some released files carry a norm that the network never had.
        if name.startswith(prefix) and "norm_added_q" not in name
    }


def is_wan(weight_names: Iterable[str]) -> bool:
    return {"patch_embedding.weight", "condition_embedder.time_proj.weight"} <= set(weight_names)


def refuse_variants(weight_names: Iterable[str], location: Location) -> None:
    for name in weight_names:
        for start, variant in _VARIANTS.items():
            if name.startswith(start):
                raise unsupported_variant(location, variant)


def unsupported_variant(model: Location | str, variant: str) -> ReeltrainError:
    return ReeltrainError(
        f"{model} is a variant of Wan that is not supported ({variant}). Name a T2V, I2V, FLF2V or TI2V model."
    )
