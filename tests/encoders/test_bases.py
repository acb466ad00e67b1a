"""The base classes that a new family builds its encoders on, against the libraries' own forward passes."""

import pytest
import torch
from diffusers import AutoencoderKLHunyuanVideo
from transformers import AutoTokenizer, Qwen2_5_VLTextModel, T5EncoderModel

from reeltrain.encoders.paired import PairedText
from reeltrain.encoders.registry import open_autoencoder
from reeltrain.encoders.text import ChatText, PretrainedText
from reeltrain.encoders.vae import VaeOptions
from reeltrain.families.config import ModelConfig
from reeltrain.families.source import ModelSource
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.names import Renames, under
from tests.families.hunyuan.models import save_hunyuan

CPU = torch.device("cpu")


@pytest.mark.parametrize("skipped", [0, 1])
@torch.no_grad()
def test_a_language_model_with_a_template_of_its_own_pairs_with_a_second_encoder(skipped, tmp_path):
    class Pair(PairedText, ChatText):
        class_name, skipped_layers, template_tokens = "Qwen2_5_VLTextModel", skipped, 2

        def chat(self, caption):
            return f"a red {caption}"

    folder = save_hunyuan(tmp_path, "t2v")
    source = ModelSource(ModelConfig(name=str(folder)), ())
    options = source.text_options(64)
    second = source.open_second_text(PretrainedText, source.pair_member("text_encoder_2"), options)
    ours = source.open_text(Pair, source.component("text_encoder", ""), options, second)
    ours.load(CPU)

    def states(model_class, suffix, text):
        ids = AutoTokenizer.from_pretrained(folder / f"tokenizer{suffix}")(text, return_tensors="pt").input_ids
        model = model_class.from_pretrained(folder / f"text_encoder{suffix}")
        return model(input_ids=ids, output_hidden_states=True).hidden_states

    expected = {
        "text": states(Qwen2_5_VLTextModel, "", "a red ball rolls")[-1 - skipped][0, 2:],
        "text_2": states(T5EncoderModel, "_2", "ball rolls")[-1][0],
    }
    torch.testing.assert_close(ours.encode("ball rolls"), expected)


@torch.no_grad()
def test_the_vae_of_hunyuan_video_equals_the_stock_one(tmp_path):
    sizes = {"latent_channels": 4, "block_out_channels": [4] * 4, "layers_per_block": 1, "norm_num_groups": 2}
    stock = AutoencoderKLHunyuanVideo(**sizes, scaling_factor=0.4).eval()
    stock.save_pretrained(tmp_path)
    ours = open_autoencoder(Location(tmp_path), VaeOptions())
    ours.load(CPU)
    pixels = torch.rand(3, 5, 16, 24) * 2 - 1
    expected, found = stock.encode(pixels[None]).latent_dist, ours.posterior(pixels)
    assert found["mean"].shape == ours.placeholder(pixels)["mean"].shape
    torch.testing.assert_close(found, {"mean": expected.mean[0] * 0.4, "std": expected.std[0] * 0.4})
    decoded = stock.decode(expected.mean).sample[0].clamp(-1, 1)
    torch.testing.assert_close(ours.decode(found["mean"]), decoded, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "renamed"),
    [
        ("out.weight", "head.linear.weight"),
        ("side_blocks.12.out.weight", "side_layers.12.after.weight"),
        ("blocks.3.ff.norm", "layers.3.ff.ln"),
        ("text.out.norm_q.weight", "text.out.norm_q.weight"),
    ],
)
def test_rules_rename_whole_parts_in_both_directions(name, renamed):
    in_block = [("out", "after"), ("ff", "ff")]
    names = Renames(("^out", "head.linear"), *under("^*blocks.*", "*layers.*", in_block), ("norm", "ln"))
    assert (names(name), names.inverse(renamed)) == (renamed, name)
