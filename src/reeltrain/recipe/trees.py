"""Recipes as nested dictionaries."""

from typing import Any

Tree = dict[str, Any]

# Their keys are data, not settings: an override replaces the whole mapping.
_LEAVES = ("resolutions", "image_resolution")


def merge(*trees: Tree) -> Tree:
    """Merges recursively. Later trees win."""
    merged: Tree = {}
    for tree in trees:
        _merge_into(merged, tree)
    return merged


def _merge_into(merged: Tree, tree: Tree) -> None:
    for key, value in tree.items():
        if isinstance(value, dict) and key not in _LEAVES:
            if not isinstance(merged.get(key), dict):
                merged[key] = {}
            _merge_into(merged[key], value)
        else:
            merged[key] = value


def flatten(tree: Tree, prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value and key not in _LEAVES:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Tree) -> Tree:
    branches = []
    for dotted, value in flat.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        branches.append(value)
    return merge(*branches)
