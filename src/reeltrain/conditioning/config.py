"""The recipe's `conditioning` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from reeltrain.core.section import (
    Count,
    MayChange,
    NamedParts,
    Natural,
    NonNegative,
    Section,
    Share,
    Switch,
    Texts,
    UserPath,
)


class TextConfig(Section):
    """Captions."""

    dropout: MayChange[Share] = 0.1
    """Caption dropout: how often a caption is replaced by the empty one, which guidance (CFG) steers away from."""
    still_template: bool = False
    """Encode a still's caption with the model's prompt template for images. On by default for HunyuanVideo 1.5."""


class LabelConfig(Section):
    """Class labels."""

    dropout: MayChange[Share] = 0.1
    """How often the label is replaced by "no class"."""
    classes: Texts = Field(default=[])
    """The names, in the order of the model's label table. The default is the data's labels, sorted."""


class FirstFrameConfig(Section):
    """Image to video."""

    last: Share = 0.0
    """How often the last frame is given as well. It needs a model with image channels, or MiniMax-H3."""
    dropout: MayChange[Share] = 0.0
    """How often no frame is given, which keeps text to video working."""


class MaskWeights(Section):
    """How often each kind of region is hidden, in proportion. The defaults are EasyAnimate's."""

    rectangle: NonNegative = 0.05
    """One rectangle, in all frames."""
    everything: NonNegative = 0.2
    """The whole clip, which is text to video."""
    after_start: NonNegative = 0.2
    """All but the first one to four frames."""
    between_ends: NonNegative = 0.2
    """All but the first and the last one to four frames."""
    passing_rectangle: NonNegative = 0.05
    """One rectangle, in a run of frames around the middle."""
    pixels: NonNegative = 0.05
    """Half of the pixels."""
    boxes: NonNegative = 0.05
    """A small box in each of some frames."""
    ellipse: NonNegative = 0.1
    """One ellipse, in all frames."""
    disc: NonNegative = 0.05
    """One disc, in all frames."""
    frames: NonNegative = 0.05
    """Half of the frames."""

    @model_validator(mode="after")
    def _has_a_kind(self) -> Self:
        if not any(weight for _, weight in self):
            raise ValueError("at least one weight must be above 0")
        return self


class InpaintConfig(Section):
    """Filling in hidden regions and frames."""

    masks: MaskWeights = Field(default_factory=MaskWeights)
    still_rectangle: Share = 0.2
    """How often a still has a rectangle hidden, rather than everything."""
    zero_when_hidden: Share = 0.9
    """How often a clip that is wholly hidden is given as zeros, which is how sampling asks for text to video."""
    noise: Switch = "auto"
    """Add noise to the known pixels. `auto` follows the model's `add_noise_in_inpaint_model`."""
    sampling_noise: MayChange[NonNegative] = 0.0563
    """The standard deviation of the noise on known pixels when sampling. Training draws it, around 0.05."""


class ClipImageConfig(Section):
    """CLIP's features of one frame, as EasyAnimate V3 and V4 take them."""

    dropout: MayChange[Share] = 0.5
    """How often the CLIP features are dropped."""
    first: Share = 0.5
    """How often the frame is the first one, rather than any other."""
    sampling_below: MayChange[Share] = 0.4
    """Sampling uses the features at times below this: by default, in the last 40 % of the steps."""


class ControlVideoConfig(Section):
    """A video that the result follows, such as depth or pose, and a mask of what is generated."""

    dropout: MayChange[Share] = 0.0
    """How often a clip's control video is left out."""
    strength: MayChange[NonNegative] = 1.0
    """The factor on what VACE's side branch adds to the model: `conditioning_scale` in diffusers."""
    downscale: Count | None = None
    """LTX-2 sees the control video with its sides divided by this. The default is what a LoRA's header says, or 1."""
    frame_step: Count | None = None
    """LTX-2 sees the control video at the frame rate divided by this. The default is what a LoRA's header says, or
    1."""


