"""The videos that a method makes before each step, with their rewards."""

import logging
from dataclasses import replace
from functools import cache, partial
from itertools import chain, compress

import numpy as np
import torch

from reeltrain.core.errors import ReeltrainError
from reeltrain.data.loader import GlobalBatch, MicroBatch
from reeltrain.methods.flows import RolloutMethod, sample_of, with_samples
from reeltrain.methods.nft import Nft
from reeltrain.parallel.wrapping import release_gathered
from reeltrain.sampling.requests import Branch, Request
from reeltrain.sampling.rewards import RewardFailed
from reeltrain.sampling.sampler import by_noise_level
from reeltrain.training.setup import Run
from reeltrain.training.stopping import StopRequest
from reeltrain.training.turns import Turn
from reeltrain.training.validation import RunSampler

logger = logging.getLogger(__name__)

_TIED_STEPS = 5


class Rollouts:
    """Every rank calls this at every step. The other expert of a pair stays in RAM once it has been needed."""

    def __init__(self, run: Run, method: RolloutMethod, stop: StopRequest, turn: Turn) -> None:
        self._run, self._method, self._world = run, method, run.world
        self._sampler = RunSampler(run.data, method, run.world, stop, turn)
        load_other = cache(partial(turn.load_other, run.data.family, method.denoiser.dtype, run.world.device))
        self._by_level = by_noise_level(run.data.family, method.sampling_network, load_other)
        self._rewarded_steps, self._ever_varied = 0, set[str]()

    @torch.no_grad()
    def added_to(self, whole: GlobalBatch) -> GlobalBatch:
        method, micros = self._method, []
        for micro in (each.placed(self._world) for each in whole.micro_batches):
            micros.append(micro._replace(batch=with_samples(micro.batch, method.generate(micro.batch, self._by_level))))
        release_gathered(method)
        if isinstance(method, Nft):
            rewards = self._rewards(whole._replace(micro_batches=micros))
            self._warn_of_ties([name for name, _ in method.config.rewards], rewards)
            micros = [micro._replace(batch=method.with_rewards(micro.batch, rewards)) for micro in micros]
        return whole._replace(micro_batches=micros)

    def _warn_of_ties(self, names: list[str], rewards: np.ndarray) -> None:
        self._ever_varied.update(compress(names, np.ptp(rewards, axis=2).any(0)))
        self._rewarded_steps += 1
        if self._rewarded_steps == _TIED_STEPS and (tied := [name for name in names if name not in self._ever_varied]):
            logger.warning(
                "For %d steps, %s has given all videos of a prompt the same reward, which teaches nothing.",
                *(_TIED_STEPS, " and ".join(tied)),
            )

    def _rewards(self, whole: GlobalBatch) -> np.ndarray:
        """Returns [slots, rewards, group] on every rank, or raises on every rank."""
        world = self._world
        own = [] if world.rank % world.sequence else [micro for micro in whole.micro_batches if not micro.is_filler]
        try:
            found = world.together(lambda: [pair for micro in own for pair in self._judged(micro, whole)])
        except ReeltrainError as error:
            raise RewardFailed(str(error)) from error
        return np.array([values for _, values in sorted(chain.from_iterable(world.gather(found)))])

    def _judged(self, micro: MicroBatch, whole: GlobalBatch) -> list[tuple[int, list[list[float]]]]:
        data, rewards, judged = self._run.data, self._run.rewards, []
        assert rewards, "a run with this method has them"
        samples = [sample_of(micro.batch, number) for number in range(self._method.sample_count)]
        for row, slot in enumerate(micro.batch.ids):
            example, latents = whole.examples[slot], {}
            for number, (picture, *sound) in enumerate([stream[row : row + 1] for stream in own] for own in samples):
                for conditioning in data.builder.conditionings:
                    picture = conditioning.finish_latents(picture)
                latents[number] = picture, *sound
            prompt = " ".join(part.captions[0] for part in example.parts if part.captions) or example.label or ""
            request = Request(data.recipe, [Branch(example, 1.0, 1.0, 1.0)], 0, 0, prompt)
            videos = self._sampler.decode([request] * len(latents), latents, with_sound=True)
            judged.append(
                (slot, rewards.of([replace(video, tags={"prompt": prompt}) for video in videos.values()], prompt))
            )
        return judged
