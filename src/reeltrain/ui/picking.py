"""The screen on which the better of two samples is picked, and the sampling of more of them."""

from itertools import islice
from pathlib import Path

from flask import Blueprint, Response, abort

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.progress import count_of
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.runs.samples import Titles
from reeltrain.ui import players
from reeltrain.ui import widgets as w
from reeltrain.ui.deleting import delete
from reeltrain.ui.jobs import all_jobs
from reeltrain.ui.pairs import Pair, PairSet, pairs_in
from reeltrain.ui.request import Reply, flags, int_param, param, url, workspace
from reeltrain.ui.results import confined_run, input_fields, input_flags, start_result
from reeltrain.ui.run_state import Run
from reeltrain.ui.runs import requested_run
from reeltrain.ui.samples import all_samples

routes = Blueprint("picking", __name__)

_ANSWERS = {"left": 0, "right": 1, "skip": None}
_RECENT = 6


def _source() -> str:
    if not param("source"):
        abort(404, "No run is named. Choose one under Results.")
    return param("source")


def _pairs(source: str) -> dict[str, Pair]:
    return {pair.key: pair for samples in all_samples() if samples.source == source for pair in pairs_in(samples)}


def _run(source: str) -> Run | None:
    """Returns None once the run is deleted, and for a base model."""
    return requested_run(source) if workspace.root / source in workspace.contents().runs else None


@routes.get("/pairs")
def pairs_screen() -> Response:
    source = _source()
    pair_set, run = PairSet.of(workspace, source), _run(source)
    seen, rows = pair_set.seen, pair_set.rows
    done = set(seen)
    waiting = [pair for pair in _pairs(source).values() if pair.key not in done]
    job = next((job for job in all_jobs(workspace) if job.about.get("pairs") == source), None)
    is_coming = bool(job and job.is_live)
    manifest = workspace.name(pair_set.manifest)
    buttons = w.row(
        w.link_button("Results", url("/results", workspace.root / source)),
        _train(f"Train on {count_of(len(rows), 'pair')}", manifest, run) if rows else None,
    )
    note = f"{source} \u00b7 {len(rows):,} picked, {len(waiting):,} to go"
    undo = _key_form(
        "/pairs/undo", "Undo", "Backspace", "\u232b", disabled=not seen, source=source, key=seen[-1] if seen else ""
    )
    if waiting:
        # The oldest, so that a pair that is being judged never gives way to one that has just been made.
        stage: Content = _duel(source, min(waiting, key=lambda pair: pair.made), undo)
    else:
        words = "No pair is left." if seen else "There are no two samples of one prompt yet."
        stage = [w.empty("The next pair is being sampled." if is_coming else words), w.row(undo) if seen else None]
    more = (
        w.details("Make more samples", _sample_form(run), class_="card", open=not (waiting or is_coming))
        if run and run.saves
        else None
    )
    recent = [_picked(pair_set.folder, row) for row in islice(reversed(rows), _RECENT)]
    keeping = w.row(
        tag("small", f"They are in {manifest}, with copies of their videos."),
        w.action("Delete the pairs", "/pairs/delete", "danger", source=source),
    )
    return w.page(
        "Results",
        w.heading("Which is better?", buttons, note=note),
        w.section("duel", None, stage),
        w.section("more", None, w.job_card(job, "Sampling") if job and job.state != "Finished" else None, more),
        w.section("picked", "Last picked", recent, layout="cards"),
        w.section("keeping", None, keeping if seen else None),
    )


def _train(label: str, manifest: str, run: Run | None) -> Markup:
    """Without its run, the user chooses the model."""
    if run:
        return w.action(label, "/recipe/new", "main", goal="preference", task="text", data=manifest, model=run.name)
    return w.link_button(label, url("/new", goal="preference", data=manifest), "main")


def _key_form(route: str, label: str, key_name: str, cap: str, *, disabled: bool = False, **values: object) -> Markup:
    """Returns a button that screens.js also presses for a key."""
    button = tag(
        "button", label, " ", tag("kbd", cap, aria_hidden="true"), aria_keyshortcuts=key_name, disabled=disabled
    )
    return w.form(route, w.hidden(**values), button, class_="action")


