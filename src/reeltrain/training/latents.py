"""Checks that a dataset of latents serves a run: the same encoders, and all that the recipe needs."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from reeltrain.core.encoder import EncodeRequest
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.example import Example
from reeltrain.data.latents.identity import has_weights, require_same
from reeltrain.data.latents.index import Latents
from reeltrain.data.media.source import MediaError
from reeltrain.parallel.world import ALONE, World
from reeltrain.recipe.stages import Stage
from reeltrain.training.data import TrainingData

logger = logging.getLogger(__name__)


def needs(data: TrainingData, example: Example) -> Iterator[tuple[str, EncodeRequest]]:
    """Yields the example's requests, each with the part of the recipe that asks for it."""
    builder = data.builder
    names = {each.name: f"losses.{name}" for name, loss in data.losses.items() for each in loss.conditionings()}
    yield from (("the latents", each) for each in replace(builder, conditionings=(), for_losses=()).encodings(example))
    for conditioning in builder.conditionings:
        yield from ((f"conditioning.{conditioning.name}", each) for each in conditioning.encode(example).values())
    for target in builder.for_losses:
        yield from ((names.get(target.name, f"the {target.name}"), each) for each in target.encode(example).values())


def with_latents_checked(data: TrainingData, world: World) -> TrainingData:
    """Refuses a run that its stored latents cannot serve. Returns it without previews if nothing can decode them."""
    stored = [(stage, stage.latents) for stage in data.stages if stage.latents]
    if not stored:
        return data
    decoders = filter(None, (data.family.autoencoder, data.family.audio_encoder))
    if data.validation and not all(world.gather(all(map(has_weights, decoders)))):
        logger.warning("This run makes no previews, since the model lacks the VAE's weights, which decode them.")
        data = replace(data, validation=[])
    for stage, latents in stored:
        world.together(partial(_require_served, data, stage, latents) if world.is_main else lambda: None)
    return data


def _require_served(data: TrainingData, stage: Stage, latents: Latents) -> None:
    """Looks at the first items, and at one of each kind. A recipe's needs are alike for all items of a kind."""
    dataset, index, loader = stage.dataset, latents.index, data.loader(1, ALONE, stage)
    encoders, lacks = dict.fromkeys(data.family.encoders), ""
    for variant in range(stage.variants or 1):
        for item in dataset.items.sample:
            example = dataset.example(item, variant)
            for name, request in needs(data, example) if loader.decodes(example) else ():
                encoders[request.encoder] = None
                if not lacks and not latents.has(request):
                    most = max(record.variants for record in index.stages)
                    lacks = f"what {name} needs" if name != "the latents" else f"latents of size {example.shape}"
                    lacks = f"variant {variant + 1} of cache.variants" if variant >= most else lacks
                    lacks += f", as for {item.record.source.name}"
        if lacks:
            break
    for encoder in encoders:
        require_same(encoder, index.encoders, data.source.cache.digest_of_file, latents.path, index.model)
    if lacks:
        raise ReeltrainError(
            f"data.path: {latents.path} lacks {lacks}. Leave that out of the recipe, or run `reeltrain cache --out` "
            "on the footage with this recipe."
        )
    _require_previews(data, latents)


def _require_previews(data: TrainingData, latents: Latents) -> None:
    """What the dataset lacks for previews is encoded into the local cache, if the encoder and its input are here."""
    for request in data.preview_encodings():
        if data.source.cache.is_stored(request):
            continue
        try:
            request.load()
            why = (
                "" if has_weights(request.encoder) else f"the model lacks the {request.encoder.role} encoder's weights"
            )
        except MediaError:
            why = "the footage is not here"
        if why:
            raise ReeltrainError(
                f"validation.prompts, validation.items: {latents.path} lacks an input of the previews, and {why}. "
                "Use the previews that it was made with, or none: validation.prompts=[] validation.items=[]."
            )
