"""What docs/plug-ins.md of 0.1.0 describes without an example. It must go on working as it is."""

import torch
from torch import nn

import reeltrain


class Straight(reeltrain.Objective):
    """Rectified flow, with times that are a power of a uniform draw."""

    class Config(reeltrain.Section):
        power: float

    def draw(self, shape, slot):
        noise = slot.generator("noise").standard_normal(tuple(shape), dtype="float32")
        return reeltrain.Draw(torch.tensor([slot.uniform("time") ** self.config.power]), torch.from_numpy(noise))

    def corrupt(self, clean, draw):
        return torch.lerp(clean, draw.noise, draw.time.view(-1, 1, 1, 1, 1))

    def loss(self, prediction, batch, noisy, draw):
        return (prediction - (draw.noise - batch.latents)).square()

    def clean_estimate(self, prediction, noisy, time):
        return noisy - time.view(-1, 1, 1, 1, 1) * prediction

    def scheduler_config(self):
        return {"prediction_type": "flow_prediction", "use_flow_sigmas": True}

    def scheduler_input(self, prediction, noisy, scheduler, index):
        return prediction


class Control(reeltrain.Conditioning):
    reads_paired = ("control",)

    class Config(reeltrain.Section):
        dropout: reeltrain.MayChange[float] = 0.0

    def encode(self, example):
        control = example.paired.get("control")
        return (
            {"control": reeltrain.EncodeRequest(self.family.autoencoder, control.key, control.load)} if control else {}
        )

    def apply(self, batch, example, encoded, rng):
        if "control" not in encoded or (rng is not None and rng.random() < self.config.dropout):
            return batch
        return batch.with_inputs(control=encoded["control"]["mean"][None])


class Follower(reeltrain.Family):
    """It adds its control video, times a gain, to its input."""

    name = "follower"
    sizes = ("follower",)

    class Config(reeltrain.Section):
        gain: float = 1.0

    def __init__(self, source):
        super().__init__(source)
        self.autoencoder, self.output_channels = source.autoencoder("pixels"), 3
        self.geometry, self.conditions = reeltrain.Geometry(), frozenset()
        self.network_config, self.presets = {"_class_name": "Follower"}, {"projections": ["*"]}

    @classmethod
    def recognises(cls, source):
        return source.transformer_config().get("_class_name") == "Follower"

    def defaults(self):
        return {"objective": {"prediction": "clean"}}

    def build(self):
        return nn.ModuleList([nn.Conv3d(3, 3, 1)])

    def blocks(self, network):
        return list(network)

    def predict(self, network, noisy, time, batch):
        return network[0](noisy + self.options.gain * batch.inputs.get("control", 0.5))


class Stretch(reeltrain.Loss):
    """It scores each stream's prediction as if it were further from the base model's."""

    class Config(reeltrain.Section):
        factor: float = 2.0

    def revise(self, step):
        bases = step.predict_streams(step.batch, adapters=False)
        pairs = zip(step.streams, bases, strict=True)
        return [base + self.config.factor * (own.prediction - base) for own, base in pairs]


class Anchor(reeltrain.Loss):
    """It holds the estimate of the clean clip to the base model's."""

    def forward(self, step):
        base = step.predict(step.noisy, step.draw.time, step.batch, adapters=False)
        ours, theirs = (step.objective.clean_estimate(p, step.noisy, step.draw.time) for p in (step.prediction, base))
        return step.batch.mean((ours - theirs).square())
