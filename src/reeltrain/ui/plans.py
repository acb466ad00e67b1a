"""A recipe's plan, which runs unasked: bars for VRAM and RAM, the time, the download, and remedies with their costs."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import file_digest, remove_folder
from reeltrain.core.plugins import named_code
from reeltrain.core.progress import count_of, size_text
from reeltrain.core.status import read_status
from reeltrain.recipe.parsing import read_yaml
from reeltrain.recipe.trees import Tree, flatten, nest
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.results.report.page import duration
from reeltrain.ui import widgets as w
from reeltrain.ui.confining import confine_recipe
from reeltrain.ui.jobs import LOG, Job, all_jobs, start, tail
from reeltrain.ui.request import workspace

Figures = dict[str, Any]
"""The output of `plan --json`."""

_CARDS = ("8GB", "12GB", "16GB", "RTX 3090", "RTX 4090", "RTX 5090", "RTX PRO 6000", "A100 80GB", "H100")
_COLOURS = ("violet", "blue", "teal", "olive", "rose", "sky", "slate")
_KILL_SECONDS = 5
_SAME = "The result is the same."
_CHANGES = {
    "model.quantize=int8": ("Store the model in 8 bits", "It rounds the frozen weights slightly."),
    "model.quantize=nf4": ("Store the model in 4 bits", "It rounds the frozen weights, which can cost quality."),
    "optimizer.name": ("Use the 8-bit optimizer", "It rounds the optimizer's state."),
    "lora.rank": ("Lower the LoRA's rank to {}", "The LoRA can learn less."),
    "validation": ("Make no samples during the run", "You see the result only afterwards."),
    "train.precision": ("Train in 16 bits", "It rounds more than fp32."),
    "model.vae_tiling": ("Encode in tiles", "It may leave faint seams."),
    "model.offload_encoders": ("Keep the encoders in RAM", _SAME),
    "data.workers": ("Decode one clip at a time", "Steps may wait for data."),
    "ema.on_host": ("Move the averaged weights", _SAME),
    "parallel.offload_optimizer": ("Keep the weights and the optimizer in RAM", _SAME),
    "parallel": ("Change how the model is spread over devices", _SAME),
    "train": ("Let reeltrain choose the memory settings", _SAME),
}
_starting = threading.Lock()


def _jobs_of(file: Path) -> list[Job]:
    return [job for job in all_jobs(workspace) if (job.kind, job.subject) == ("plan", workspace.name(file))]


def _is_done(job: Job) -> bool:
    return job.state == "Finished" and bool(job.result())


def _code_in(values: Tree) -> str:
    return ", ".join(named for _, named in named_code(values))


def _new_code(values: Tree, jobs: list[Job]) -> str:
    """Returns the code that a plan would import, unless the user has planned with it. A recipe may be anyone's."""
    return "" if jobs and jobs[0].about.get("code") == _code_in(values) else _code_in(values)


def start_plan(file: Path, device: str, unasked_for: str = "") -> None:
    """Plans the file as it is now. Of its earlier plans, only the last finished one is kept.

    `unasked_for` is the digest of the only text that may be planned without a click.
    """
    recipe = confine_recipe(workspace, values := read_yaml(file))
    digest = file_digest(file)
    if unasked_for not in ("", digest):
        return
    with _starting:
        jobs = _jobs_of(file)
        if jobs and jobs[0].is_live and (jobs[0].about["digest"], jobs[0].about.get("device")) == (digest, device):
            return
        kept = next(filter(_is_done, jobs), None)
        for job in (job for job in jobs if job is not kept):
            _discard(job)
        words = ["plan", workspace.arg(file), *["--device", device] * bool(device), "--json"]
        about = {"recipe": workspace.name(file), "model": recipe.model.name, "keys": " ".join(flatten(values))}
        start(workspace, words, file, uses_device=False, digest=digest, device=device, code=_code_in(values), **about)


def _discard(job: Job) -> None:
    if job.is_live:
        with suppress(ReeltrainError):  # it has just ended
            job.kill()
        deadline = time.monotonic() + _KILL_SECONDS
        while (status := read_status(job.folder)) and status.is_live:
            if time.monotonic() > deadline:
                raise ReeltrainError("An earlier plan of this recipe does not end. Stop it under Jobs.")
            time.sleep(0.02)
    remove_folder(job.folder)


