"""The recipe sections of training, sampling and validation, whose code this package may not import."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.section import (
    AltersData,
    Count,
    MayChange,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    Switch,
    Texts,
    UserPath,
    as_list,
)
from reeltrain.core.storage import public
from reeltrain.data.config import Frames, Side
from reeltrain.model.adapters.config import AppliedLora
from reeltrain.recipe.trees import Tree, flatten, merge, nest

_STAGE_KEYS = (
    "steps",
    "train.batch_size",
    "optimizer.lr",
    "cache.variants",
    *(f"objective.{key}" for key in ("shift", "time_density", "logit_mean", "logit_std", "mode_scale")),
)
_OF_THE_WHOLE_RUN = tuple(f"data.{key}" for key in ("held_out", "seed", "mask_outside", "workers", "allow_changes"))


def _falling(levels: list[float]) -> list[float]:
    if not levels[0] or any(later >= level for level, later in pairwise(levels)):
        raise ValueError("each noise level must be below the one before, as in [1, 0.9375, 0.833, 0.625]")
    return [level for level in levels if level]


DenoisingSteps = Annotated[Count, Field(le=10_000)]
Sigmas = Annotated[list[Share], Field(min_length=1, max_length=10_000), AfterValidator(_falling)]
Scheduler = Literal["auto", "euler", "euler_ancestral", "unipc", "dpm", "ddim", "ddpm", "lcm"]


class _FromText(Section):
    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"prompt": value} if isinstance(value, str) else value


class ShotPrompt(_FromText):
    """One shot. A plain string is short for `{prompt: ...}`."""

    prompt: str
    """The shot's prompt."""
    frames: Count | None = None
    """The length. Shots that have none share the rest of the clip equally."""


class Prompt(_FromText):
    """One video to make. A plain string is short for `{prompt: ...}`."""

    prompt: str | None = None
    """The text prompt."""
    label: str | None = None
    """The class, by name or number."""
    image: UserPath | None = None
    """The first frame."""
    last_image: UserPath | None = None
    """The last frame."""
    video: UserPath | None = None
    """A video to inpaint."""
    mask: UserPath | None = None
    """An image or a video, white where `video` is generated anew."""
    control: UserPath | None = None
    """A control video or picture, such as depth or pose."""
    references: Annotated[list[UserPath | list[UserPath]], BeforeValidator(as_list)] = Field(default=[])
    """Reference images, in order. A folder or an inner list is one identity."""
    shots: list[ShotPrompt] = Field(default=[])
    """Several shots, in place of `prompt`."""

    @property
    def title(self) -> str:
        return " / ".join(shot.prompt for shot in self.shots) or self.prompt or self.label or ""


class Preview(Prompt):
    """One video that validation makes. A plain string is short for `{prompt: ...}`."""

    frames: Annotated[Count, Field(le=100_000)] | None = None
    """The length, in place of `sampling.frames`; 1 makes a still."""
    height: Side | None = None
    """The height, in place of `sampling.height`."""
    width: Side | None = None
    """The width, in place of `sampling.width`."""
    seed: Annotated[Natural, Field(lt=2**63)] | None = None
    """The seed, in place of the one that follows from `validation.seed`."""

    @model_validator(mode="before")
    @classmethod
    def _from_prompt(cls, value: Any) -> Any:
        return dict(value) if isinstance(value, Prompt) else value


