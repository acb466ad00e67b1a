"""Preference tuning (Wallace et al. 2023, "Diffusion Model Alignment Using Direct Preference Optimization").

The model is to denoise the chosen clip of a pair better than the base model does, and the rejected one worse.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from reeltrain.core.batch import Batch
from reeltrain.core.objective import Draw
from reeltrain.methods.config import DpoConfig
from reeltrain.methods.method import DIFFUSION, MEASURE, Method, Phase, Terms, summed
from reeltrain.model.names import DEFAULT


class Dpo(Method):
    Config = DpoConfig
    needs_base = True

    def phases(self, step: int) -> Sequence[Phase]:
        return [Phase(DEFAULT, self._terms)]

    def held_out_loss(self, batch: Batch, draw: Draw) -> Terms:
        return {"dpo": self._terms(batch, draw)["dpo"]}

    def _terms(self, batch: Batch, draw: Draw) -> Terms:
        assert batch.rejected, "items without a rejected clip are skipped"
        pair = batch, batch.rejected  # they share the time and the noise
        bases = [self._error(clip, draw, of_base=True) for clip in pair]
        errors = [self._error(clip, draw, of_base=False) for clip in pair]
        chosen, rejected = map(torch.sub, bases, errors)
        terms = {"dpo": -functional.logsigmoid(self.config.beta / 2 * (chosen - rejected))}
        if self.diffusion_weight:
            terms[DIFFUSION] = self.diffusion_weight * errors[0]
        # The margin can also grow by spoiling both clips, which only its halves show.
        measures = {"chosen_gain": chosen, "rejected_gain": rejected, "accuracy": ((chosen - rejected).sign() + 1) / 2}
        return terms | {MEASURE + name: value.detach() for name, value in measures.items()}

    def _error(self, clip: Batch, draw: Draw, *, of_base: bool) -> Tensor:
        return summed(self.diffusion_loss(self.noised_pass(clip, draw, of_base=of_base))[0])
