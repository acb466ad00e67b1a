"""Finds the checkpoint that a run starts from, and checks that it fits."""

import logging
import os
from pathlib import Path, PureWindowsPath
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import INDEX, digest_of, file_digest
from reeltrain.core.section import OnResume
from reeltrain.data.hub import with_commits
from reeltrain.encoders.registry import BUILT_IN
from reeltrain.families.denoiser import Denoiser
from reeltrain.families.family import Family
from reeltrain.families.loras import digest_of_loras, frozen_loras
from reeltrain.methods.method import Method
from reeltrain.model.names import DEFAULT, network_of, trained_weights
from reeltrain.model.weights.reading import Weights
from reeltrain.parallel.world import World
from reeltrain.recipe.changes import Change, changes, upgraded
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.trees import Tree, flatten, merge, nest
from reeltrain.runs.checkpoint import Checkpoint
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.moving import is_absolute, is_there, relative_to
from reeltrain.runs.ref import RunRef
from reeltrain.training.data import TrainingData
from reeltrain.training.describing import describe_changes, fingerprint, held_out_fingerprint

logger = logging.getLogger(__name__)

_FRESH_START = "To go on with the change, start a new run: another out, with train.start_from={}."
# These defaults belong to the machine, not to the run.
_NEVER_SETTLED = ("out", "cache.dir")
_STARTS = ("train.start_from", "lora.init_from")


def newest_checkpoint(folder: RunFolder, world: World) -> Checkpoint | None:
    """Returns the newest sound checkpoint. The main rank chooses, so that all agree."""
    newest = folder.newest() if world.is_main else None
    if world.is_main and newest is None and folder.has_saved:
        raise ReeltrainError(
            f"{folder.path} holds a {'finished ' * folder.final.exists()}run but no checkpoint, and starting again "
            f"would overwrite its {'final/' if folder.final.exists() else 'metrics'}. Restore its checkpoints/, name "
            "another out, or delete that folder."
        )
    step = world.from_main(newest and newest.step)
    return None if step is None else Checkpoint.open(folder.checkpoint_path(step))


def start_checkpoint(recipe: Recipe) -> Checkpoint | None:
    path = recipe.train.start_from
    if path is None:
        return None
    checkpoint = RunRef(path).checkpoint()
    if checkpoint is None:
        raise ReeltrainError(
            f"train.start_from: {path} is neither a checkpoint nor a run that has one. Name one that is."
        )
    logger.info("Starting from the weights of %s.", checkpoint.path)
    return checkpoint


def with_autoencoder_of(start: Checkpoint | None, asked: Recipe) -> Recipe:
    """Returns the recipe with the checkpoint's built-in autoencoder."""
    stored = upgraded(start.index["recipe"])["model"] if start else {}
    if asked.model.vae or asked.model.name != stored.get("name") or stored.get("vae") not in BUILT_IN:
        return asked
    return Recipe.from_dict(merge(asked.given(), {"model": {"vae": stored["vae"]}}))


def with_commits_of(resumed: Checkpoint | None, asked: Recipe) -> Recipe:
    """Returns the recipe with the hub's datasets as they were when the run began."""
    if resumed is None or (given := with_commits(asked.given(), resumed.index["recipe"])) == asked.given():
        return asked
    return Recipe.from_dict(given)


def settled_defaults(checkpoint: Checkpoint) -> Tree:
    """Returns the values that the run took by default, so that new defaults never change an old run."""
    given = set(checkpoint.index["run"]["given"])
    stored = flatten(upgraded(checkpoint.index["recipe"]))
    return nest({key: value for key, value in stored.items() if key not in given and key not in _NEVER_SETTLED})


def require_same_recipe(checkpoint: Checkpoint, recipe: Recipe, family: Family, folder: RunFolder) -> None:
    found = changes(checkpoint.index["recipe"], recipe, family, checkpoint.step)
    stored = checkpoint.index["recipe"]
    if refused := [change for change in found if change.corrupts and not is_moved(change, stored, recipe, checkpoint)]:
        raise ReeltrainError(
            f"{folder.path} is at step {checkpoint.step}, and these changes would corrupt it:\n  "
            + "\n  ".join(map(str, refused))
            + f"\nPut them back to resume. {_FRESH_START.format(folder.path)}"
        )


