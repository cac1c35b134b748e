"""Parses value cells into floats. A cell that is not a valid reading becomes NaN."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files.table import RawTable
from worker.inputs.values import BOOLEAN_WORDS, MIN_SENTINEL_MAGNITUDE
from worker.readings import Float64Array

_DECIMAL_POINT_NUMBER = r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?$"
_DECIMAL_COMMA_NUMBER = r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[-+]?\d+)?$"
_SPACE_GROUPED_NUMBER = r"^[-+]?\d{1,3}([ '\u2019]\d{3})+([.,]\d*)?$"
_NUMBER_WITH_UNIT = r"^\s*[-+]?\d[\d.,]*( ?[%°].{0,3}| [^\d\s]\S{0,7})$"
_NULL_WORDS = ("", "-", "--", "?", "null", "none", "na", "n/a", "#n/a", "nan", "\\n")


class NumberParser:
    """Parses a table's value columns, and counts the numbers and the text cells in each.

    Only cells such as 1,234 and 1.234 are ambiguous. They take the decimal mark of the other cells in their column,
    or else in the file. Without such evidence a point is decimal, and so is a comma in a semicolon-separated file.
    """

    def __init__(self, table: RawTable, sample: pl.DataFrame, columns: Sequence[int], decimal_mark: str | None) -> None:
        """`decimal_mark` is "point" or "comma"; None detects it from `sample`."""
        self._columns = list(columns)
        self._names = table.names
        self._number_counts = Counter[int]()
        self.text_counts = Counter[int]()
        self.text_examples: dict[int, str] = {}
        self.latest_text_cells: dict[int, list[str]] = {}  # the distinct ones, of the last frame that had any
        cells = {column: sample.to_series(column) for column in columns if sample.dtypes[column] == pl.String}
        castable_columns = {column for column in cells if _is_castable_to_float(cells[column])}
        self._unit_suffixes = {
            column: suffix for column in cells.keys() - castable_columns if (suffix := _detect_unit(cells[column]))
        }
        cells |= {column: cells[column].str.strip_suffix(suffix) for column, suffix in self._unit_suffixes.items()}
        column_marks = dict.fromkeys(cells, decimal_mark) if decimal_mark else _detect_decimal_marks(cells)
        file_marks = set(column_marks.values()) - {None}
        if not file_marks and table.separator == ";" and any(map(_has_comma_number, cells.values())):
            file_marks = {"comma"}
        default_mark = file_marks.pop() if len(file_marks) == 1 else None
        self._decimal_marks = {column: mark or default_mark for column, mark in column_marks.items()}
        self.float_columns = {column for column in castable_columns if self._decimal_marks[column] != "comma"}

    def parse_frame(self, frame: pl.DataFrame) -> Float64Array:
        """Return a writable, C-ordered array of shape (rows, value columns)."""
        frame = frame.with_columns(
            pl.nth(column).str.strip_suffix(suffix) for column, suffix in self._unit_suffixes.items()
        )
        dtypes = frame.dtypes
        floats = frame.select(self._cast_floats(column, dtypes[column]) for column in self._columns).get_columns()
        input_null_counts = frame.null_count().row(0)
        for index, column in enumerate(self._columns):
            if floats[index].null_count() > input_null_counts[column]:
                floats[index] = self._parse_localized_floats(column, frame.to_series(column), floats[index])
            self._number_counts[column] += len(frame) - floats[index].null_count()
        values = pl.DataFrame(floats).to_numpy(order="c", writable=True)
        limit = MIN_SENTINEL_MAGNITUDE
        if not -limit < np.fmin.reduce(values, None) <= np.fmax.reduce(values, None) < limit:
            values[np.abs(values) >= limit] = np.nan
        return values

    def is_text_column(self, column: int) -> bool:
        """Whether over 90% of the cells are text. A faulty sensor may report mostly error text."""
        return self.text_counts[column] > 9 * self._number_counts[column]

    def _cast_floats(self, column: int, dtype: pl.DataType) -> pl.Expr:
        """The fast path: null for any cell that is not a plain number with the column's decimal mark."""
        cells = pl.nth(column).str.strip_chars() if dtype == pl.String else pl.nth(column)
        if dtype == pl.String and self._decimal_marks[column] == "comma":
            cells = cells.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
        return cells.cast(pl.Float64, strict=False)

    def _parse_localized_floats(self, column: int, cells: pl.Series, floats: pl.Series) -> pl.Series:
        """Fill the nulls that the fast path left in `floats` for grouped digits, other signs and boolean words."""
        unparsed_rows = (floats.is_null() & cells.is_not_null()).arg_true()
        unparsed_cells = cells.gather(unparsed_rows)
        distinct = unparsed_cells.unique(maintain_order=True).to_frame("cell")
        distinct = distinct.with_columns(text=_normalize_numbers(pl.col("cell")))
        text = pl.col("text")
        point_text = pl.when(text.str.contains(_DECIMAL_POINT_NUMBER)).then(text.str.replace_all(",", ""))
        comma_text = pl.when(text.str.contains(_DECIMAL_COMMA_NUMBER)).then(
            text.str.replace_all(r"\.", "").str.replace(",", ".")
        )
        point_value = point_text.cast(pl.Float64, strict=False)
        comma_value = comma_text.cast(pl.Float64, strict=False)
        mark = self._decimal_marks[column]
        if mark is None and len(ambiguous := distinct.filter(text.str.contains(","), point_value != comma_value)):
            raise InvalidInputError(
                f"{ambiguous.item(0, 0)!r} in column {self._names[column]!r} could have a decimal comma or a "
                "thousands separator: specify --decimal comma or --decimal point"
            )
        numbers = (comma_value, point_value) if mark == "comma" else (point_value, comma_value)
        boolean_value = text.replace_strict(dict(BOOLEAN_WORDS), default=None, return_dtype=pl.Float64)
        parsed = distinct.with_columns(value=pl.coalesce(*numbers, boolean_value))
        text_cells = parsed.filter(pl.col("value").is_null(), ~text.is_in(_NULL_WORDS))["cell"]
        if len(text_cells):
            self.text_counts[column] += int(unparsed_cells.is_in(text_cells.implode()).sum())
            self.text_examples.setdefault(column, text_cells[0][:40])
            self.latest_text_cells[column] = text_cells.to_list()
        values = unparsed_cells.replace_strict(parsed["cell"], parsed["value"], return_dtype=pl.Float64)
        return floats.scatter(unparsed_rows, values)