class Plans:
    """A recipe's plan of its present text, if there is one, and the last one that finished."""

    def __init__(self, file: Path, values: Tree) -> None:
        jobs = _jobs_of(file)
        self._new_code = _new_code(values, jobs)
        self._file, self._digest = file, file_digest(file)
        self._device = jobs[0].about.get("device", "") if jobs else ""
        self._current = jobs[0] if jobs and jobs[0].about["digest"] == self._digest else None
        self._done = next(filter(_is_done, jobs), None)

    @property
    def error(self) -> str:
        return self._current.error if self._current else ""

    def defaults(self, model: object) -> Tree:
        """Returns the defaults that the last plan resolved, if that plan was for this model."""
        if not self._done or self._done.about["model"] != model:
            return {}
        set_then, resolved = self._done.about["keys"].split(), flatten(self._done.result().get("recipe", {}))
        return nest({key: value for key, value in resolved.items() if key not in set_then})

    def card(self, mistake: str) -> Markup:
        """While a new plan runs, the last figures stay, dimmed, so that nothing jumps."""
        name, job = workspace.name(self._file), self._current
        is_coming = not (mistake or self._new_code) and (job is None or job.is_live)
        is_ready = not mistake and job is not None and job is self._done
        figures = self._done.result() if self._done and (is_coming or is_ready) else {}
        if is_coming:
            verdict = tag("div", "Planning\u2026", tag("progress"), class_="verdict coming")
        elif is_ready:
            verdict = tag("p", _verdict(figures), class_="verdict " + ("fits" if figures["fits"] else "error"))
        elif self._new_code and not mistake:
            verdict = tag("p", f"This recipe runs Python code: {self._new_code}. Plan it if you trust that.")
        else:
            verdict = tag("p", mistake or self.error or "The plan was stopped.", class_="error")
        is_risky = is_ready and not figures["fits"]
        train = w.button(
            "Start anyway" if is_risky else "Start", "danger" if is_risky else "main", disabled=not is_ready
        )
        device = tag(
            "input", name="device", value=self._device, placeholder="This machine", aria_label="Card", list="cards"
        )
        unasked = w.hidden(path=name, device=self._device, digest=self._digest)
        failed = job and self.error and tail(job.folder / LOG, 60)
        return w.card(
            None,
            verdict,
            w.form("/recipe/plan", unasked, id="unasked", data_unasked=self._digest) if is_coming and not job else None,
            tag("div", _figures(figures), class_="stack", id="figures", inert=not is_ready) if figures else None,
            w.form("/recipe/start", w.hidden(path=name, digest=self._digest), train, id="train"),
            tag("div", _remedies(name, figures), class_="stack remedies", id="remedies", inert=not is_ready)
            if figures and (figures["remedies"] or not figures["fits"])
            else None,
            w.form("/recipe/plan", w.hidden(path=name), w.row(device, w.button("Plan")), id="ask-plan"),
            w.suggestions("cards", _CARDS),
            w.details("Show details", _details(figures), class_="quiet", id="plan-details") if figures else None,
            w.details("Show output", w.log(failed), class_="quiet", id="plan-output") if failed else None,
            w.command(["train", workspace.arg(self._file)]),
            id="plan",
        )


def _verdict(figures: Figures) -> str:
    if figures["fits"]:
        return f"It fits on the {figures['device']}."
    short = [
        f"{size_text(peak - limit)} more {name}" for name, _, peak, limit, _ in _memories(figures) if peak > limit > 0
    ]
    return f"It does not fit on the {figures['device']}." + f" It needs {' and '.join(short)}." * bool(short)


def _memories(figures: Figures) -> list[tuple[str, dict[str, float], float, float, float]]:
    """Returns each memory's name, parts, peak, usable size and whole size. An unknown size is 0."""
    parts = {name: size * figures["ranks_on_host"] for name, size in figures["host_memory"].items()}
    sizes = figures["usable_host_memory"] or 0, figures["available_host_memory"] or 0
    host = "RAM", parts, figures["peak_host_memory"], *sizes
    if figures["device_is_host"] and figures["peak_memory"] <= figures["usable_memory"]:
        return [host]
    fullest = max(figures["device_memory"].values(), key=lambda parts: sum(parts.values()))
    name = "memory for tensors" if figures["device_is_host"] else "VRAM"
    return [(name, fullest, figures["peak_memory"], figures["usable_memory"], figures["available_memory"]), host]


