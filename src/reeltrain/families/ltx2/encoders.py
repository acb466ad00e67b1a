"""LTX-2's two VAEs, and its text encoder: a Gemma, followed by the connectors."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from reeltrain.core.encoder import Tensors
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.diffusers_vaes import LtxVae
from reeltrain.encoders.ltx_files import LTX2_VAE
from reeltrain.encoders.pretrained import library_class, significant
from reeltrain.encoders.text import PretrainedText, TextOptions
from reeltrain.encoders.vae import DiffusersAudioVae, DiffusersPart
from reeltrain.families.ltx2.files import CONNECTOR_NAMES
from reeltrain.families.ltx2.loras import connector_layers
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.adapters.formats import WeightNames
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.model.adapters.updates import Change, changed, joined
from reeltrain.model.names import TRANSFORMER
from reeltrain.model.weights.location import Component, Location
from reeltrain.model.weights.reading import Weights

_PIPELINE = "ltx2"
_WINDOW = 1024
_QUIETEST_MEL = 1e-5
_COMPRESSION = 4  # of the mel spectrogram, in time and in frequency


def ltx2_convention(name: str) -> Any:
    """Returns Lightricks' negative prompt or a part of their start-image compression, from diffusers."""
    return library_class("diffusers.pipelines.ltx2.utils", name)


class Ltx2Vae(LtxVae):
    class_name = LTX2_VAE

    def __init__(self, location: Any, config: dict[str, Any], options: Any) -> None:
        super().__init__(location, config, options)
        # diffusers' own rule would give 64 and 16, since it counts every level in both directions.
        kinds = config.get("downsample_type", ("spatial", "temporal", "spatiotemporal", "spatiotemporal"))
        scaled = [kind for kind, on in zip(kinds, config.get("spatio_temporal_scaling", kinds), strict=False) if on]
        side = config.get("patch_size", 4) * 2 ** sum(kind != "temporal" for kind in scaled)
        frames = config.get("patch_size_t", 1) * 2 ** sum(kind != "spatial" for kind in scaled)
        self.stride = self.stride._replace(frames=frames, height=side, width=side)


