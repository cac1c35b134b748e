"""Reads the wide layout, which has a column per sensor."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files.cell_codes import encode_cells
from worker.inputs.files.export import AssetIndexEntry
from worker.inputs.files.interleaving import find_interleaving_column
from worker.inputs.files.read_context import ReadContext
from worker.inputs.files.row_timestamps import SERIES_KEY
from worker.inputs.files.time_parsing import TIME


class _ColumnUsage(NamedTuple):
    filled_indices: list[int]  # the value columns in which the asset has at least one value
    row_count: int
    is_sparse: bool  # an empty cell means that the value is unchanged


def read_wide_rows(frames: Iterable[pl.DataFrame], context: ReadContext) -> dict[str, AssetIndexEntry]:
    """Store `frames` in the context's sorter, and return the index entry of each asset that has a sensor."""
    for frame_index, frame in enumerate(frames):
        asset_keys = encode_cells(frame[SERIES_KEY], context.get_asset_key)
        times = frame[TIME].to_numpy()
        values = context.parse_values(frame)
        context.sorter.add_rows(asset_keys, times, values)
        # Only a note, since the steps of a machine's cycle alternate in the same way.
        if not frame_index and (group_name := find_interleaving_column(frame, values, context)):
            context.notes.append(
                f"the values alternate with {group_name!r}: if it identifies the machine, specify --asset-column"
            )
        if context.layout.label_column is not None:
            context.label_collector.add_rows(asset_keys, times, frame.to_series(context.layout.label_column))
    # Which columns are sensors, and of which assets, is known only at the end of the file.
    numeric_names = {}
    for index, column in enumerate(context.layout.value_columns):
        name = context.column_names[column]
        if context.number_parser.is_text_column(column):
            context.excluded_columns[name] = f"text, such as {context.number_parser.text_examples[column]!r}"
        else:
            numeric_names[index] = name
            context.excluded_columns[name] = "empty"  # until an asset turns out to have a value in it
    entries: dict[str, AssetIndexEntry] = {}
    for file_asset, key in context.asset_keys.items():
        usage = _measure_column_usage(context, key, list(numeric_names))
        for index in usage.filled_indices:
            tag = context.resolve_tag(numeric_names[index], file_asset)
            if not tag.is_ignored:
                new_entry = AssetIndexEntry(key, {}, usage.row_count, "sparse" if usage.is_sparse else "wide")
                entries.setdefault(tag.asset, new_entry).sensors[index] = tag
                context.excluded_columns.pop(tag.name, None)
            elif tag.name in context.excluded_columns:
                context.excluded_columns[tag.name] = "ignored in the tag table"
    return entries


def _measure_column_usage(context: ReadContext, asset_key: int, indices: list[int]) -> _ColumnUsage:
    """Scan an asset's rows. Raises InvalidInputError if many of them have different values at the same time."""
    value_counts = np.zeros(len(indices), np.int64)
    row_count = 0
    filled_row_count = 0
    conflict_count = 0
    for times, values in context.sorter.iter_chunks(asset_key):
        row_count += len(times)
        if len(indices) != values.shape[1]:
            values = values.take(indices, axis=1)
        missing_mask = np.isnan(values)
        value_counts += len(times)
        filled_row_count += len(times)
        if missing_mask.any():
            value_counts -= missing_mask.sum(axis=0)
            filled_row_count -= int(missing_mask.all(axis=1).sum())
        duplicate_rows = np.flatnonzero(times[1:] == times[:-1])
        conflict_count += int((np.abs(values[duplicate_rows] - values[duplicate_rows + 1]) > 0).any(axis=1).sum())
    if conflict_count >= 5 and 4 * conflict_count > row_count:
        text_columns = [name for name, reason in context.excluded_columns.items() if reason.startswith("text")]
        example = f", as {text_columns[0]!r} may" if text_columns else ""
        raise InvalidInputError(
            f"{conflict_count:,} of {row_count:,} rows have a duplicate timestamp: if a column identifies the machine "
            f"or the sensor{example}, specify --asset-column or --tag-column; if the times are rounded, specify --every"
        )
    nonzero_counts = value_counts[value_counts > 0]
    # An outer join of tags that were logged at different times has no sensor that fills most rows.
    is_outer_join = bool(
        filled_row_count >= 20
        and 0 < 4 * nonzero_counts.max(initial=0) < 3 * filled_row_count
        and nonzero_counts.mean() < 0.55 * filled_row_count
    )
    filled_indices = [index for index, count in zip(indices, value_counts, strict=True) if count]
    return _ColumnUsage(filled_indices, row_count, context.options.hold or is_outer_join)
