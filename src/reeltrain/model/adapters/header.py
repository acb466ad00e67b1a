"""A LoRA file's metadata: its alpha, its trigger word, and which of Wan 2.2's experts it is for."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reeltrain.core.errors import ReeltrainError, first_line
from reeltrain.core.files import read_json
from reeltrain.model.adapters.formats import is_text_encoder_key
from reeltrain.model.weights.reading import read_metadata

VERSION_KEY, BASE_MODEL_KEY, EXPERT_KEY = "reeltrain.version", "reeltrain.base_model", "reeltrain.expert"
FROZEN_KEY, SAMPLING_KEY = "reeltrain.trained_on_loras", "reeltrain.sampling"
TRIGGER_KEYS = ("reeltrain.trigger", "modelspec.trigger_phrase")

PEFT_CONFIG, PEFT_PREFIX = "adapter_config.json", "base_model.model."
_PEFT_HEADERS = ("lora_adapter_metadata", "lora_config")  # diffusers' and finetrainers'
# With these options, the tensors alone do not define the layer.
_PEFT_VARIANTS = ("alora_invocation_tokens", "use_qalora", "use_bdlora", "layer_replication", "arrow_config")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_COMPONENT = re.compile(
    r"(?:base_model\.model\.)?(?:(transformer(?:_2)?|text_encoder|connectors|diffusion_model|unet)\.)?(.*)"
)


class PeftConfig(NamedTuple):
    """peft's adapter config, from the header or a file beside the LoRA. It is the only place where peft keeps alpha."""

    values: Mapping[str, Any]
    """The config's keys. A pipeline's header prefixes them with the component, as in `transformer.lora_alpha`."""
    origin: str
    is_beside: bool = False

    @classmethod
    def of(cls, file: Path, header: Mapping[str, str], *, has_peft_keys: bool) -> "PeftConfig | None":
        config, origin = None, f"The header of {file}"
        if key := next((key for key in _PEFT_HEADERS if key in header), None):
            try:
                config = cls(dict(json.loads(header[key])), origin)
            except (ValueError, TypeError, RecursionError) as error:
                raise ReeltrainError(f"{origin} has a {key} that is no JSON object. Save the LoRA again.") from error
        elif "lora_alpha" in header:
            config = cls({"lora_alpha": header["lora_alpha"]}, origin)
        elif VERSION_KEY not in header and (beside := file.with_name(PEFT_CONFIG)).is_file():
            # In a folder with several LoRAs, the config may belong to another.
            others = set(file.parent.glob("*.safetensors")) - {file}
            if has_peft_keys or file.stem == "adapter_model" or not others:
                config = cls(read_json(beside), str(beside), is_beside=True)
        if config:
            config._refuse_variants()
        return config

    def _refuse_variants(self) -> None:
        for key, value in self.values.items():
            name = key.rpartition(".")[2]
            if name in _PEFT_VARIANTS and value:
                raise ReeltrainError(f"{self.origin} sets {name}, a variant of LoRA that reeltrain does not read.")
            if name == "init_lora_weights" and str(value).lower().startswith(_CHANGES_THE_BASE):
                raise ReeltrainError(
                    f"{self.origin} has init_lora_weights={value}, so the LoRA is for base weights that peft changed. "
                    "Merge it in peft, or save it with path_initial_model_for_weight_conversion."
                )

    def scale(self, stem: str, rank: int | None) -> float:
        """Returns a layer's scale, such as alpha / rank. `rank` is None if the tensors do not show it."""
        component, path = _COMPONENT.match(stem).groups()  # type: ignore[union-attr]
        values = {**self.values, **{k.removeprefix(f"{component}."): v for k, v in self.values.items()}}

        def setting(patterns: str, default: Any) -> Any:
            found = (v for key, v in (values.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", path))
            return next(found, default)

        try:
            stated = setting("rank_pattern", values.get("r", rank))
            if self.is_beside and rank not in (None, stated):
                raise ReeltrainError(
                    f"{self.origin} gives {path} rank {stated}, and the file beside it has rank {rank}. "
                    "Put the LoRA in a folder with its own config."
                )
            alpha, rank = setting("alpha_pattern", values.get("lora_alpha", values.get("alpha"))), rank or stated
            if alpha is None or rank is None:
                return 1.0
            scale = float(alpha) / (math.sqrt(rank) if values.get("use_rslora") else rank)
            if not math.isfinite(scale):
                raise ValueError(f"alpha is {alpha}")
        except (ValueError, TypeError, AttributeError, ZeroDivisionError, re.error) as error:
            raise ReeltrainError(
                f"{self.origin} gives no usable alpha for {path} ({first_line(error)}). Correct it."
            ) from error
        return scale


_NAMES_IN_HEADER = ("ss_output_name", "modelspec.title", "name")
_WITH_NOISE = re.compile(r"(high|low)[ _.-]?noise", re.IGNORECASE)
# A bare "high" or "low" counts only if no subject follows: cat_high_v2 names an expert, and high_heels does not.
_BARE = re.compile(
    r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[HL])))(high|low)"
    r"(?=[\W_]*$|[\W_]*\d|[\W_]*v\d|[\W_]+(?:lora|model|wan|[it]2v|rank|epoch|step|[bf][fp]\d|[erq]\d|a14b))",
    re.IGNORECASE,
)
_SECOND_EXPERT = re.compile(r"(?:^|[._])(?:transformer_2|dit2)[._]")
_BOUNDARIES = (850, 925)  # around those of the released models, 875 and 900


