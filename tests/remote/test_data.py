"""Data behind URLs and in indexed shards gives the items, and the run, of the same clips in a local folder."""

import json
import shutil
import tarfile
from collections import Counter

import pytest

from benchmarks import data_scale
from reeltrain.conditioning.config import ConditioningConfig
from reeltrain.core.errors import ReeltrainError
from reeltrain.core.geometry import Geometry, Shape
from reeltrain.core.storage import StorageError
from reeltrain.data import remote, table
from reeltrain.data.cache.folder import CacheFolder
from reeltrain.data.config import DataConfig
from reeltrain.data.dataset import load_dataset
from reeltrain.data.media import ranges
from tests.support import hub
from tests.support.clips import write_clip
from tests.support.ranks import torchrun
from tests.support.runs import metrics, settings, train
from tests.support.shards import write_parquet, write_shards

LIVE = ["cache.latents=false", "data.shuffle_shards=2", "train.batch_size=2", "data.crop=random", "model.vae=pixels"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = write_shards(folder := tmp_path_factory.mktemp("data"))
    for compression in ("none", "zstd"):
        write_parquet(folder, rows, compression)
    return folder


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(ranges, "_recent", ranges._Recent())


@pytest.fixture
def load(tmp_path):
    def load(path, cache="cache", conditioning=None, roles=(), **keys):
        config, geometry = DataConfig(path=str(path), **keys), Geometry(16, Shape(4, 8, 8), Shape(1, 2, 2))
        conditioning = ConditioningConfig(text={}, **conditioning or {})
        return load_dataset(config, geometry, conditioning, CacheFolder(tmp_path / cache), paired_roles=roles)

    return load


def facts(items):
    return [(item.digest, item.captions, item.info, item.tile, item.repeats) for item in items]


def pixels(dataset):
    return [dataset.clip_sampler.clip(item, 0).read(item).tobytes() for item in dataset.items[::4]]


def numbers(dataset):
    return [int(item.captions[0].split()[-1]) for item in dataset.items]


def test_every_layout_gives_the_items_of_the_local_folder(data, load, web):
    url, expected = web(data), load(data / "loose")
    local = ["shards", "shards/{000..003}.tar", "shards/*.tar", "loose/*.mp4", "none", "zstd/data/*.parquet"]
    served = ["shards/", "shards/{000..003}.tar", "shards/*.tar", "loose", "loose/metadata.csv", "none", "zstd"]
    for path in [*(data / each for each in local), *(f"{url}/{each}" for each in served)]:
        found = load(path)
        assert (facts(found.items), pixels(found)) == (facts(expected.items), pixels(expected)), path


@pytest.mark.parametrize(
    "keys",
    [
        {"frames": 5, "window": "tiled", "held_out": 0.3, "trigger": "ohwx", "repeats": 2},
        {"frames": 9, "short_clips": "skip", "skip_share": 0.5, "limit": 10, "resolutions": {16: 1, 32: 1}},
        {"frames": 9, "min_frames": 6, "max_clip_pixels": 16 * 16 * 9, "fps": 32},
    ],
)
def test_columns_agree_with_listing_every_item(data, load, keys):
    indexed, listed = load(data / "shards", **keys), load(data / "shards", shuffle_shards=None, **keys)
    assert indexed.items.parts[0].source.identity and not listed.items.parts[0].source.identity  # noqa: PT018
    assert (facts(indexed.items), facts(indexed.held_out)) == (facts(listed.items), facts(listed.held_out))
    assert (indexed.skipped, indexed.buckets(2), indexed.epoch_size) == (
        listed.skipped,
        listed.buckets(2),
        listed.epoch_size,
    )


def test_a_range_may_name_folders_and_shards_may_hold_classes(data, load, tmp_path):
    for name in ("cats", "dogs", "owls"):
        (tmp_path / "all" / name).mkdir(parents=True)
        with tarfile.open(tmp_path / "all" / name / "0.tar", "w") as tar:
            tar.add(data / "loose/000.mp4", f"{name}/0.mp4")
    assert [item.record.label for item in load(tmp_path / "all/{cats,dogs}").items] == ["cats", "dogs"]


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    shards = data_scale.write_shards(tmp_path, clips=12, each=4)
    assert data_scale.served(shards, "train.steps=1")["requests"] <= 3 * 2 + 8 + 4  # shards, visits, and a preview


def test_a_sample_counts_the_buckets_exactly(data, load, monkeypatch):
    monkeypatch.setattr(table, "_SAMPLED", 2)
    dataset = load(data / "shards")
    assert len(dataset.items.sample) < len(dataset.items)
    assert dataset.buckets(1) == Counter(dataset.clip_sampler.shape(item, 0) for item in dataset.items)


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("motion > 4", [9, 10, 11]),
        ("1 <= motion < 3 and not source == 'web'", [2, 4]),
        ("'CLIP 1' in text or `motion` in [0, 0.5]", [0, 1, 10, 11]),
        ("width / height > 1 and duration > 0.5", [2, 5, 8]),
    ],
)
def test_a_filter_keeps_the_same_rows_in_every_layout(data, load, condition, kept):
    for path, keys in (("loose", {}), ("loose", {"layout": "files"}), ("shards", {}), ("zstd", {})):
        assert numbers(load(data / path, filter=condition, **keys)) == kept, path


