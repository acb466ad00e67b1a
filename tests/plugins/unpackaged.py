"""Plug-ins that no package installs. Recipes name them by `class`."""

import torch

import reeltrain


class Brightness(reeltrain.Conditioning):
    name = "brightness"

    def apply(self, batch, example, encoded, rng):
        return batch.with_targets(brightness=torch.tensor([float(example.columns.get("brightness", 0))]))


class Bright(reeltrain.Loss):
    """Its term is the manifest's `brightness` column, through which a gradient of zero passes."""

    class Config(reeltrain.Section):
        weight: reeltrain.MayChange[float] = 1.0

    def conditionings(self):
        return [Brightness()]

    def forward(self, step):
        return self.config.weight * step.batch.targets["brightness"] + 0 * step.prediction.flatten(1).sum(1)


class Opposed(reeltrain.Method):
    """The default network takes the usual step. A rival first learns the opposite of its predictions."""

    networks = ("default", "rival")

    class Config(reeltrain.Section):
        rival_updates: int = 1

    def phases(self, step):
        rival = [reeltrain.Phase("rival", self.oppose)] * self.config.rival_updates
        return [*rival, reeltrain.Phase("default", self.held_out_loss)]

    def oppose(self, batch, draw):
        noisy = self.objective.corrupt(batch.latents, draw)
        own = self.run("rival", noisy, draw.time, batch)
        other = self.run("default", noisy, draw.time, batch)  # last, so its adapter must not stay on for the backward
        assert not other.requires_grad
        return {"rival": batch.mean((own + other).square())}