def _normalize_numbers(cells: pl.Expr) -> pl.Expr:
    """Lower-case the cells, rewrite "(3)" and "3-" as "-3", and remove spaces and apostrophes between digit groups."""
    text = cells.str.normalize("NFKC").str.strip_chars().str.to_lowercase().str.replace_all("\u2212", "-")
    text = text.str.replace(r"^(?:\((\d[\d.,]*)\)|(\d[\d.,]*)-)$", "-${1}${2}")
    return (
        pl.when(text.str.contains(_SPACE_GROUPED_NUMBER)).then(text.str.replace_all("[ '\u2019]", "")).otherwise(text)
    )


def _is_castable_to_float(cells: pl.Series) -> bool:
    return cells.cast(pl.Float64, strict=False).null_count() == cells.null_count() < len(cells)


def _has_comma_number(cells: pl.Series) -> bool:
    return bool(cells.str.contains(r"^\s*[-+]?\d+,\d+\s*$").any())


def _detect_unit(cells: pl.Series) -> str | None:
    """Return the unit suffix of most cells, such as " kPa", or None. Cells with another suffix are not parsed."""
    cells = cells.drop_nulls().head(100)
    for suffix, count in Counter[str](cells.str.extract(_NUMBER_WITH_UNIT).drop_nulls()).most_common(1):
        if 2 * count > len(cells):
            return suffix
    return None


def _detect_decimal_marks(columns: dict[int, pl.Series]) -> dict[int, str | None]:
    """Return each column's decimal mark by a majority vote of its unambiguous cells; None for a tie."""
    if not columns:
        return {}
    stride = max(1, sum(map(len, columns.values())) // 4000)
    cells = pl.DataFrame(list(columns.values())).gather_every(stride).unpivot()
    text = _normalize_numbers(pl.col("value"))
    point_vote = text.str.contains(_DECIMAL_POINT_NUMBER).cast(pl.Int64)
    comma_vote = text.str.contains(_DECIMAL_COMMA_NUMBER).cast(pl.Int64)
    numeric_cells = cells.filter(pl.col("value").str.contains(r"\d"))
    vote_differences = dict(numeric_cells.group_by("variable").agg((point_vote - comma_vote).sum()).rows())
    return {column: {1: "point", -1: "comma"}.get(np.sign(vote_differences.get(str(column), 0))) for column in columns}
