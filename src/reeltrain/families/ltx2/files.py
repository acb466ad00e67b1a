"""LTX-2 in Lightricks' and ComfyUI's single files: the names, and the configs that shapes and headers imply."""

import math
import re
from collections.abc import Mapping
from typing import Any

from reeltrain.encoders.ltx_files import header_config, origin, with_statistics
from reeltrain.encoders.pretrained import file_weights
from reeltrain.families.stock import FILE_PREFIX
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.names import Renames, count_blocks
from reeltrain.model.weights.reading import Shapes, Weights, dequantised

_NORMS = (("norm_q", "q_norm"), ("norm_k", "k_norm"))
TRANSFORMER_NAMES = Renames(  # (diffusers, original)
    ("proj_in", "patchify_proj"),
    ("audio_proj_in", "audio_patchify_proj"),
    ("time_embed", "adaln_single"),
    ("audio_time_embed", "audio_adaln_single"),
    ("prompt_adaln", "prompt_adaln_single"),
    ("audio_prompt_adaln", "audio_prompt_adaln_single"),
    ("av_cross_attn_video_scale_shift", "av_ca_video_scale_shift_adaln_single"),
    ("av_cross_attn_audio_scale_shift", "av_ca_audio_scale_shift_adaln_single"),
    ("av_cross_attn_video_a2v_gate", "av_ca_a2v_gate_adaln_single"),
    ("av_cross_attn_audio_v2a_gate", "av_ca_v2a_gate_adaln_single"),
    ("video_a2v_cross_attn_scale_shift_table", "scale_shift_table_a2v_ca_video"),
    ("audio_a2v_cross_attn_scale_shift_table", "scale_shift_table_a2v_ca_audio"),
    *_NORMS,
)
CONNECTOR_NAMES = Renames(  # (diffusers, original)
    ("^text_proj_in", "text_embedding_projection.aggregate_embed"),
    ("^*_text_proj_in", "text_embedding_projection.*_aggregate_embed"),
    ("^*_connector", "*_embeddings_connector"),
    ("transformer_blocks", "transformer_1d_blocks"),
    *_NORMS,
)
_VOCODER_NAMES = Renames(  # (original, diffusers)
    ("ups", "upsamplers"),
    ("resblocks", "resnets"),
    ("conv_pre", "conv_in"),
    ("conv_post", "conv_out"),
    ("act_post", "act_out"),
    ("downsample.lowpass", "downsample"),
)
_IN_CONNECTORS = re.compile(r"(?:.*\.)?((?:text_embedding_projection|(?:video|audio)_embeddings_connector)\..+)")
_HEAD_WIDTH, _GEMMA_WIDTH = 128, 3840
_MELS_A_SECOND = 100
_VERSION = re.compile(r"ltx[-_ ]?v?[-_ ]?2(?:[-._]?([1-9]))?(?!\d)", re.IGNORECASE)
_VERSIONS = {"2.5": "keyframes_abs_pos_embedding", "2.3": "transformer_blocks.0.prompt_scale_shift_table"}

# The keys of the header's config that diffusers' config has too, by its names.
_SAME_KEYS = ("rope_type", "norm_eps", "timestep_scale_multiplier")
_HEADER_KEYS = {
    **{key: key for key in _SAME_KEYS},
    "rope_theta": "positional_embedding_theta",
    "cross_attn_timestep_scale_multiplier": "av_ca_timestep_scale_multiplier",
}
_SIZES = ("in_channels", "out_channels", "num_attention_heads", "attention_head_dim", "cross_attention_dim")
_OPTIONS = ("ff_bias", "audio_ff_bias", "use_prompt_adaln_single", "use_keyframes_abs_pos_embedding")
# Lightricks' loader refuses a file whose config lacks any of these.
_FIXED = {
    "_class_name": "AVTransformer3DModel",
    "activation_fn": "gelu-approximate",
    "qk_norm": "rms_norm",
    "standardization_norm": "rms_norm",
    "positional_embedding_type": "rope",
    "dropout": 0.0,
    "num_embeds_ada_norm": 1000,
    "num_vector_embeds": None,
    **dict.fromkeys(("attention_bias", "cross_attention_norm", "av_cross_ada_norm", "use_middle_indices_grid"), True),
    **dict.fromkeys(("use_audio_video_cross_attention", "causal_temporal_positioning"), True),
    **dict.fromkeys(("use_linear_projection", "only_cross_attention", "double_self_attention"), False),
    **dict.fromkeys(("upcast_attention", "norm_elementwise_affine", "share_ff"), False),
}


def version_of_tensors(names: set[str]) -> str:
    return next((version for version, name in _VERSIONS.items() if name in names), "2.0")


def version_in_name(name: str) -> str | None:
    match = _VERSION.search(name)
    return match and f"2.{match[1] or 0}"


