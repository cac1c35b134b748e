"""Infers column types from a sample, and selects the time, asset and label columns."""

import re
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Literal

import numpy as np
import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files import column_names
from worker.inputs.files.column_names import is_time_name, matches_role, to_name_key
from worker.inputs.files.format_detection import TIME_OF_DAY, is_number_like, is_time_like
from worker.inputs.files.options import FileOptions
from worker.inputs.files.table import ROW_NUMBER, RawTable
from worker.inputs.values import BOOLEAN_WORDS
from worker.readings import Float64Array

type ColumnType = Literal["empty", "number", "text", "datetime", "date", "time_of_day"]


class ColumnSelector:
    """Assigns roles to a table's columns, which are identified by index. A claimed column leaves `unclaimed`.

    `sample` is the first non-empty frame, and `sample_cells[column]` holds the non-blank cells of about 40 of its rows.
    """

    def __init__(self, table: RawTable, options: FileOptions) -> None:
        self.table = table
        self.options = options
        has_any_cell = pl.any_horizontal(pl.exclude(ROW_NUMBER).is_not_null())
        self._remaining_frames = (frame.filter(has_any_cell) for frame in table.iter_frames(()))
        sample = next(filter(len, self._remaining_frames), None)
        if sample is None:
            raise InvalidInputError("there are no rows of data under the header")
        self.sample = sample
        subsample = sample.drop(ROW_NUMBER).gather_every(max(1, len(sample) // 40)).cast(pl.String)
        self.sample_cells = [[cell.strip() for cell in cells if cell and cell.strip()] for cells in subsample]
        self.types = list(map(_infer_column_type, self.sample_cells))
        self.name_keys = list(map(to_name_key, table.names))
        ignored_keys = set(map(to_name_key, options.ignore))
        kept_keys = set(map(to_name_key, options.keep))
        self.kept = [column for column, key in enumerate(self.name_keys) if key in kept_keys]
        self.excluded = {column: "--ignore" for column, key in enumerate(self.name_keys) if key in ignored_keys}
        self.unclaimed = [
            column for column in range(len(table.names)) if column not in self.excluded and column not in self.kept
        ]

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the sample, then the rest of the table. The rest can be consumed only once."""
        return chain([self.sample], self._remaining_frames)

    def find_by_role(self, role: re.Pattern[str]) -> list[int]:
        return [column for column in self.unclaimed if role.fullmatch(self.name_keys[column])]

    def find_by_type(self, column_type: ColumnType) -> list[int]:
        return [column for column in self.unclaimed if self.types[column] == column_type]

    def find_by_option(self, name: str | None, option: str) -> list[int]:
        """Return the columns called `name`, the value of `option`. Raises InvalidInputError if a name matches none."""
        if not name:
            return []
        columns = [column for column in self.unclaimed if self.name_keys[column] == to_name_key(name)]
        if not columns:
            raise InvalidInputError(f"{option} is {name!r}, but the columns are {self.table.names[:30]}")
        return columns

    def find_label_column(self) -> int | None:
        """Return the best column that flags faulty rows. Class and changepoint columns do not qualify."""
        candidates = self.find_by_role(column_names.FAULT_FLAG)
        return min(candidates, key=lambda column: self.types[column] != "number", default=None)

    def compute_differences(self, column: int) -> Float64Array:
        """Return the first differences of the numbers in the column's leading rows."""
        cells = self.sample.to_series(column).head(5000).cast(pl.String).str.strip_chars().str.replace(",", ".")
        return cells.cast(pl.Float64, strict=False).drop_nulls().diff()[1:].to_numpy()

    def claim_first(self, candidates: list[int]) -> int | None:
        """Claim and return the first of `candidates`, if there is one."""
        if not candidates:
            return None
        self.unclaimed = [column for column in self.unclaimed if column != candidates[0]]
        return candidates[0]

    def claim_asset_column(self) -> int | None:
        candidates = [
            column
            for column in self.find_by_role(column_names.ASSET)
            if not all(map(is_sensor_value, self.sample_cells[column]))
        ]
        candidates.sort(key=lambda column: not self.name_keys[column].startswith("asset"))
        return self.claim_first(self.find_by_option(self.options.asset_column, "--asset-column") or candidates)

    def claim_time_columns(self) -> tuple[int, ...]:
        """Claim and return the columns that together form the timestamp; empty if there are none."""
        time_named = [column for column in self.find_by_role(column_names.TIME) if self.sample_cells[column]]
        # A column with an ambiguous name such as T, or an unrelated one, must also increase at a regular interval.
        regular_counters = (
            column
            for column in self.find_by_type("number")
            if (column in time_named or _is_epoch_time(self.sample_cells[column]))
            and _is_regular_interval(self.compute_differences(column))
        )
        columns = self._find_time_columns(time_named) or self._find_date_components() or list(regular_counters)[:1]
        self.unclaimed = [column for column in self.unclaimed if column not in columns]
        return tuple(columns)

    def _find_time_columns(self, time_named: list[int]) -> list[int]:
        unambiguous = [
            column
            for column in time_named
            if is_time_name(self.table.names[column]) or _is_epoch_time(self.sample_cells[column])
        ]
        requested = self.find_by_option(self.options.time_column, "--time-column")
        datetimes = self._find_best_of_type("datetime")
        dates = self._find_best_of_type("date")
        times_of_day = self._find_best_of_type("time_of_day")
        if times_of_day and not dates:  # the date may be a number: 20260313, or the spreadsheet serial 46094
            dates = [
                column
                for column in time_named
                if self.name_keys[column] in ("date", "datum") and column not in times_of_day
            ]
        if requested:
            return dates + requested if self.types[requested[0]] == "time_of_day" else requested
        if dates and times_of_day and not set(datetimes) & set(time_named):
            return dates + times_of_day
        if datetimes and (datetimes[0] in time_named or not unambiguous):
            return datetimes
        numeric = [column for column in unambiguous if self.types[column] == "number"]
        return numeric[:1] or dates + times_of_day or unambiguous[:1] or datetimes

    def _find_best_of_type(self, column_type: ColumnType) -> list[int]:
        """Return at most one column, preferring one that varies, then a time name, then an explicit time zone."""

        def rank_column(column: int) -> tuple[bool, bool, bool]:
            name = self.table.names[column]
            cells = self.sample_cells[column]
            has_zone = "utc" in name.casefold() or bool(re.search(r"(Z|:\d\d[-+]\d\d:?\d\d)$", cells[0]))
            return len(set(cells)) > 1, matches_role(column_names.TIME, name), has_zone

        return sorted(self.find_by_type(column_type), key=rank_column, reverse=True)[:1]

    def _find_date_components(self) -> list[int]:
        """Return the year, month and day columns, followed by as many of hour, minute and second as exist."""
        columns_by_key = {self.name_keys[column]: column for column in self.find_by_type("number")}
        units = list(takewhile(columns_by_key.__contains__, ("year", "month", "day", "hour", "minute", "second")))
        return [columns_by_key[unit] for unit in units] if len(units) >= 3 else []


def is_sensor_value(cell: str) -> bool:
    """Whether `cell` is a boolean word or a decimal fraction, and therefore not an identifier."""
    return cell.casefold() in BOOLEAN_WORDS or bool(re.fullmatch(r"-?\d+[.,]\d+", cell))


def _infer_column_type(cells: list[str]) -> ColumnType:
    if not cells:
        return "empty"
    time_cells = [cell for cell in cells if is_time_like(cell)]
    if 2 * len(time_cells) <= len(cells):
        return "number" if 2 * sum(map(is_number_like, cells)) >= len(cells) else "text"
    if all(map(TIME_OF_DAY.fullmatch, time_cells)):
        return "time_of_day"
    return "datetime" if any(map(_has_time_of_day, time_cells)) else "date"


def _has_time_of_day(cell: str) -> bool:
    without_midnight_or_year = re.sub(r"[T ]00:00:00(\.0+)?$|(?<=[a-z,.]) \d{4}$", "", cell)
    return bool(re.search(r"[T_ ]\d\d?\.?\d\d[.\d]|\d:\d\d", without_midnight_or_year))


def _is_epoch_time(cells: list[str]) -> bool:
    return all(re.fullmatch(r"[12](\d{9}|\d{12}|\d{15}|\d{18})(\.\d+)?", cell) for cell in cells)


def _is_regular_interval(differences: Float64Array) -> bool:
    if len(differences) < 5:
        return False
    return bool(differences.min() > 0 and (differences < 1.5 * np.median(differences)).mean() > 0.9)