def _duel(source: str, pair: Pair, undo: Markup) -> Markup:
    def side(answer: str, file: Path, key_name: str, cap: str) -> Markup:
        label = tag("span", "This one ", tag("kbd", cap))
        button = tag("button", players.media(file), label, aria_label=f"The {answer} one", aria_keyshortcuts=key_name)
        return w.form("/pairs/decide", w.hidden(source=source, key=pair.key, answer=answer), button, class_="rival")

    sides = side("left", pair.files[0], "ArrowLeft", "\u2190"), side("right", pair.files[1], "ArrowRight", "\u2192")
    skip = _key_form("/pairs/decide", "Skip", "ArrowDown", "\u2193", source=source, key=pair.key, answer="skip")
    return players.together(
        tag("h3", pair.prompt),
        tag("div", sides, class_="rivals", id=f"pair-{pair.key}"),
        beside=[skip, undo],
        sounds=True,
        id="judging",
    )


def _picked(folder: Path, row: dict[str, str]) -> Markup:
    cells = (
        players.cell(workspace.path(folder / row[column]), title)
        for column, title in (("path", "Better"), ("rejected", "Worse"))
    )
    caption = tag("p", row["caption"], class_="clamped")
    return w.card(None, tag("div", cells, class_="rivals"), caption, id=f"picked-{row['path']}")


def _sample_form(run: Run) -> Markup:
    steps = {str(step): f"Step {step:,}" for step in reversed(run.saves)}
    prompts = "\n".join(" ".join(title.split()) for title in Titles.read(run.folder).titles)
    return w.form(
        "/pairs/sample",
        w.hidden(path=run.name),
        w.labelled("Prompts, one on each line", w.text_area("prompts", prompts, rows=5, required=True)),
        w.fields(
            w.labelled("Pairs for each prompt", w.select("count", ("1", "2", "4", "8", "16"), "2")),
            w.labelled("Checkpoint", w.select("step", steps)),
            input_fields(run),
            w.textbox("Frames", "frames", placeholder="as trained"),
            w.textbox("Denoising steps", "steps", placeholder="default"),
        ),
        w.row(w.button("Sample pairs", "main"), tag("small", "You can pick as soon as the first two are there.")),
        data_keep=True,
    )


@routes.post("/pairs/sample")
def sample() -> Reply:
    run = confined_run()
    prompts = list(dict.fromkeys(line.strip() for line in param("prompts").splitlines() if line.strip()))
    if not prompts:
        raise ReeltrainError("Type a prompt.")
    # A seed that was used before would give a pair that has been seen.
    used = (row.get("seed", 0) for each in all_samples() if each.source == run.name for row in each.videos)
    first = max(max(used, default=-1) + 1, 2 * len(PairSet.of(workspace, run.name).seen))
    words = ["sample", workspace.arg(run.folder.path), "--checkpoints", param("step"), "--seed", str(first)]
    words += ["--seeds", str(2 * int_param("count", 1)), *flags("frames", "steps"), *input_flags()]
    label, title = f"{run.folder.path.name}-pairs", f"Pairs for {count_of(len(prompts), 'prompt')}"
    start_result(words, label, title, prompts=prompts, uses_device=True, run=run.name, pairs=run.name)
    return {}


@routes.post("/pairs/decide")
def decide() -> Reply:
    source = _source()
    if param("answer") not in _ANSWERS or not (pair := _pairs(source).get(param("key"))):
        raise ReeltrainError("These two samples are no longer there.")
    PairSet.of(workspace, source).decide(source, pair, _ANSWERS[param("answer")])
    return {}


@routes.post("/pairs/undo")
def undo() -> Reply:
    PairSet.of(workspace, _source()).undo(param("key"))
    return {}


@routes.post("/pairs/delete")
def delete_pairs() -> Reply:
    if not (pair_set := PairSet.of(workspace, _source())).source:
        abort(404, "There are no pairs to delete.")
    delete(pair_set.folder, f"with {count_of(len(pair_set.rows), 'picked pair')} and their videos")
    return {}
