"""Training from a large dataset of latents, over HTTP with slow requests: python -m benchmarks.latents_scale FOLDER

The dataset's tables have their full size, with a caption and a digest for each clip. Its entries are those of one
small clip, since a million would take days to encode. The first run writes it into FOLDER, and later runs reuse it.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

KEYS = ["model.name=tiny", "data.resolution=16", "data.frames=9", "validation.prompts=[]", "train.batch_size=8"]


def write_dataset(work: Path, out: Path, count: int) -> None:
    from reeltrain import Recipe
    from reeltrain.core.files import digest_of, file_digest
    from reeltrain.data.clips import Item
    from reeltrain.data.latents.identity import name_of
    from reeltrain.data.latents.index import INDEX
    from reeltrain.data.latents.shards import entry_key
    from reeltrain.data.latents.table import write_table
    from reeltrain.data.table import Items
    from reeltrain.recipe.resolve import resolve
    from reeltrain.training.caching import write_latents
    from reeltrain.training.data import read_data
    from tests.support.clips import write_clip

    keys = [*KEYS, f"cache.dir={work / 'cache'}"]
    write_latents(Recipe.load(None, [*keys, f"data.path={write_clip(work / 'clips/0.mp4').parent}"]), str(out))
    data = read_data(*resolve(Recipe.load(None, [*keys, f"data.path={out}"])))
    dataset, latents, (part,) = data.dataset, data.stages[0].latents, data.dataset.items.parts
    template, places = dataset.items[0], latents.entries.table

    def keys_of(item: Item) -> list[bytes]:
        return [entry_key(name_of(each.encoder), each) for each in data.builder.encodings(dataset.example(item, 0))]

    rows = [latents.entries.find(key) for key in keys_of(template)]
    table = np.tile(places[rows], count)
    words = np.array([digest_of(number)[:6] for number in range(4096)])

    class Rows:
        ends = np.array([count])

        def item(self, row: int, tile: int) -> Item:
            caption = " ".join(np.random.default_rng(row).choice(words, 60))
            record = replace(template.record, captions=(caption,), columns={"motion": row % 5})
            item = replace(template, record=record, digest=digest_of(row), captions=(caption,))
            table["key"][row * len(rows) : (row + 1) * len(rows)] = keys_of(item)
            return item

    zeros = np.zeros(count, int)
    dataset.whole = Items([replace(part, source=Rows(), rows=np.arange(count), tiles=zeros, kinds=zeros)])
    write_table(items := out / "items.parquet", dataset, 1)
    np.save(keys_file := out / "keys.npy", table[np.unique(table["key"], return_index=True)[1]])
    index = latents.index
    index.stages[0].items, index.keys = (f"tables/{file_digest(file)}{file.suffix}" for file in (items, keys_file))
    items.rename(out / index.stages[0].items)
    keys_file.rename(out / index.keys)
    (out / INDEX).write_text(index.model_dump_json())
    (out / ".done").touch()


def run(url: str, steps: int, step_seconds: float, *keys: str) -> dict[str, float]:
    """One real run with an empty cache, timed from the start of this process."""
    import psutil

    from reeltrain import Recipe, train
    from reeltrain.training import trainer
    from tests.support.runs import metrics

    begun, step = [], trainer.train_step

    def slow_step(*arguments: object) -> object:
        begun.append((time.time(), time.process_time()))
        time.sleep(step_seconds)
        return step(*arguments)

    trainer.train_step = slow_step
    with tempfile.TemporaryDirectory() as work:
        own = [f"data.path={url}", f"out={work}/run", f"cache.dir={work}/cache", f"train.steps={steps}", *keys]
        later = metrics(train(Recipe.load(None, [*KEYS, *own])))[1:]
    return {
        "seconds to step 1": begun[0][0] - psutil.Process().create_time(),
        "of CPU": begun[0][1],
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "% waiting": 100 * sum(row["data_seconds"] for row in later) / sum(row["step_seconds"] for row in later),
    }


def measure(work: Path, count: int, steps: int, step_seconds: float, *keys: str) -> dict[str, float]:
    from tests.support.stores import proxying, web_server

    if not ((out := work / str(count)) / ".done").exists():
        write_dataset(work, out, count)
    with web_server(work) as origin, proxying(origin, delay=0.05) as proxy:
        words = json.dumps([f"{proxy.url}/{count}", steps, step_seconds, *keys])
        printed = subprocess.check_output([sys.executable, "-m", "benchmarks.latents_scale", str(work), "--run", words])
        return json.loads(printed) | {"requests": len(proxy.requests), "MB": proxy.sent / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("keys", nargs="*", help="Further recipe keys, such as 'data.filter=motion > 2'.")
    parser.add_argument("--clips", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--run", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        print(json.dumps(run(*json.loads(arguments.run))))
        return
    for count in arguments.clips:
        figures = measure(arguments.folder.absolute(), count, arguments.steps, 0.5, *arguments.keys)
        print(f"{count:,} clips:", ", ".join(f"{name} {value:,.3g}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
