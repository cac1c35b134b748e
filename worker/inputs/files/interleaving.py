"""Detects a column that identifies machines whose rows would otherwise be read as one series."""

import polars as pl

from worker.inputs.files.read_context import ReadContext
from worker.inputs.files.row_timestamps import SERIES_KEY
from worker.inputs.files.time_parsing import TIME
from worker.readings import Float64Array

_MIN_ROW_COUNT = 20
_MAX_GROUP_COUNT = 100
_MAX_TESTED_SENSORS = 8
_MIN_STEP_RATIO = 3


def find_interleaving_column(frame: pl.DataFrame, values: Float64Array, context: ReadContext) -> str | None:
    """Return the name of an unused column such that successive `values` differ far less within its groups.

    `values` has shape (rows of `frame`, value columns). Rows with equal times are left to the test for duplicates.
    """
    if context.layout.asset_column is not None:
        return None
    for column in context.layout.asset_candidates:
        groups = frame.to_series(column)
        if not 1 < groups.n_unique() <= min(_MAX_GROUP_COUNT, len(frame) // 4):
            continue
        rows = frame.select(SERIES_KEY, TIME, group=groups)
        for sensor_values in values.T[:_MAX_TESTED_SENSORS]:
            if _has_interleaved_series(rows.with_columns(value=sensor_values).drop_nans("value")):
                return context.column_names[column]
    return None


def _has_interleaved_series(rows: pl.DataFrame) -> bool:
    step = pl.col("value").diff().abs()
    steps = rows.unique([SERIES_KEY, TIME], keep="none").sort(TIME)
    steps = steps.with_columns(merged=step.over(SERIES_KEY), grouped=step.over(SERIES_KEY, "group"))
    is_interleaved = (pl.len() >= _MIN_ROW_COUNT) & (pl.median("merged") > _MIN_STEP_RATIO * pl.median("grouped"))
    return bool(steps.group_by(SERIES_KEY).agg(is_interleaved=is_interleaved)["is_interleaved"].any())
