"""Encoders that do not fit the device."""

import pytest
import torch
from torch import nn

import reeltrain
from reeltrain.core.encoder import EncodeRequest
from reeltrain.data.cache.cache import Cache
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.encoders.placing import layer_by_layer
from reeltrain.families.config import ModelConfig
from reeltrain.families.registry import open_family
from reeltrain.parallel.world import World
from tests.families.easyanimate.models import save_v5, save_v51
from tests.support.models import save_wan, t5_encoder

CARD = torch.device("cpu", 0)
"""It computes as the host does, but is another device."""


def test_only_the_running_layer_joins_those_that_stay():
    module, elsewhere, held = t5_encoder().requires_grad_(False), torch.device("meta"), []
    whole = sum(weight.nbytes for weight in module.parameters())

    def on_device():
        return sum(weight.nbytes for weight in module.parameters() if weight.is_meta)

    def check(layer, inputs):
        assert layer.weight.device == inputs[0].device == elsewhere
        held.append(on_device())

    with layer_by_layer(module, elsewhere, whole / 4):
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        for layer in layers:
            layer.register_forward_pre_hook(check)
        resident = on_device()
        assert module(input_ids=torch.tensor([[3, 4, 1]])).last_hidden_state.device == elsewhere
        assert on_device() == resident < whole / 3
    assert len(held) == len(layers)
    assert max(held) == resident + max(layer.weight.nbytes for layer in layers)


@pytest.mark.parametrize(
    ("save", "precision"), [(save_wan, "bf16"), (save_wan, "int8"), (save_v5, "fp32"), (save_v51, "fp32")]
)
def test_the_cache_gets_the_same_entries_a_layer_at_a_time(save, precision, tmp_path, caplog):
    caplog.set_level("INFO", "reeltrain")
    config = ModelConfig(name=str(save(tmp_path / "model")), text_encoder_precision=precision, text_length=12)
    encoder, results = open_family(config).text_encoder, []
    request = EncodeRequest(encoder, "caption", lambda: "a red cat")
    for limit in (2 * encoder.weight_bytes(), encoder.weight_bytes() // 2):
        assert "a layer at a time" not in caplog.text
        cache = Cache(CacheFolder(tmp_path / str(limit)), limit)
        cache.fill([request], 0, World(CARD))
        results.append(cache.get(request))
    assert "a layer at a time" in caplog.text
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_sample_is_the_same_with_no_room_for_its_encoders(wan, monkeypatch, caplog):
    caplog.set_level("INFO", "reeltrain")
    options = {"steps": 2, "frames": 1, "height": 32, "width": 32}
    expected = reeltrain.load(wan).sample("a cat", **options).frames
    monkeypatch.setattr("reeltrain.sampling.pipeline.find_device", lambda name: CARD)
    monkeypatch.setattr("reeltrain.encoders.placing.free_memory", lambda device: 8000)
    model = reeltrain.load(wan)
    for _ in range(2):
        assert (model.sample("a cat", **options).frames == expected).all()
    assert (caplog.text.count("runs a layer at a time"), caplog.text.count("runs on the CPU")) == (2, 2)
