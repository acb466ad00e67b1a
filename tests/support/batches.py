"""The batches that a prepared run would train on."""

from reeltrain.rng import Slot


def training_batch(prepared, item=0, step=1, variant=0):
    example = prepared.dataset.example(prepared.dataset.items[item], variant, step)
    return prepared.builder.build(example, prepared.source.cache.get, Slot(0, step, 0, 1))
