from reeltrain.diffusion.config import ObjectiveConfig
from reeltrain.diffusion.ddpm import Ddpm
from reeltrain.diffusion.flow import RectifiedFlow
from reeltrain.diffusion.path import GaussianPath


def build_objective(config: ObjectiveConfig) -> GaussianPath:
    return RectifiedFlow(config) if config.kind == "flow" else Ddpm(config)
