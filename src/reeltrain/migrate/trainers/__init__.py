"""The flag tables and conversion rules of each trainer."""

from reeltrain.migrate.trainers.ai_toolkit import AI_TOOLKIT
from reeltrain.migrate.trainers.diffsynth import DIFFSYNTH
from reeltrain.migrate.trainers.diffusion_pipe import DIFFUSION_PIPE
from reeltrain.migrate.trainers.easyanimate import EASYANIMATE
from reeltrain.migrate.trainers.latte import LATTE
from reeltrain.migrate.trainers.musubi import MUSUBI
from reeltrain.migrate.trainers.opensora import OPEN_SORA_PLAN
from reeltrain.migrate.trainers.videox import VIDEOX_FUN

TRAINERS = (OPEN_SORA_PLAN, EASYANIMATE, LATTE, DIFFSYNTH, VIDEOX_FUN, MUSUBI, DIFFUSION_PIPE, AI_TOOLKIT)
