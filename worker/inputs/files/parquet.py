"""Reads Parquet with PyArrow, which verifies page checksums. Polars ignores them, and aborts on some corrupt files."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from worker.errors import InvalidInputError
from worker.inputs.files.header import make_unique_names


def iter_parquet_frames(path: Path, max_row_count: int) -> Iterator[pl.DataFrame]:
    """Yield an empty frame with the schema, then the rows. A struct's fields become columns."""
    try:
        with (
            pa.OSFile(str(path)) as source,
            pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False) as file,
        ):
            yield _convert_table(file.schema_arrow.empty_table())
            row_count = 0
            for batch in file.iter_batches(max_row_count):
                row_count += len(batch)
                yield _convert_table(pa.table(batch))
            if row_count != file.metadata.num_rows:
                raise ValueError(f"the footer states {file.metadata.num_rows:,} rows, and the pages hold {row_count:,}")
    except (pa.ArrowException, OSError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise InvalidInputError(f"the Parquet file is corrupt or truncated: {first_line[:200]!r}") from None


def _convert_table(table: pa.Table) -> pl.DataFrame:
    table.validate(full=True)  # Polars trusts offsets, dictionary indices and UTF-8.
    names = make_unique_names([table.column_names], list(range(table.num_columns)), table.num_columns)
    return pl.DataFrame(table.rename_columns(names)).unnest(pl.selectors.struct())
