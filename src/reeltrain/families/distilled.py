"""The words in a checkpoint's name that say it is distilled, as patterns for the name in lower case."""

DISTILLED = r"(?<!un)(?<!de)(?<!de[-_])(?<!non[-_])distil"
FOUR_STEPS = r"(?<!\d)4(?:step(?!s?\d)|.step(?!s?[\W_]?\d))"  # and not a training step, as in cat_v4_step1000
