"""What each validation samples: the recipe's prompts, and items of its data."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from reeltrain.data.clips import Item
from reeltrain.data.dataset import Dataset
from reeltrain.errors import ReeltrainError, suggest
from reeltrain.families.family import Family
from reeltrain.recipe.prompts import Prompt
from reeltrain.recipe.schema import Recipe
from reeltrain.sampling.requests import Term, guidance_terms, requested_example


class Request(NamedTuple):
    title: str
    terms: list[Term]


def validation_requests(recipe: Recipe, family: Family, dataset: Dataset) -> list[Request]:
    config, conditioning = recipe.validation, recipe.conditioning
    places = config.held_out if isinstance(config.held_out, list) else range(config.held_out)
    if max(places, default=-1) >= len(dataset.held_out):
        raise ReeltrainError(
            f"validation.held_out is {config.held_out}, but {len(dataset.held_out)} items are held out. "
            "Lower it, or raise data.held_out."
        )
    prompts = config.prompts or []
    items = [_named(name, dataset) for name in config.items] + [dataset.held_out[place] for place in places]
    if config.prompts is None and not items:
        first = dataset.items[0]
        if conditioning.first_frame or conditioning.inpaint or conditioning.references or conditioning.shots:
            items = [next((item for item in dataset.items if item.length > 1), first)]
        else:
            text = first.captions[0] if conditioning.text else None
            prompts = config.prompts = [Prompt(prompt=text, label=first.record.label if conditioning.label else None)]
    return [
        *(
            Request(prompt.title, guidance_terms(recipe, requested_example(recipe, family, prompt)))
            for prompt in prompts
        ),
        *(_of_item(recipe, dataset, item) for item in items),
    ]


def _of_item(recipe: Recipe, dataset: Dataset, item: Item) -> Request:
    example = replace(dataset.example(item, 0), variant=None, stills=())
    captions = " / ".join(part.captions[0] for part in example.parts if part.captions)
    return Request(f"{Path(str(item.record.source)).name}: {captions}", guidance_terms(recipe, example))


def _named(name: str, dataset: Dataset) -> Item:
    items, ending = dataset.items + dataset.held_out, "/" + Path(name).as_posix().lstrip("/")
    for item in items:
        if Path(str(item.record.source)).as_posix().endswith(ending):
            return item
    nearest = suggest(name, (Path(str(item.record.source)).name for item in items[:1000]))
    raise ReeltrainError(f"validation.items: the data has no usable {name}.{nearest} `reeltrain check` lists them.")
