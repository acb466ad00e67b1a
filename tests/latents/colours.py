"""A plug-in loss whose targets are encoded from the pixels."""

import reeltrain


class MeanColour(reeltrain.Encoder):
    role = "colours"

    def settings(self):
        return {}

    def encode(self, pixels):
        return {"colour": pixels.mean((1, 2, 3))}


class Target(reeltrain.Conditioning):
    name = "colour"
    encoder = MeanColour()

    def encode(self, example):
        clip = example.parts[0].clip
        return {"clip": reeltrain.EncodeRequest(self.encoder, clip.key, clip.load)}

    def apply(self, batch, example, encoded, rng):
        return batch.with_targets(colour=encoded["clip"]["colour"][None])


class Colour(reeltrain.Loss):
    def conditionings(self):
        return [Target()]

    def forward(self, step):
        return (step.prediction.flatten(1).mean(1) - step.batch.targets["colour"].sum(1)).square()
