"""Assigns each data row a UTC timestamp, from its cells or its position, and drops rows that are not data."""

from collections import Counter
from collections.abc import Collection, Iterator
from datetime import timedelta

import polars as pl

from worker.errors import InvalidInputError
from worker.formatting import format_timestamp
from worker.inputs.files import timezones
from worker.inputs.files.column_names import to_name_key
from worker.inputs.files.columns import ColumnSelector
from worker.inputs.files.file_clock import ROW_COUNTER_NAME, FileClock, TimeCounter, infer_clock, parse_utc_offset
from worker.inputs.files.format_detection import is_number_like
from worker.inputs.files.layout import ColumnLayout
from worker.inputs.files.metadata import apply_metadata
from worker.inputs.files.prefetch import prefetch_items
from worker.inputs.files.table import ROW_NUMBER
from worker.inputs.files.time_parsing import IS_UTC, TIME, TimeColumnParser, combine_time_columns, parse_start_option
from worker.readings import MICROSECOND

SERIES_KEY = "series_key"  # the frame column with each row's asset and tag, as far as the layout has them
SERIES_KEY_SEPARATOR = "\x1f"
DIMENSION_SEPARATOR = "\x1e"  # precedes each dimension that follows the tag

_SUMMARY = r"(?i)^\s*((grand )?totals?|sum(me)?|average|avg|mean|(min|max)(imum)?|count|std ?(dev)?|median)\s*:?\s*$"
_TEXT_COLUMNS = pl.selectors.string() & ~pl.selectors.by_name(SERIES_KEY)
_IS_SUMMARY_ROW = pl.any_horizontal(False, _TEXT_COLUMNS.str.contains(_SUMMARY)).fill_null(False)
_WINCC_MARKER_TAG = r"^\$\w+\$$"  # marks the start or end of logging
_MAX_FOOTER_ROWS = 10
_OFFSET_SAMPLES_PER_FRAME = 200


