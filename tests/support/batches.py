"""The batches that a prepared run would train on."""

from reeltrain.rng import Slot


def training_batch(data, item=0, step=1, variant=0):
    example = data.dataset.example(data.dataset.items[item], variant, step)
    return data.builder.build(example, data.source.cache.get, Slot(0, step, 0, 1))
