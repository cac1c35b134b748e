"""Converts trend exports that have a time column per sensor to the long layout."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files.columns import ColumnSelector
from worker.inputs.files.table import ROW_NUMBER


def stack_paired_columns(selector: ColumnSelector) -> ColumnSelector:
    """Return a selector over (tag, time, value) rows if the table consists of time-value pairs; else `selector`.

    Raises InvalidInputError for side-by-side tables that have different times.
    """
    table = selector.table
    used_columns = [column for column, column_type in enumerate(selector.types) if column_type != "empty"]
    time_columns = [column for column in used_columns if selector.types[column] == "datetime"]
    if selector.options.time_column or len(time_columns) < 2:
        return selector
    if time_columns != used_columns[:: max(2, len(used_columns) // len(time_columns))]:
        return selector
    for column in time_columns:
        cells = selector.sample_cells[column]
        if column + 1 not in used_columns or len(set(cells)) < len(cells) / 2:
            return selector
    if len(used_columns) > 2 * len(time_columns):
        first_times = selector.sample.to_series(time_columns[0])
        if all(selector.sample.to_series(column).equals(first_times) for column in time_columns):
            return selector
        raise InvalidInputError(
            f"the file has {len(time_columns)} tables side by side, each with its own times: save them separately, "
            f"or specify --time-column {table.names[time_columns[0]]!r} to use those times for all"
        )

    def iter_frames(float_columns: Collection[int]) -> Iterator[pl.DataFrame]:
        for frame in table.iter_frames(()):
            yield pl.concat(
                frame.select(
                    pl.lit(table.names[column + 1]).alias("0"),
                    pl.nth(column).alias("1"),
                    pl.nth(column + 1).cast(pl.String).alias("2"),
                    ROW_NUMBER,
                )
                for column in time_columns
            )

    return ColumnSelector(replace(table, names=["tag", "time", "value"], iter_frames=iter_frames), selector.options)
