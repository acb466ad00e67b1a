"""Uploading a run's `final/` to the Hugging Face Hub, with a model card that names nothing of the data."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import write_text
from reeltrain.families.source import NOTES_FILE
from reeltrain.recipe.sections import HubConfig
from reeltrain.results.export.model import base_name
from reeltrain.results.trained import TrainedModel
from reeltrain.runs.folder import RunFolder
from reeltrain.runs.logs import read_rows

logger = logging.getLogger(__name__)


_OPTIONS = {
    "text": '--prompt "..."',
    "label": "--label 0",
    "first_frame": "--image first.png",
    "references": "--reference subject.png",
}


def model_card(model: TrainedModel, run: Path, repo: str) -> str:
    recipe, name = model.recipe, repo.rpartition("/")[2]
    base, conditioning = base_name(model), recipe.conditioning
    from_scratch = recipe.model.from_scratch or not model.family.has_weights
    # `base_name` strips a local path's folders, so a name with a slash is on the Hub.
    hub_base = "/".join(base.split("/")[:2]) if "/" in base and not from_scratch else None
    metadata = {
        "pipeline_tag": "image-to-video" if conditioning.first_frame else conditioning.text and "text-to-video",
        "library_name": "diffusers" if any(RunFolder(run).final.glob("*model_index.json")) else None,
        "base_model": hub_base,
        "base_model_relation": hub_base and ("adapter" if recipe.lora.rank else "finetune"),
        "tags": ["reeltrain", model.family.name, *["lora"] * bool(recipe.lora.rank)],
    }
    if from_scratch:
        origin = f"A video diffusion model with the architecture of `{base}`, trained from scratch"
    else:
        part = "both experts of " if model.other else ""
        origin = f"A {'LoRA for' if recipe.lora.rank else 'full fine-tune of'} {part}`{base}`, trained"
    if frozen := " and ".join(f"`{lora.file.name}` at strength {lora.strength:g}" for lora in recipe.model.loras):
        origin += f" on top of {frozen},"
    request = " ".join(_OPTIONS[kind] for kind in conditioning.active if kind in _OPTIONS)
    overrides = f"model.name=PATH/TO/{Path(recipe.model.name).name}" if _needs_local_base(model) else ""
    if recipe.lora.rank and recipe.model.loras:
        entries = (lora.model_copy(update={"file": Path("PATH/TO", lora.file.name)}) for lora in recipe.model.loras)
        overrides = f'{overrides} "model.loras=[{", ".join(map(str, entries))}]"'.strip()
    return "\n".join(
        [
            "---",
            yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False) + "---",
            f"\n# {name}\n",
            f"{origin} with reeltrain {version('reeltrain')}.",
            "\n## Use\n",
            "```sh",
            f"hf download {repo} --local-dir {name}",
            " ".join(filter(None, ["reeltrain sample", name, request, "--out sample.mp4", overrides])),
            "```",
            "\n## Training\n",
            "| Setting | Value |",
            "|---|---|",
            *(f"| {setting} | {value} |" for setting, value in _settings(model, run).items() if value),
            "",
        ]
    )


def _needs_local_base(model: TrainedModel) -> bool:
    return bool(model.recipe.lora.rank) and Path(model.recipe.model.name).is_absolute()


def _settings(model: TrainedModel, run: Path) -> dict[str, object]:
    recipe, sampling = model.recipe, model.recipe.sampling
    runs = {f", {folder.title.lower()}" * bool(folder.title): folder for folder in RunFolder(run).networks.values()}
    return {
        "Steps": model.step,
        "Batch size": recipe.train.batch_size,
        "Optimizer": recipe.optimizer.name,
        "Learning rate": f"{recipe.optimizer.lr:g}, {recipe.optimizer.schedule}",
        "LoRA rank": recipe.lora.rank,
        "LoRA alpha": recipe.lora.rank and f"{recipe.lora.scale * recipe.lora.rank:g}",
        "EMA decay": recipe.ema.decay,
        "Frames x height x width": f"{sampling.frames} x {sampling.height} x {sampling.width}",
        **{f"Held-out loss{part}": _held_out(folder, model.step) for part, folder in runs.items()},
    }


def _held_out(run: RunFolder, last_step: int | None) -> str:
    rows = (row for row in read_rows(run.held_out) if row["step"] in (0, last_step) and row["loss"] is not None)
    return ", ".join(f"{row['loss']:.4g} at step {row['step']:,}" for row in rows)


_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
_TOKEN = re.compile(r"\bhf_[\w.-]{20,}")


def require_login(config: HubConfig) -> None:
    """Checks the login and the repository before training, not after it."""
    if config.repo is None:
        return
    with _client(f"Cannot check the login for hub.repo={config.repo}", f"Check the connection. {_LOG_IN}") as api:
        _writable_repo(api, config.repo, private=config.private)


def upload(config: HubConfig, run: Path) -> None:
    """Adds a model card to `final/`, and uploads the folder in one commit, if `hub.repo` is set."""
    if config.repo is None:
        return
    model, final = TrainedModel.open(run), RunFolder(run).final
    remedy = f"The model is safe in {final}. The same command retries the upload, and repeats no training."
    with _client(f"The upload to {config.repo} failed", remedy) as api:
        repo = _writable_repo(api, config.repo, private=config.private)
        write_text(final / "README.md", model_card(model, run, repo))
        logger.info("Uploading %s to %s.", final, repo)
        url = api.create_repo(repo, private=config.private, exist_ok=True)
        files = [
            CommitOperationAdd(file.relative_to(final).as_posix(), _shareable(file))
            for file in sorted(final.rglob("*"))
            if file.is_file()
        ]
        api.create_commit(repo, files, commit_message=f"Upload step {model.step}")
    logger.info("The model is at %s.", url)


@contextmanager
def _client(failure: str, remedy: str) -> Iterator[HfApi]:
    """Yields the Hub's client. Its errors can quote request headers, so they are raised again without the token."""
    token = None
    try:
        if (token := get_token()) is None:
            raise ReeltrainError(f"hub.repo is set, but there is no login to the Hugging Face Hub. {_LOG_IN}")
        yield HfApi()
    except ReeltrainError:
        raise
    except Exception as error:  # noqa: BLE001  (the client, its HTTP library and its uploader share no error type)
        text = str(error) or type(error).__name__
        # The client may have renewed the token meanwhile.
        text = _TOKEN.sub("<token>", text.replace(token, "<token>") if token else text)
        raise ReeltrainError(f"{failure}: {' '.join(text.split()).rstrip('.')}.\n{remedy}") from None


