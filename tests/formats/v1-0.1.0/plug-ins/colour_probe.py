"""The loss in docs/plug-ins.md of 0.1.0. It must go on working as it is."""

from torch import nn

import reeltrain


class MeanColour(reeltrain.Encoder):
    role = "colours"

    def settings(self):
        return {"version": 1}

    def encode(self, pixels):
        return {"colour": pixels.mean((1, 2, 3))}


class ColourTarget(reeltrain.Conditioning):
    name = "colour target"
    encoder = MeanColour()

    def encode(self, example):
        return {"clip": reeltrain.EncodeRequest(self.encoder, example.clip.key, example.clip.load)}

    def apply(self, batch, example, encoded, rng):
        return batch.with_targets(colour=encoded["clip"]["colour"][None])


class ColourProbe(reeltrain.Loss):
    class Config(reeltrain.Section):
        block: int = 0
        weight: reeltrain.MayChange[float] = 0.5

    def __init__(self, config, family):
        super().__init__(config, family)
        self.taps = [config.block]
        self.head = nn.Linear(family.width, 3)

    def conditionings(self):
        return [ColourTarget()]

    def forward(self, step):
        guess = self.head(step.hidden[self.config.block][:, 0])
        return self.config.weight * (guess - step.batch.targets["colour"]).square().mean(1)
