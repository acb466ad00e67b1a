from pydantic import Field

from reeltrain.section import Natural, Positive, Section, Texts, UserPath


class LoraConfig(Section):
    """Low-rank adapters on a frozen model."""

    rank: Natural = 0
    """0 trains the weights themselves. The default is 32 on a pretrained model, and 0 from scratch."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. The default is the rank."""
    targets: Texts = Field(default=["projections"], min_length=1)
    """Patterns or presets for the linear layers to adapt. `projections` is the blocks' attention and feed-forward."""
    text_encoder: bool = False
    """Also adapt the text encoder's linear layers. Captions are then encoded at every step."""
    init_from: UserPath | None = None
    """A LoRA file to continue from, in any format that `export` writes. Its rank is then the default."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank
