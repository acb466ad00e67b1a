"""Small datasets in shards, written by tarfile and pyarrow."""

import json
import tarfile

from tests.support.clips import write_clip


def write_shards(folder, shards=4, each=3):
    """Writes loose clips with captions, columns and a manifest, and the same clips as tar shards."""
    rows = []
    for number in range(shards * each):
        frames, size = (9, 5)[number % 4 == 3], ((16, 16), (16, 32))[number % 3 == 2]
        clip = write_clip(folder / f"loose/{number:03d}.mp4", f"clip {number}", frames, size, seed=number)
        cells = {"motion": number / 2, "source": "web" if number % 2 else "film"}
        clip.with_suffix(".json").write_text(json.dumps(cells))
        rows.append({"path": clip.name, "text": f"clip {number}", **cells})
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    (folder / "loose/metadata.csv").write_text("\n".join(lines))
    (folder / "shards").mkdir()
    for shard in range(shards):
        with tarfile.open(folder / f"shards/{shard:03d}.tar", "w") as tar:
            for number in range(shard * each, (shard + 1) * each):
                for file in sorted(folder.glob(f"loose/{number:03d}.*")):
                    tar.add(file, file.name)
    return rows


def write_parquet(folder, rows, compression):
    """Writes the loose clips as the hub's `Video` feature, in two files of several row groups."""
    import pyarrow.parquet

    (target := folder / compression / "data").mkdir(parents=True)
    cells = [
        {"video": {"bytes": (folder / "loose" / row["path"]).read_bytes(), "path": row["path"]}}
        | {name: value for name, value in row.items() if name != "path"}
        for row in rows
    ]
    for number, own in enumerate((cells[: len(rows) // 2], cells[len(rows) // 2 :])):
        file = target / f"train-{number}.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(own), file, row_group_size=4, compression=compression)
    return target.parent
