"""The one module that is trained, wrapped, sharded and saved, whatever the family."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from reeltrain.adapters.config import LoraConfig
from reeltrain.adapters.formats import from_tensors
from reeltrain.adapters.kinds import Adapter, adapted_layers, add_adapters, initial_weights, linear_layers
from reeltrain.api.batch import Batch
from reeltrain.errors import ReeltrainError
from reeltrain.families.base_weights import base_weights
from reeltrain.families.family import Family
from reeltrain.model.names import named_state, named_weights, plain_name, select
from reeltrain.model.precision import autocast
from reeltrain.model.quantised import QuantisedLinear, frozen_linear_layers, placing
from reeltrain.model.swapping import BlockSwap, frozen_weights, spread
from reeltrain.parallel.wrapping import assign
from reeltrain.weights.reading import Weights, read_metadata, read_weights

TRANSFORMER = "transformer."


class Denoiser(nn.Module):
    """Starts on the meta device. Choose what trains, wrap or shard it, and then `materialise` it.

    Weights are read one at a time into their final place, so no more than one is ever held twice.
    """

    def __init__(self, family: Family, dtype: torch.dtype, *, with_text_encoder: bool = False) -> None:
        super().__init__()
        self.family = family
        self.dtype = dtype
        with init_empty_weights(include_buffers=False), family.source.blaming_config():
            self.transformer = family.build()
        self.text_encoder: nn.Module | None = None
        if with_text_encoder and family.text_encoder is not None:
            self.text_encoder = family.text_encoder.read_module().requires_grad_(False)
        self.layers = linear_layers(self)
        self.swapped: list[int] = []
        self.eval()  # dropout would draw from torch's global generator, which no run may depend on

    @classmethod
    def frozen(cls, family: Family, dtype: torch.dtype, device: torch.device, *, swap: bool = False) -> "Denoiser":
        denoiser = cls(family, dtype)
        return denoiser.load_frozen(denoiser.base_weights(seed=0), device, swap=swap)

    def forward(self, noisy: Tensor, time: Tensor, batch: Batch) -> Tensor:
        with autocast(noisy.device, self.dtype):
            if self.text_encoder is not None and self.family.text_encoder is not None:
                batch = batch.with_inputs(**self.family.text_encoder.embed(self.text_encoder, batch.inputs))
            return self.family.predict(self.transformer, noisy, time, batch).float()

    def base_weights(self, seed: int) -> Weights:
        """Call it before adding adapters."""
        return base_weights(self.family, self.transformer, seed).renamed(lambda name: TRANSFORMER + name)

    def train_only(self, patterns: Sequence[str]) -> None:
        weights = {name: weight for name, weight in self.transformer.named_parameters() if weight.requires_grad}
        for name in weights.keys() - self._select(list(weights), patterns, "train.weights"):
            weights[name].requires_grad_(False)

    def lora_layers(self, config: LoraConfig) -> list[str]:
        # A layer that the family froze takes no part in the output.
        usable = [
            name
            for name in linear_layers(self.transformer)
            if self.transformer.get_parameter(f"{name}.weight").requires_grad
        ]
        chosen = [TRANSFORMER + name for name in self._select(usable, config.targets, "lora.targets")]
        return chosen + [name for name in self.layers if not name.startswith(TRANSFORMER)]

    def read_lora(self, file: Path) -> dict[str, Adapter]:
        if not file.is_file():
            raise ReeltrainError(f"The LoRA file {file} does not exist. Give the path of a .safetensors file.")
        model = self.family.source.config.name
        tensors, metadata = read_weights([file]), read_metadata(file)
        return from_tensors(tensors, metadata, self.layers, self.family.original_name, str(file), model)

    def add_lora(
        self, config: LoraConfig, seed: int, trained: Weights | None = None, *, only_stored: bool = False
    ) -> Weights:
        """Add adapters, and return their starting values. Where `trained` ones are given, they decide the layers.

        With `only_stored`, no layer gets an adapter that would start, and here stay, at zero.
        """
        start = self.read_lora(config.init_from) if config.init_from and trained is None else {}
        layers = list(start) if trained is None else adapted_layers(trained)
        if trained is None and not only_stored:
            layers = list(dict.fromkeys(self.lora_layers(config) + layers))
        if unknown := [name for name in layers if name not in self.layers]:
            raise ReeltrainError(
                f"{self.family.source.config.name} has no layer {unknown[0]}. Use the LoRA's own base."
            )
        add_adapters(self, layers, config)
        return Weights.of(initial_weights({name: self.layers[name] for name in layers}, config, seed, start))

    def set_storage(self) -> None:
        """Trained weights and adapters are kept in fp32, and the others in the format of the computation."""
        for name, weight in named_weights(self).items():
            if weight.is_meta:
                exact = (
                    weight.requires_grad or ".lora_" in name or self.family.keeps_fp32(name.removeprefix(TRANSFORMER))
                )
                weight.data = weight.data.to(torch.float32 if exact else self.dtype)

    @property
    def blocks(self) -> list[nn.Module]:
        return self.family.blocks(self.transformer)

    def materialise(
        self, weights: Mapping[str, Tensor], device: torch.device, *, swapped: int = 0, weights_on_host: bool = False
    ) -> None:
        """The frozen weights of `swapped` blocks stay in host memory, and visit the device as they are needed."""
        quantised = self._quantise()
        self.swapped = spread(swapped, len(self.blocks))
        staying = {id(weight) for number in self.swapped for weight in frozen_weights(self.blocks[number])}

        def place(tensor: Tensor) -> Tensor:
            on_host = id(tensor) in staying or (weights_on_host and isinstance(tensor, nn.Parameter))
            return placing(torch.device("cpu") if on_host else device)(tensor)

        self._apply(place)
        for name, tensor in named_state(self).items():
            layer, _, part = name.rpartition(".")
            if layer in quantised and part == "weight":
                quantised[layer].fill(weights[name].to(device))
            elif (name.startswith(TRANSFORMER) or name in weights) and not (layer in quantised and part == "scales"):
                assign(tensor, weights[name])
        if self.swapped:
            BlockSwap(self.blocks, self.swapped, device)

    def load_frozen(self, weights: Mapping[str, Tensor], device: torch.device, *, swap: bool) -> "Denoiser":
        self.requires_grad_(False).set_storage()
        self.materialise(weights, device, swapped=swap * len(self.blocks))
        return self

    def _quantise(self) -> dict[str, QuantisedLinear]:
        if (format_name := self.family.source.config.quantize) is None:
            return {}
        for block in self.blocks:
            for name, layer in frozen_linear_layers(block).items():
                block.set_submodule(name, QuantisedLinear(layer, format_name))
        return {plain_name(name): layer for name, layer in self.named_modules() if isinstance(layer, QuantisedLinear)}

    def _select(self, names: list[str], patterns: Sequence[str], key: str) -> list[str]:
        return select(names, patterns, {**self.family.presets, "all": ["*"]}, self.family.original_name, key)