def test_a_wrong_filter_is_named(data, load):
    for path in ("loose", "shards"):
        with pytest.raises(ReeltrainError, match=r"no column 'moton'.*motion"):
            load(data / path, filter="moton > 2")
        with pytest.raises(ReeltrainError, match="keeps none of the 12 rows"):
            load(data / path, filter="source > 2")
    for text in ("motion = 2", "motion >", "open('x')", "motion.__class__() > 1", "1 < 2", "motion > null"):
        with pytest.raises(ValueError, match="Write it like"):
            DataConfig(filter=text)


@pytest.mark.parametrize("cell", ["2,5", "12,000", "\uff13", "2.5 s"])
def test_a_filter_names_a_cell_that_only_looks_like_a_number(data, load, tmp_path, cell):
    (file := tmp_path / "rows.csv").write_text(f"path;text;motion\n000.mp4;0;3\n001.mp4;1;{cell}\n", encoding="utf-8")
    assert f"Cells of motion such as '{cell}'" in " ".join(load(file, root=data / "loose", filter="motion > 1").notes)
    with pytest.raises(ReeltrainError, match=f"keeps none.*such as '{cell}'"):
        load(file, root=data / "loose", filter="motion > 3")


def test_an_empty_cell_fails_a_comparison_either_way(data, load, tmp_path):
    (tmp_path / "rows.csv").write_text("path,text,motion\n000.mp4,0,3\n001.mp4,1,\n002.mp4,2,1e-1\n")
    for condition, kept in (("motion > 1", [0]), ("not motion > 1", [2]), ("motion == null", [1])):
        assert numbers(load(tmp_path / "rows.csv", root=data / "loose", filter=condition)) == kept