def is_moved(change: Change, stored: Tree, recipe: Recipe, checkpoint: Checkpoint | None) -> bool:
    """Whether a key that may not change has only a new path for the same thing."""
    old, new = str(change.old), str(change.new)
    if not (is_absolute(old) and is_absolute(new)):
        return False
    if (way := relative_to(old, str(stored["out"]))) and way == relative_to(new, os.path.abspath(recipe.out or "")):
        return True
    is_namesake = PureWindowsPath(old).name == PureWindowsPath(new).name  # this class knows both separators
    if change.key not in _STARTS:
        return is_namesake and not is_there(old)
    # What the run started from is never read again, so a new machine need not have it.
    recorded = checkpoint and checkpoint.index["run"]["identity"].get("start")
    before = {recorded} if recorded else _digests_at(Path(old))
    return not before or bool(before & _digests_at(Path(new))) or (is_namesake and not is_there(new))


def _digests_at(start: Path) -> set[str]:
    """Hashes a LoRA file, a checkpoint, or each checkpoint of a run."""
    if start.is_file():
        return {file_digest(start)}
    run = RunFolder(start.parent if RunRef(start).is_best else start)
    files = [start / INDEX, *(run.checkpoint_path(step) / INDEX for step in run.steps()), *start.glob("*.safetensors")]
    return {file_digest(file) for file in files if file.is_file()}


def given_keys(asked: Recipe, resumed: Checkpoint | None) -> list[str]:
    """Returns the keys that the user chose. The run's own recipe.yaml lists every key, and so chooses none."""
    given = flatten(asked.given())
    if resumed is None:
        return list(given)
    earlier, stored = set(resumed.index["run"]["given"]), flatten(upgraded(resumed.index["recipe"]))
    return [key for key, value in given.items() if key in earlier or value != stored.get(key)]


def extend_decay(data: TrainingData, checkpoint: Checkpoint) -> None:
    """Add a learning rate decay to an extended run whose new steps would otherwise have a rate of 0."""
    config, train = data.recipe.optimizer, checkpoint.index["recipe"]["train"]
    if config.decay_steps is None or config.final_lr_ratio:
        return
    end = max([config.decay_steps, *(end for _, end in config.further_decays)])
    if data.last_step > max(end, data.order.last_step(train["steps"], train["epochs"])):
        config.further_decays = [*config.further_decays, (start := max(end, checkpoint.step), data.last_step)]
        logger.warning(
            "The learning rate has fallen to 0 by step %d. It warms up again there, and a new decay ends at step %d.",
            start,
            data.last_step,
        )


def require_same_run(checkpoint: Checkpoint, data: TrainingData, identity: dict[str, Any], folder: RunFolder) -> None:
    recipe, earlier = data.recipe, checkpoint.index["run"]["identity"]
    require_same_recipe(checkpoint, recipe, data.family, folder)
    if identity["model"].get("loras") != earlier["model"].get("loras"):
        before = ", ".join(map(str, Recipe.from_dict(checkpoint.index["recipe"]).model.loras)) or "none"
        raise ReeltrainError(
            f"model.loras differ in content or strength from those that {folder.path} trained on top of ({before}). "
            f"Put them back to resume. {_FRESH_START.format(folder.path)}"
        )
    if differing := [role for role in identity["model"] if identity["model"][role] != earlier["model"].get(role)]:
        raise ReeltrainError(
            f"model.name={recipe.model.name}: its {' and '.join(differing)} differs from what {folder.path} "
            f"trained with, from {checkpoint.index['recipe']['model']['name']}. Name that model, or another out."
        )
    found = changes(checkpoint.index["recipe"], recipe, data.family, checkpoint.step)
    of_data = [str(change) for change in found if change.rule is OnResume.ALTERS_DATA]
    if identity["data"] != earlier["data"]:
        of_data += describe_changes(folder, checkpoint, [stage.dataset for stage in data.stages])
    elif identity["columns"] != earlier.get("columns", identity["columns"]):
        of_data.append("the manifest's other columns, which plug-ins may read, differ")
    if of_data and not recipe.data.allow_changes:
        raise ReeltrainError(
            f"The data of {folder.path} has changed since step {checkpoint.step}:\n  "
            + "\n  ".join(of_data)
            + "\nPut it back to resume exactly, or add data.allow_changes=true to go on with the new data."
        )
    if data.last_step < checkpoint.step:
        raise ReeltrainError(
            f"{folder.path} is already at step {checkpoint.step}, past the {data.last_step} that are asked for. "
            "Raise train.steps, or name another out."
        )
    for line in dict.fromkeys([*map(str, found), *of_data]):
        logger.warning("Changed since step %d: %s", checkpoint.step, line)


