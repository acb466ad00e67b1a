"""The family with its own network in docs/adding-a-family.md of 0.1.0. It must go on working as it is."""

import torch
from torch import nn

import reeltrain


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(32, 32)

    def forward(self, tokens, condition):
        return tokens + torch.tanh(self.mix(tokens + condition))


class Mixer(reeltrain.Family):
    name = "mixer"
    sizes = ("mixer-small",)
    presets = {"projections": ["blocks.*.mix"]}  # noqa: RUF012

    def __init__(self, source):
        super().__init__(source)
        self.autoencoder = source.autoencoder("pixels")
        self.text_encoder = source.text_encoder("words", source.text_options(16))
        self.output_channels = self.autoencoder.channels
        self.geometry = reeltrain.Geometry(self.autoencoder.channels, self.autoencoder.stride)
        self.network_config = {"_class_name": "Mixer"}

    @classmethod
    def recognises(cls, source):
        return source.transformer_config().get("_class_name") == "Mixer"

    def defaults(self):
        return {"data": {"frames": 4, "resolution": 16}, "objective": {"prediction": "clean"}}

    def build(self):
        channels = self.autoencoder.channels
        layers = {"enter": nn.Linear(channels, 32), "leave": nn.Linear(32, channels)}
        layers["text"] = nn.Linear(self.text_encoder.width, 32)
        return nn.ModuleDict(layers | {"blocks": nn.ModuleList([Block(), Block()])})

    def blocks(self, network):
        return list(network["blocks"])

    def predict(self, network, noisy, time, batch):
        text = batch.inputs["text"].sum(1) / batch.inputs["text_mask"].sum(1, keepdim=True)
        condition = (network["text"](text) + time[:, None])[:, None, None, None]
        tokens = network["enter"](noisy.movedim(1, -1))
        for block in network["blocks"]:
            tokens = block(tokens, condition)
        return network["leave"](tokens).movedim(-1, 1)
