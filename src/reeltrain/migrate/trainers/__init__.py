"""For each original trainer, its flags and what they become."""

from reeltrain.migrate.trainers.ai_toolkit import AI_TOOLKIT
from reeltrain.migrate.trainers.diffsynth import DIFFSYNTH
from reeltrain.migrate.trainers.diffusion_pipe import DIFFUSION_PIPE
from reeltrain.migrate.trainers.easyanimate import EASYANIMATE
from reeltrain.migrate.trainers.latte import LATTE
from reeltrain.migrate.trainers.musubi import MUSUBI
from reeltrain.migrate.trainers.opensora import OPEN_SORA_PLAN
from reeltrain.migrate.trainers.videox import VIDEOX_FUN

__all__ = [
    "AI_TOOLKIT",
    "DIFFSYNTH",
    "DIFFUSION_PIPE",
    "EASYANIMATE",
    "LATTE",
    "MUSUBI",
    "OPEN_SORA_PLAN",
    "TRAINERS",
    "VIDEOX_FUN",
]

TRAINERS = (OPEN_SORA_PLAN, EASYANIMATE, LATTE, DIFFSYNTH, VIDEOX_FUN, MUSUBI, DIFFUSION_PIPE, AI_TOOLKIT)
