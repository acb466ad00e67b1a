"""Folders with the released Wan models' sizes and no weights at all."""

import json

from tests.support.models import word_tokenizer

SIZES = {
    "1.3B": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "14B": {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40},
}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24}


def write_wan_configs(folder, size):
    configs = {
        "transformer": {"_class_name": "WanTransformer3DModel", "attention_head_dim": 128, **SIZES[size]},
        "vae": {"_class_name": "AutoencoderKLWan"},
        "text_encoder": {"model_type": "umt5", "feed_forward_proj": "gated-gelu", **UMT5_XXL},
    }
    word_tokenizer().save_pretrained(folder / "tokenizer")
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    return folder
