import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from reeltrain.core.errors import ReeltrainError
from reeltrain.core.section import (
    AltersData,
    Count,
    DataPath,
    Decay,
    MayChange,
    Natural,
    Positive,
    Section,
    Share,
    UserPath,
)
from reeltrain.data.remote import base_of, is_pattern

_ENDING = re.compile(r"://[^/]+/.*\.[a-zA-Z]\w{1,6}$")
MAX_SIDE = 16_384
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Frames = Annotated[Count, Field(le=100_000)]


def _unambiguous(value: Any) -> Any:
    if isinstance(value, str) and "x" in value.lower():
        raise ValueError("write a size as [height, width], since WxH and HxW are both in use")
    return value


def _condition(text: str) -> str:
    from reeltrain.data.filter import Filter

    Filter(text)
    return text


Resolution = Annotated[Side | tuple[Side, Side] | None, BeforeValidator(_unambiguous)]


class DatasetConfig(Section):
    """Where one dataset is, and how to read it."""

    path: MayChange[DataPath | None] = None
    """A folder, a manifest, a shard or a single file, as a path or a URL. It may hold ranges and globs, as in
    `s3://bucket/{000..099}.tar`."""
    root: MayChange[DataPath | None] = None
    """The folder that a manifest's paths are relative to. The default is the manifest's own."""
    layout: MayChange[Literal["auto", "files", "classes", "frames"]] = "auto"
    """How to read a folder, ignoring its manifests: each file is a clip (`files`), folder names are labels (`classes`),
    or each folder of images is a clip (`frames`)."""
    columns: AltersData[dict[Literal["path", "caption", "label", "start_frame", "end_frame"], str]] = Field(default={})
    """The manifest's names for these columns, where they are not recognised."""
    filter: AltersData[Annotated[str, AfterValidator(_condition)] | None] = None
    """Keep only the rows that meet this condition on their columns, such as `motion > 2 and height >= 480`."""
    encoding: MayChange[str | None] = None
    """The text encoding of manifests and caption files, where it is not detected."""
    repeats: AltersData[Annotated[Count, Field(le=1_000_000)]] = 1
    """How many times each item counts in an epoch."""
    video_repeats: AltersData[Annotated[Count, Field(le=1_000_000)]] = 1
    """Multiplies `repeats` for videos, but not for stills."""
    trigger: AltersData[str] = ""
    """The trigger word. It goes in front of every caption that lacks it, and is the caption of a clip with none.
    A prepared dataset brings its own, and another word takes the place of that one."""
    trust_manifest: AltersData[bool] = False
    """Take size, length and frame rate from the manifest where it gives them, instead of reading each file."""
    mask_folder: MayChange[UserPath | None] = None
    """The masks for a masked loss: an image or a video for each clip, named like it, white where it is learned."""
    control_folder: MayChange[UserPath | None] = None
    """The folder of control videos, such as depth or pose, each named like its clip."""
    rejected_folder: MayChange[UserPath | None] = None
    """For `method.kind=dpo`, in place of a `rejected` column: the worse clip of each pair, named like the better."""
    prior: AltersData[bool] = False
    """Regularisation clips (prior preservation): on these, the LoRA is trained to change nothing."""

    def require_path(self) -> Path | str:
        """Returns the absolute path, or the URL, for which it makes no request."""
        if self.path is None:
            raise ReeltrainError("data.path (--data) is not set. Name a folder of clips or a manifest.")
        if isinstance(self.path, str):
            return self.path
        if not self.is_there:
            raise ReeltrainError(f"data.path: {self.path} does not exist. Name a folder of clips or a manifest.")
        return self.path.absolute()

    @property
    def is_there(self) -> bool:
        """False if the data is known to be missing."""
        return isinstance(self.path, str) or (self.path is not None and Path(base_of(str(self.path))).exists())

    @property
    def folder(self) -> str:
        """The folder of the data, or of its manifest. A URL without an ending is taken for a folder."""
        path = str(self.require_path())
        if is_pattern(path):
            return base_of(path)
        is_file = _ENDING.search(path) if isinstance(self.path, str) else not os.path.isdir(path)
        return os.path.dirname(path) if is_file else path


class FurtherDataset(DatasetConfig):
    frames: AltersData[Frames | None] = None
    """Overrides `data.frames`."""
    resolution: AltersData[Resolution] = None
    """Overrides `data.resolution`, `resolutions`, `image_resolution` and `max_pixels`."""


