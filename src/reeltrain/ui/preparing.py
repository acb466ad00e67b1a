"""The form that runs `prepare` on a folder of footage."""

from pathlib import Path

from flask import Blueprint

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.data.config import DatasetConfig
from reeltrain.data.prepared import state_file
from reeltrain.prepare.captioners import CPU_MODEL, GPU_MODEL
from reeltrain.prepare.folders import require_own_folders
from reeltrain.prepare.instructions import INSTRUCTIONS
from reeltrain.prepare.state import Settings, State
from reeltrain.recipe.overwriting import is_path
from reeltrain.results.report.markup import Markup, tag
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_dataset
from reeltrain.ui.jobs import Job, start
from reeltrain.ui.request import Reply, param, url, workspace

routes = Blueprint("preparing", __name__)

_OPTIONS = ("trigger", "captioner", "captioner-model", "instruction", "seconds", "min-seconds", "max-blur")
_OWN = "*"
"""The choice that takes the text beside it."""
_CAPTIONERS = {
    "": "Automatic",
    GPU_MODEL: "Qwen3-VL-4B, for a GPU",
    CPU_MODEL: "SmolVLM-256M, for a CPU",
    "none": "None: I write the captions",
    _OWN: "Another model, or a server",
}
_PURPOSES = {"": "Anything"} | {name: f"A {name}" for name in INSTRUCTIONS if name != Settings.instruction}


def _options(settings: Settings) -> dict[str, str]:
    values = {name: getattr(settings, name.replace("-", "_")) for name in _OPTIONS}
    return {name: f"{value:g}" if isinstance(value, float) else str(value) for name, value in values.items()}


def _stored_options(dataset: str) -> dict[str, str]:
    """Returns the form's fields for a dataset's settings. A field is empty where the setting is the default."""
    stored, defaults = (
        _options(State(workspace.path(state_file(Path(dataset))).parents[1]).settings),
        _options(Settings()),
    )
    return {name: value * (value != defaults[name]) for name, value in stored.items()}


def _value(name: str) -> str:
    if (value := param(name).strip()) != _OWN:
        return value
    if not (value := param(f"own-{name}").strip()):
        raise ReeltrainError(f"Fill in your own {name}, or choose one from the list.")
    return value


def _chosen_options(out: Path) -> list[str]:
    """Returns the form's options. A dataset that exists keeps its settings, but for the fields that were changed."""
    if not (state_file(out).exists() and param("shown")):
        return [word for name in _OPTIONS if (value := _value(name)) for word in (f"--{name}", value)]
    shown, defaults = _stored_options(param("shown")), _options(Settings())
    changed = {name: value for name in _OPTIONS if (value := _value(name)) != shown[name]}
    return [word for name, value in changed.items() for word in (f"--{name}", value or defaults[name])]


def prepare_form(folder: Path, earlier: Job | None) -> Markup:
    """Returns the form with the settings of the dataset that it names."""
    out = f"datasets/{folder.name}" + "-clips" * (workspace.name(folder) == f"datasets/{folder.name}")
    out = param("out") or (earlier.words[3] if earlier else out)
    shown = _stored_options(out)

    def option(label: str, name: str, hint: str, default: str = "", **attributes: object) -> Markup:
        return w.textbox(label, name, shown.get(name, default), hint, **attributes)

    def choice(label: str, name: str, hint: str, known: dict[str, str], own_hint: str) -> Markup:
        own = "" if shown[name] in known else shown[name]
        text = tag("input", name=f"own-{name}", value=own, placeholder=own_hint, aria_label=own_hint)
        return tag(
            "div", w.labelled(label, w.select(name, known, _OWN if own else shown[name]), hint), text, class_="or"
        )

    return w.form(
        "/prepare",
        w.hidden(path=workspace.name(folder), shown=out),
        tag("p", "Finds the shots, crops black bars, leaves out the bad ones and captions the rest. Your edits stay."),
        option("Trigger word", "trigger", "Every caption gets it."),
        choice(
            "What the LoRA is for",
            "instruction",
            "Captions leave out what it should learn.",
            _PURPOSES | {_OWN: "My own instruction"},
            "Your instruction, as a sentence",
        ),
        choice(
            "Captioner",
            "captioner",
            "Automatic takes the one for your device. A model is downloaded once.",
            _CAPTIONERS,
            "A hub id, a folder or an address",
        ),
        w.details(
            "More options",
            option("Dataset", "out", "Its folder. Prepare it again to add new files.", out),
            option("Longest clip, in seconds", "seconds", "Longer shots are split.", placeholder="5"),
            option("Shortest clip, in seconds", "min-seconds", "Shorter shots are left out.", placeholder="1"),
            option("Most blur", "max-blur", "Shots with a higher score are left out.", placeholder="5"),
            option("Model on the server", "captioner-model", "For a captioner that is an address."),
            w.checkbox("Replace the model-labelled captions that I have not edited", "recaption"),
        ),
        w.row(w.button("Prepare", "main"), tag("small", f"Into {out}")),
    )


@routes.post("/prepare")
def prepare() -> Reply:
    captioner = _value("captioner")
    raw, out = workspace.tree(param("path"), reading=True), workspace.tree(param("out").strip())
    if out == workspace.root:
        raise ReeltrainError("Name a folder of its own for the dataset, such as datasets/cat.")
    for folder in (raw, out):
        confine_dataset(workspace, DatasetConfig(path=folder))
    require_own_folders(raw, out, None)
    options = _chosen_options(out)
    captioner = captioner if "--captioner" in options else State(out).settings.captioner
    if captioner not in ("", "auto", "none") and is_path(captioner, workspace.root):
        workspace.tree(captioner, reading=True)
    words = ["prepare", workspace.arg(raw), "--out", workspace.arg(out), *options]
    words += ["--recaption"] * bool(param("recaption"))
    start(workspace, words, out, uses_device=captioner != "none" and not is_url(captioner), raw=workspace.name(raw))
    return {"go": url("/dataset", out)}
