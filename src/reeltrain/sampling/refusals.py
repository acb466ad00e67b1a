"""Requests that a model cannot follow, found before any weights load."""

from reeltrain.families.family import Family
from reeltrain.families.registry import models_that_take
from reeltrain.recipe.checks import refuse
from reeltrain.recipe.prompts import Prompt
from reeltrain.recipe.schema import Recipe


def require_usable(prompt: Prompt, recipe: Recipe, family: Family) -> None:
    config, frame_input = recipe.conditioning, family.frame_input
    has_text = prompt.prompt or prompt.shots or recipe.sampling.negative_prompt

    def lacks(what: str, *conditions: str) -> str:
        if own := family.conditions.intersection(conditions):
            return f"This model is not set up for {what}. Train and sample it with conditioning.{min(own)}=true."
        able = "; ".join(models for condition in conditions for models in models_that_take(condition))
        return f"This model cannot take {what}. These can: {able}."

    refuse(
        (
            has_text and not config.text,
            "This model takes no text. Leave out the prompt" + (", and give a label." if config.label else "."),
        ),
        (
            prompt.label is not None and not config.label,
            "This model has no classes. Leave out the label" + (", and give a prompt." if config.text else "."),
        ),
        (
            prompt.prompt is None and not prompt.shots and config.text,
            'This model needs a prompt. Give one (--prompt), or "" for none.',
        ),
        (prompt.prompt is not None and prompt.shots, "Each shot has its own prompt. Give a prompt or shots, not both."),
        (len(prompt.shots) > 1 and not config.shots, lacks("several shots", "shots")),
        (prompt.references and not config.references, lacks("references", "references")),
        (
            (prompt.image or prompt.last_image) and not (config.first_frame or config.inpaint),
            lacks("an image", "first_frame", "inpaint"),
        ),
        ((prompt.video or prompt.mask) and not config.inpaint, lacks("a video and a mask", "inpaint")),
        (
            config.inpaint and bool(prompt.video) != bool(prompt.mask),
            "A video and a mask go together. Give both (--video, --mask); white in the mask is generated anew.",
        ),
    )
    if config.first_frame and frame_input:
        refuse(
            (
                not prompt.image
                and (prompt.last_image or (frame_input.in_channels and not config.first_frame.dropout)),
                "This model starts from an image. Give one (--image).",
            ),
            (
                prompt.last_image and not frame_input.in_channels,
                "This model takes a first image only. Leave out the last one.",
            ),
            (
                prompt.image and frame_input.encodes_last and not prompt.last_image,
                "This model needs the last frame too. Give it (--last-image).",
            ),
        )