class MelVae(DiffusersAudioVae):
    """The audio VAE: latents [channels, time, mel bins, 1] of a log-mel spectrogram, which a vocoder decodes."""

    class_name = "AutoencoderKLLTX2Audio"

    def __init__(self, location: Location | None, find_vocoder: Callable[[Location], Location | None]) -> None:
        super().__init__(location)
        config, vocoder = self.config, find_vocoder(self.location)
        if vocoder is None:
            raise ReeltrainError("model.vocoder: none is built in. Name LTX-2's vocoder, or remove the key.")
        self.parts["vocoder"] = DiffusersPart(vocoder, _PIPELINE)
        self.rate, self.hop = config["sample_rate"], _COMPRESSION * config["mel_hop_length"]
        self.frame_shape = config["latent_channels"], config["mel_bins"] // _COMPRESSION
        self.output_rate = vocoder.config().get("output_sampling_rate", 24_000)

    def spectrogram(self, wave: Tensor) -> Tensor:
        """Returns Lightricks' log-mel magnitude spectrogram [2, time, bins], with Slaney's scale and norm."""
        from transformers.audio_utils import mel_filter_bank

        bank = mel_filter_bank(
            _WINDOW // 2 + 1, self.config["mel_bins"], 0, self.rate / 2, self.rate, "slaney", "slaney"
        )
        window = torch.hann_window(_WINDOW, device=wave.device)
        magnitudes = torch.stft(wave, _WINDOW, self.hop // _COMPRESSION, window=window, return_complex=True).abs()
        return (magnitudes.mT @ torch.from_numpy(bank).to(magnitudes)).clamp(min=_QUIETEST_MEL).log()

    @torch.no_grad()
    def encode(self, value: Tensor) -> Tensors:
        latents = self.module["audio_vae"].encode(self.spectrogram(value)[None].to(self.device)).latent_dist.mean[0]
        mean, std = self._statistics()
        return {"mean": ((latents[:, : value.shape[1] // self.hop] - mean) / std)[..., None].cpu().contiguous()}

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        mean, std = self._statistics()
        mel = self.module["audio_vae"].decode((latents[..., 0].to(self.device) * std + mean)[None]).sample
        return self.module["vocoder"](mel)[0].cpu()

    def _statistics(self) -> tuple[Tensor, Tensor]:
        vae, channels = self.module["audio_vae"], self.frame_shape[0]
        return vae.latents_mean.view(channels, 1, -1), vae.latents_std.view(channels, 1, -1)


class ConnectedGemma(PretrainedText):
    """Gemma and the connectors, which give "text" and "audio_text" with learned tokens in place of the padding.

    Their output is 12 to 16 MB a caption. Their input, Gemma's states of all layers, would be 385 MB to cache.
    """

    can_be_trained = False
    adds_bos = False
    """Whether to begin each caption with <bos>, which Gemma 4's tokenizer leaves out."""
    loras: Callable[[], Sequence[AppliedLora]] = tuple
    """Returns the LoRAs that may adapt the connectors. A recipe's are known only once the family is."""

    def __init__(
        self,
        location: Location,
        tokenizer: Location,
        config: dict[str, Any],
        options: TextOptions,
        connectors: Sequence[Location],
    ) -> None:
        """The first of `connectors` reads them, and any other is a file that holds a part of their weights."""
        super().__init__(location, tokenizer, config, options)
        self._connectors, own = connectors, connectors[0].config()
        self.width, self._audio_width = (
            own.get(f"{part}_connector_num_attention_heads", 30) * own.get(f"{part}_connector_attention_head_dim", 128)
            for part in ("video", "audio")
        )
        if self.length % (registers := own.get("video_connector_num_learnable_registers") or 1):
            raise ReeltrainError(f"model.text_length must be a multiple of {registers} for LTX-2. Change it.")

    @property
    def class_name(self) -> str:
        return self.config["architectures"][0]

    @property
    def token_limit(self) -> int:
        return self.length

    def with_loras(self, loras: Callable[[], Sequence[AppliedLora]]) -> Self:
        other = copy(self)
        other.loras, other.module = loras, None
        return other

    def _applied(self) -> list[tuple[LoraFile, float]]:
        opened = ((LoraFile(lora.file), lora.strength) for lora in self.loras())
        return [(file, strength) for file, strength in opened if connector_layers(file)]

    @property
    def connectors(self) -> DiffusersPart:
        """The connectors, with the LoRAs merged in as each weight is read."""
        location = self._connectors[0]
        if applied := self._applied():
            stored = location.weights().renamed(TRANSFORMER.__add__)
            names = WeightNames(stored.shapes, CONNECTOR_NAMES, f"the text connectors in {location}")
            changes = joined(
                {name: [Change(read, strength)] for name, read in file.updates(names, connector_layers(file)).items()}
                for file, strength in applied
            )
            readers = {name: partial(changed, partial(stored.__getitem__, name), changes[name]) for name in changes}
            weights = stored.overlaid(Weights(readers, {})).inside(TRANSFORMER)
            location = replace(location, component=Component(location.config(), weights))
        return DiffusersPart(location, _PIPELINE)

    def settings(self) -> dict[str, Any]:
        own = {"adds_bos": self.adds_bos, "loras": [[strength, file.peft_config] for file, strength in self._applied()]}
        connectors = {"connectors": significant(self._connectors[0].config())}
        return super().settings() | connectors | {key: value for key, value in own.items() if value}

    def files(self) -> list[Path]:
        connectors = (file for location in self._connectors for file in location.weight_files())
        return [*super().files(), *connectors, *(file.path for file, _ in self._applied())]

    def token_ids(self, text: str) -> list[int]:
        ids, bos = super().token_ids(text), self.tokenizer.bos_token_id
        return [bos, *ids][: self.token_limit] if self.adds_bos and bos is not None and ids[:1] != [bos] else ids

    def build(self) -> nn.Module:
        return _connected(super().build(), DiffusersPart(self._connectors[0], _PIPELINE).build())

    def read_module(self) -> nn.Module:
        connectors = self.connectors.read(self.dtype)  # first, since a LoRA may not fit
        return _connected(super().read_module(), connectors)

    def placeholder(self, value: str) -> Tensors:
        return {"text": torch.zeros(self.length, self.width), "audio_text": torch.zeros(self.length, self._audio_width)}

    @torch.no_grad()
    def encode(self, value: str) -> Tensors:
        ids = self.tokenize(value.strip())["tokens"][None].to(self.device)
        states = self.module["gemma"](input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        padding = self.length - ids.shape[1]  # Gemma's positions are relative, so it need not run on the padding
        stacked = functional.pad(torch.stack(states, dim=-1).flatten(2).to(self.dtype), (0, 0, padding, 0))
        text, audio_text, _ = self.module["connectors"](stacked, functional.pad(torch.ones_like(ids), (padding, 0)))
        return {"text": text[0].cpu(), "audio_text": audio_text[0].cpu()}

    def save(self, pipeline: Path) -> dict[str, list[str]]:
        return super().save(pipeline) | {"connectors": self.connectors.copy_to(pipeline / "connectors")}


def _connected(gemma: Any, connectors: nn.Module) -> nn.Module:
    """Joins the two in one module, without Gemma's vision tower and head."""
    return nn.ModuleDict({"gemma": gemma.get_decoder(), "connectors": connectors})
