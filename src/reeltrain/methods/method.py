"""What a training step does. The loop, checkpoints, `plan` and the ranks know only `Method`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from reeltrain.core.batch import Batch, Prediction, streams
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.loss import Loss, Pass
from reeltrain.core.objective import Draw, Objective
from reeltrain.core.section import Section
from reeltrain.families.denoiser import Denoiser
from reeltrain.model.names import DEFAULT, default_name, named_state, network_of, trained_weights
from reeltrain.model.precision import autocast
from reeltrain.model.weights.reading import Weights

DIFFUSION, AUDIO = "diffusion", "audio"
MEASURE = "measure/"
Terms = dict[str, Tensor]
"""The terms of the loss by name, with one value for each sample: [B]. Those named "measure/..." are only logged."""
Losses = Callable[[Batch, Draw], Terms]
_BASE = "base"


class Phase(NamedTuple):
    """One optimizer update within a step."""

    network: str
    """The network that is updated, which also names its optimizer."""
    losses: Losses
    """Returns the loss of one micro-batch. The update follows the mean over the step's samples."""
    more: tuple[Losses, ...] = ()
    """Further losses, which are averaged with it. Each has its own backward pass, so they need no more memory."""

    @property
    def parts(self) -> list["Phase"]:
        return [Phase(self.network, losses) for losses in (self.losses, *self.more)]


def summed(terms: Terms) -> Tensor:
    """Returns each sample's loss."""
    return torch.stack([term for name, term in terms.items() if not name.startswith(MEASURE)]).sum(0)


