"""The rules for changing keys when a run is resumed."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from reeltrain.core.mistakes import section_in
from reeltrain.core.section import OnResume, Section
from reeltrain.encoders.registry import PIXELS
from reeltrain.families.family import Family
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import stage_starts
from reeltrain.recipe.trees import Tree, flatten, merge
from reeltrain.recipe.wiring import plugin_classes

# Keys that are newer than the first release, and whose default would change its runs, with the value that does not.
_OLD_DEFAULTS = {
    "data": {"mask_outside": 1.0, "placeholder": "", "use_prepared": False, "pair_by_path": False, "reader_version": 1}
    | {"shuffle_shards": None},
    "sampling": {"sigmas": None},
    "objective": {"still_shift": None, "independent_audio_time": False},
}
_OLD_CONDITIONINGS = {"text": {"still_template": False}, "references": {"later_frame": None}}


class Change(NamedTuple):
    key: str
    old: object
    new: object
    rule: OnResume

    def __str__(self) -> str:
        old, new = (json.dumps(value, ensure_ascii=False) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"

    @property
    def corrupts(self) -> bool:
        """Whether the change would leave a run that is neither the old one nor the new one."""
        return self.rule is OnResume.FIXED or (self.rule is OnResume.WHILE_ON and bool(self.old) != bool(self.new))


def upgraded(stored: Tree) -> Tree:
    model = stored.get("model", {})
    was_on_pixels = model.get("name") == "tiny" and not model.get("vae")
    own = {"model": upgraded_model(model) | ({"vae": PIXELS} if was_on_pixels else {})}
    return merge(_old_defaults(stored), stored, own)


def _old_defaults(stored: Tree) -> Tree:
    """Returns the old values of new keys, without turning on a conditioning that `stored` lacks."""
    conditionings = {name: old for name, old in _OLD_CONDITIONINGS.items() if name in stored.get("conditioning", {})}
    return _OLD_DEFAULTS | {"conditioning": conditionings}


def upgraded_model(model: Tree) -> Tree:
    return {"conventions": 1, "connectors": None, "vocoder": None} | model


def upgraded_notes(defaults: Tree) -> Tree:
    """Like `upgraded`, for the defaults in an export's notes, which hold only some sections whole."""
    whole = ("objective", "conditioning", "sampling")
    return merge(
        {key: old for key, old in _old_defaults(defaults).items() if key in whole and key in defaults}, defaults
    )


def changes(stored: Tree, recipe: Recipe, family: Family, step: int = 0) -> list[Change]:
    earlier, plugins = (
        Recipe.from_dict(upgraded(stored)),
        {key: plugin.Config for key, plugin in plugin_classes(recipe, family).items()},
    )
    found = _diff(_values(earlier), _values(recipe), plugins)
    if len(earlier.stages) != len(recipe.stages):
        return [*found, Change("the number of stages", len(earlier.stages), len(recipe.stages), OnResume.FIXED)]
    of_stages = [
        change for stage in range(len(recipe.stages)) for change in _stage_changes(earlier, recipe, stage, step)
    ]
    return found + of_stages


def _stage_changes(earlier: Recipe, recipe: Recipe, index: int, step: int) -> Iterator[Change]:
    """Yields one stage's changes. They follow the run's rules, but steps not yet reached may change freely."""
    old, new, name = earlier.stages[index], recipe.stages[index], f"stage {index + 1}"
    after = stage_starts([stage.steps for stage in earlier.stages])[index]
    if old.steps != new.steps:
        lies_ahead = index == len(recipe.stages) - 1 or step <= after + min(old.steps or 0, new.steps or 0)
        yield Change(f"{name}, steps", old.steps, new.steps, OnResume.FREE if lies_ahead else OnResume.FIXED)
    for change in _diff(flatten(old.overrides), flatten(new.overrides), {}):
        rule = OnResume.FREE if change.rule is OnResume.FIXED and step <= after else change.rule
        yield change._replace(key=f"{name}, {change.key}", rule=rule)


def _diff(before: Tree, after: Tree, plugins: Mapping[str, type[Section]]) -> list[Change]:
    return [
        Change(key, old, new, _rule(key, plugins))
        for key in {**before, **after}
        for old, new in [(before.get(key), after.get(key))]
        if (old or None, old == 0) != (new or None, new == 0)
    ]


def _values(recipe: Recipe) -> Tree:
    """Returns the flat recipe, with a value for each conditioning or loss that is on, even if it has no keys."""
    parts = {"conditioning": recipe.conditioning, "losses": recipe.losses}
    return flatten(recipe.to_dict() | {"stages": []}) | {
        f"{key}.{name}": True for key, part in parts.items() for name in part.active
    }


def _rule(key: str, plugins: Mapping[str, type[Section]]) -> OnResume:
    section: type[Section] = Recipe
    names = key.split(".")
    for depth, name in enumerate(names[:-1], start=1):
        field = section.model_fields.get(name)
        inner = plugins.get(".".join(names[:depth])) or (field and section_in(field.annotation))
        if inner is None:  # a mapping, such as model.config
            return section.on_resume(name)
        section = inner
    return section.on_resume(names[-1])
