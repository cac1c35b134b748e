"""Parses a chunk of delimited text into a data frame whose columns are named by their index."""

import csv
import io
from collections.abc import Collection

import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files.options import MAX_LINE_LENGTH


def parse_regular_csv(
    text: str, separator: str, column_count: int, float_columns: Collection[int]
) -> pl.DataFrame | None:
    """Parse `text` with Polars. Returns None unless every line is exactly one row of at most `column_count` cells.

    `float_columns` are parsed as floats if all their cells allow it; every other column holds strings.
    """
    line_count = text.count("\n") + (text[-1] != "\n")
    if line_count * column_count > 10 * max(len(text), MAX_LINE_LENGTH):  # the null cells would exhaust memory
        raise InvalidInputError(f"most rows have far fewer cells than the {column_count:,} columns")
    has_quoted_cells = '"' in text
    if has_quoted_cells:
        text = text.replace(f'{separator} "', f'{separator}"')
        has_quoted_cells = text[0] == '"' or f'{separator}"' in text or '\n"' in text  # not just an inch symbol
    # A leading line of separators fixes the column count, adds an overflow column, and prevents Polars from
    # mistaking the text for compressed data.
    content = (separator * column_count + "\n" + text).encode()
    for typed_columns in (float_columns, ()):
        schema = {
            str(column): pl.Float64 if column in typed_columns else pl.String for column in range(column_count + 1)
        }
        try:
            frame = pl.read_csv(
                content,
                has_header=False,
                separator=separator,
                quote_char='"' if has_quoted_cells else None,
                schema=schema,
            )[1:]
        except pl.exceptions.ComputeError:
            continue
        overflow_cells = frame.to_series(column_count).drop_nulls().str.strip_chars()
        return frame.drop(str(column_count)) if len(frame) == line_count and (overflow_cells == "").all() else None
    return None


def parse_irregular_csv(
    text: str, separator: str, column_count: int, first_row_number: int, skipped_rows: set[int] | None
) -> pl.DataFrame:
    """Parse `text` row by row into strings. This is slower, but tolerates stray quotes and reports row numbers.

    A row with too many cells is blanked and its number added to `skipped_rows`; if that is None, the row raises
    InvalidInputError.
    """
    rows: list[list[str]] = []
    try:
        for cells in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True):
            if any("\n" in cell and _contains_data_rows(cell, separator, column_count) for cell in cells):
                raise csv.Error("an unbalanced quote encloses the following rows")
            if any(map(str.strip, cells[column_count:])):
                if skipped_rows is None:
                    hint = f"quote cells that contain {separator!r}, or specify --skip-bad-rows"
                    raise csv.Error(f"it has more cells than the {column_count} columns; {hint}")
                skipped_rows.add(first_row_number + len(rows))
                cells.clear()
            rows.append(cells[:column_count] + [""] * (column_count - len(cells)))
    except csv.Error as error:
        raise InvalidInputError(f"row {first_row_number + len(rows)} cannot be parsed: {error}") from None
    return pl.DataFrame(rows, dict.fromkeys(map(str, range(column_count)), pl.String), orient="row")


def drop_truncated_cell(text: str, separator: str) -> str:
    """Remove the last cell of an incomplete last line: a file copied while being written may end mid-number."""
    if text.endswith("\n"):
        return text
    *_, previous_line, last_line = ["", *text[-2 * MAX_LINE_LENGTH :].rsplit("\n", 2)]
    is_truncated = 0 < last_line.count(separator) < previous_line.count(separator)
    return text[: text.rindex(separator) + 1] if is_truncated and '"' not in previous_line + last_line else text


def _contains_data_rows(cell: str, separator: str, column_count: int) -> bool:
    return any(line.count(separator) == column_count - 1 and line[:1].isdigit() for line in cell.split("\n")[1:])
