"""Importing a setup that a test has written."""

from pathlib import Path

from reeltrain.migrate.importing import import_file
from reeltrain.recipe.trees import flatten

SAMPLES = Path(__file__).with_name("samples")
OPEN_SORA = "train_t2v_diffusers.py --data data.txt --output_dir out"
EASYANIMATE = "train_lora.py --pretrained_model_name_or_path model --train_data_meta rows.json"
DIFFSYNTH = "train.py --dataset_base_path clips --model_paths '[\"wan.safetensors\"]'"


def imported(folder, text, name="train.sh", **options):
    """The recipe with dotted keys, and the notes as one text."""
    (folder / name).write_text(text, encoding="utf-8")
    recipe, notes = import_file(folder / name, **options)
    return flatten(recipe), "\n".join(notes)


def assert_has(recipe, expected):
    found = {key: recipe.get(key, "absent") for key in expected}
    assert found == expected, found
