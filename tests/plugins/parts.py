"""A plug-in of each kind, from public names alone."""

import torch
from torch import nn

import reeltrain


class Straight(reeltrain.Objective):
    """Rectified flow with uniform times, as the built-in one draws them."""

    class Config(reeltrain.Section):
        scale: float

    def draw(self, shape, slot):
        noise = slot.generator("noise").standard_normal(tuple(shape), dtype="float32")
        return reeltrain.Draw(torch.tensor([slot.uniform("time")]), torch.from_numpy(noise))

    def corrupt(self, clean, draw):
        return torch.lerp(clean, draw.noise, draw.time.view(-1, 1, 1, 1, 1))

    def loss(self, prediction, batch, noisy, draw):
        return self.config.scale * (prediction - (draw.noise - batch.latents)).square()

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


class Copier(reeltrain.Family):
    """It gives back its control video, times a gain, whatever it is asked."""

    name = "copier"
    sizes = ("copier",)

    class Config(reeltrain.Section):
        gain: float = 1.0
        peeks: bool = False

    def __init__(self, source):
        super().__init__(source)
        self.autoencoder, self.output_channels = source.autoencoder("pixels"), 3
        self.geometry, self.conditions = reeltrain.Geometry(), frozenset()
        self.network_config, self.presets = {"_class_name": "Copier"}, {"projections": ["*"]}

    @classmethod
    def recognises(cls, source):
        return source.transformer_config().get("_class_name") == "Copier"

    def defaults(self):
        return {"objective": {"prediction": "clean"}}

    def build(self):
        return nn.ModuleList([nn.Conv3d(3, 3, 1)])

    def blocks(self, network):
        return list(network)

    def predict(self, network, noisy, time, batch):
        if self.options.peeks and time.max().item() > 1:
            raise ValueError
        return 0 * network[0](input=noisy) + self.options.gain * batch.inputs.get("control", 0.5)


class Scalar(reeltrain.Loss):
    def forward(self, step):
        return step.prediction.mean()


class Nosy(Copier):
    sizes = ()

    @classmethod
    def recognises(cls, source):
        raise KeyError("a bug")


class Unseeded(reeltrain.Loss):
    def forward(self, step):
        return step.prediction.flatten(1).mean(1) * torch.rand(())
