"""One clip on a dataset's screen: as a card, and large with its timeline and its crop. dataset.js moves the parts."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.files import digest_of
from reeltrain.data.media.read import signature
from reeltrain.data.media.source import Box, MediaInfo
from reeltrain.prepare.analysis import Analysis
from reeltrain.prepare.manifest import Row
from reeltrain.results.report.markup import Content, Markup, tag
from reeltrain.results.report.page import clipped
from reeltrain.ui import manifests, previews
from reeltrain.ui import widgets as w
from reeltrain.ui.manifests import Footage, key_of, timecode, title_of
from reeltrain.ui.previews import CheckReport
from reeltrain.ui.request import param, url, workspace

_MARGIN_SECONDS = 1.0
_ASPECTS = {"": "Free", "16:9": "16:9", "4:3": "4:3", "1:1": "1:1", "3:4": "3:4", "9:16": "9:16"}


@dataclass
class Clip:
    dataset: Path
    row: Row
    address: str
    """Of the screen that shows it large."""
    footage: Footage | None = None
    problem: str = ""
    bucket: dict[str, int] | None = None
    """Its shape in training, if the screen shows a check that has it."""
    notes: str = ""

    @classmethod
    def of(cls, dataset: Path, row: Row, checked: CheckReport | None, query: dict[str, str]) -> "Clip":
        clip = cls(dataset, row, url("/dataset", dataset, **query, clip=key_of(row)))
        try:
            clip.footage = footage = manifests.locate(dataset, row)
            if footage.info:
                signature(footage.source)  # it fails for a file that is gone, which a poster would not say
                row.require_inside(footage.source, footage.info)
        except ReeltrainError as error:
            clip.problem = str(error)
            return clip
        if checked and (item := checked.item_of(footage, row)):
            clip.bucket, trains = item["bucket"], "Trains as {frames} frames of {width} \u00d7 {height}"
            clip.notes = "; ".join([trains.format(**item["bucket"]), *item["notes"]])
        elif checked and checked.items and not row.left_out:
            skips = (skip["reason"] for skip in checked.skipped if skip["path"] == str(footage.source))
            reasons = [reason for reason in dict.fromkeys(skips) if "left out" not in reason][:3]
            clip.notes = f"Skipped: {' '.join(reasons)}" if reasons else "It has changed since the check. Check again."
        return clip

    @property
    def analysis(self) -> Analysis | None:
        return self.footage.analysis if self.footage and not self.problem else None

    @property
    def is_video(self) -> bool:
        return bool(self.analysis and self.analysis.info.frames > 1)

    @property
    def size(self) -> Box | MediaInfo | None:
        return self.row.crop or (self.analysis.info if self.analysis else None)

    @property
    def aspect(self) -> float | None:
        if self.bucket:
            return self.bucket["width"] / self.bucket["height"]
        return self.size.width / self.size.height if self.size else None

    def seconds(self) -> tuple[float, float] | None:
        if not (self.analysis and self.is_video):
            return None
        frames = np.array([self.row.start_frame, self.row.end(self.analysis.info)])
        start, end = frames / self.analysis.fps if self.analysis.info.constant_rate else self.analysis.times()[frames]
        return start, end

    def picture(self, *, moving: bool = False) -> Markup:
        if self.problem or (self.row.left_out and not self.analysis):
            return tag("span", "No picture", class_="missing")
        link = previews.link("/clip", self.dataset, self.row, view=self.bucket and param("view"))
        if moving and self.is_video:
            flags = {"loop": True, "muted": True, "playsinline": True, "preload": "none", "tabindex": -1}
            return tag("video", src=f"{link}&moving=1", poster=link, **flags)
        return tag("img", src=link, alt="", loading="lazy")


def tool(label: str, name: str, hint: str | None = None, **attributes: object) -> Markup:
    """A button that dataset.js knows by its name."""
    return tag("button", label, type="button", data_do=name, title=hint, **attributes)


def _toggle(row: Row) -> Markup | None:
    return None if manifests.is_unreadable(row) else tool("Restore" if row.left_out else "Drop", "toggle", "Delete")


def _remarks(clip: Clip) -> Content:
    return [
        w.problem(clip.problem),
        tag("p", clip.notes, class_="treated") if clip.notes else None,
        tag("p", f"Left out: {clipped(clip.row.left_out)}", class_="reason") if clip.row.left_out else None,
    ]


def _caption(clip: Clip) -> Markup:
    text, target = clip.row.caption, w.hidden(path=workspace.name(clip.dataset), key=key_of(clip.row))
    area = w.text_area(
        "caption", text, rows=1, placeholder="No caption", aria_label="Caption", data_base=digest_of(text)
    )
    return w.form("/clip/caption", target, tag("div", area, class_="grows", data_text=text), data_auto=True)


def _facts(clip: Clip, *first: str) -> Markup:
    size, by = clip.size, clip.row.caption_by
    facts = [*first, size and f"{size.width}\xa0\u00d7\xa0{size.height}", by and f"caption:\xa0{by}"]
    return tag("p", " \u00b7 ".join(fact for fact in facts if fact), class_="facts")


def card(clip: Clip) -> Markup:
    row, title, seconds = clip.row, title_of(clip.row), clip.seconds()
    length = tag("span", f"{seconds[1] - seconds[0]:.1f} s", class_="length") if seconds else None
    return tag(
        "article",
        tag("a", clip.picture(moving=True), length, href=clip.address, class_="tile", aria_label=f"Open {title}"),
        tag("input", type="checkbox", class_="pick", aria_label=f"Select {title}", tabindex=-1),
        w.row(tag("h3", title, title=title), _toggle(row)),
        _facts(clip, " to ".join(timecode(each)[:-1] for each in seconds or ())),
        _remarks(clip),
        _caption(clip),
        class_="card clip " + ("out" if row.left_out else "kept"),
        style=f"--aspect: {min(max(clip.aspect or 16 / 9, 0.4), 3):.3f}",
        id=f"clip-{key_of(row)}",
        data_key=key_of(row),
    )


def _stretch(row: Row, analysis: Analysis, kept: str = "") -> tuple[int, int]:
    """Returns the frames of the timeline: the clip, and a margin to lengthen it into.

    The address keeps them as `stretch`, so that the timeline stays still until the clip reaches an end of it.
    """
    count, margin = analysis.info.frames, max(round(_MARGIN_SECONDS * analysis.fps), 1)
    start, end = row.start_frame, row.end(analysis.info)
    if match := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", kept):
        first, last = int(match[1]), min(int(match[2]), count)
        if first < end and start < last:
            return first if first < start else max(start - margin, 0), last if last > end else min(end + margin, count)
    return max(start - margin, 0), min(end + margin, count)


def _video(clip: Clip, stretch: tuple[int, int]) -> str:
    return previews.link("/clip/large", clip.dataset, Row(clip.row.path, *stretch, footage=clip.row.footage))


def large_view(around: list[Clip], at: int, of_file: list[Row]) -> Markup:
    """Returns `around[at]` large, over its neighbours. `of_file` has all rows of its file."""
    clip = around[at]
    row, analysis = clip.row, clip.analysis
    before, after = (around[place] if 0 <= place < len(around) else None for place in (at - 1, at + 1))
    steps = (
        tag("a", label, href=other and other.address, class_="button", id=name, aria_label=f"{name.title()} clip")
        for label, name, other in (("\u2039", "previous", before), ("\u203a", "next", after))
    )
    side = tag(
        "div",
        w.row(tag("h3", title_of(row)), steps),
        _facts(clip, f"{analysis.fps:.4g} fps" if analysis and clip.is_video else ""),
        _remarks(clip),
        tag("div", clip.picture(moving=True), class_="as-trained") if clip.bucket else None,
        _caption(clip),
        _crop_fields(row, analysis.info) if analysis else None,
        w.row(_toggle(row)),
        class_="card stack side",
    )
    unread = tag("div", clip.picture(), class_="stage")
    player = _player(clip, analysis, of_file) if analysis else tag("div", unread, class_="viewer")
    neighbours = (
        tag(
            "a",
            each.picture(),
            href=each.address,
            class_="tile" + " out" * bool(each.row.left_out),
            id=f"near-{key_of(each.row)}",
            aria_label=f"Open {title_of(each.row)}",
            aria_current="true" if each is clip else None,
        )
        for each in around
    )
    state, key = "out" if row.left_out else "kept", key_of(row)
    ahead = _video(after, _stretch(after.row, after.analysis)) if after and after.analysis and after.is_video else None
    large = tag("article", player, side, class_=f"large {state}", id=f"large-{key}", data_key=key, data_ahead=ahead)
    return tag("section", large, tag("nav", neighbours, aria_label="Nearby clips"), id="one")


def _crop_fields(row: Row, info: MediaInfo) -> Markup:
    box = row.crop or Box(0, 0, info.width, info.height)
    numbers = (
        w.labelled(name.title(), tag("input", type="number", value=value, min=0, data_crop=name))
        for name, value in box._asdict().items()
    )
    shape = w.select("shape", _ASPECTS, aria_label="Shape of the crop", id="shape")
    whole = tool("Whole frame", "uncrop", disabled=not row.crop)
    return tag(
        "div", w.row(tag("h3", "Crop"), shape, whole), tag("div", numbers, class_="numbers"), class_="stack crop"
    )


def _player(clip: Clip, analysis: Analysis, of_file: list[Row]) -> Markup:
    row, info = clip.row, analysis.info
    start, end, (first, last) = row.start_frame, row.end(info), _stretch(row, analysis, param("stretch"))
    facts: dict[str, object] = {"width": info.width, "height": info.height, "start": start, "end": end}
    facts |= {"crop": (row.crop or Box(0, 0, info.width, info.height))._asdict()}
    controls: Content = None
    if clip.is_video:
        source = _video(clip, (first, last))
        poster = previews.link("/clip", clip.dataset, row.copy(crop=None, end_frame=start + 1))
        media = tag(
            "video", src=source, poster=poster, preload="none", playsinline=True, id=f"video-{digest_of(source)}"
        )
        times = analysis.times()[first : last + 1]
        facts |= {"first": first, "last": last, "frames": info.frames, "fps": analysis.fps}
        facts |= {"times": None if info.constant_rate else times.round(6).tolist()}
        controls = _timeline(clip, of_file, first, times)
    else:
        media = tag("img", src=previews.link("/clip", clip.dataset, row.copy(crop=None), large=1), alt="")
    grips = (tag("i", data_grip=name) for name in ("n", "e", "s", "w", "ne", "se", "sw", "nw"))
    shade, box = tag("div", tag("i"), class_="shade"), tag("div", grips, class_="box", data_grip="move")
    frame = tag("div", media, shade, box, class_="frame", style=f"--aspect: {info.width / info.height:.5f}")
    stage = tag("div", frame, tag("p", "Making the preview", class_="wait", hidden=True), class_="stage")
    return tag("div", stage, controls, class_="viewer", data_facts=json.dumps(facts))


def _has_sound(clip: Clip) -> bool:
    try:
        return bool(clip.footage and previews.sound_tracks(clip.footage.source))
    except ReeltrainError:  # the video's own request says why
        return False


def _timeline(clip: Clip, of_file: list[Row], first: int, times: np.ndarray) -> Content:
    def slider(name: str, label: str) -> Markup:
        return tag("span", role="slider", tabindex=0, aria_label=label, data_mark=name)

    def field(name: str) -> Markup:
        return tag("input", data_time=name, aria_label=name.title(), inputmode="decimal", autocomplete="off")

    edges = {edge for row in of_file if row is not clip.row for edge in row.frames if edge}
    shares = (times - times[0]) / (times[-1] - times[0])
    cuts = (
        tag("u", style=f"left: {shares[at - first]:.3%}") for at in sorted(edges) if 0 < at - first < len(times) - 1
    )
    track = tag(
        "div",
        cuts,
        tag("div", tag("output", class_="lasts", aria_live="off"), class_="range"),
        slider("start", "Start of the clip"),
        slider("end", "End of the clip"),
        slider("at", "Playhead"),
        class_="timeline",
    )
    other = manifests.next_in_file(of_file, clip.row)
    join_hint = "J. The first caption and crop are kept." if other else "It is its file's last clip."
    sound = tool("Mute", "mute", "M") if _has_sound(clip) else tag("small", "No sound")
    return [
        track,
        tag(
            "div",
            w.row(tool("Play", "play", "Space", class_="main"), tag("output", class_="now", aria_live="off"), sound),
            w.row(
                tool("Set start", "in", "I. Start the clip at this frame."),
                field("start"),
                tool("Set end", "out", "O. End the clip with this frame."),
                field("end"),
            ),
            w.row(tool("Split here", "split", "S"), tool("Join to next", "join", join_hint, disabled=not other)),
            class_="transport",
        ),
    ]
