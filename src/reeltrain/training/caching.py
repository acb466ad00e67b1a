"""The `cache` command: encodes a recipe's data ahead of a run, into the cache or into a dataset of latents."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np

from reeltrain.core.encoder import EncodeRequest
from reeltrain.core.errors import ReeltrainError, is_url
from reeltrain.core.files import LATENTS_MARK
from reeltrain.core.progress import count_of, size_text
from reeltrain.core.storage import public
from reeltrain.data import remote
from reeltrain.data.cache.folder import claim
from reeltrain.data.clips import Size
from reeltrain.data.latents import writing
from reeltrain.data.latents.identity import EncoderRecord, require_same
from reeltrain.data.latents.index import INDEX, Index, Latents, StageRecord, folder_of, read_index
from reeltrain.data.latents.reading import cut_keys, differences, read_keys
from reeltrain.data.latents.shards import key_table
from reeltrain.data.latents.table import ItemTable, write_table
from reeltrain.data.latents.writing import Chunk, Writer, files_in
from reeltrain.data.media.source import Source
from reeltrain.data.table import Pool
from reeltrain.parallel.config import ParallelConfig
from reeltrain.parallel.launch import join
from reeltrain.parallel.world import World
from reeltrain.recipe.resolve import resolve
from reeltrain.recipe.schema import Recipe
from reeltrain.recipe.stages import Stage, require_paths
from reeltrain.training.auto import with_chosen_tiling
from reeltrain.training.data import TrainingData, read_data, report_data
from reeltrain.training.latents import needs
from reeltrain.training.setup import load_data

_MOST_IN_A_CHUNK = 4096


def fill_cache(asked: Recipe) -> None:
    path = Path(remote.base_of(str(require_paths(asked)[0])))
    recipe, family = resolve(asked)
    with join(ParallelConfig(), recipe.train.device) as world:
        data = load_data(recipe, family, world, reports=True)
        if world.is_main:
            claim(data.source.cache.folder, path, recipe.model.name, data.source.cache.needed)


def write_latents(asked: Recipe, out: str) -> str:
    """`cache --out`. Returns a line about the finished dataset, on the main rank."""
    out = folder_of(public(out) if is_url(out) else Path(out).expanduser()).removeprefix("file://")
    if remote.is_web(out) or remote.is_pattern(out):
        raise ReeltrainError(
            f"--out: cannot write to {out}. Name one folder, here or in a bucket: s3://bucket/latents."
        )
    require_paths(asked)
    recipe, family = resolve(asked)
    if not recipe.cache.latents:
        raise ReeltrainError("--out stores latents, and cache.latents=false asks for none. Remove one of the two.")
    with join(ParallelConfig(), recipe.train.device) as world:
        earlier = world.together(partial(_earlier, out))
        tiling = world.from_main(earlier and earlier.tiling) if recipe.model.vae_tiling == "auto" else None
        failures = Counter[Source]()
        while True:
            data = read_data(recipe, family, world, with_columns=True)
            if data.source.cache.stored:
                raise ReeltrainError("data.path is a dataset of latents already. To move one, copy its folder.")
            data = with_chosen_tiling(data, world, None) if tiling is None else data.with_tiling(tiling)
            report_data(data)
            writer = Writer(out, data.source.cache, world, recipe.data.workers)
            _on_main(world, partial(_begin, data, writer))
            data.source.cache.reload_digests()
            chunks = [data.preview_encodings, *(each for stage in data.stages for each in _chunks(data, stage))]
            if data.fill_cache(world, failures, partial(world.together, partial(writer.fill, chunks))):
                break
        whole = [name for name, places in writer.places.items() if places is not None]
        known = world.gather([whole, [record.model_dump() for record in writer.records.values()]])
        for record in map(EncoderRecord.model_validate, chain.from_iterable(records for _, records in known)):
            writer.records[record.name] = record
        return _on_main(world, partial(_publish, data, writer, sorted({name for own, _ in known for name in own})))


def _on_main(world: World, work: Callable[[], str | None]) -> str:
    return world.together(work if world.is_main else str) or ""


def _earlier(out: str) -> Index | None:
    """Returns what is at `out`, finished or not. Anything else than a dataset of latents is refused."""
    if index := read_index(out) or read_index(out, LATENTS_MARK):
        return index
    if (files := files_in(out)) and (index := read_index(out, LATENTS_MARK)) is None:  # another job may just have begun
        raise ReeltrainError(f"--out: {out} holds other files, such as {files[0].path}. Name a new or empty folder.")
    return index


def _chunks(data: TrainingData, stage: Stage) -> Iterator[Chunk]:
    """Divides all that any run on the stage's items may need, whichever it holds out. Every job divides alike."""
    dataset, variants, geometry = stage.dataset, stage.variants or 1, data.family.geometry
    values = sum(geometry.latent_shape(shape).volume * count for shape, count in stage.buckets.items())
    item_bytes = 4 * geometry.channels * variants * values // stage.buckets.total()
    step, stills = min(max(writing.SHARD_BYTES // item_bytes, 1), _MOST_IN_A_CHUNK), dataset.conditioning.stills
    pools = bool(stills and stills.source == "pool")

    def of_items(first: int) -> Iterator[EncodeRequest]:
        for item in dataset.whole[first : first + step]:
            for variant in range(variants * (item.length > 1 or not pools)):
                yield from data.builder.encodings(dataset.example(item, variant))

    yield from (partial(of_items, first) for first in range(0, len(dataset.whole), step))
    if pools:
        is_still = dataset.whole.by_kind(lambda part: part.is_still)
        whole = replace(dataset, items=dataset.whole.where(~is_still), pool=Pool(dataset.whole.where(is_still)))
        count = len(whole.pool) * dataset.clip_sampler.useful_variants

        def of_pool(size: Size, first: int) -> Iterator[EncodeRequest]:
            for number in range(first, min(first + _MOST_IN_A_CHUNK, count)):
                yield from data.builder.encodings(whole.pool_example(number, size))

        sizes = {dataset.clip_sampler.shape(item, variant)[1:] for item in whole.items for variant in range(variants)}
        yield from (partial(of_pool, *each) for each in product(sorted(sizes), range(0, count, _MOST_IN_A_CHUNK)))


def _describe(data: TrainingData, writer: Writer) -> Index:
    """Returns the dataset's index, without its files."""
    recipe, names = data.recipe, set()
    for encoder in data.family.encoders:
        writer.record(encoder)
    for stage in data.stages:
        for item in stage.dataset.items.sample:
            for name, request in needs(data, stage.dataset.example(item, 0)):
                names.add(name)
                writer.record(request.encoder)
    reads = read_keys(recipe.conditioning, data.builder.paired_roles)
    own_paths = ["path" in stage.data for stage in recipe.stages] or [False]
    return Index(
        model=Path(recipe.model.name).name if Path(recipe.model.name).is_absolute() else recipe.model.name,
        tiling=data.family.autoencoder.tiling,
        encoders=sorted(writer.records.values(), key=lambda record: record.name),
        needs=sorted(names),
        data=cut_keys(recipe.data),
        variants=data.stages[-1].recipe.cache.variants,
        stages=[
            StageRecord(data=cut_keys(stage.recipe.data), reads=reads, variants=stage.variants or 1, has_own_path=own)
            for stage, own in zip(data.stages, own_paths, strict=True)
        ],
    )


def _begin(data: TrainingData, writer: Writer) -> None:
    index = _describe(data, writer)
    if earlier := _earlier(writer.out):
        _require_extension(data, writer, index, earlier)
    else:
        _put_index(writer, index, LATENTS_MARK)


def _require_extension(data: TrainingData, writer: Writer, index: Index, earlier: Index) -> None:
    """A dataset may gain clips, variants and conditionings, but must go on serving the recipes that it has served."""
    out, cache = writer.out, data.source.cache
    for encoder in writer.encoders:
        require_same(encoder, earlier.encoders, cache.digest_of_file, out, earlier.model)
    found = [f"{name} is off here, and was on" for name in earlier.needs if name not in index.needs]
    if len(index.stages) != len(earlier.stages):
        found.append(f"the recipe has {count_of(len(index.stages), 'stage')}, and had {len(earlier.stages)}")
    for now, before in zip(index.stages, earlier.stages, strict=False):
        found += differences(now.data, now.reads, before)
        found += [f"cache.variants is {now.variants} here, and was {before.variants}"] * (
            now.variants < before.variants
        )
    if found:
        lines = "; ".join(dict.fromkeys(found))
        raise ReeltrainError(f"--out: {out} was made with other settings: {lines}. Use those, or another --out.")
    for stage, before in zip(data.stages, earlier.stages, strict=True):
        if before.items and not data.recipe.data.allow_changes:
            table = ItemTable(Latents(out, earlier, cache.folder).file(before.items), with_columns=False)
            digests = table.column("digest").to_pylist()
            if lost := set(digests) - set(stage.dataset.whole.texts("digest")):
                name = table.item(next(row for row, each in enumerate(digests) if each in lost)).record.source.name
                raise ReeltrainError(
                    f"--out: {out} holds {count_of(len(lost), 'clip')} that this data lacks, such as {name}. To add "
                    "clips, name the old ones too. To take these out, add data.allow_changes=true."
                )


def _publish(data: TrainingData, writer: Writer, names: list[str]) -> str:
    """Writes the tables, and then the index that makes them the dataset."""
    index = _describe(data, writer)
    if earlier := _earlier(writer.out):  # another job may have finished in the meantime
        _require_extension(data, writer, index, earlier)
    for folder in {name.rsplit("/", 2)[0] for name in names if name not in writer.places}:
        writer.adopt(folder)
    if unseen := next((name for name in names if writer.places.get(name) is None), None):
        raise ReeltrainError(
            f"--out: {writer.out} lacks {unseen}, which a rank wrote. All ranks must share the folder."
        )
    table = key_table(places for places in map(writer.places.get, names) if places is not None)
    index.shards, index.undecodable = names, sorted(data.source.cache.undecodable)
    index.keys = writer.put(lambda file: np.save(file, table, allow_pickle=False), "tables/{}.npy")
    for stage, record in zip(data.stages, index.stages, strict=True):
        write = partial(write_table, dataset=stage.dataset, variants=record.variants)
        record.items = writer.put(write, "tables/{}.parquet")
    _put_index(writer, index, INDEX)
    items, size = count_of(len(data.dataset.whole), "item"), size_text(int(table["size"].sum()))
    return f"{writer.out}: {items} in {count_of(len(names), 'shard')}, {size}. Train with --data {writer.out}"


def _put_index(writer: Writer, index: Index, name: str) -> None:
    writer.put(lambda file: file.write_text(json.dumps(index.model_dump(), indent=1)), name)
