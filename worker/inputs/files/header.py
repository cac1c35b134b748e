"""Detects the separator, the column names and the first data row from the leading rows of a text table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import NamedTuple

from worker.errors import InvalidInputError
from worker.inputs.files import column_names
from worker.inputs.files.column_names import get_default_name, is_time_name, matches_role, sanitize_name
from worker.inputs.files.format_detection import is_number_like, is_time_like
from worker.inputs.files.options import MAX_LINE_LENGTH

MAX_LEADING_ROWS = 200
_END_OF_METADATA = "***End_of_Header***"  # LabVIEW's marker, which the column names follow
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[%°/²³].*|-+|units?|deg ?[cf]?|[km]?(pa|v|a|w|wh|g|m|l|s|hz)|m?bar[ag]?|psi[ag]?|rpm|ppm|gpm|[cfk]"
)

type Row = list[str]

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))  # The default is below the limit of a line.


class LeadingRows(NamedTuple):
    separator: str
    rows: list[Row]
    line_offsets: list[int]  # the number of text lines above each row; a quoted cell may span lines


def parse_leading_rows(text: str) -> LeadingRows:
    """Split the first MAX_LEADING_ROWS rows of `text` at the separator that yields the most numbers and times."""
    candidates = [_split_rows(text, separator) for separator in "\t;|," if separator in text or separator == ","]
    return max(candidates, key=_rank_separator)


def detect_header(rows: Sequence[Row], header_row: int | None) -> tuple[list[str], int]:
    """Return the unique column names and the index of the first data row.

    `header_row` is one-based; 0 means that there is no header, and None that it is detected.
    """
    if not any(map(any, rows)):
        raise InvalidInputError("the file is empty")
    marker_indices = [index for index, row in enumerate(rows[:-1]) if row[:1] == [_END_OF_METADATA]]
    if header_row is None and marker_indices:
        header_row = marker_indices[:2][-1] + 2  # The file's header is followed by that of the first segment.
    detector = _HeaderDetector(rows, header_row)
    header_index, data_index = detector.locate_header(header_row)
    column_count = detector.column_count
    if header_index >= 0:
        _qualify_companion_columns(detector.rows[header_index], detector.number_columns)
    names = make_unique_names(detector.rows[: header_index + 1], detector.used_columns, column_count)
    return names[: len(rows[header_index]) if header_index >= 0 else column_count], data_index


def make_unique_names(header_rows: Sequence[Row], used_columns: list[int], column_count: int) -> list[str]:
    """Return the names in the last of `header_rows`. If any repeat, the rows above supply prefixes, or else numbers."""
    names = [sanitize_name(cell) for cell in header_rows[-1]] if header_rows else [""] * column_count
    candidates = [names]
    for group_row in reversed(header_rows[:-1]):
        if not _count_repeats(candidates[-1], used_columns):
            break
        candidates.append(_prefix_names(candidates[-1], group_row))
    names = min(candidates, key=lambda candidate: _count_repeats(candidate, used_columns))
    for columns in _group_by_name(names, used_columns):
        for number, column in enumerate(columns if len(columns) > 1 else (), 1):
            names[column] = f"{names[column]} {number}"
    seen_names = {""}
    for column in dict.fromkeys([*used_columns, *range(column_count)]):
        if names[column].casefold() in seen_names:
            names[column] = get_default_name(column)
        seen_names.add(names[column].casefold())
    return names


def _group_by_name(names: list[str], used_columns: list[int]) -> list[list[int]]:
    columns_by_name: dict[str, list[int]] = {}
    for column in used_columns:
        if names[column] and not is_time_name(names[column]):
            columns_by_name.setdefault(names[column].casefold(), []).append(column)
    return list(columns_by_name.values())


def _count_repeats(names: list[str], used_columns: list[int]) -> int:
    return sum(len(columns) - 1 for columns in _group_by_name(names, used_columns))


def _prefix_names(names: list[str], group_row: Row) -> list[str]:
    # A merged cell is exported once, in its first column.
    cells = list(map(sanitize_name, group_row))
    groups: Iterable[str] = accumulate(cells, lambda previous, cell: cell or previous)
    return [
        f"{group} {name}".strip() if name and not is_time_name(name) else name
        for group, name in zip(groups, names, strict=True)
    ]


class _HeaderDetector:
    """Classifies leading rows by comparing them with the column types in the second half of the data rows."""

    def __init__(self, rows: Sequence[Row], header_row: int | None) -> None:
        self.column_count = max(len(row) for row in rows if any(row))
        self.rows = [row + [""] * (self.column_count - len(row)) for row in rows]
        data_rows = [row for row in self.rows[header_row or 0 :] if any(map(_is_data_cell, row))]
        sample = data_rows[len(data_rows) // 2 :]
        columns = range(self.column_count)
        self.has_data_cells = bool(sample)
        self.time_columns = [
            column for column in columns if 2 * sum(is_time_like(row[column]) for row in sample) > len(sample)
        ]
        self.number_columns = [
            column
            for column in columns
            if column not in self.time_columns and any(is_number_like(row[column]) for row in sample)
        ]
        self.used_columns = [column for column in columns if any(row[column] for row in sample)]

    def locate_header(self, header_row: int | None) -> tuple[int, int]:
        """Return the indices of the header row (-1 if there is none) and of the first data row."""
        rows = self.rows
        # pandas numbers the columns of a data frame that has no column names.
        if header_row is None and self.column_count > 1 and rows[0] == list(map(str, range(self.column_count))):
            header_row = 1
        if header_row is not None:
            if not 0 <= header_row <= len(rows):
                raise InvalidInputError(f"--header-row must be between 0 and {len(rows)}, got {header_row}")
            return header_row - 1, self._find_data_below(header_row - 1) if header_row else 0
        if not self.has_data_cells:  # only words: boolean values, or a header without data
            header_index = max(range(len(rows)), key=lambda index: _count_filled_cells(rows[index]))
            return header_index, header_index + 1
        data_indices = (index for index, row in enumerate(rows) if self._is_data(row) and not self._is_title(index))
        data_index = next(data_indices, len(rows))
        candidates = [index for index in range(data_index) if self._is_header(rows[index])]
        if candidates:
            header_index = max(candidates, key=self._rank_header)
            return header_index, self._find_data_below(header_index)
        if any(map(any, rows[:data_index])):
            raise InvalidInputError(
                f"no header found above row {data_index + 1}: "
                "specify --header-row N, or quote numbers that contain the separator"
            )
        return -1, 0

    def _has_time(self, row: Row) -> bool:
        return any(is_time_like(row[column]) for column in self.time_columns)

    def _is_header(self, row: Row) -> bool:
        typed_columns = self.time_columns + self.number_columns
        word_count = sum(bool(row[column]) and not _is_data_cell(row[column]) for column in typed_columns)
        filled_count = sum(bool(row[column]) for column in self.used_columns)
        has_time_name = any(map(is_time_name, row)) and 2 * filled_count > len(self.used_columns)
        return not self._has_time(row) and (has_time_name or 2 * word_count >= len(typed_columns))

    def _is_data(self, row: Row) -> bool:
        if self.time_columns:
            return self._has_time(row) and _count_filled_cells(row) >= min(2, len(self.used_columns))
        is_metadata = _count_filled_cells(row) == 2 < len(self.used_columns) and not _is_numeric_row(row)  # "Rows,80"
        if is_metadata or self._is_header(row):
            return False
        return any(is_number_like(row[column]) for column in self.number_columns)

    def _is_title(self, index: int) -> bool:
        """Whether this row's date belongs to a title or export metadata: the next non-empty row has no time."""
        next_row = next((row for row in self.rows[index + 1 :] if any(row)), None)
        if not self.time_columns or next_row is None:
            return False
        return not self._has_time(next_row) and not _is_numeric_row(self.rows[index])

    def _find_data_below(self, header_index: int) -> int:
        """Return the index of the first data row, skipping unit rows. A numeric row counts even without a time."""
        for index in range(header_index + 1, len(self.rows)):
            row = self.rows[index]
            cells = [row[column] for column in self.number_columns if row[column]]
            is_numeric = 2 * sum(map(is_number_like, cells)) > (len(cells) if self.time_columns else 0)
            if self._has_time(row) or is_numeric or not self.number_columns:
                return index
        return header_index + 1

    def _rank_header(self, index: int) -> tuple[bool, bool, int, int]:
        """Return a sort key that prefers a row of column names to one of titles, groups or units."""
        cells = [cell.casefold() for cell in self.rows[index] if cell]
        has_time_name = any(map(is_time_name, cells)) and 2 * len(cells) > len(self.rows[index])
        is_unit_row = 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)
        blank_rows_above = sum(not any(row) for row in self.rows[:index])
        return has_time_name, not is_unit_row, len(set(cells)), blank_rows_above


