"""From DiffSynth's lists of weight files to a model and its components."""

import json
import re
from typing import NamedTuple

from reeltrain.errors import ReeltrainError
from reeltrain.migrate.draft import Draft
from reeltrain.migrate.trainers.common import inside
from reeltrain.migrate.trainers.multiview import is_multiview

_ROLES = {"image_encoder": "clip", "text_encoder": "t5", "vae": "vae"}
_RELEASED_ENCODERS = ("models_t5_umt5-xxl-enc-bf16.pth", "Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
_IN_A_MODEL_FOLDER = re.compile(r"(^|[/\\])diffusion_pytorch_model[^/\\]*$")
_EXPERT = re.compile(r"(high|low)[_-]?noise[^/\\]*$", re.IGNORECASE)
_MULTIVIEW_MODEL = "Wan2.2-TI2V-5B"


class _File(NamedTuple):
    root: str
    """The model's id or folder; empty for a plain path."""
    name: str

    @property
    def role(self) -> str:
        last = re.split(r"[/\\]", self.name)[-1].lower()
        return next((role for role, mark in _ROLES.items() if re.search(rf"(?<![a-z])(um)?{mark}", last)), "name")


def put_model(draft: Draft) -> None:
    files = _listed_files(draft)
    if not files and is_multiview(draft):
        root = inside(draft["local_model_path"] or "Wan-AI", _MULTIVIEW_MODEL)
        draft.put("model.name", root)
        draft.note(f"No model is named, so it is taken as {root}. Import the launch script to get its own.")
    models = {_model_of(file): file for file in files if file.role == "name"}
    if len(models) > 1:
        draft.note(f"Of the transformers {', '.join(models)}, the first is trained. model.expert chooses an expert.")
    model = next(iter(models), None)
    home = models[model].root if model else ""
    if model and (expert := _EXPERT.search(model)):
        draft.put("model.expert", expert[1].lower())
        # With the whole release named, sampling finds the other expert.
        model = home if home and model == inside(home, f"{expert[1]}_noise_model") else model
    draft.put("model.name", model)
    for file in files:
        if file.role == "image_encoder":
            draft.note(f"{file.name} is left out. The same CLIP comes from diffusers' release, or model.image_encoder.")
        elif file.role != "name" and not (home and file.root == home and file.name in _RELEASED_ENCODERS):
            draft.put(f"model.{file.role}", inside(file.root, file.name))


def _model_of(file: _File) -> str:
    """Shards, and patterns for them, stand for their folder."""
    path = inside(file.root, file.name)
    if _IN_A_MODEL_FOLDER.search(path) or "*" in file.name:
        return re.sub(r"(^|[/\\])[^/\\]*$", "", path) or "."
    return path


def _listed_files(draft: Draft) -> list[_File]:
    files = [_File("", path) for path in _paths(draft["model_paths"] or "[]")]
    for entry in filter(str.strip, (draft["model_id_with_origin_paths"] or "").split(",")):
        model, colon, pattern = entry.strip().rpartition(":")
        if not colon and "$" not in entry:
            raise ReeltrainError(f"--model_id_with_origin_paths has {entry!r}. Write each entry as ID:FILE_PATTERN.")
        files.append(_File(inside(draft["local_model_path"], model) if model else "", pattern))
    return files


def _paths(text: str) -> list[str]:
    try:
        entries = [text] if text.startswith("$") else json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    # An inner list is the shards of one model.
    paths = isinstance(entries, list) and [
        entry[0] if isinstance(entry, list) and entry else entry for entry in entries
    ]
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise ReeltrainError("--model_paths is not a JSON list of paths. Write it as '[\"model.safetensors\"]'.")
    return paths
