"""Finding LTX-2's components. ComfyUI's folders may hold those of several versions, some with equal shapes."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from reeltrain.core.encoder import Autoencoder
from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.ltx_files import ORIGIN, origin
from reeltrain.encoders.registry import TEXT_FILES
from reeltrain.families.companions import converted
from reeltrain.families.lightricks import says_distilled
from reeltrain.families.ltx2 import files
from reeltrain.families.ltx2.encoders import Ltx2Vae
from reeltrain.families.source import ModelSource
from reeltrain.families.stock import names_in_file
from reeltrain.model.weights.location import Location

_RELEASED = {"2.0": "Lightricks/LTX-2", "2.3": "diffusers/LTX-2.3-Diffusers", "2.5": "Lightricks/LTX-2.5-Diffusers"}
_VAE_IS_LATER = {(256, 512, 1024, 2048): False, (256, 512, 1024, 1024): True}  # by the released encoders' widths


class Parts:
    def __init__(self, source: ModelSource) -> None:
        self._source, self._transformer = source, source.transformer()
        self.version = files.version_of_tensors(names_in_file(source))
        """That of a single file. A folder has its own components."""
        self.released = _RELEASED[self.version]

    def autoencoder(self) -> Autoencoder:
        return self._source.autoencoder(self.released, Ltx2Vae, self._fits_vae)

    def audio_vae(self) -> Location | None:
        return self._source.component("audio_vae", self.released, [files.audio_vae_file], self._is_of_version)

    def vocoder(self, audio_vae: Location) -> Location | None:
        """Returns `model.vocoder`, else the one that comes with the audio VAE, else any other of this version."""
        if not self._source.config.vocoder:
            if not audio_vae.is_file:
                return audio_vae.parent.child("vocoder")
            if found := converted(audio_vae, [files.vocoder_file]):
                return found
        return self._source.component("vocoder", self.released, [files.vocoder_file], self._is_of_version)

    def connectors(self) -> Location | None:
        config, own = self._source.config, self._transformer
        convert = partial(files.connectors_file, own)
        # A fine-tuned or distilled checkpoint has connectors of its own.
        may_bring_them = config.transformer and config.conventions > 1 and "connectors" not in config.model_fields_set
        if may_bring_them and own and own.is_file and not own.repo and convert(own):
            config.connectors = str(own.path)
        return self._source.component("connectors", self.released, [convert], self._fits_connectors)

    def other_files(self, connectors: Location) -> list[Location]:
        """Returns the transformer's file, if that holds the connectors' blocks."""
        if not (connectors.is_file and self._transformer):
            return []
        is_whole = files.has_blocks(files.connector_weights(replace(connectors, component=None)))
        return [] if is_whole else [self._transformer]

    def find_gemma(self, connectors: Location | None) -> None:
        """Records in the recipe a file with this version's Gemma, in the size that the connectors take."""

        def fits(config: dict[str, Any]) -> bool:
            if not config["model_type"].startswith("gemma4" if self.version == "2.5" else "gemma3"):
                return False
            return not (connectors and connectors.is_file) or math.prod(_states(config)) == _inputs(connectors)

        config = self._source.config
        self._source.component("text_encoder", self.released, TEXT_FILES, fits)
        config.text_encoder = config.text_encoder  # which marks it as set, so that no looser search follows

    def _is_of_version(self, config: dict[str, Any]) -> bool:
        named = self._transformer and files.version_in_name(origin(self._transformer)[ORIGIN])
        return files.version_in_name(config[ORIGIN]) in (None, self.version, named)

    def _fits_vae(self, config: dict[str, Any]) -> bool:
        is_later = _VAE_IS_LATER.get(tuple(config["block_out_channels"]))
        return is_later in (None, self.version != "2.0") and self._is_of_version(config)

    def _fits_connectors(self, config: dict[str, Any]) -> bool:
        """LTX-2.0's distilled model has connectors of its own."""
        if config["per_modality_projections"] == (self.version == "2.0") or not self._is_of_version(config):
            return False
        is_distilled = self._transformer is not None and says_distilled(self._transformer.path.name)
        return self.version != "2.0" or says_distilled(config[ORIGIN]) == is_distilled


def for_gemma(connectors: Location, gemma: Location) -> Location:
    """Returns the connectors with Gemma's sizes, of which a later version's file shows only the product."""
    if not connectors.component:
        return connectors
    (width, states), inputs = _states(gemma.config()), _inputs(connectors)
    if inputs != width * states:
        raise ReeltrainError(
            f"model.text_encoder: {gemma} gives {width * states:,} values a token, and the projection in {connectors} "
            f"takes {inputs:,}. Name the Gemma that this version of LTX-2 uses."
        )
    sized = connectors.config() | {"caption_channels": width, "text_proj_in_factor": states}
    return replace(connectors, component=connectors.component._replace(config=sized))


def _states(gemma: dict[str, Any]) -> tuple[int, int]:
    """Returns the width and the number of Gemma's hidden states."""
    text = gemma.get("text_config") or gemma
    return text["hidden_size"], text["num_hidden_layers"] + 1


def _inputs(connectors: Location) -> int:
    return next(shape[1] for name, shape in connectors.weights().shapes.items() if name.endswith("text_proj_in.weight"))