def _writable_repo(api: HfApi, name: str, *, private: bool) -> str:
    """Returns the full `owner/name`, after checking that the login may write there."""
    account = api.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise ReeltrainError(f"hub.repo is set, but the token of {account['name']} may only read. {_LOG_IN}")
    repo = name if "/" in name else f"{account['name']}/{name}"
    owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs", ()))]
    try:
        is_public = not api.model_info(repo).private
    except RepositoryNotFoundError:
        if repo.partition("/")[0].lower() not in map(str.lower, owners):
            raise ReeltrainError(
                f"hub.repo: this login cannot create {repo}. Name a repository under {' or '.join(owners)}."
            ) from None
        return repo
    if is_public and private:
        raise ReeltrainError(
            f"hub.repo: {repo} exists and is public. Set hub.private=false to publish there, or name another."
        )
    return repo


def _shareable(file: Path) -> Path | bytes:
    """Returns the file, or its content without local paths if it is a config that has any."""
    if file.name not in (NOTES_FILE, "model_index.json") and not file.name.endswith("config.json"):
        return file
    stored = json.loads(file.read_bytes())
    cleaned = _without_folders(stored, in_notes=file.name == NOTES_FILE)
    return file if cleaned == stored else json.dumps(cleaned, indent=2).encode() + b"\n"


def _without_folders(value: Any, *, in_notes: bool, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_folders(entry, in_notes=in_notes, key=name) for name, entry in value.items()}
    if isinstance(value, list):
        return [_without_folders(entry, in_notes=in_notes, key=key) for entry in value]
    # Elsewhere a string that starts with a slash may be a token or a template.
    may_be_path = in_notes or key.endswith(("path", "_file"))
    return Path(value).name if may_be_path and isinstance(value, str) and Path(value).is_absolute() else value