class ReferencesConfig(Section):
    """Pictures of who or what is in the clip."""

    identities: Annotated[Count, Field(le=64)] = 1
    """The most people or objects that a clip can have references of."""
    views: Annotated[Count, Field(le=64)] = 3
    """The most reference pictures of each identity. Fewer are padded with zero latents."""
    folder: MayChange[UserPath | None] = None
    """Holds a folder of pictures for each clip, named like the clip. Its subfolders, if any, are identities."""
    required: bool = True
    """Skip a clip that has no reference. False trains it with none."""
    positions: Literal["after_clip", "later", "later_and_aside", "stacked", "stacked_aside", "side_by_side"] = (
        "after_clip"
    )
    """Where the references lie in time and space, as the rotary positions see them."""
    dropout: MayChange[Share] = 0.1
    """How often a clip trains without its references. Reference guidance needs this, as CFG needs caption dropout."""
    later_frame: Share | None = None
    """In Fun control, a clip with no reference uses one of its own frames. This is how often that is a later frame, and
    not the first. Null uses none."""
    count_weights: list[NonNegative] | None = None
    """How often 0, 1, 2... views of an identity are kept, in proportion. Null keeps all."""
    patch_mask: Share = 0.0
    """The share of a reference's squares that training blackens, so that the model cannot simply copy it."""
    patch_size: Count = 16
    """The side of a `patch_mask` square, in pixels."""
    face_confidence: Share = 0.99
    """The least `prob` of a face box that is used."""
    face_side: Natural = 80
    """A face box is used only if its short side is over this many pixels."""
    face_angle: Annotated[float, Field(ge=0, le=180)] = 50.0
    """Two of a clip's faces must differ by over this many degrees of yaw, pitch or roll."""

    @model_validator(mode="after")
    def _has_a_weight_for_each_count(self) -> Self:
        weights = self.count_weights
        if weights is not None and (len(weights) != self.views + 1 or not any(weights)):
            raise ValueError(f"count_weights needs {self.views + 1} weights, for 0 to {self.views} views, not all 0")
        return self

    @property
    def slots(self) -> int:
        return self.identities * self.views


class ShotsConfig(Section):
    """Several shots in one clip, each with its own caption."""

    gap: Natural = 8
    """How many positions in time are left out at each cut."""


class StillsConfig(Section):
    """Stills that are trained along with each clip, and take no part in its temporal layers."""

    count: Annotated[Count, Field(le=1024)] = 4
    """Stills for each clip."""
    source: Literal["pool", "clip"] = "pool"
    """`pool` takes the dataset's images in turn, with their captions or labels. `clip` takes the clip's frames."""
    dropout: MayChange[Share] = 0.1
    """How often the captions or labels of a clip's stills are dropped, all together."""


class ConditioningConfig(NamedParts):
    """The model's inputs. `true` turns one on with its defaults, and `false` turns it off. Plug-ins add others."""

    group = "conditionings"

    text: TextConfig | None = None
    """Text prompts. On by default where the model has a text encoder."""
    label: LabelConfig | None = None
    """Class labels. On by default where the model has classes."""
    first_frame: FirstFrameConfig | None = None
    """Image to video. On by default where the model has image channels."""
    inpaint: InpaintConfig | None = None
    """Inpainting. On by default where the model has mask channels."""
    clip_image: ClipImageConfig | None = None
    """CLIP features of a frame. On by default where an inpainting model has a CLIP image encoder."""
    control_video: ControlVideoConfig | None = None
    """A control video. On for Wan VACE and Fun control; LTX-2 takes one in context. Read from the manifest's `control`
    and `mask` columns, else from `data.control_folder` and `data.mask_folder`."""
    shots: ShotsConfig | None = None
    """Several shots in one clip, from the manifest's `shots` column."""
    references: ReferencesConfig | None = None
    """Reference images. They come from the manifest's `references` column, else from `folder`, else from the manifest's
    face boxes."""
    stills: StillsConfig | None = None
    """Joint training on images and videos."""

    @property
    def useful_variants(self) -> int:
        varies = self.references or self.clip_image or (self.stills and self.stills.source == "clip")
        return 8 if self.inpaint else 4 if varies else 1
