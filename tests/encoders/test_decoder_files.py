"""Qwen and Gemma from single files, against transformers' models with the released settings."""

import json

import pytest
import torch
import transformers

from reeltrain.encoders.decoder_files import decoder_file
from reeltrain.encoders.pretrained import read_pretrained
from reeltrain.families.companions import converted
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.reading import Weights
from tests.support.decoders import save_as, save_decoder
from tests.support.runs import shared

SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 1}


def qwen2():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLTextConfig(**SIZES, num_hidden_layers=2, rms_norm_eps=1e-6, rope_parameters=rope)
    return transformers.Qwen2_5_VLTextModel(config)


def qwen3():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 5e6, "mrope_interleaved": True}
    config = transformers.Qwen3VLTextConfig(**SIZES, num_hidden_layers=2, head_dim=8, rope_parameters=rope)
    return transformers.Qwen3VLTextModel(config)


def gemma():
    """The keys of google/gemma-3-12b-it's config. The sixth layer is the first with full attention."""
    released = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 1024}
    config = transformers.Gemma3TextConfig(
        **SIZES, num_hidden_layers=6, head_dim=8, query_pre_attn_scalar=8, **released
    )
    return transformers.Gemma3TextModel(config)


@pytest.mark.parametrize("build", [qwen2, qwen3, gemma])
@pytest.mark.parametrize(("name", "error"), [("f32.safetensors", 1e-6), ("fp8.safetensors", 0.15), ("Q8.gguf", 0.03)])
def test_a_file_encodes_as_its_model_does(build, name, error, tmp_path):
    torch.manual_seed(0)
    model, tokens = build().eval().requires_grad_(False), torch.randint(2, 40, (1, 30))
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    file = converted(Location(save_decoder(tmp_path / name, model)), [decoder_file])
    loaded = read_pretrained(getattr(transformers, file.config()["architectures"][0]), file, torch.float32)
    expected, found = model(tokens).last_hidden_state, loaded(tokens).last_hidden_state
    assert (found - expected).norm() < error * expected.norm()


def test_other_language_models_are_passed_over(tmp_path):
    llama = transformers.LlamaModel(transformers.LlamaConfig(**SIZES, num_hidden_layers=1))
    assert decoder_file(Location(save_as(tmp_path / "llama.safetensors", llama.state_dict()))) is None
    tensors = Location(save_decoder(tmp_path / "vl.gguf", qwen3())).weights()
    assert decoder_file(Location(save_as(tmp_path / "text.gguf", tensors, "qwen3"))) is None


def test_the_shapes_of_qwen3_vl_32b_give_its_released_config(tmp_path):
    released = json.loads(shared("released/configs/MiniMax-H3/text_encoder/config.json").read_text())
    expected = transformers.Qwen3VLConfig.from_dict(released)
    with torch.device("meta"):
        tensors = transformers.Qwen3VLForConditionalGeneration(expected).state_dict()

    class Sparse(Location):
        def weights(self):
            return Weights.of(tensors)

    found = transformers.Qwen3VLConfig.from_dict(decoder_file(Sparse(tmp_path / "qwen.safetensors")).config)
    unused = ("bos_token_id", "eos_token_id", "max_position_embeddings", "dtype", "model_type")
    for part in ("text_config", "vision_config"):
        ours, theirs = (getattr(config, part).to_dict() | dict.fromkeys(unused) for config in (found, expected))
        assert ours == theirs