class DataConfig(DatasetConfig):
    """The clips, and how they are cut."""

    more: MayChange[list[FurtherDataset]] = Field(default=[])
    """Further datasets, each with any of the keys above, and its own `frames` and `resolution` if it names them."""
    limit: AltersData[Count | None] = None
    """Use only this many files or rows, drawn at random from all datasets."""
    held_out: AltersData[Decay] = 0.0
    """The validation split: the share of videos kept out of training, for the held-out loss."""
    seed: AltersData[Natural] = 0
    """The seed for the limit, the split and each clip's variants. It is not `train.seed`, so runs share a cache."""
    shuffle_shards: AltersData[Count | None] = 32
    """Shards are shuffled, and then the clips of this many at a time. Null shuffles all clips at once, and lists
    them in memory."""
    use_prepared: AltersData[bool] = True
    """Use a prepared dataset's trigger word, and keep its duplicate footage on one side of the validation split."""
    pair_by_path: AltersData[bool] = True
    """Match masks and control videos to clips by subfolder as well as by name. False matches by name alone."""
    clean_captions: AltersData[bool] = False
    """Lower-case captions and strip URLs, HTML and stray symbols, as Open-Sora-Plan and Latte do."""
    placeholder: AltersData[str] = "[trigger]"
    """Stands for the trigger word in captions and prompts. `""` leaves them as they were typed."""
    frames: AltersData[Frames] = 81
    """The longest clip, rounded down to a length that the model takes."""
    min_frames: AltersData[Count] = 1
    """Skip videos that give fewer frames than this."""
    fps: AltersData[Positive | None] = None
    """The frame rate to resample to, by timestamps. Null keeps every frame."""
    stride: AltersData[Count | None] = None
    """Take every n-th frame, in place of `fps`."""
    speed: AltersData[Annotated[float, Field(ge=1)]] = 1.0
    """Speed long videos up by at most this factor, but never so far that they give fewer than `frames`."""
    window: AltersData[Literal["auto", "first", "random", "spread", "tiled"]] = "auto"
    """Which frames of a video longer than `frames` are trained. `tiled` cuts it into several clips. `auto` does too,
    unless the first clip leaves out under a second or under a quarter of it. `spread` takes frames evenly from the
    whole video."""
    short_clips: AltersData[Literal["shorten", "stretch", "skip"]] = "shorten"
    """A video with too few frames goes to a shorter bucket, is slowed down to fill `frames`, or is skipped."""
    skip_share: AltersData[Share] = 1.0
    """The share of short videos that `short_clips=skip` skips. The others go to shorter buckets."""
    flip: AltersData[bool] = False
    """Flip augmentation: mirror each clip left to right half of the time."""
    crop: AltersData[Literal["center", "random"]] = "center"
    """Where a frame is cropped to fit its bucket's aspect ratio."""
    resolution: AltersData[Resolution] = None
    """The training size. 480 scales each clip to about the area of 480 x 480, and keeps its aspect ratio. `[height,
    width]` crops all to one size. Null keeps each clip's own size."""
    resolutions: AltersData[dict[Side, Positive] | None] = Field(default=None, min_length=1)
    """Several resolutions, and how often each is drawn, such as `{256: 3, 512: 1}`. It replaces `resolution`."""
    image_resolution: AltersData[Side | Annotated[dict[Side, Positive], Field(min_length=1)] | None] = None
    """A separate `resolution` or `resolutions` for stills."""
    max_pixels: AltersData[Count | None] = None
    """The largest area of a frame; larger ones are shrunk."""
    max_clip_pixels: AltersData[Count | None] = None
    """The largest frames x height x width. Clips with large frames get fewer of them."""
    random_aspect: AltersData[Share] = 0.0
    """How often a clip is cropped to a random aspect between 1:2.4 and 2.4:1."""
    random_length: AltersData[Share] = 0.0
    """How often a clip is cut to a random shorter length."""
    mask_outside: AltersData[Share] = 0.0
    """The weight of the loss where a clip's mask is black. 1 ignores all masks."""
    audio: AltersData[bool] = True
    """False trains the picture alone, in a model that has sound."""
    reader_version: AltersData[Annotated[int, Field(ge=1, le=2)]] = 2
    """For old runs. 1 reads data as release 0.1.0 did: masks by brightness, only the default audio track, no columns
    from `.json` files beside clips, and `#NAME?` as a caption."""
    workers: MayChange[Annotated[int, Field(ge=0, le=256)]] = 2
    """Threads that decode and load ahead. Results do not depend on it."""
    allow_changes: MayChange[bool] = False
    """Resume even though the items, or the way they are cut, have changed."""

    only_with: ClassVar[Mapping[str, tuple[str, tuple[object, ...]]]] = {"skip_share": ("short_clips", ("skip",))}

    @property
    def datasets(self) -> list[DatasetConfig]:
        return [self, *self.more]

    @property
    def trigger_word(self) -> str:
        """The first trigger word, which fills the placeholder in prompts and in datasets without one."""
        return next((part.trigger for part in self.datasets if part.trigger), "")
