"""What LTX-Video and LTX-2 share: Lightricks' single files, sampling schedule and distilled checkpoints."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from reeltrain.core.errors import ReeltrainError
from reeltrain.encoders.ltx_files import header_config
from reeltrain.families.distilled import DISTILLED
from reeltrain.families.source import NOTES_FILE, ModelSource
from reeltrain.families.stock import FILE_PREFIX, DiffusersFamily, names_in_file
from reeltrain.model.weights.location import Location
from reeltrain.model.weights.names import count_blocks
from reeltrain.model.weights.reading import Shapes, Weights

DISTILLED_KEY = "reeltrain.distilled"
"""The header key that marks a file which was exported from a distilled model, whatever it is then named."""
_DISTILLED_SIGMAS = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875]
SCHEDULE = {
    "_class_name": "FlowMatchEulerDiscreteScheduler",
    "use_dynamic_shifting": True,
    "base_image_seq_len": 1024,
    "max_image_seq_len": 4096,
    "base_shift": 0.95,
    "max_shift": 2.05,
    "shift_terminal": 0.1,
}
_RELEASED_HEADS = 32
_AUDIO = "audio_patchify_proj.weight"


class LightricksFamily(DiffusersFamily):
    linear_sigmas = True
    has_audio: ClassVar[bool]
    other_parts: ClassVar[str]
    """Matches the names of the other components in Lightricks' single files."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self.distilled = self.has_weights and self.location is not None and self.is_distilled(self.location)

    @classmethod
    def recognises(cls, source: ModelSource) -> bool:
        if super().recognises(source):
            return True
        names = names_in_file(source)
        return {"patchify_proj.weight", "adaln_single.linear.weight"} <= names and cls.has_audio == (_AUDIO in names)

    def is_distilled(self, location: Location) -> bool:
        """Only the name tells. A folder that reeltrain wrote has its own sampling settings."""
        if location.is_file:
            return says_distilled(location.path.stem) or DISTILLED_KEY in location.metadata()
        pipeline = location.parent if location.path.name == "transformer" else location
        return not pipeline.has(NOTES_FILE) and says_distilled(pipeline.repo or pipeline.path.name)

    def stored_config(self) -> dict[str, Any]:
        if (config := super().stored_config()) or not (self.location and (file := self.source.single_file)):
            return config
        header = header_config(self.location, "transformer") | self.source.config.config
        try:
            return self.config_of_file(file.renamed(lambda name: name.removeprefix(FILE_PREFIX)).shapes, header)
        except KeyError as error:
            raise ReeltrainError(f"{self.location} lacks the tensor {error.args[0]}. Download it again.") from error

    def config_of_file(self, shapes: Shapes, header: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the network's config from a single file's shapes, and the transformer's settings in its header."""
        config = self.stream_config(shapes, header) | {"num_layers": count_blocks(shapes, "transformer_blocks.")}
        if text := shapes.get("caption_projection.linear_1.weight"):
            config["caption_channels"] = text[1]
        return config

    def stream_config(self, shapes: Shapes, header: Mapping[str, Any], stream: str = "") -> dict[str, Any]:
        """Returns the sizes of the picture's stream, or of the sound's for "audio_"."""
        (width, channels), block = shapes[f"{stream}patchify_proj.weight"], f"transformer_blocks.0.{stream}"
        stated = header.get(f"{stream}num_attention_heads", _RELEASED_HEADS)
        heads = shapes.get(f"{block}attn1.to_gate_logits.weight", (stated,))[0]
        if width % heads:
            raise ReeltrainError(
                f"{self.location} does not say how many attention heads it has. Set "
                f"model.config.{stream}num_attention_heads to a divisor of {width}."
            )
        config = {
            "in_channels": channels,
            "out_channels": shapes[f"{stream}proj_out.weight"][0],
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "cross_attention_dim": shapes[f"{block}attn2.to_k.weight"][1],
        }
        return {stream + key: value for key, value in config.items()}

    def defaults(self) -> dict[str, Any]:
        own = {"sampling": {"sigmas": _DISTILLED_SIGMAS, "guidance": 1.0}} if self.distilled else {}
        return super().defaults() | own

    def scheduler_config(self) -> dict[str, Any]:
        """A single file comes without a scheduler."""
        return super().scheduler_config() or (dict(SCHEDULE) if self.has_weights else {})

    def pretrained_weights(self) -> Weights:
        return self.single_file_weights(self.other_parts)

    def distilled_header(self) -> dict[str, str]:
        return {DISTILLED_KEY: "true"} if self.distilled else {}


def says_distilled(name: str) -> bool:
    return bool(re.search(DISTILLED, name.lower()))
