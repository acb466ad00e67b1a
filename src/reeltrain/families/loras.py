"""The LoRAs that a user names: which files they are, and which of a model's experts each goes on."""

import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of, file_digest, read_json
from reeltrain.core.mistakes import validated
from reeltrain.families.family import Family
from reeltrain.families.source import NOTES_FILE
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.model.adapters.header import FROZEN_KEY
from reeltrain.model.adapters.reading import LoraFile
from reeltrain.runs.folder import EXPERTS, RunFolder
from reeltrain.runs.moving import relocated, relocated_base
from reeltrain.runs.ref import RunRef

logger = logging.getLogger(__name__)

LORA_FILE = "pytorch_lora_weights.safetensors"
_USUAL_NAMES = (LORA_FILE, "adapter_model.safetensors", "pytorch_lora_weights.bin", "adapter_model.bin")


def applies_to(lora: AppliedLora, family: Family) -> bool:
    return lora.expert in (None, "both", family.expert)


def frozen_loras(family: Family) -> list[AppliedLora]:
    return [lora for lora in family.source.config.loras if applies_to(lora, family)]


def digest_of_loras(loras: Sequence[AppliedLora]) -> str | None:
    """Hash of the LoRAs' contents and strengths, but not of their paths."""
    scales = [LoraFile(lora.file).peft_config for lora in loras]
    parts = [[file_digest(lora.file), lora.strength, scale] for lora, scale in zip(loras, scales, strict=True)]
    return digest_of(sorted(map(digest_of, parts))) if loras else None


def find_loras(path: Path) -> list[tuple[Path, str | None]]:
    """Returns the LoRA file at `path`, or both files of a pair, each with its expert if known."""
    if (ref := RunRef(path)).run:
        return [(file, expert or told) for saved, expert in ref.saved_loras() for file, told in find_loras(saved)]
    if ref.is_step:
        raise ReeltrainError(f"{path} is a checkpoint without its run. Export its LoRA with `reeltrain export`.")
    if not path.exists():
        raise ReeltrainError(f"The LoRA file {path} does not exist. Give the path of a .safetensors file or a run.")
    if path.is_file():
        return [(path, LoraFile(path).expert or _expert_in_notes(path))]
    files = [path / name for name in _USUAL_NAMES if (path / name).is_file()][:1] or sorted(path.glob("*.safetensors"))
    found = [entry for file in files for entry in find_loras(file)] if len(files) <= len(EXPERTS) else []
    if len(found) != 1 and {expert for _, expert in found} != set(EXPERTS):
        raise ReeltrainError(
            f"{path} holds {len(files)} .safetensors files, which are neither one LoRA nor a high-noise and a "
            "low-noise one. Name a LoRA's file."
        )
    return found


def _expert_in_notes(file: Path) -> str | None:
    """Older LoRA headers lack the expert, so read `final/`'s notes."""
    notes = file.with_name(NOTES_FILE)
    return read_json(notes).get("base", {}).get("expert") if file.name == LORA_FILE and notes.is_file() else None


def place_loras(loras: Iterable[AppliedLora], family: Family, chosen: str | None, key: str) -> list[AppliedLora]:
    """Returns one entry for each file, with its expert. A file that names no expert goes on the `chosen` one."""
    placed = []
    for lora in loras:
        if not (os.path.exists(lora.file) or RunRef(lora.file).is_best):
            raise ReeltrainError(
                f"The LoRA file {lora.file} does not exist. Give {key} the path that it has now, as FILE[:STRENGTH]."
            )
        found = find_loras(lora.file)
        if not family.expert:
            if lora.expert or len(found) > 1 or found[0][1] == "both":
                raise ReeltrainError(
                    f"{lora} is for a model with two experts, and {family.source.config.name} has one. "
                    "Name one file, and no expert."
                )
            found = [(found[0][0], None)]
        elif lora.expert and len(found) == 1:
            found = [(found[0][0], lora.expert)]
        elif lora.expert in EXPERTS:
            found = [(file, expert) for file, expert in found if expert == lora.expert]
        elif found[0][1] is None:
            how = f"Write it as {lora}:high or {lora}:low, or {lora}:both for the two"
            found = [(found[0][0], _chosen_expert(lora.file, family, chosen, how))]
        placed += [AppliedLora(file=file.absolute(), strength=lora.strength, expert=expert) for file, expert in found]
    return placed


def _chosen_expert(file: Path, family: Family, chosen: str | None, how: str) -> str | None:
    if chosen in EXPERTS:
        return chosen
    if chosen != "both" and (family.source.config.transformer or family.location == family.source.root):
        return family.expert  # the user named one expert's weights
    raise ReeltrainError(
        f"{family.source.config.name} has two experts, and neither the header nor the name of {file} tells which it "
        f"is for. {how}."
    )


def start_file(path: Path, family: Family) -> Path:
    found = find_loras(path)
    if len(found) > 1 and not family.expert:
        raise ReeltrainError(
            f"lora.init_from: {path} holds a pair, and {family.source.config.name} has one expert. Name one file."
        )
    file = next(file for file, expert in found if len(found) == 1 or expert == family.expert)
    run = RunRef(path).run
    return run.trainable(file) if run else file


def loras_under(path: Path) -> list[AppliedLora]:
    """Returns the `model.loras` of the run or `final/` folder that the LoRA at `path` is, or lies in."""
    file = next((file for file, _ in find_loras(path) if FROZEN_KEY in LoraFile(file).header), None)
    if file is None:
        return []
    if (notes := file.with_name(NOTES_FILE)).is_file():
        model = relocated_base(read_json(notes).get("base", {}), notes.parent)
    else:
        run = RunFolder(file.absolute().parent.parent)
        model = (
            relocated(run.read_recipe(), run.path)["model"]
            if run.recipe.exists() and run.exists and file.absolute().parent in (run.loras, run.unfused)
            else {}
        )
    return [validated(AppliedLora, entry, "model.loras.") for entry in model.get("loras", ())]


def warn_of_lost_base(file: LoraFile, present: Iterable[AppliedLora]) -> None:
    """Warns if the frozen LoRAs that a file was trained on are not among those `present`."""
    names = {json.dumps(lora.file.name) for lora in present if lora.file != file.path}
    frozen = file.header.get(FROZEN_KEY, "")  # a JSON list of NAME:STRENGTH
    if not {f'"{name}"' for name in re.findall(r'"([^"]*):[^":]*"', frozen)} <= names:
        logger.warning(
            "%s was trained on top of %s. Give those as model.loras to get the same model.", file.path, frozen
        )


def expert_to_continue(path: Path, family: Family) -> str | None:
    """Returns the `model.expert` of a new run with `lora.init_from`."""
    asked, found = family.source.config.expert, find_loras(path)
    told = found[0][1]
    if not family.expert or len(found) > 1 or told == "both":
        return asked
    if asked == "both":
        raise ReeltrainError(
            f"lora.init_from: {path} is one LoRA, and model.expert=both trains two. Name a run of both experts, or a "
            "folder with a high-noise and a low-noise file."
        )
    if asked and told not in (None, asked):
        logger.warning("%s is for the %s-noise expert, and the %s-noise one starts from it.", path, told, asked)
    return asked or told or _chosen_expert(path, family, None, "Set model.expert to high or low")


def expert_file(expert: str) -> str:
    return f"{expert}_noise.safetensors"
