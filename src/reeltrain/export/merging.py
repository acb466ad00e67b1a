"""The transformer's complete weights, after training."""

from functools import partial

import torch
from torch import Tensor

from reeltrain.errors import ReeltrainError
from reeltrain.families.denoiser import TRANSFORMER
from reeltrain.lora.adapters import DOWN, UP, adapted_layers
from reeltrain.runs.trained import TrainedModel
from reeltrain.weights.reading import Weights


def transformer_weights(model: TrainedModel, lora_strength: float = 1.0) -> Weights:
    """Under the network's names, with any LoRA merged in as each tensor is read."""
    if model.recipe.lora.text_encoder:
        raise ReeltrainError(
            "This LoRA also adapts the text encoder, which a merged model would lose. Export the LoRA."
        )
    _, weights = model.skeleton(torch.float32)

    def merged(layer: str) -> Tensor:
        update = weights[layer + UP] @ weights[layer + DOWN]
        return weights[f"{layer}.weight"].float() + lora_strength * model.recipe.lora.scale * update

    readers = {f"{layer}.weight": partial(merged, layer) for layer in adapted_layers(weights)}
    whole = weights.overlaid(Weights(readers, {name: weights.shapes[name] for name in readers}))
    return whole.renamed(lambda name: None if name.endswith((DOWN, UP)) else name.removeprefix(TRANSFORMER))