class TrainConfig(Section):
    """The length of the run, and how it uses the device. A step is one optimizer update."""

    steps: MayChange[Count | None] = 1000
    """The run's length. Raising it continues a finished run."""
    epochs: MayChange[Count | None] = None
    """The length in passes over the data. With `steps` also given, the shorter one ends the run."""
    batch_size: Annotated[Count, Field(le=65_536)] = 1
    """The effective batch size: clips in one optimizer step, over all GPUs. Gradient accumulation is automatic."""
    seed: Natural = 0
    """Decides the initial weights, the order of the data, times, noise and dropout."""
    weights: Texts = Field(default=["all"], min_length=1)
    """Patterns or presets for the weights that a run with `lora.rank=0` trains, such as `temporal`."""
    start_from: UserPath | None = None
    """Another run, or one of its checkpoints, whose trained weights this run starts with."""
    start_with_optimizer: bool = False
    """Take that checkpoint's optimizer state too."""
    device: MayChange[str] = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:1`, `mps`, ..."""
    precision: MayChange[Literal["auto", "fp32", "bf16", "fp16"]] = "auto"
    """Mixed precision: the format of matrix products and frozen weights. `auto` is bf16 where the hardware has it."""
    compile: MayChange[Switch] = "auto"
    """Use torch.compile. `auto` turns it on if the run is long enough to gain more time than compiling takes."""
    cuda_graphs: MayChange[Switch] = "auto"
    """Use CUDA graphs, which speed up stills and short clips. `auto` turns them on for those, if there is VRAM to
    spare."""
    matmul: Literal["auto", "int8", "fp8"] = "auto"
    """The format of matrix products in the blocks' frozen linear layers. `auto` follows `precision`. The others
    store those weights in 8 bits too, and change the gradients slightly. `plan` says where they are faster."""
    attention: MayChange[Literal["auto", "flash", "flash3", "efficient", "cudnn", "math"]] = "auto"
    """The preferred attention kernel. `auto` times them on a GPU if the clips are long, and otherwise lets torch
    choose."""
    attention_gradient: MayChange[Literal["exact", "sampled"]] = "exact"
    """`sampled` computes self-attention's backward pass on a random share of its blocks, which is faster on long clips.
    The gradient's mean stays exact. See [Sampled attention gradient](sampled-gradient.md)."""
    attention_share: MayChange[Annotated[float, Field(ge=0.01, lt=1)] | None] = None
    """The share of attention's gradient that `sampled` computes, for benchmarks. By default the run measures a safe
    share for each layer."""
    tf32: MayChange[bool] = True
    """Run fp32 matrix products in TF32, on CUDA."""
    memory_gib: MayChange[Positive | None] = None
    """The VRAM of each GPU that the `auto` settings below may use, in GiB. The default is all that is free."""
    host_memory_gib: MayChange[Positive | None] = None
    """The RAM of each machine, for all of its ranks. The default is what it has, or its container's or job's limit."""
    recompute: MayChange[Literal["auto", "none", "keep_attention", "all", "offload_attention", "offload"]] = "auto"
    """Gradient checkpointing, to save VRAM. `keep_attention` recomputes everything but attention, and `all` everything.
    `offload_attention` and `offload` do the same, and keep the saved activations in RAM."""
    recompute_blocks: MayChange[Literal["auto"] | Count] = "auto"
    """How many blocks use gradient checkpointing. `auto` is as few as VRAM allows; if you set `recompute`, it is every
    block where that saves VRAM."""
    slice_tokens: MayChange[Literal["auto"] | Natural] = "auto"
    """Checkpointed blocks process this many tokens at a time, to save VRAM; 0 is all at once. `auto` uses it on long
    clips, if the saved VRAM makes the step faster."""
    swap_blocks: MayChange[Literal["auto"] | Natural] = "auto"
    """Block swap: how many blocks keep their frozen weights in RAM. `auto` swaps only what does not fit."""
    micro_batch_tokens: MayChange[Literal["auto"] | Count] = "auto"
    """The most tokens in one forward pass. A larger batch is split, with gradient accumulation; a single clip is never
    split."""
    max_minutes: MayChange[Positive | None] = None
    """Save and stop after this much wall time. The same command then resumes."""
    profile_steps: MayChange[Count | None] = None
    """Write a profiler trace of this many steps to `logs/`, after two steps of warm-up."""


class StageConfig(Section):
    """A part of the run, with the keys that differ in it. See [Stages](training.md#stages)."""

    steps: MayChange[Count | None] = None
    """The stage's length. The last stage goes on until `train.steps`, whose default is the sum of all lengths."""
    data: AltersData[dict[str, Any]] = Field(default={})
    """Any key of `data` but `held_out`, `seed`, `mask_outside`, `workers` and `allow_changes`."""
    cache: AltersData[dict[str, Any]] = Field(default={})
    """`variants`."""
    objective: dict[str, Any] = Field(default={})
    """`shift`, `time_density`, `logit_mean`, `logit_std` and `mode_scale`. Unless it is set here, the shift follows the
    size: the last stage's, times the square root of the ratio of tokens."""
    optimizer: MayChange[dict[str, Any]] = Field(default={})
    """`lr`, the peak learning rate. One schedule spans all stages."""
    train: dict[str, Any] = Field(default={})
    """`batch_size`."""

    @model_validator(mode="before")
    @classmethod
    def _only_what_a_stage_can_set(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        flat = flatten(nest(values))
        if "train.steps" in flat and flat.get("steps") is None:
            flat["steps"] = flat.pop("train.steps")
        for key, value in flat.items():
            if not (key in _STAGE_KEYS or value == {} or (key.startswith("data.") and key not in _OF_THE_WHOLE_RUN)):
                raise ValueError(f"a stage cannot set {key}. It takes the keys of data, and {', '.join(_STAGE_KEYS)}")
        return nest(flat)

    @property
    def overrides(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"steps"}, exclude_defaults=True)


_MIRRORS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "hf", "memory")


def _mirror_place(place: str | Path) -> str | Path:
    text = str(place).removeprefix("file://")
    if not text:
        raise ValueError("the path is empty")
    if not is_url(text):
        return Path(text).expanduser()
    if (
        (url := public(text)).partition("://")[0] not in _MIRRORS
        or "::" in url
        or not url.partition("://")[2].strip("/")
    ):
        # Not a ValueError, whose message would quote the credentials.
        raise ReeltrainError(
            f"checkpoint.mirror cannot be {url}. Name a folder, on disk or in s3://, gs://, az:// or hf://."
        )
    return url.rstrip("/")


class CheckpointConfig(Section):
    """When to save. A run also saves at its end, and when it is told to stop."""

    every: MayChange[Count | None] = 250
    """Steps between saves."""
    every_epochs: MayChange[Count | None] = None
    """Epochs between saves."""
    every_minutes: MayChange[Positive | None] = 30.0
    """Save when this long has passed since the last save."""
    keep: MayChange[Count | None] = 3
    """How many checkpoints are kept; null keeps all. Files in `loras/` are never pruned."""
    background: MayChange[bool] = True
    """Asynchronous saving: write from a copy in RAM while training goes on, if the copy fits."""
    mirror: MayChange[Annotated[str | Path, AfterValidator(_mirror_place)] | None] = None
    """A URL such as `s3://bucket/runs/cat` or `hf://owner/name`, or a folder, to which each save is
    [copied](resuming.md#a-mirror) in the background. On a new machine, the same command goes on from there."""
    mirror_wait_minutes: MayChange[Annotated[NonNegative, Field(le=100_000)]] = 10.0
    """How long a run that stops or ends waits for its last upload."""


class SamplingConfig(Section):
    """How videos are made, in validation and by `sample`."""

    steps: MayChange[DenoisingSteps] = 30
    """Denoising steps."""
    guidance: MayChange[NonNegative | tuple[NonNegative, NonNegative]] = 5.0
    """The CFG (classifier-free guidance) scale; 1 turns it off. `[4, 3]` gives Wan 2.2's high-noise expert 4, and its
    low-noise expert 3."""
    reference_guidance: MayChange[NonNegative | None] = None
    """The CFG scale for the reference images. The default is `guidance`; another value costs a third pass."""
    audio_guidance: MayChange[NonNegative | None] = None
    """Guidance of the sound. The default is `guidance`, or the model's own."""
    modality_guidance: MayChange[NonNegative] = 1.0
    """LTX-2's guidance for keeping picture and sound in sync. It costs a pass in which the two do not see each other; 1
    turns it off."""
    stg: MayChange[NonNegative] = 0.0
    """The scale of spatio-temporal guidance (STG), for LTX-2.3 and later. It costs a pass in which `stg_blocks` skip
    self-attention; 0 turns it off."""
    stg_blocks: MayChange[list[Natural]] = Field(default=[28], min_length=1)
    """The blocks that `stg` skips, counted from 0."""
    guidance_rescale: MayChange[Share] = 0.0
    """CFG rescale, which counters the burnt look of strong guidance; 0 turns it off."""
    negative_prompt: MayChange[str] = ""
    """What guidance steers away from. The default is the released model's, and `""` is none."""
    scheduler: MayChange[Scheduler] = "auto"
    """`auto` is the model's own scheduler, or else one that suits the objective. `lcm` is for few-step models and
    speed-up LoRAs: each step predicts the clean clip, and adds fresh noise to it."""
    sigmas: MayChange[Sigmas | None] = None
    """A few-step model's noise levels, from 1 down, with no further shift. `steps` defaults to their number, and
    another number of steps is spread along the same curve."""
    shift: MayChange[Positive | None] = None
    """Replaces a flow scheduler's shift."""
    frames: MayChange[Annotated[Count, Field(le=100_000)] | None] = None
    """The length. The default, like those of the size and the rate, is what the run trained on most."""
    height: MayChange[Side | None] = None
    """Height in pixels."""
    width: MayChange[Side | None] = None
    """Width in pixels."""
    fps: MayChange[Positive | None] = None
    """The rate written into the file. The LTX models also make their motion for it."""


UNGUIDED = {"negative_prompt": "", "audio_guidance": None, "reference_guidance": None, "modality_guidance": 1, "stg": 0}
"""With `guidance` at 1, these keys of `sampling` turn off every other kind of guidance."""


def with_schedule(keys: Tree) -> Tree:
    """Returns `keys` with what their sigmas or `sampling.shift` imply, so that both replace a default."""
    sampling = keys.get("sampling", {})
    if keys.get("validation", {}).get("sigmas"):
        keys = merge({"validation": {"steps": None}}, keys)
    if sigmas := sampling.get("sigmas"):
        steps = len(SamplingConfig(sigmas=sigmas).sigmas or ())
        return merge({"sampling": {"steps": steps, "shift": None}, "validation": {"steps": None}}, keys)
    return merge({"sampling": {"sigmas": None}}, keys) if sampling.get("shift") else keys


def _as_prompts(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


DEFAULT_FEATURES = "facebook/vjepa2-vitl-fpc16-256-ssv2"
_Clips = Annotated[Count, Field(ge=2, le=50_000)]


class ScoreConfig(Section):
    """KVD and FVD of fresh samples, against the held-out clips, or the training clips if none are held out."""

    features: MayChange[str] = DEFAULT_FEATURES
    """The detector: a V-JEPA 2 or DINOv2 model, or an I3D file. `facebook/dinov2-small` is quick on a CPU."""
    count: MayChange[_Clips] = 32
    """Videos to make for each score, from the real clips' captions and inputs. They are not saved."""
    real_count: MayChange[_Clips] = 256
    """The most real clips. Where there are fewer videos, each gives several windows."""
    frames: MayChange[Frames | None] = None
    """How many frames of each clip are scored. The default is 16, or all of a shorter sample."""
    every: MayChange[Count | None] = None
    """Steps between scores, a multiple of `validation.every`. The default is each validation."""


class ValidationConfig(Section):
    """Videos for `samples/`, and the held-out loss: at the start, at intervals and at the end."""

    prompts: MayChange[Annotated[list[Preview] | None, BeforeValidator(_as_prompts)]] = None
    """The prompts for previews; `[]` turns previews off. Without `items`, the default is the first clip's caption, with
    any other inputs that it has. That caption's preview lasts two seconds if the clips have over 16,384 tokens, unless
    `sampling.frames` is set."""
    items: MayChange[Texts] = Field(default=[])
    """Clips of the dataset to preview, by file name. Each is generated from its own caption and inputs, and shown
    beside the real clip."""
    held_out: MayChange[Annotated[int, Field(ge=0, le=10_000)] | list[Natural]] = 0
    """How many held-out items are sampled like `items`, or a list of their indices, from 0."""
    every: MayChange[Count] = 250
    """Steps between validations."""
    every_epochs: MayChange[Count | None] = None
    """Epochs between validations, in addition to `every`."""
    steps: MayChange[DenoisingSteps | None] = 20
    """Denoising steps; null takes `sampling.steps`. Where there are sigmas, the default is their number."""
    loras: MayChange[Annotated[list[AppliedLora], BeforeValidator(as_list)]] = Field(default=[])
    """LoRAs for the previews alone, such as a [speed-up LoRA](sampling.md#previews-in-four-steps), written as in
    `model.loras`. Training, the held-out loss, scores and exports never have them."""
    guidance: MayChange[NonNegative | tuple[NonNegative, NonNegative] | None] = None
    """The previews' CFG scale, in place of `sampling.guidance`. 1 turns off every kind of guidance."""
    scheduler: MayChange[Scheduler | None] = None
    """The previews' scheduler, in place of `sampling.scheduler`."""
    sigmas: MayChange[Sigmas | None] = None
    """The previews' noise levels, in place of `sampling.sigmas` or `sampling.shift`."""
    seed: MayChange[Natural] = 0
    """The first prompt's seed; each next one gets one more. They stay the same throughout the run."""
    score: MayChange[ScoreConfig | None] = None
    """Measure KVD and FVD too. `true` turns it on with its defaults."""
    best: MayChange[Literal["loss", "kvd", "fvd"]] = "loss"
    """The metric that picks `RUN/best`, by its lowest value: the held-out loss, or one of `validation.score`."""

    @property
    def has_previews(self) -> bool:
        return bool(self.prompts != [] or self.items or self.held_out)

    @property
    def scored_steps(self) -> int | None:
        """A score's `steps`. Those of a few-step preview would not do without its LoRAs and sampler."""
        return None if self.loras or self.scheduler or self.sigmas else self.steps

    @model_validator(mode="before")
    @classmethod
    def _switch_score(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("score")).lower() in ("true", "false"):
            return values | {"score": {} if str(values["score"]).lower() == "true" else None}
        return values


_REPO = re.compile(r"(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", re.ASCII)


def _repo_name(name: str) -> str:
    if not _REPO.fullmatch(name) or "--" in name or ".." in name:
        raise ValueError("it should be owner/name or a name, of letters, digits and single - _ or . between them")
    return name


class TrackingConfig(Section):
    """Experiment trackers. `metrics.jsonl` and `report.html` are written whatever these are."""

    trackers: MayChange[Annotated[list[Literal["tensorboard", "wandb", "comet"]], BeforeValidator(as_list)]] = Field(
        default=[]
    )
    """Where to send metrics and samples. Each reads its own login from the environment."""
    project: MayChange[str] = "reeltrain"
    """The project in Weights & Biases or Comet."""
    dir: MayChange[UserPath | None] = None
    """Where trackers keep their files. The default is `trackers/` in the run folder."""
    every: MayChange[Count] = 1
    """Steps between the rows of `metrics.jsonl` that trackers get."""
    layer_norms_every: MayChange[Count | None] = None
    """Steps between records of each layer's gradient norm and weight norm, in `layer_norms.jsonl` and the trackers."""


class HubConfig(Section):
    """Uploading `final/` to the Hugging Face Hub, with the login of `hf auth login` or `HF_TOKEN`."""

    repo: MayChange[Annotated[str, AfterValidator(_repo_name)] | None] = None
    """`owner/name`, or a name under your own account. Nothing is uploaded unless this is set."""
    private: MayChange[bool] = True
    """Whether a new repository is private. An existing public one is refused unless this is false."""
