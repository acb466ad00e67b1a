"""The objective that a recipe names."""

from typing import Any

from reeltrain.core.objective import Objective
from reeltrain.core.plugins import load_plugin
from reeltrain.core.section import class_name
from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.ddpm import Ddpm
from reeltrain.diffusion.flow import RectifiedFlow


def build_objective(config: ObjectiveConfig, family: Any = None) -> Objective:
    """Only a plug-in's objective needs the `family`."""
    if config.is_plugin:
        plugin = load_plugin("objectives", config.kind, Objective, class_name(config))
        return plugin(plugin.Config.model_validate(config.options), family)
    return RectifiedFlow(config) if config.kind == "flow" else Ddpm(config)
