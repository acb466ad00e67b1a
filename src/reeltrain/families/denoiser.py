"""A family's network with its adapters: the one module that is trained and sampled, whatever the family."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from reeltrain.core.batch import Batch, Prediction
from reeltrain.core.errors import ReeltrainError
from reeltrain.families.base_weights import base_weights
from reeltrain.families.family import Family
from reeltrain.families.loras import frozen_loras, start_file
from reeltrain.model.adapters.config import AppliedLora, LoraConfig
from reeltrain.model.adapters.formats import WeightNames
from reeltrain.model.adapters.fusing import Place, Placement, fused_shapes, split_updates
from reeltrain.model.adapters.kinds import (
    Site,
    adapted_layers,
    adapter_layers,
    add_adapters,
    can_be_trained,
    duplicate_adapter,
    initial_weights,
    linear_layers,
    switch_adapter,
)
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Change, Changes, Update, changed, joined
from reeltrain.model.compat import convert_tensors
from reeltrain.model.names import (
    DEFAULT,
    TRANSFORMER,
    is_adapter,
    named_state,
    named_weights,
    network_of,
    plain_name,
    select,
)
from reeltrain.model.offloading import BlockSwap, frozen_weights, spread
from reeltrain.model.precision import autocast
from reeltrain.model.quantised import EightBitLinear, QuantisedLinear, frozen_linear_layers, placing
from reeltrain.model.weights.reading import Weights, read_ahead
from reeltrain.parallel.wrapping import assign

NO_LORA = LoraConfig()


class Denoiser(nn.Module):
    """A network with its adapters. `build_denoiser` makes it on the meta device; shard it there, then `materialise`.

    Weights are read one at a time into their final place, so only a few are ever held twice.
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
        self._shapes = {name: tuple(weight.shape) for name, weight in self.named_parameters()}
        self._lora = NO_LORA
        self._start: Mapping[str, Update] = {}
        self._adapters: Sequence[nn.Module] = ()
        self._adapter: str | None = DEFAULT
        self._swap: BlockSwap | None = None

    def forward(self, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        with autocast(noisy.device, self.dtype):
            if self.text_encoder is not None and self.family.text_encoder is not None:
                batch = batch.with_inputs(**self.family.text_encoder.embed(self.text_encoder, batch.inputs))
            output = self.family.predict(self.transformer, noisy, time, batch)
        return (output[0].float(), output[1].float()) if isinstance(output, tuple) else output.float()

    @property
    def has_adapters(self) -> bool:
        return bool(self._adapters)

    def add_adapter(self, name: str) -> None:
        duplicate_adapter(self._adapters, name)

    def copy(self) -> "Denoiser":
        """Returns a copy of this denoiser, which must still be on the meta device."""
        return deepcopy(self, {id(self.family): self.family})

    def frozen(self) -> "Denoiser":
        """Freezes a denoiser on the meta device."""
        self.requires_grad_(False).settle_formats()
        return self

    def settle_formats(self) -> None:
        """Trained weights and adapters are kept in fp32, and the others in the format of the computation."""
        for name, weight in named_weights(self).items():
            if weight.is_meta:
                is_kept = is_adapter(name) or self.family.keeps_fp32(name.removeprefix(TRANSFORMER))
                weight.data = weight.data.to(torch.float32 if weight.requires_grad or is_kept else self.dtype)

    def switch_to(self, adapter: str | None) -> None:
        if adapter != self._adapter:
            switch_adapter(self._adapters, adapter)
            self._adapter = adapter

    @contextmanager
    def using(self, adapter: str | None) -> Iterator[None]:
        """Switches to another adapter, or to the base model for None. Unsafe with gradients: checkpointed blocks would
        be recomputed with the earlier adapter."""
        if adapter is None and not self._adapters:
            raise ReeltrainError("A loss asks for the base model, which a run with lora.rank=0 changes. Set a rank.")
        earlier = self._adapter
        self.switch_to(adapter)
        try:
            yield
        finally:
            self.switch_to(earlier)

    @property
    def blocks(self) -> list[nn.Module]:
        return self.family.blocks(self.transformer)

    def fp32_weights(self) -> list[nn.Parameter]:
        """Returns the weights that must stay in fp32: the family's choice, and DoRA's magnitudes."""
        return [
            weight
            for name, weight in named_weights(self.transformer).items()
            if ("lora_magnitude_vector" in name if is_adapter(name) else self.family.keeps_fp32(name))
        ]

    def lora_layers(self, config: LoraConfig) -> list[str]:
        # A layer that the family froze takes no part in the output.
        usable = [
            name
            for name in linear_layers(self.transformer)
            if self.transformer.get_parameter(f"{name}.weight").requires_grad
        ]
        chosen = self._select(usable, config.targets, "lora.targets")
        if not (self.family.trains_audio or (chosen := [n for n in chosen if not self.family.is_audio_layer(n)])):
            raise ReeltrainError("lora.targets has only audio layers, and the data has no sound. Name others.")
        return [TRANSFORMER + name for name in chosen] + [
            name for name in self.layers if not name.startswith(TRANSFORMER)
        ]

    def read_lora(self, file: Path) -> dict[str, Update]:
        """Returns a LoRA file's update of each layer."""
        updates = {name.removesuffix(".weight"): read() for name, read in self._updates(file).items()}
        for layer, update in updates.items():
            if layer not in self.layers or not can_be_trained(update):
                raise ReeltrainError(
                    f"lora.init_from continues LoRA, DoRA by rows and LoKr on linear layers, and {file} has something "
                    f"else for {layer} ({update.kind}). To train on top of it, give it as model.loras instead."
                )
        return updates

    def read_changes(self, loras: Iterable[AppliedLora], strength: float = 1.0) -> Changes:
        return joined(
            {name: [Change(read, lora.strength * strength)] for name, read in self._updates(lora.file).items()}
            for lora in loras
        )

    def _updates(self, file: Path) -> dict[str, Callable[[], Update]]:
        family, own, place = self.family, self._shapes, placement_in_denoiser(self.family)
        shapes = own | fused_shapes(own, place) if place else own
        names = WeightNames(shapes, family.original_name, family.source.config.name)
        lora = LoraFile(file)
        elsewhere = family.encoder_layers(lora)
        stems = [stem for stem in lora.stems_for(family.expert) if stem not in elsewhere]
        updates = family.in_own_order(lora.updates(names, stems), file) if stems or not elsewhere else {}
        return split_updates(updates, own, place) if place else updates

    def merge(self, weights: Weights, changes: Changes) -> Weights:
        """Returns `weights` with the changes applied lazily. A text encoder is already loaded, and changes in place."""
        readers = {name: partial(changed, self.base_reader(name, weights), parts) for name, parts in changes.items()}
        for name in readers.keys() - weights.keys():
            weight = named_weights(self)[name]
            weight.data = readers.pop(name)().to(weight.dtype)
        return weights.overlaid(Weights(readers, {name: weights.shapes[name] for name in readers}))

    def add_adapters(self, config: LoraConfig, layers: Sequence[str], start: Mapping[str, Update]) -> None:
        if unknown := [name for name in layers if name not in self.layers]:
            raise ReeltrainError(
                f"{self.family.source.config.name} has no layer {unknown[0]}. Use the LoRA's own base."
            )
        add_adapters(self, layers, config)
        self._lora, self._start, self._adapters = config, start, adapter_layers(self)

    def train_only(self, patterns: Sequence[str]) -> None:
        weights = {name: weight for name, weight in self.transformer.named_parameters() if weight.requires_grad}
        for name in weights.keys() - self._select(list(weights), patterns, "train.weights"):
            weights[name].requires_grad_(False)

    def initial_weights(self, seed: int) -> Weights:
        """Returns the weights before training: the base model with `model.loras`, and fresh adapters. Call it once.

        No weight is read until it is used.
        """
        weights = base_weights(self.family, self.transformer, seed).renamed(lambda name: TRANSFORMER + name)
        weights = self.merge(weights, self.read_changes(frozen_loras(self.family)))
        own = {name: weight for name, weight in named_weights(self).items() if network_of(name) == DEFAULT}
        shapes: dict[str, dict[str, tuple[int, ...]]] = {layer: {} for layer in adapted_layers(own)}
        for name in filter(is_adapter, own):
            layer = name.removesuffix(".weight").rpartition(".")[0]
            shapes[layer][name.removeprefix(layer)] = tuple(own[name].shape)
        sites = (Site(layer, parts, self.base_reader(f"{layer}.weight", weights)) for layer, parts in shapes.items())
        return weights.overlaid(initial_weights(sites, self._lora, seed, self._start))

    def base_reader(self, name: str, weights: Weights) -> Callable[[], Tensor]:
        """A text encoder's weights are already loaded, and not in `weights`."""
        if name.startswith(TRANSFORMER):
            return partial(weights.__getitem__, name)
        return partial(torch.as_tensor, named_weights(self)[name].detach())

    def materialise(
        self,
        weights: Mapping[str, Tensor],
        device: torch.device,
        *,
        swapped: int = 0,
        weights_on_host: bool = False,
        root: nn.Module | None = None,
        matmul: str = "auto",
    ) -> None:
        """Allocate and load the weights. The frozen weights of `swapped` blocks stay in RAM (block swap).

        A `root` module that contains this one is loaded too.
        """
        root = self if root is None else root
        quantised, numbers = self._quantise(matmul), spread(swapped, len(self.blocks))
        in_ram = {id(weight) for number in numbers for weight in frozen_weights(self.blocks[number])}

        def place(tensor: Tensor) -> Tensor:
            on_host = id(tensor) in in_ram or (weights_on_host and isinstance(tensor, nn.Parameter))
            return placing(torch.device("cpu") if on_host else device)(tensor)

        convert_tensors(root, place)
        state, scales = named_state(root), {f"{layer}.scales" for layer in quantised}
        names = [name for name in state if (name.startswith(TRANSFORMER) or name in weights) and name not in scales]
        for name, values in zip(names, read_ahead(weights, names), strict=True):
            layer, _, part = name.rpartition(".")
            if layer in quantised and part == "weight":
                quantised[layer].fill(values.to(device))
            else:
                assign(state[name], values)
        self.swap_blocks(swapped, device)

    def swap_blocks(self, count: int, device: torch.device) -> None:
        """Keep at least this many blocks' frozen weights in RAM."""
        if count:
            self._swap = self._swap or BlockSwap(self.blocks, device)
            self._swap.grow_to(count)

    def _quantise(self, matmul: str) -> dict[str, QuantisedLinear]:
        if (format_name := self.family.source.config.quantize if matmul == "auto" else matmul) is None:
            return {}
        for block in self.blocks:
            for name, layer in frozen_linear_layers(block).items():
                kind = EightBitLinear if matmul != "auto" and EightBitLinear.takes(layer) else QuantisedLinear
                block.set_submodule(name, kind(layer, format_name))
        return {plain_name(name): layer for name, layer in self.named_modules() if isinstance(layer, QuantisedLinear)}

    def _select(self, names: list[str], patterns: Sequence[str], key: str) -> list[str]:
        return select(names, patterns, {**self.family.presets, "all": ["*"]}, self.family.original_name, key)


def placement_in_denoiser(family: Family) -> Place | None:
    """Returns the family's `placement` for names that start with "transformer."."""
    if (own := family.placement) is None:
        return None

    def place(name: str) -> Placement:
        if not name.startswith(TRANSFORMER):
            return Placement(name, name)
        at = own(name.removeprefix(TRANSFORMER))
        return at._replace(in_file=TRANSFORMER + at.in_file, in_comfyui=TRANSFORMER + at.in_comfyui)

    return place


def build_denoiser(
    family: Family,
    dtype: torch.dtype,
    lora: LoraConfig = NO_LORA,
    *,
    trains: Sequence[str] = (),
    stored: Iterable[str] | None = None,
) -> Denoiser:
    """The network on the meta device, for training, `plan`, sampling and export alike. It reads none of its weights.

    `trains` are the patterns of `train.weights`. With none, nothing trains, and no layer gets an adapter that would
    stay at zero. The names of a checkpoint's `stored` weights decide which layers have adapters.
    """
    denoiser = Denoiser(family, dtype, with_text_encoder=lora.text_encoder)
    if lora.rank:
        start = denoiser.read_lora(start_file(lora.init_from, family)) if lora.init_from and stored is None else {}
        targeted = denoiser.lora_layers(lora) if trains and stored is None else []
        denoiser.add_adapters(lora, list(dict.fromkeys([*targeted, *start, *adapted_layers(stored or ())])), start)
    elif trains:
        denoiser.train_only(trains)
    if not trains:
        denoiser.requires_grad_(False)
    denoiser.settle_formats()
    return denoiser.eval()  # dropout would draw from torch's global generator, which no run may depend on


def load_denoiser(
    family: Family,
    dtype: torch.dtype,
    device: torch.device,
    lora: LoraConfig = NO_LORA,
    trained: Weights | None = None,
    *,
    seed: int = 0,
    swap: bool = False,
) -> Denoiser:
    denoiser = build_denoiser(family, dtype, lora, stored=trained)
    weights = denoiser.initial_weights(seed)
    denoiser.materialise(weights.overlaid(trained) if trained else weights, device, swapped=swap * len(denoiser.blocks))
    return denoiser


def load_other_expert(family: Family, dtype: torch.dtype, device: torch.device) -> Denoiser | None:
    """Returns the other expert as released, with all blocks swapped to RAM."""
    other = family.other_expert()
    return None if other is None else load_denoiser(other, dtype, device, swap=True)