def test_the_order_stays_in_a_window_and_an_epoch_has_every_item_as_often_as_it_repeats(data, load):
    dataset = load(data / "shards", shuffle_shards=2, more=[{"path": data / "loose/000.mp4", "repeats": 6}], repeats=2)
    order = dataset.order(batch_size=30, seed=0)
    first, second = order.visits(1), order.visits(2)
    expected = [(item, number) for item in range(13) for number in range(12 if item == 12 else 4)]
    assert sorted(visit[1:] for visit in first + second) == expected
    assert all(sum(visit.item == 12 for visit in first[at : at + 5]) == 1 for at in range(0, 30, 5))
    shards = [visit.item // 3 for visit in first + second if visit.item < 12]
    windows = [frozenset(shards[at : at + 6]) for at in range(0, 48, 6)]
    assert {len(window) for window in windows} == {2}
    assert len(set(windows)) > 2
    assert dataset.order(30, 0).visits(2) == second != dataset.order(30, 1).visits(2)


def test_a_stored_index_spares_reading_the_shards_and_a_clip_costs_one_request(
    data, load, web, proxy, command, tmp_path
):
    shards = shutil.copytree(data / "shards", tmp_path / "served")
    assert command("index", shards)[:2] == (
        0,
        f"{shards}: 12 clips in 4 shards, 0 skipped. Each shard has its index beside it.\n",
    )
    seen = proxy(web(shards))
    dataset = load(seen.url + "/{000..003}.tar")
    assert Counter((each.method, each.path[4:]) for each in seen.requests) == {
        ("HEAD", ".tar"): 4,
        ("GET", ".tar.index"): 4,
    }
    seen.requests.clear()
    dataset.example(item := dataset.items[4], 0).clip.load()
    member = tarfile.open(shards / "001.tar").getmember("004.mp4")  # noqa: SIM115
    assert [each.headers["Range"] for each in seen.requests] == [
        f"bytes={member.offset_data}-{member.offset_data + member.size - 1}"
    ]
    assert item.captions == ("clip 4",)
    assert not load(shards).skipped


def test_a_changed_shard_is_noticed(data, load, web, command, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    shard = shutil.copytree(data / "shards", tmp_path / "served") / "000.tar"
    command("index", shard)
    dataset = load(f"{web(shard.parent)}/000.tar")
    whole = bytearray(shard.read_bytes().replace(b"clip 1", b"clip 7"))
    whole[dataset.items[0].record.source.span.offset + 100] ^= 1
    shard.write_bytes(whole)
    with pytest.raises(StorageError, match=r"000\.tar has changed"):
        pixels(dataset)
    assert numbers(load(shard))[-2:] == [7, 2]


def test_a_failing_server_is_never_taken_for_a_missing_file(data, load, web, proxy, monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    seen = proxy(web(data), refuse=1.0, only=lambda method, path: path.endswith("003.mp4"))
    with pytest.raises(StorageError, match=r"003\.mp4 failed"):
        load(f"{seen.url}/loose/metadata.csv")
    with pytest.raises(ReeltrainError, match=r"names .*004\.tar, but there is no such file"):
        load(seen.url + "/shards/{000..004}.tar")


def test_a_server_without_ranges_or_listings_still_serves(data, load, web):
    url = web(data, ranges=False, etags=False, listings=False)
    assert pixels(load(url + "/shards/{000..003}.tar")) == pixels(load(url + "/loose")) == pixels(load(data / "loose"))


def test_a_remote_manifest_names_masks_and_odd_files_but_not_this_machines(data, load, web, tmp_path):
    for name in ("a b#1%.mp4", "mask.png"):
        write_clip(tmp_path / "served" / name, None, size=(16, 16))
    (tmp_path / "served/metadata.csv").write_text(f"path,text,mask\na b#1%.mp4,a,mask.png\n{data}/loose/000.mp4,b,\n")
    dataset = load(web(tmp_path / "served"), roles={"mask"})
    assert [list(dataset.example(item, 0).paired) for item in dataset.items] == [["mask"]]
    assert dataset.example(dataset.items[0], 0).paired["mask"].load().shape[0] == 3
    assert ["same store" in skip.reason for skip in dataset.skipped] == [True]


def test_check_takes_a_url_and_shows_no_credentials(data, web, command):
    code, out, err = command(
        "check", web(data).replace("://", "://me:hidden-word@") + "/shards/{000..001}.tar", "--json"
    )
    assert (code, json.loads(out)["item_count"], "hidden-word" in out + err) == (0, 6, False)
    assert "s3://" in command("check", "file:///tmp")[2]


@pytest.fixture(scope="module")
def local_run(data, tmp_path_factory):
    return train("tiny", data / "shards", tmp_path_factory.mktemp("local") / "run", *LIVE)


@pytest.mark.slow
def test_s3_gives_the_local_run_though_requests_fail(data, local_run, s3, proxy, tmp_path, load, command):
    shards, loose = s3.upload(data / "shards", "shards"), s3.upload(data / "loose", "loose")
    assert facts(load(loose).items) == facts(load(f"{loose}/*.mp4").items) == facts(load(data / "loose").items)
    assert command("index", f"{shards}/*.tar")[0] == 0
    assert len([key for key in s3.keys("shards") if key.endswith(".index")]) == 4
    seen = proxy(s3, drop=0.1, refuse=0.1)
    run = train("tiny", shards, tmp_path / "run", *LIVE, f"cache.dir={tmp_path / 'fresh'}")
    assert metrics(run, "loss") == metrics(local_run, "loss")
    assert any(each.fault for each in seen.requests)
    scores = [
        command("eval", run, "--data", path, "--json")[1] for path in (f"{shards}/000.tar", data / "shards/000.tar")
    ]
    assert json.loads(scores[0]) == json.loads(scores[1])
    assert command("plan", "--model", "tiny", "--data", shards, "data.frames=9")[0] == 0


@pytest.mark.slow
def test_a_read_that_keeps_failing_stops_the_run_with_a_save(data, local_run, web, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 2)
    seen, out = proxy(web(data)), tmp_path / "run"
    arguments = "tiny", f"{seen.url}/shards", out, *LIVE, "data.workers=0"
    seen.refuse, seen.only = 1.0, lambda *_: (out / "metrics.jsonl").exists() and len(metrics(out)) >= 2
    monkeypatch.setattr(ranges, "_KEPT_BYTES", 0)
    with pytest.raises(ReeltrainError, match=r"(?s)failed 2 times.*saved at step 2"):
        train(*arguments)
    seen.refuse = 0
    assert metrics(train(*arguments), "loss") == metrics(local_run, "loss")


@pytest.mark.slow
def test_two_machines_index_each_shard_once_and_stop_together(data, local_run, web, proxy, tmp_path):
    seen, out = proxy(web(data)), tmp_path / "run"
    (script := tmp_path / "rank.py").write_text(
        "import os, sys, reeltrain\nfrom reeltrain.data import remote\nremote.ATTEMPTS = 1\n"
        f"own = ['cache.dir={tmp_path}/cache-' + os.environ['RANK']]\n"
        "reeltrain.train(reeltrain.Recipe.load(None, sys.argv[1:] + own))"
    )
    refused = []

    def once(method, path):
        is_due = path.endswith(".tar") and not refused and (out / "metrics.jsonl").exists() and len(metrics(out)) >= 2
        refused.extend([path] * is_due)
        return is_due

    seen.refuse, seen.only = 1.0, once
    job = torchrun(2, script, *settings("tiny", f"{seen.url}/shards", out, *LIVE, "data.workers=0", "train.steps=6"))
    errors = job.communicate(timeout=500)[1]
    step = len(metrics(out))
    assert f"saved at step {step}" in errors, errors[-3000:]
    assert metrics(out, "loss")[:4] == pytest.approx(metrics(local_run, "loss")[:step], rel=1e-4)
    whole = [each.path for each in seen.requests if each.headers.get("Range", "").startswith("bytes=0-")]
    assert sorted(whole) == [f"/shards/00{number}.tar" for number in range(4)]


def test_a_hub_dataset_is_read_at_one_commit(data, load, monkeypatch):
    import huggingface_hub.constants

    from reeltrain.data.hub import with_commits

    traffic = hub.Traffic()
    with hub.serving("someone/clips", data / "zstd", traffic, kind="dataset") as endpoint:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        keys = with_commits({"data": {"path": "hf://datasets/someone/clips"}})
        assert keys["data"]["path"] == f"hf://datasets/someone/clips@{hub.COMMIT}"
        for path in (keys["data"]["path"], keys["data"]["path"] + "/data/train-*"):
            assert pixels(load(path)) == pixels(load(data / "loose"))
    huggingface_hub.HfFileSystem.clear_instance_cache()
    assert {path.split("/")[5] for path in traffic.paths if "/resolve/" in path} == {hub.COMMIT}
    assert with_commits({"data": {"path": "hf://datasets/someone/clips"}}, keys) == keys  # with the hub gone