class RowTimestamper:
    def __init__(self, selector: ColumnSelector, layout: ColumnLayout) -> None:
        self._table = selector.table
        self._options = apply_metadata(selector.options, selector.table.metadata, bool(layout.time_columns))
        self._layout = layout
        self._column_name = " and ".join(self._table.names[column] for column in layout.time_columns)
        self._row_counts_by_series = Counter[str]()
        self._is_descending: bool | None = None
        self._invalid_row_count = 0
        self._frame_time_bounds: list[int] = []
        self._sampled_utc_offsets: dict[int, timedelta] = {}  # by timestamp
        self._parser = None
        if layout.time_columns and not self._options.every:
            chunks = map(self._get_time_cells, selector.iter_frames())
            self._parser = TimeColumnParser(self._column_name, chunks, self._options)

    @property
    def skipped_row_count(self) -> int:
        """The number of rows that --skip-bad-rows has dropped."""
        return self._invalid_row_count + len(self._table.skipped_rows)

    def describe_times(self) -> str:
        """Describe the source and range of the timestamps. Call it after `iter_frames` is exhausted."""
        options = self._options
        if self._parser is None:
            return f"none read; rows are {options.every or '1s'} apart from {options.start or '2000-01-01'}"
        bounds = self._frame_time_bounds
        time_range = f"{format_timestamp(min(bounds))} to {format_timestamp(max(bounds))} UTC"
        return ", ".join(
            filter(None, [self._column_name, self._parser.describe_format(), options.timezone, time_range])
        )

    def get_clock(self) -> FileClock:
        """Return how the file states its times. Call it after `iter_frames` is exhausted."""
        options = self._options
        counter = self._parser.get_elapsed_time_counter() if self._parser else None
        if self._parser is None and not options.start:
            origin, _ = parse_start_option(options)
            counter = TimeCounter(ROW_COUNTER_NAME, origin, options.row_interval, 1)
        if counter:
            return FileClock(counter=counter._replace(origin=timezones.convert_to_utc(counter.origin, False, options)))
        if options.timezone:
            return FileClock.from_timezone(options.timezone)
        if self._parser and not self._sampled_utc_offsets and (named_offset := self._parser.get_named_utc_offset()):
            return infer_clock({0: named_offset * MICROSECOND})
        return infer_clock(self._sampled_utc_offsets)

    def iter_frames(self, float_columns: Collection[int]) -> Iterator[pl.DataFrame]:
        """Yield the data rows with TIME in UTC and SERIES_KEY. Rows in a DST transition come in the last frame."""
        for frame in filter(len, self._iter_utc_frames(float_columns)):
            times = frame[TIME].to_numpy()
            self._frame_time_bounds += [int(times.min()), int(times.max())]
            yield frame

    def _iter_utc_frames(self, float_columns: Collection[int]) -> Iterator[pl.DataFrame]:
        transition_frames = []
        previous_time = None
        for frame in prefetch_items(self._table.iter_frames(float_columns)):
            frame = self._add_series_keys(frame)
            if self._parser is None:
                frame = self._add_sequential_times(frame)
            else:
                cells = self._get_time_cells(frame)
                frame = frame.hstack(self._parser.parse_cells(cells))
                self._sample_utc_offsets(cells, frame[TIME])
            frame = self._drop_incomplete_rows(frame)
            if frame.is_empty():
                continue
            if self._is_descending is None:
                differences = frame.head(5000).select(pl.col(TIME).diff().over(SERIES_KEY)).to_series()
                self._is_descending = differences.sign().sum() < 0
            if self._parser and self._parser.representation == "times of day":
                _validate_single_day(frame, previous_time)
                previous_time = int(frame[TIME][-1])
            if not frame[IS_UTC].all():
                frame, transition_rows = timezones.split_transition_rows(frame, self._options.timezone)
                if len(transition_rows):
                    # Chunks may parse these columns as different types, and concatenation needs one schema.
                    transition_frames.append(transition_rows.with_columns(pl.nth(list(float_columns)).cast(pl.String)))
            yield frame.reverse() if self._is_descending else frame
        if transition_frames:
            yield self._resolve_transition_rows(pl.concat(transition_frames))

    def _get_time_cells(self, frame: pl.DataFrame) -> pl.Series:
        return combine_time_columns(frame, self._layout.time_columns)

    def _sample_utc_offsets(self, cells: pl.Series, times: pl.Series) -> None:
        stride = len(cells) // _OFFSET_SAMPLES_PER_FRAME + 1
        for cell, timestamp in zip(cells[::stride].to_list(), times[::stride].to_list(), strict=True):
            if isinstance(cell, str) and timestamp is not None and (offset := parse_utc_offset(cell)) is not None:
                self._sampled_utc_offsets[timestamp] = offset

    def _add_series_keys(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Drop marker rows and add SERIES_KEY, which is null where the asset or tag is blank."""
        if self._layout.tag_column is not None:
            tag = pl.nth(self._layout.tag_column).cast(pl.String)
            frame = frame.filter(~tag.str.contains(_WINCC_MARKER_TAG).fill_null(False))
        key_parts = [
            pl.nth(column).cast(pl.String).str.strip_chars().replace("", None)
            for column in (self._layout.asset_column, self._layout.tag_column)
            if column is not None
        ]
        if dimension_columns := self._layout.dimension_columns:
            dimensions = pl.nth(dimension_columns).cast(pl.String).str.strip_chars().fill_null("")
            key_parts[-1] = pl.concat_str(key_parts[-1], dimensions, separator=DIMENSION_SEPARATOR)
        series_key = pl.concat_str(key_parts, separator=SERIES_KEY_SEPARATOR) if key_parts else pl.lit("")
        return frame.with_columns(series_key.alias(SERIES_KEY))

    def _add_sequential_times(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Timestamp the rows of each series at a fixed interval."""
        frame = self._drop_non_data_rows(frame)
        interval = self._options.row_interval
        start_time = timezones.convert_to_utc(*parse_start_option(self._options), self._options)
        series_key = pl.col(SERIES_KEY).fill_null("")
        earlier_count = series_key.replace_strict(dict(self._row_counts_by_series), default=0, return_dtype=pl.Int64)
        row_index = (earlier_count + pl.int_range(pl.len()).over(series_key)).clip(0, 2**62 // interval)
        self._row_counts_by_series.update(dict(frame.group_by(series_key).len().rows()))
        return frame.with_columns((start_time + row_index * interval).alias(TIME), pl.lit(True).alias(IS_UTC))

    def _drop_non_data_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Drop blank rows, footers and repeated headers from a table that has no times to identify them by."""
        frame = frame.with_columns(_TEXT_COLUMNS.str.strip_chars().replace("", None))
        has_only_first_cell = pl.all_horizontal(
            len(self._table.names) > 1, pl.exclude("0", ROW_NUMBER, SERIES_KEY).is_null()
        )
        is_comment = has_only_first_cell & pl.nth(0).cast(pl.String).str.contains(r"^[^-+.,\d].{2}")
        is_footer = (is_comment | _IS_SUMMARY_ROW) & (pl.col(ROW_NUMBER) > pl.col(ROW_NUMBER).max() - _MAX_FOOTER_ROWS)
        is_header = pl.all_horizontal(pl.nth(self._layout.value_columns).cast(pl.String).is_in(self._table.names))
        self._validate_repeated_headers(frame.filter(is_header))
        has_any_cell = pl.any_horizontal(pl.exclude(ROW_NUMBER, SERIES_KEY).is_not_null())
        return frame.filter(has_any_cell, ~(is_footer | is_header).fill_null(False))

    def _drop_incomplete_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Drop rows without a time or a series key. Those that contain numbers are rejected as bad rows."""
        if not frame[TIME].has_nulls() and not frame[SERIES_KEY].has_nulls():
            return frame
        is_complete = pl.col(TIME).is_not_null() & pl.col(SERIES_KEY).is_not_null()
        incomplete_rows = frame.filter(~is_complete, ~_IS_SUMMARY_ROW)
        is_column_name = pl.nth(list(self._layout.time_columns)).cast(pl.String).is_in(self._table.names)
        self._validate_repeated_headers(incomplete_rows.filter(pl.any_horizontal(False, is_column_name)))
        bad_rows = self._select_rows_with_numbers(incomplete_rows)
        if len(bad_rows) and bad_rows[TIME][0] is None:
            cell = str(self._get_time_cells(bad_rows)[0] or "")[:40]
            self._reject_rows(
                bad_rows, f"{cell!r} in column {self._column_name!r} is not a time in the column's format"
            )
        elif len(bad_rows):
            self._reject_rows(bad_rows, "the asset or tag is empty")
        return frame.filter(is_complete)

    def _validate_repeated_headers(self, header_rows: pl.DataFrame) -> None:
        """Require concatenated exports to have the same value columns."""
        for row in header_rows.iter_rows(named=True):
            for column in self._layout.value_columns:
                name = self._table.names[column]
                cell = str(row[str(column)] or "")
                if not to_name_key(name).endswith(to_name_key(cell)):
                    raise InvalidInputError(
                        f"row {row[ROW_NUMBER]} starts a table with {cell[:40]!r} instead of {name!r}: "
                        "save it as a separate file"
                    )

    def _select_rows_with_numbers(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Rows without numbers, such as a repeated header, can be dropped silently."""
        rows = frame.select(pl.nth(self._layout.value_columns).cast(pl.String)).iter_rows()
        has_number = [any(cell and is_number_like(cell.strip()) for cell in row) for row in rows]
        return frame.filter(pl.Series(has_number, dtype=pl.Boolean))

    def _reject_rows(self, rows: pl.DataFrame, reason: str) -> None:
        if not self._options.skip_bad_rows:
            raise InvalidInputError(f"row {rows[ROW_NUMBER][0]}: {reason}; correct it, or specify --skip-bad-rows")
        self._invalid_row_count += len(rows)

    def _resolve_transition_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Convert the rows in DST transitions to UTC, using the row order to disambiguate a repeated hour."""
        timezone = self._options.timezone
        frame = frame.sort(ROW_NUMBER, descending=bool(self._is_descending))
        is_fold = frame.select(timezones.build_fold_expression(SERIES_KEY)).to_series()
        if timezone is None:
            if len(repeated_rows := frame.filter(is_fold)):
                local_time = timezones.to_naive_datetime(repeated_rows[TIME][0])
                raise InvalidInputError(
                    f"row {repeated_rows[ROW_NUMBER][0]}: the hour of {local_time} occurs twice, as at the end of "
                    "daylight saving time: specify --timezone, such as Europe/Berlin, or UTC to keep the times"
                )
            return frame
        occurrence = pl.when(is_fold).then(pl.lit("latest")).otherwise(pl.lit("earliest"))
        utc_times = frame.select(timezones.build_utc_expression(timezone, occurrence))
        if len(nonexistent_rows := self._select_rows_with_numbers(frame.filter(utc_times[TIME].is_null()))):
            local_time = timezones.to_naive_datetime(nonexistent_rows[TIME][0])
            self._reject_rows(nonexistent_rows, f"the local time {local_time} does not exist in {timezone}")
        return frame.with_columns(utc_times).drop_nulls(TIME)


def _validate_single_day(frame: pl.DataFrame, previous_time: int | None) -> None:
    decreasing_rows = frame.filter(pl.col(TIME) < pl.col(TIME).shift(1, fill_value=previous_time))
    if len(decreasing_rows):
        raise InvalidInputError(
            f"row {decreasing_rows[ROW_NUMBER][0]}: the time of day decreases and there is no date: specify --every"
        )