def transformer_options(shapes: Shapes, header: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of the transformer's config that is not a size."""
    block = "transformer_blocks.0."
    is_later = _VERSIONS["2.3"] in shapes
    config = {
        "rope_type": "split",
        "rope_double_precision": header.get("frequencies_precision", "float64") == "float64",
        "use_prompt_embeddings": "caption_projection.linear_1.weight" in shapes,
        **dict.fromkeys(("cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"), is_later),
        **{f"{stream}gated_attn": f"{block}{stream}attn1.to_gate_logits.weight" in shapes for stream in ("", "audio_")},
        **{own: header[key] for own, key in _HEADER_KEYS.items() if key in header},
    }
    if positions := header.get("positional_embedding_max_pos"):
        config |= dict(zip(("pos_embed_max_pos", "base_height", "base_width"), positions, strict=True))
    # These are set only where they differ from LTX-2.3, since an older diffusers lacks them.
    config |= {f"{own}ff_bias": False for own in ("", "audio_") if f"{block}{own}ff.net.2.bias" not in shapes}
    if is_later and "prompt_adaln_single.linear.weight" not in shapes:
        config["use_prompt_adaln_single"] = False
    return config | ({"use_keyframes_abs_pos_embedding": True} if _VERSIONS["2.5"] in shapes else {})


def transformer_header(network: Mapping[str, Any], connectors: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the `transformer` section of a header's config, from diffusers' configs with their defaults filled in."""
    same = (*_SIZES, *(f"audio_{key}" for key in _SIZES), *_OPTIONS, "num_layers", "caption_channels")
    header = _FIXED | {key: network[key] for key in same if key in network}
    header |= {key: network[own] for own, key in _HEADER_KEYS.items()}
    header |= {
        "positional_embedding_max_pos": [network[key] for key in ("pos_embed_max_pos", "base_height", "base_width")],
        "audio_positional_embedding_max_pos": [network["audio_pos_embed_max_pos"]],
        "frequencies_precision": "float64" if network["rope_double_precision"] else "float32",
        "apply_gated_attention": network["gated_attn"],
        "cross_attention_adaln": network["cross_attn_mod"],
        "use_embeddings_connector": connectors is not None,
    }
    if not network["use_prompt_embeddings"]:  # the loader wants all four keys, or none
        unused = ("caption_projection_first_linear", "caption_projection_second_linear", "caption_proj_input_norm")
        header |= {"caption_proj_before_connector": True, **dict.fromkeys(unused, False)}
        header["text_encoder_norm_type"] = "per_token_rms"
    if connectors is None:
        return header
    for key in ("num_attention_heads", "attention_head_dim", "num_layers"):
        header[f"connector_{key}"] = connectors[f"video_connector_{key}"]
        header[f"audio_connector_{key}"] = connectors[f"audio_connector_{key}"]
    return header | {
        "caption_channels": connectors["caption_channels"],
        "connector_num_learnable_registers": connectors["video_connector_num_learnable_registers"],
        "connector_positional_embedding_max_pos": [connectors["connector_rope_base_seq_len"]],
        "connector_apply_gated_attention": connectors["video_gated_attn"],
        "connector_norm_output": True,
    }


def connector_name_in_file(name: str) -> str:
    original = CONNECTOR_NAMES(name)
    return original if original.startswith("text_embedding_projection.") else FILE_PREFIX + original


def connector_weights(file: Location) -> Weights:
    """Returns whichever a file has of the text projection and the connectors' blocks."""
    stored = file.weights().renamed(lambda name: match[1] if (match := _IN_CONNECTORS.fullmatch(name)) else None)
    return dequantised(stored, str(file)).renamed(CONNECTOR_NAMES.inverse)


def has_blocks(connectors: Weights) -> bool:
    return "video_connector.transformer_blocks.0.attn1.to_q.weight" in connectors


def connectors_file(transformer: Location | None, file: Location) -> Component | None:
    """Reads the text projection from `file`. The connectors' blocks are there too, or in the transformer's file."""
    weights, header = connector_weights(file), header_config(file, "transformer")
    shared = weights.shapes.get("text_proj_in.weight")
    if not (projection := shared or weights.shapes.get("video_text_proj_in.weight")):
        return None
    if transformer and transformer.is_file:
        header = header_config(transformer, "transformer") | header
        weights = weights if has_blocks(weights) else connector_weights(transformer).overlaid(weights)
    if not has_blocks(weights):
        return None
    shapes, text = weights.shapes, shared[0] if shared else header.get("caption_channels", _GEMMA_WIDTH)
    config = {
        "_class_name": "LTX2TextConnectors",
        "caption_channels": text,
        "text_proj_in_factor": projection[1] // text,
        "per_modality_projections": not shared,
        "proj_bias": any(name.endswith("text_proj_in.bias") for name in shapes),
        "rope_type": header.get("rope_type", "split"),
        "connector_rope_base_seq_len": header.get("connector_positional_embedding_max_pos", [4096])[0],
    }
    for part, stream in (("video", ""), ("audio", "audio_")):
        blocks = f"{part}_connector.transformer_blocks."
        width, gates = shapes[f"{blocks}0.attn1.to_q.weight"][0], shapes.get(f"{blocks}0.attn1.to_gate_logits.weight")
        stated = header.get(f"{stream}connector_num_attention_heads", header.get("connector_num_attention_heads"))
        heads = gates[0] if gates else stated or max(width // _HEAD_WIDTH, 1)
        sizes = {
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "num_layers": count_blocks(shapes, blocks),
            "num_learnable_registers": shapes.get(f"{part}_connector.learnable_registers", (None,))[0],
        }
        config |= {f"{part}_connector_{key}": value for key, value in sizes.items()}
        config |= {f"{part}_gated_attn": bool(gates)} | ({} if shared else {f"{part}_hidden_dim": width})
    return Component(config | origin(file), weights)


def audio_vae_file(file: Location) -> Component | None:
    weights = with_statistics(file_weights(file, "audio_vae."))
    shapes = weights.shapes
    levels = [f"encoder.down.{index}.block." for index in range(count_blocks(shapes, "encoder.down."))]
    needed = ("latents_std", "encoder.conv_in.conv.weight", "decoder.conv_in.conv.weight")
    if not (levels and all(name in shapes for name in (*needed, f"{levels[0]}0.conv1.conv.weight"))):
        return None
    (features,), (base, *_), (_, channels, *_) = (shapes[name] for name in needed)
    header = header_config(file, "audio_vae")
    config = {
        "_class_name": "AutoencoderKLLTX2Audio",
        "base_channels": base,
        "ch_mult": [shapes[f"{level}0.conv1.conv.weight"][0] // base for level in levels],
        "num_res_blocks": count_blocks(shapes, levels[0]),
        "latent_channels": channels,
        "mel_bins": features // channels * 2 ** (len(levels) - 1),
        "sample_rate": header.get("model", {}).get("params", {}).get("sampling_rate", 16_000),
        "mel_hop_length": header.get("preprocessing", {}).get("stft", {}).get("hop_length", 160),
    }
    return Component(config | origin(file), weights)


def vocoder_file(file: Location) -> Component | None:
    """Reads LTX-2.0's vocoder, or the later one, whose second network extends the bandwidth."""
    stored = file.weights()
    ending = "bwe_generator.conv_pre.weight" if any("bwe_generator." in name for name in stored) else "conv_pre.weight"
    prefix = next((prefix for prefix in ("vocoder.", "") if prefix + ending in stored), None)
    if prefix is None:
        return None
    weights, header = file_weights(file, prefix).renamed(_VOCODER_NAMES), header_config(file, "vocoder")
    if ending == "conv_pre.weight":
        config = _generator_config(weights.shapes, header)
        rate = header.get("output_sampling_rate", _MELS_A_SECOND * math.prod(config["upsample_factors"]))
        config |= {"_class_name": "LTX2Vocoder", "output_sampling_rate": rate}
        return Component(config | origin(file), weights) if config["out_channels"] == 2 else None
    stated = header.get("bwe", {})
    second = _generator_config(weights.inside("bwe_generator.").shapes, stated)
    config = _generator_config(weights.inside("vocoder.").shapes, header.get("vocoder", {}))
    config |= {f"bwe_{key}": value for key, value in second.items()} | {
        "_class_name": "LTX2VocoderWithBWE",
        **dict.fromkeys(("filter_length", "window_length"), weights.shapes["mel_stft.stft_fn.forward_basis"][2]),
        "num_mel_channels": weights.shapes["mel_stft.mel_basis"][0],
        "hop_length": stated.get("hop_length", 80),
        "input_sampling_rate": stated.get("input_sampling_rate", 16_000),
        "output_sampling_rate": stated.get("output_sampling_rate", 48_000),
    }
    return Component(config | origin(file), weights)


def _generator_config(shapes: Shapes, header: Mapping[str, Any]) -> dict[str, Any]:
    kernels = [shapes[f"upsamplers.{index}.weight"][2] for index in range(count_blocks(shapes, "upsamplers."))]
    resnets = [f"resnets.{index}.convs1." for index in range(count_blocks(shapes, "resnets.") // max(len(kernels), 1))]
    released = [6, 5, 2, 2, 2] if kernels == [16, 15, 8, 4, 4] else [kernel // 2 for kernel in kernels]
    dilations = [[1, 3, 5][: count_blocks(shapes, resnet)] for resnet in resnets]
    return {
        "in_channels": shapes["conv_in.weight"][1],
        "hidden_channels": shapes["conv_in.weight"][0],
        "out_channels": shapes.get("conv_out.weight", (0,))[0],
        "upsample_kernel_sizes": kernels,
        "upsample_factors": header.get("upsample_rates", released),
        "resnet_kernel_sizes": [shapes[f"{resnet}0.weight"][2] for resnet in resnets],
        "resnet_dilations": header.get("resblock_dilation_sizes", dilations),
    }
