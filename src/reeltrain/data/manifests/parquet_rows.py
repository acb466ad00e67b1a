"""Rows of a Parquet file. A row's number stands in for its line."""

from collections.abc import Generator, Mapping

from reeltrain.data.manifests.columns import locates_media, match_columns, missing_column
from reeltrain.data.manifests.rows import Row
from reeltrain.errors import ReeltrainError, first_line


def parquet_rows(file: str, chosen: Mapping[str, str]) -> Generator[Row, None, None]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            names = tuple(table.schema_arrow.names)
            columns = match_columns(names, chosen)
            if not locates_media(columns):
                raise missing_column(file, 1, "path", names, chosen)
            # Only columns with a role are read: the others may hold embeddings.
            used = {names[position] for positions in columns.positions.values() for position in positions}
            number = 0
            for batch in table.iter_batches(batch_size=4096, columns=sorted(used)):
                read, absent = batch.to_pydict(), [None] * batch.num_rows
                for values in zip(*(read.get(name, absent) for name in names), strict=True):
                    number += 1
                    yield number, names, values, None
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ReeltrainError(
            f"{file} is not a readable Parquet file: {first_line(error)}. Download or export it again."
        ) from error
