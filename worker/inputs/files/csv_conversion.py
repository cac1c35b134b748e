"""Converts workbooks and JSON Lines to tab-separated UTF-8, so that one parser handles every text format."""

import csv
import math
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
lazy import python_calamine

from worker.errors import InvalidInputError
from worker.inputs.files.options import MAX_COLUMN_COUNT, MAX_WORKBOOK_BYTES
lazy from worker.inputs.decoding.parsing import parse_lenient_json  # loads Numba, which valid JSON does not need

_BYTES_PER_LOADED_CELL = 32
_parse_strict_json = msgspec.json.Decoder(float_hook=str).decode  # a float keeps its text, as in a CSV cell


def convert_workbook(path: Path, sheet_name: str | None, output_path: Path) -> None:
    """Write the sheet `sheet_name` to `output_path`; with no name, the only sheet that contains a table."""
    try:
        workbook_type = python_calamine.CalamineWorkbook
    except ImportError:
        raise InvalidInputError("reading workbooks requires an extra: pip install 'plantwatch[xlsx]'") from None
    try:
        _validate_archive(path)
    except InvalidInputError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, OSError, ValueError) as error:
        raise InvalidInputError(f"the workbook is corrupt or truncated: {str(error)[:200]!r}") from None
    try:
        with path.open("rb") as file:
            workbook = workbook_type.from_filelike(file)
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            raise InvalidInputError(f"--sheet must be one of {workbook.sheet_names}, got {sheet_name!r}")
        sheet_names = [sheet_name] if sheet_name else workbook.sheet_names
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in sheet_names]
    except python_calamine.CalamineError as error:
        raise InvalidInputError(f"not a readable workbook ({error}); extract it if it is an archive") from None
    max_height = max((sheet.height for sheet in sheets), default=0)
    data_sheets = [sheet for sheet in sheets if 10 * sheet.height > max_height]  # excludes cover sheets and notes
    if len(data_sheets) > 1:
        names = [sheet.name for sheet in data_sheets]
        raise InvalidInputError(f"several sheets contain a table: specify --sheet with one of {names}")
    _write_rows(data_sheets[0].iter_rows() if data_sheets else (), output_path)


def convert_json_lines(chunks: Iterator[str], output_path: Path) -> None:
    """Write one row per JSON object to `output_path`, under a header of all keys."""
    keys: dict[str, Any] = {}

    def iter_rows() -> Iterator[Iterable[Any]]:
        for record in _iter_flat_records(chunks):
            keys.update(record)
            if len(keys) > MAX_COLUMN_COUNT:
                raise InvalidInputError(f"the file has more keys than the limit of {MAX_COLUMN_COUNT:,}")
            yield map(record.get, keys)

    # The header is known only after the body, because a key may first appear on the last line.
    body_path = output_path.with_suffix(".rows")
    _write_rows(iter_rows(), body_path)
    _write_rows([keys], output_path)
    with body_path.open("rb") as body, output_path.open("ab") as output:
        shutil.copyfileobj(body, output)


def _iter_flat_records(chunks: Iterator[str]) -> Iterator[dict[str, Any]]:
    """Yield each line's object, with nested objects such as a native message's `values` flattened by one level."""
    lines = chain.from_iterable(chunk.removesuffix("\n").split("\n") for chunk in chunks)
    for line_number, line in enumerate(lines, 1):
        try:
            record = _parse_json_line(line) if line.strip() else {}
        except InvalidInputError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise InvalidInputError(f"line {line_number} is not one JSON object, as JSON Lines requires")
        for parent_key in [key for key, value in record.items() if isinstance(value, dict)]:
            nested = record.pop(parent_key)
            if record.keys() & nested.keys():
                nested = {f"{parent_key}.{key}": value for key, value in nested.items()}
            record.update(nested)
        yield record


def _parse_json_line(line: str) -> Any:
    try:
        return _parse_strict_json(line)
    except msgspec.DecodeError:  # the line may contain NaN or Infinity
        return parse_lenient_json(line.encode())


def _write_rows(rows: Iterable[Iterable[Any]], output_path: Path) -> None:
    with output_path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(
            [cell if type(cell) is str else _convert_cell(cell) for cell in row] for row in rows
        )


def _convert_cell(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e19:
        return int(value)  # a sheet stores every number as a float, and asset "7" must not become "7.0"
    if isinstance(value, float) and math.isinf(value):
        return math.nan  # parse_lenient_json returns infinity for NaN
    if isinstance(value, timedelta):
        return value.total_seconds()
    return "nested" if isinstance(value, list | dict) else value


def _validate_archive(path: Path) -> None:
    """Verify the size and the checksums of an xlsx file. Calamine stops reading a sheet before its checksum."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        _validate_workbook_size(archive)
        if corrupt_name := archive.testzip():
            raise zipfile.BadZipFile(f"bad header or checksum of {corrupt_name}")


def _validate_workbook_size(archive: zipfile.ZipFile) -> None:
    """A sheet is loaded as a dense grid, so one distant cell can exhaust memory."""
    byte_count = sum(member.file_size for member in archive.infolist())
    for name in filter(re.compile(r"xl/worksheets/[^/]*\.xml").fullmatch, archive.namelist()):
        with archive.open(name) as member:
            last_cell = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"', member.read(4096))
        if last_cell:
            letters = reversed(last_cell[1])
            column_count = sum(26**power * (letter - ord("A") + 1) for power, letter in enumerate(letters))
            byte_count = max(byte_count, _BYTES_PER_LOADED_CELL * column_count * int(last_cell[2]))
    if byte_count > MAX_WORKBOOK_BYTES:
        raise InvalidInputError(
            f"the workbook needs {byte_count:,} bytes, over the limit of {MAX_WORKBOOK_BYTES:,}: save it as CSV"
        )