class Method(nn.Module):
    """A training step, and all that has a gradient. FSDP shards this module, and `plan` traces it."""

    Config: ClassVar[type[Section]] = Section
    """The method's keys, under `method`."""
    networks: ClassVar[Sequence[str]] = (DEFAULT,)
    """The trained networks, which all start equal. "default" is sampled and exported. In a LoRA run they are adapters
    on one frozen base, and otherwise copies of the model."""

    needs_base: ClassVar[bool] = False
    """Whether `run(None, ...)` is called. A run without a LoRA then holds a frozen copy of the model."""
    replayable: ClassVar[bool] = False
    """Whether a phase runs the same operators for all micro-batches of one shape, so that it can be a CUDA graph."""

    audio_weight = diffusion_weight = 1.0
    """The recipe's `objective.audio_weight` and `losses.diffusion.weight`."""

    def __init__(self, config: Any, denoiser: Denoiser, objective: Objective, losses: Mapping[str, Loss]) -> None:
        """`denoiser` is on the meta device. `losses` are the recipe's."""
        super().__init__()
        self.config, self.denoiser, self.objective = config, denoiser, objective
        self.losses, self.named_losses = nn.ModuleDict(losses).eval(), losses
        others = [name for name in self.networks if name != DEFAULT]
        self.extra = nn.ModuleDict({} if denoiser.has_adapters else {name: denoiser.copy() for name in others})
        for name in others if denoiser.has_adapters else ():
            denoiser.add_adapter(name)
        if self.needs_base and not denoiser.has_adapters:
            self.extra[_BASE] = denoiser.copy().frozen()
        self._trained = DEFAULT
        count = len(denoiser.blocks)
        for name, loss in losses.items():
            if missing := [tap for tap in loss.taps if not -count <= tap < count]:
                raise ReeltrainError(f"losses.{name} reads block {missing[0]}, but the model's are 0 to {count - 1}.")
        self._taps = {tap for loss in losses.values() for tap in loss.taps}

    @property
    def denoisers(self) -> list[Any]:
        return [self.denoiser, *self.extra.values()]

    def phases(self, step: int) -> Sequence[Phase]:
        """Returns the updates of a step, counted from 1, in order. Each runs on all of the step's micro-batches."""
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        """Called on every rank after the step's updates."""

    def lr_scale(self, network: str) -> float:
        """Returns a network's learning rate, as a multiple of `optimizer.lr`."""
        return 1.0

    def optimizers(self) -> Mapping[str, Mapping[str, nn.Parameter]]:
        """Returns each network's trained weights by name. The weights of the losses go with the default network."""
        weights = trained_weights(self)
        return {own: {name: w for name, w in weights.items() if network_of(name) == own} for own in self.networks}

    def forward(self, batch: Batch, draw: Draw, phase: Phase) -> Terms:
        self._train(phase.network)
        return phase.losses(batch, draw)

    def run(self, network: str | None, noisy: Tensor, time: Tensor, batch: Batch) -> Prediction:
        """Returns a network's prediction, or the base model's for None. Only the phase's network has a gradient."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and network == self._trained):
            if (network or _BASE) in self.extra:
                return self.extra[network or _BASE](noisy, time, batch)
            with self.denoiser.using(network):
                return self.denoiser(noisy, time, batch)

    def predict(self, noisy: Tensor, time: Tensor, batch: Batch, network: str = DEFAULT) -> Prediction:
        """Returns a network's prediction, for sampling. FSDP wraps this like `forward`."""
        return self.run(network, noisy, time, batch)

    def for_trial(self, batch: Batch) -> Batch:
        """Returns the batch with stand-ins for whatever a step adds to it before its phases."""
        return batch

    def trial(self, batch: Batch, draw: Draw) -> None:
        """Run each kind of phase of step 1 forward and backward, to measure, compile or check it. No weight changes."""
        batch = self.for_trial(batch)
        kinds = {(phase.network, getattr(phase.losses, "func", phase.losses)): phase for phase in self.phases(1)}
        for phase in kinds.values():
            summed(self(batch, draw, phase)).sum().backward()

    def with_copies(self, weights: Weights, base: Weights) -> Weights:
        """Returns `weights`, with the default network's values for any other network that has none.

        The frozen copy gets those of `base`, since `weights` may have been trained.
        """
        sources = {
            name: (source, default_name(name))
            for name in named_state(self)
            if network_of(name) != DEFAULT
            and default_name(name) in (source := base if network_of(name) == _BASE else weights)
        }
        readers = {name: partial(source.__getitem__, own) for name, (source, own) in sources.items()}
        return Weights(readers, {name: source.shapes[own] for name, (source, own) in sources.items()}).overlaid(weights)

    def noised_pass(self, batch: Batch, draw: Draw, *, of_base: bool = False) -> Pass:
        """Add noise to the clips and their sound, and run the phase's network or the base model on them."""
        objective, network = self.objective, None if of_base else self._trained
        noisy = batch.restore_given(objective.corrupt(batch.latents, draw))  # [B, C, T, H, W]
        if audio := batch.audio:
            drawn = draw.time if draw.audio_time is None else draw.audio_time
            time = self.denoiser.family.audio_time(drawn, audio.inputs["heard"])
            audio_draw = Draw(time, audio.targets["noise"])
            batch = batch.with_noisy_audio(objective.corrupt(audio.latents, audio_draw), time)
        with self._tapping() as hidden:
            predictions = streams(self.run(network, noisy, draw.time, batch))

        def again(*inputs: Any, adapters: bool) -> Prediction:
            return self.run(network if adapters else None, *inputs)

        step = Pass(batch, draw, noisy, objective, predictions[0], hidden, again)
        if audio := batch.audio:
            sound = replace(step, batch=audio, draw=audio_draw, noisy=audio.inputs["noisy"], prediction=predictions[1])
            return replace(step, audio=sound)
        return step

    def diffusion_loss(self, step: Pass) -> tuple[Terms, list[str]]:
        """Returns the objective's loss of each stream, and the names of the losses that revised what it scores."""
        scored, revisers = [stream.prediction for stream in step.streams], []
        for name, loss in self.named_losses.items():
            if (revised := loss.revise(step)) is not None:
                scored = list(revised)
                revisers.append(name)
        terms = {
            name: stream.batch.mean(self.objective.loss(prediction, stream.batch, stream.noisy, stream.draw))
            for name, stream, prediction in zip((DIFFUSION, AUDIO), step.streams, scored, strict=False)
        }
        return terms | ({AUDIO: self.audio_weight * terms[AUDIO]} if step.audio else {}), revisers

    def held_out_loss(self, batch: Batch, draw: Draw) -> Terms:
        return self.diffusion_loss(self.noised_pass(batch, draw))[0]

    def _train(self, network: str) -> None:
        """Selects the network to train. Its adapter stays on through the backward pass, for gradient checkpointing."""
        if network != self._trained and self.denoiser.has_adapters:
            self.denoiser.switch_to(network)
        self._trained = network

    @contextmanager
    def _tapping(self) -> Iterator[dict[int, Any]]:
        hidden: dict[int, Any] = {}

        def keep(tap: int, block: nn.Module, inputs: Any, output: Any) -> None:
            hidden[tap] = output

        network: Any = dict(self.extra.items()).get(self._trained, self.denoiser)
        with ExitStack() as hooks:
            for tap in self._taps:
                hooks.enter_context(network.blocks[tap].register_forward_hook(partial(keep, tap)))
            yield hidden


class DiffusionMethod(Method):
    """The usual step: the diffusion loss, plus a term from each of the recipe's `losses`."""

    replayable = True

    def phases(self, step: int) -> Sequence[Phase]:
        return [Phase(DEFAULT, self._terms)]

    def _terms(self, batch: Batch, draw: Draw) -> Terms:
        step = self.noised_pass(batch, draw)
        terms, revisers = self.diffusion_loss(step)
        terms = {name: self.diffusion_weight * term for name, term in terms.items()}
        for name, loss in self.losses.items():
            if name in revisers:
                continue
            with autocast(step.noisy.device, self.denoiser.dtype):
                terms[name] = loss(step).float().clone()  # FSDP warns of a view
            if terms[name].shape != (len(step.noisy),):
                raise ReeltrainError(
                    f"losses.{name} gave the shape {list(terms[name].shape)}. It must give one value for each sample."
                )
        return terms