def identity_of(
    data: TrainingData, world: World, resumed: Checkpoint | None, start: Checkpoint | None
) -> dict[str, Any]:
    """Hashes the model and the data. The main rank downloads the model first."""
    family, cache = data.family, data.source.cache

    def of_model() -> dict[str, str]:
        stored = {f"{each.role} encoder": cache.stored_digest(each) for each in family.encoders}
        files = {"transformer": family.weight_files()}
        files |= {role: each.files() for each in family.encoders if not stored[role := f"{each.role} encoder"]}
        cache.digest_of_files(file for paths in files.values() for file in paths)  # hashes them side by side
        digests = {role: stored.get(role) or cache.digest_of_files(files[role]) for role in ("transformer", *stored)}
        if loras := digest_of_loras(frozen_loras(family)):
            digests["loras"] = loras
        return digests | {"architecture": digest_of(family.source.size, family.geometry.patch, family.output_channels)}

    model = world.from_main(of_model() if world.is_main else None)
    cache.reload_digests()
    fingerprints = world.gather(fingerprint([stage.dataset for stage in data.stages]))
    if len(set(fingerprints)) > 1:
        raise ReeltrainError("The ranks see different data. Give every machine the same files at data.path.")
    cells = [item.record.columns for stage in data.stages for item in stage.dataset.items.sample if item.record.columns]
    file = start.path / INDEX if start else data.recipe.lora.init_from
    if resumed:
        origin = resumed.index["run"]["identity"].get("start")
    else:
        origin = file_digest(file) if file and file.is_file() else None
    return {
        "model": model,
        "data": fingerprints[0],
        "held_out": held_out_fingerprint(data.dataset),
        "start": origin,
        "columns": digest_of(ascii(cells)),
    }


def require_same_weights(start: Checkpoint, denoiser: Denoiser, recipe: Recipe) -> None:
    ours = {
        name: tuple(weight.shape) for name, weight in trained_weights(denoiser).items() if network_of(name) == DEFAULT
    }
    theirs, earlier = start.trained(ema=False).shapes, start.index["recipe"]
    if ours != theirs:
        name = next(name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
        raise ReeltrainError(
            f"{start.path} trained other weights than this recipe: {name} is {theirs.get(name, 'absent')} there and "
            f"{ours.get(name, 'absent')} here. It has model.name={earlier['model']['name']} and "
            f"lora.rank={earlier['lora']['rank']}; use the same model and lora keys. To build on a finished run in "
            "another way, name its final/ folder as the model, or its LoRA file as lora.init_from."
        )
    if digest_of_loras(frozen_loras(denoiser.family)) != start.index["run"]["identity"]["model"].get("loras"):
        logger.warning("model.loras are not the LoRAs that %s was trained on top of.", start.path)
    if recipe.lora.rank and recipe.lora.alpha != earlier["lora"]["alpha"]:
        raise ReeltrainError(f"{start.path} was trained with lora.alpha={earlier['lora']['alpha']}. Use the same.")
    if recipe.train.start_with_optimizer and recipe.optimizer.name != earlier["optimizer"]["name"]:
        raise ReeltrainError(
            f"{start.path} holds the state of {earlier['optimizer']['name']}, not of {recipe.optimizer.name}. "
            "Use the same optimizer.name, or remove train.start_with_optimizer."
        )


def stored_weights(start: Checkpoint, method: Method) -> Weights:
    """Drops what the method lacks, since a run may start from one with other losses."""
    own, stored = trained_weights(method), start.group("weights")
    return stored.renamed(lambda name: name if name in own and own[name].shape == stored.shapes[name] else None)