def _split_rows(text: str, separator: str) -> LeadingRows:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    line_offsets = [0]
    with suppress(csv.Error):  # an unclosed quote is reported when the body is parsed with the chosen separator
        for row in islice(reader, MAX_LEADING_ROWS):
            rows.append([cell.strip() for cell in row])
            line_offsets.append(reader.line_num)
    return LeadingRows(separator, rows, line_offsets)


def _rank_separator(candidate: LeadingRows) -> tuple[bool, int, int]:
    rows = [row for row in candidate.rows if any(row)]
    data_cell_count = sum(_is_data_cell(cell) for row in rows[-20:] if len(row) > 1 for cell in row[:100])
    # Splitting at decimal commas also yields numbers, but only the real separator splits the header too.
    has_header = any(len(row) > 1 and not any(map(_is_data_cell, row)) for row in rows)
    return has_header and data_cell_count > 0, data_cell_count, sum(map(len, rows[-20:]))


def _is_data_cell(cell: str) -> bool:
    return is_number_like(cell) or is_time_like(cell)


def _is_numeric_row(row: Row) -> bool:
    return any(map(is_number_like, row)) and all(map(_is_data_cell, filter(None, row)))


def _count_filled_cells(row: Row) -> int:
    return sum(map(bool, row))


def _qualify_companion_columns(header: Row, number_columns: list[int]) -> None:
    """Prefix a name that repeats after each sensor, such as "Status" or "Unit", with that sensor's name, in place."""
    name_counts = Counter(header)
    sensor = ""
    for column, name in enumerate(header):
        is_number = column in number_columns
        if name and name_counts[name] > 1 and sensor and (not is_number or matches_role(column_names.QUALITY, name)):
            header[column] = name if is_time_name(name) else f"{sensor} {name}"
        elif is_number:
            sensor = name if name_counts[name] == 1 else ""
