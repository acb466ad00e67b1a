"""A file of prompts as a dataset, for the methods that make their own videos."""

import math
from dataclasses import replace
from pathlib import Path

from reeltrain.core.errors import ReeltrainError, refuse
from reeltrain.core.files import digest_of
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.config import DatasetConfig
from reeltrain.data.listing import Found, scan_memo
from reeltrain.data.media.source import MediaInfo, Source
from reeltrain.data.records import Listing, Record
from reeltrain.data.scan import Finding, Media, scan
from reeltrain.families.family import Family
from reeltrain.methods.config import FROM_PROMPTS
from reeltrain.parallel.world import World
from reeltrain.recipe.post_training import own_sampling
from reeltrain.recipe.prompts import Entry, holds_prompts, read_prompts
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.wiring import conditionings

WIDESCREEN = (1080, 1920)
_DEFAULT_FPS = 8.0
_READ = ("prompt", "label", "image")
_OF_CLIPS = ("last_image", "video", "mask", "control", "references", "shots")


def sampling_fps(recipe: Recipe) -> float:
    return recipe.sampling.fps or recipe.data.fps or _DEFAULT_FPS


def prompt_listing(
    recipe: Recipe, family: Family | None, cache: CacheFolder, world: World, part: DatasetConfig
) -> Found | None:
    """Lists each prompt as a clip of the wanted length, so that the keys of `data` mean what they do for footage.

    Returns None if the dataset is footage.
    """
    file, data = part.require_path(), recipe.data
    kind, is_table = recipe.method.kind, Path(file).suffix.lower() != ".txt"
    # To the other methods, a table of images and captions is a manifest of stills.
    may_be_prompts = kind in FROM_PROMPTS or (kind != "diffusion" and not is_table)
    if not (may_be_prompts and isinstance(file, Path) and not part.columns and holds_prompts(file, part.encoding)):
        return None
    refuse(
        (
            kind not in FROM_PROMPTS,
            f"method.kind={kind} needs clips, and {file} holds prompts. Name a folder of clips or a manifest. Only "
            f"{' and '.join(FROM_PROMPTS)} train from prompts.",
        ),
        (part.filter, f"data.filter is for manifests of clips, and {file} holds prompts. Remove the key."),
        (
            recipe.validation.score,
            f"validation.score compares with real clips, and {file} holds prompts. Remove the key, or name clips as "
            "data.path: their captions are then the prompts.",
        ),
    )
    entries = read_prompts(file, lines_are="label" if recipe.conditioning.label else "prompt", encoding=part.encoding)
    _check(entries, recipe, family)
    listing = Listing("prompts", [_record(entry, file, number) for number, entry in enumerate(entries, start=1)])
    if unused := {key: None for entry in entries for key in entry.keywords if key not in _READ}:
        listing.notes.append(f"Training does not use the {', '.join(unused)} in {file}. The recipe sets them for all.")
    images = [record for record in listing.records if record.source.member is None]
    found = scan(images, scan_memo(cache, part), trust_manifest=False, world=world)
    stride, frames = data.stride or 1, getattr(part, "frames", None) or data.frames
    length = math.ceil(stride * (family.geometry.legal_frames(frames) if family else frames))
    fps = data.fps or sampling_fps(recipe) * stride
    blank = MediaInfo(*_usual_size(family)[::-1], length, fps)

    def finding(record: Record) -> Finding:
        image = found.get(record.source) or Media(blank, digest_of(record.captions, record.label), 0)
        return image if isinstance(image, str) else image._replace(info=replace(image.info, frames=length, fps=fps))

    return Found(listing, findings={record.source: finding(record) for record in listing.records})


def _usual_size(family: Family | None) -> tuple[int, int]:
    """Returns the model's own height and width. The recipe's may differ at each resume, so training ignores them."""
    own = own_sampling(family) if family else {}
    return (own["height"], own["width"]) if own.get("height") and own.get("width") else WIDESCREEN


def _record(entry: Entry, file: Path, number: int) -> Record:
    prompt, label, image = map(entry.keywords.get, _READ)
    source = Source(image) if image else Source(str(file), f"prompt {number}")
    return Record(source, (prompt,) if prompt else (), label, is_prompt=True)


def _check(entries: list[Entry], recipe: Recipe, family: Family | None) -> None:
    applied = conditionings(recipe, family) if family else []
    takes_image = family is None or any("image" in each.request_inputs for each in applied)
    for where, keywords in entries:
        given = {key: value for key, value in keywords.items() if value}
        try:
            refuse(
                *(
                    (key in given, f"Training takes the {key} from a manifest of clips. Name one, or remove it.")
                    for key in _OF_CLIPS
                ),
                (
                    "image" in given and not takes_image,
                    "This recipe takes no first frame. Set conditioning.first_frame=true, or remove the image. If it "
                    "is a still to train on, set data.columns.path to its column.",
                ),
            )
            for conditioning in applied:
                conditioning.check_request(given)
        except ReeltrainError as error:
            raise ReeltrainError(f"{where}{error}") from None