class LoraHeader:
    """The trigger word and expert of a LoRA file, from its metadata, its name and its layer names (`stems`)."""

    def __init__(self, path: Path, stems: Sequence[str]) -> None:
        self.path, self.header, self._stems = path, read_metadata(path), stems

    @property
    def trigger(self) -> str:
        return next((self.header[key] for key in TRIGGER_KEYS if key in self.header), "")

    @property
    def expert(self) -> str | None:
        """`high`, `low`, `both` if the file holds a LoRA for each, or None if nothing tells."""
        in_second = {bool(_SECOND_EXPERT.search(stem)) for stem in self._stems if not is_text_encoder_key(stem)}
        if True in in_second:
            return "both" if False in in_second else "low"
        return _expert_in_header(self.header) or expert_in_names(self.path, self.header)

    def stems_for(self, expert: str | None) -> Sequence[str]:
        """Returns the layers that apply to this expert, which are all of them unless the file is for both."""
        if self.expert != "both":
            return self._stems
        is_low = expert == "low"
        return [
            stem for stem in self._stems if is_text_encoder_key(stem) or bool(_SECOND_EXPERT.search(stem)) == is_low
        ]


def _expert_in_header(header: Mapping[str, str]) -> str | None:
    if header.get(EXPERT_KEY) in ("high", "low"):
        return header[EXPERT_KEY]
    if times := re.fullmatch(r"(\d{1,4}), ?(\d{1,4})", header.get("modelspec.timestep_range", "")):
        return "high" if int(times[1]) >= _BOUNDARIES[0] else "low" if int(times[2]) <= _BOUNDARIES[1] else None
    return None


def without_expert(name: str) -> str:
    """Returns what the names of a pair's two files have in common."""
    return re.sub(r"[\W_]", "", _BARE.sub("", _WITH_NOISE.sub("", name))).lower()


def expert_in_names(file: Path, header: Mapping[str, str]) -> str | None:
    """Guesses the expert from the file's name, its training name, or a folder just above it, as in `low/final/`."""
    folders = [folder.name for folder in file.absolute().parents[:2]]
    folders = [name for name in folders if name in ("high", "low") or _WITH_NOISE.search(name)]
    for name in (file.stem, *(header.get(key, "")[:256] for key in _NAMES_IN_HEADER), *folders):
        if found := {word.lower() for word in _WITH_NOISE.findall(name) or _BARE.findall(name)}:
            says_both = len(found) > 1 or re.search(
                r"high[\W_]*(and[\W_]*)?low|low[\W_]*(and[\W_]*)?high", name.lower()
            )
            return None if says_both else found.pop()
    return None
