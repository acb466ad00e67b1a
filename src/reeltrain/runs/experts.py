"""The folder of a run that trains both experts: a run for each, and one `final/`."""

from pathlib import Path

from reeltrain.errors import ReeltrainError
from reeltrain.files import read_json, require_version, write_json
from reeltrain.marks import EXPERTS_MARK
from reeltrain.runs.folder import RunFolder

VERSION = 1
EXPERTS = ("high", "low")


def lora_file(expert: str) -> str:
    return f"{expert}_noise.safetensors"


def holds_experts(path: Path) -> bool:
    if exists := (path / EXPERTS_MARK).is_file():
        require_version(path / EXPERTS_MARK, read_json(path / EXPERTS_MARK).get("version"), VERSION)
    return exists


def mark_for_experts(path: Path) -> None:
    if holds_experts(path):
        return
    if RunFolder(path).exists:
        raise ReeltrainError(f"out: {path} is the run of a single network. Name another folder for both experts.")
    RunFolder(path).require_usable()
    write_json(path / EXPERTS_MARK, {"format": "reeltrain-experts", "version": VERSION})
