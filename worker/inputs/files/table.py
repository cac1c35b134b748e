"""Opens a file of any supported format as a table of uninterpreted cells, read in chunks."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files.column_names import get_default_name
from worker.inputs.files.csv_conversion import convert_json_lines, convert_workbook
from worker.inputs.files.csv_parsing import drop_truncated_cell, parse_irregular_csv, parse_regular_csv
from worker.inputs.files.header import detect_header, make_unique_names, parse_leading_rows
from worker.inputs.files.metadata import parse_metadata
from worker.inputs.files.options import MAX_COLUMN_COUNT, MAX_LINE_LENGTH, FileOptions
from worker.inputs.files.text_chunks import iter_text_chunks, open_binary
from worker.readings import SECOND
lazy from worker.inputs.files.parquet import iter_parquet_frames  # loads PyArrow

CHUNK_SIZE = 4_000_000  # characters of text, or cells of Parquet
ROW_NUMBER = "row_number"  # the frame column with each row's one-based number in the file

_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # xlsx and xls
_JSON_PREFIX = re.compile(r'\s*\[?\s*\{\s*"')
_JSON_PREFIX_LENGTH = 400
_CORRUPT_FILE_ERRORS = (
    EOFError,
    gzip.BadGzipFile,
    zlib.error,
    zipfile.BadZipFile,
    UnicodeError,
    pl.exceptions.PanicException,
    pl.exceptions.PolarsError,
)


@dataclass(frozen=True)
class RawTable:
    names: list[str]
    iter_frames: Callable[[Collection[int]], Iterator[pl.DataFrame]]
    """Reads from the first data row on every call. Columns are named by index and followed by ROW_NUMBER.
    The argument lists the columns that probably hold plain floats, and is only a performance hint."""
    separator: str = ""
    has_header: bool = True
    skipped_rows: set[int] = field(default_factory=set)
    """The numbers of the rows with too many cells that --skip-bad-rows has dropped so far."""
    metadata: dict[str, str] = field(default_factory=dict)
    """The properties that the rows above the header state."""


@contextmanager
def open_table(path: Path, options: FileOptions) -> Iterator[RawTable]:
    """Open `path` in the format that its content indicates.

    Input and corruption errors, including those from the `with` block, become an InvalidInputError that names `path`.
    """
    try:
        with ExitStack() as stack:
            yield _open_by_content(path, options, stack)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    except _CORRUPT_FILE_ERRORS as error:
        first_line = str(error).partition("\n")[0]
        raise InvalidInputError(f"{path} is corrupt or truncated: {first_line[:200]!r}") from None


def _open_by_content(path: Path, options: FileOptions, stack: ExitStack) -> RawTable:
    if not path.is_file():
        raise InvalidInputError("not a regular file" if path.exists() else "no such file")
    with open_binary(path) as file:
        magic = file.read(4)
    if magic == _PARQUET_MAGIC:
        return _open_parquet(path)
    is_workbook = magic in _WORKBOOK_MAGICS
    if not is_workbook:
        leading_text = _read_leading_text(path, options)
        if not _JSON_PREFIX.match(leading_text[:_JSON_PREFIX_LENGTH]):
            return _open_delimited(path, options, leading_text)
    csv_path = Path(stack.enter_context(TemporaryDirectory())) / "table.csv"
    if is_workbook:
        convert_workbook(path, options.sheet, csv_path)
    else:
        convert_json_lines(iter_text_chunks(path, options.encoding, CHUNK_SIZE), csv_path)
        options = replace(options, header_row=1)
    options = replace(options, encoding="utf-8")
    return _open_delimited(csv_path, options, _read_leading_text(csv_path, options))


def _read_leading_text(path: Path, options: FileOptions) -> str:
    return next(iter_text_chunks(path, options.encoding, MAX_LINE_LENGTH), "")


def _open_delimited(path: Path, options: FileOptions, leading_text: str) -> RawTable:
    separator, leading_rows, line_offsets = parse_leading_rows(leading_text)
    _validate_column_count(max(map(len, leading_rows), default=0))
    names, data_index = detect_header(leading_rows, options.header_row)
    column_count = len(names)
    skipped_rows = set[int]()

    def iter_frames(float_columns: Collection[int]) -> Iterator[pl.DataFrame]:
        row_number = data_index + 1
        lines_to_skip = line_offsets[data_index]
        for chunk in iter_text_chunks(path, options.encoding, CHUNK_SIZE * max(1, column_count // 250)):
            *skipped_lines, text = drop_truncated_cell(chunk, separator).split("\n", lines_to_skip)
            lines_to_skip -= len(skipped_lines)
            if lines_to_skip or not text:
                continue
            frame = parse_regular_csv(text, separator, column_count, float_columns)
            if frame is None:
                frame = parse_irregular_csv(
                    text, separator, column_count, row_number, skipped_rows if options.skip_bad_rows else None
                )
            yield _add_row_numbers(frame, row_number)
            row_number += len(frame)

    has_header = names != list(map(get_default_name, range(column_count)))
    return RawTable(names, iter_frames, separator, has_header, skipped_rows, parse_metadata(leading_rows[:data_index]))


def _open_parquet(path: Path) -> RawTable:
    schema = next(iter_parquet_frames(path, 1)).schema
    column_count = len(schema)
    _validate_column_count(column_count)
    columns = [
        _cast_to_supported_type(pl.nth(index), dtype).alias(str(index)) for index, dtype in enumerate(schema.dtypes())
    ]

    def iter_frames(float_columns: Collection[int]) -> Iterator[pl.DataFrame]:
        row_number = 1
        for frame in filter(len, iter_parquet_frames(path, max(1, CHUNK_SIZE // max(1, column_count)))):
            yield _add_row_numbers(frame.select(columns), row_number)
            row_number += len(frame)

    return RawTable(make_unique_names([schema.names()], list(range(column_count)), column_count), iter_frames)


def _cast_to_supported_type(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Cast to float, integer, datetime or string. A value of any other type becomes the type's name."""
    if dtype.is_float() or dtype.is_decimal() or dtype == pl.Boolean:
        return column.cast(pl.Float64)
    if dtype.is_integer() or dtype == pl.Datetime:
        return column
    if dtype == pl.Duration:
        return column.dt.total_microseconds() / SECOND
    if dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.f")
    if dtype in (pl.String, pl.Date, pl.Categorical, pl.Enum, pl.Null):
        return column.cast(pl.String)
    return pl.when(column.is_not_null()).then(pl.lit(dtype.base_type().__name__))


def _add_row_numbers(frame: pl.DataFrame, first_number: int) -> pl.DataFrame:
    return frame.with_columns(pl.int_range(first_number, first_number + len(frame), eager=True).alias(ROW_NUMBER))


def _validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise InvalidInputError(f"{column_count:,} columns are more than the limit of {MAX_COLUMN_COUNT:,}")