def _bar(name: str, parts: dict[str, float], peak: float, limit: float, whole: float) -> Markup:
    scale = max(whole, peak, 1)
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    coloured = [(*part, _COLOURS[min(place, len(_COLOURS) - 1)]) for place, part in enumerate(ranked)]
    pieces = (
        tag("span", class_=colour, style=f"width:{size / scale:.2%}", title=f"{part}: {size_text(size)}")
        for part, size, colour in coloured
    )
    mark = tag("i", style=f"left:{limit / scale:.2%}", title=f"Nine tenths of {size_text(whole)}") if limit else None
    amount = size_text(peak) + (f" of {size_text(limit)} usable" if limit else " needed")
    keys = (tag("span", f"{part} {size_text(size)}", class_=f"key {colour}") for part, size, colour in coloured[:3])
    meter = {"aria_label": name, "aria_valuenow": round(peak), "aria_valuemax": round(scale), "aria_valuetext": amount}
    return tag(
        "div",
        tag("div", tag("b", name), tag("span", amount), class_="amount"),
        tag("div", pieces, mark, class_="meter", role="meter", **meter),
        tag("div", keys, class_="keys"),
        class_="memory" + " over" * (peak > limit > 0),
    )


def _figures(figures: Figures) -> Content:
    pace, download = f"{figures['seconds_per_step']:.3g}\xa0s", figures.get("download_size")
    steps = figures["steps"] and count_of(figures["steps"], "step") + " for each expert" * (figures["runs"] > 1)
    tiles = [
        ("Time", duration(figures["total_seconds"]), f"{steps} of {pace}") if steps else ("Time", pace, "a step"),
        ("Download", "Unknown", "No size was found")
        if download is None
        else ("Download", size_text(download) if download else "None", "once" if download else "All is on disk"),
        ("Cache on disk", size_text(figures["cache_size"]), f"and {size_text(figures['checkpoint_size'])} a save"),
    ]
    cells = (tag("div", tag("dt", name), tag("dd", value, tag("small", note))) for name, value, note in tiles)
    return [(_bar(*memory) for memory in _memories(figures)), tag("dl", cells, class_="costs")]


def _details(figures: Figures) -> Markup:
    facts = [
        *figures["verdict"],
        f"{figures['kind']}, in {figures['precision']}: {figures['strategy']}.",
        "The largest clip has {frames} frames of {width} \u00d7 {height}.".format(**figures["largest"]),
        "Times are estimates. They were calibrated on an H100, and scaled to other cards by their data sheets.",
        *figures["notes"],
    ]
    return tag("ul", (tag("li", fact) for fact in facts))


def _in_words(change: str) -> tuple[str, str]:
    key, _, value = change.partition("=")
    known = next((each for each in (change, key, key.partition(".")[0]) if each in _CHANGES), None)
    return (_CHANGES[known][0].format(value), _CHANGES[known][1]) if known else (f"Set {key} to {value}", "")


def _remedies(name: str, figures: Figures) -> Content:
    if not figures["remedies"]:
        return tag("p", "No memory setting makes it fit. Lower Frames or Resolution.")
    listed = []
    for remedy in figures["remedies"]:
        titles, effects = (dict.fromkeys(each) for each in zip(*map(_in_words, remedy["changes"]), strict=True))
        change = remedy["seconds_per_step"] / figures["seconds_per_step"] - 1
        costs = [] if figures["device_is_host"] else [f"{size_text(remedy['peak_memory'])} of VRAM"]
        costs.append(f"{size_text(remedy['peak_host_memory'])} of RAM")
        costs.append(f"{abs(change):.0%} {'more' if change > 0 else 'less'} time" if abs(change) >= 0.01 else "as fast")
        effect = " ".join(each for each in effects if each != _SAME or len(effects) == 1)
        apply: Content = w.action("Apply", "/recipe/apply", path=name, changes="\n".join(remedy["changes"]))
        if remedy["count"] != figures["count"]:
            titles, effect, apply = {f"Use {remedy['count']} cards": None}, "Start that from a shell.", None
        words = tag("b", ". ".join(titles)), tag("p", " \u00b7 ".join(costs)), tag("p", effect)
        listed.append(w.row(tag("div", words, tag("code", " ".join(remedy["changes"]))), apply))
    return [tag("h3", "To fit without swapping blocks to RAM" if figures["fits"] else "To make it fit"), listed]
