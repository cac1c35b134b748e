"""The tag table, which maps a message tag or a file column to an asset and a sensor."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import msgspec

from worker.errors import InvalidInputError
from worker.inputs.text import decode_text
from worker.inputs.values import parse_number
from worker.readings import Direction, Role

MAX_NAME_BYTES = 200

_NUMERIC_RULE_COLUMNS = ("min_deviation", "process_low", "process_high")
_NUMERIC_COLUMNS = ("scale", "offset", "low", "high", *_NUMERIC_RULE_COLUMNS)
_CHOICES_BY_COLUMN = frozendict(role=get_args(Role), direction=get_args(Direction))
_FIELDS_BY_BOOLEAN_COLUMN = frozendict(context="is_context", ignore="is_ignored")
_COLUMNS = (
    "tag",
    "asset",
    "sensor",
    *_NUMERIC_COLUMNS,
    *_FIELDS_BY_BOOLEAN_COLUMN,
    *_CHOICES_BY_COLUMN,
    "unit",
    "description",
)
_HEADER_PATTERN = re.compile(r'(^|[,;\t]) *"?tag *"? *([,;\t]|$)', re.IGNORECASE)
_GROUPED_NUMBER_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<separator>[ ',.])\d{3}((?P=separator)\d{3})*((?!(?P=separator))[.,]\d+)?"
)
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # a thousands separator or a decimal comma


class TagDefinition(msgspec.Struct, frozen=True):
    """A row of the tag table. The sensor's value is `raw_value * scale + offset`; `low` and `high` apply to that."""

    name: str
    asset: str  # empty if the row applies to every asset
    sensor: str
    scale: float = 1.0
    offset: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    is_context: bool = False
    is_ignored: bool = False
    # The remaining fields are the settings of `training.sensors`, or None where the cell is empty.
    role: Role | None = None
    direction: Direction | None = None
    min_deviation: float | None = None
    process_low: float | None = None
    process_high: float | None = None


class TagTable:
    """Tag definitions, indexed by tag name and by asset. An empty table is false."""

    def __init__(self, definitions: Iterable[TagDefinition] = ()) -> None:
        self._definitions_by_name: dict[str, dict[str, TagDefinition]] = {}
        self._definitions_by_asset: dict[str, list[TagDefinition]] = {}
        for definition in definitions:
            self._definitions_by_name.setdefault(definition.name.casefold(), {})[definition.asset] = definition
            self._definitions_by_asset.setdefault(definition.asset, []).append(definition)

    def __bool__(self) -> bool:
        return bool(self._definitions_by_name)

    def find_tag(self, name: str, asset: str = "") -> TagDefinition | None:
        """Return the definition of the tag `name` (case-insensitive) for `asset`, or else the one for every asset.

        If `asset` is empty and exactly one definition of the tag names an asset, return that one. A definition
        therefore never reassigns a tag from one asset to another.
        """
        definitions = self._definitions_by_name.get(name.casefold(), {})
        if not asset and len(definitions) - ("" in definitions) == 1:
            return next(definition for definition in definitions.values() if definition.asset)
        return definitions.get(asset) or definitions.get("")

    def get_sensor_limits(self, asset: str) -> dict[str, tuple[float, float]]:
        """Return `(low, high)` for each sensor of `asset` that has a limit. A missing limit is infinite."""
        limits = {tag.sensor: (tag.low, tag.high) for tag in self._list_definitions(asset)}
        return {sensor: bounds for sensor, bounds in limits.items() if bounds != (-math.inf, math.inf)}

    def get_context_sensors(self, asset: str) -> tuple[str, ...]:
        """Return the sensors of `asset` that describe the operating point and never raise an alarm."""
        return tuple(dict.fromkeys(tag.sensor for tag in self._list_definitions(asset) if tag.is_context))

    def get_sensor_rules(self, asset: str) -> dict[str, dict[str, Any]]:
        """Return the role and rule cells that are not empty, by column, for each sensor of `asset` that has any."""
        columns = (*_CHOICES_BY_COLUMN, *_NUMERIC_RULE_COLUMNS)
        rules_by_sensor = {
            tag.sensor: {column: value for column in columns if (value := getattr(tag, column)) is not None}
            for tag in self._list_definitions(asset)
        }
        return {sensor: rules for sensor, rules in rules_by_sensor.items() if rules}

    def _list_definitions(self, asset: str) -> list[TagDefinition]:
        """List the tags of `asset` that are not ignored. Its own definitions override those for every asset."""
        definitions = self._definitions_by_asset.get("", []) + self._definitions_by_asset.get(asset, [])
        definitions_by_name = {definition.name.casefold(): definition for definition in definitions}
        return [definition for definition in definitions_by_name.values() if not definition.is_ignored]


def normalize_name(name: str) -> str:
    """Collapse whitespace and apply Unicode NFC, so that topics, files and the tag table agree on a name."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def is_valid_name(name: str) -> bool:
    """Return whether `name` is valid for an asset or a sensor."""
    return name.isprintable() and "\ufffd" not in name and 0 < len(name.encode()) <= MAX_NAME_BYTES


def read_tag_table(path: Path | None) -> TagTable:
    """Read the CSV file at `path`, or return an empty table for None. Raises InvalidInputError for an invalid file."""
    if path is None:
        return TagTable()
    numbered_rows = _read_numbered_rows(path)
    header = [name.lower() for name in numbered_rows[0][1]] if numbered_rows else []
    if header_error := _find_header_error(header):
        raise InvalidInputError(f"the tag table {path} has {header_error}: valid columns are {', '.join(_COLUMNS)}")
    definitions: dict[tuple[str, str], TagDefinition] = {}
    for line_number, row in numbered_rows[1:]:
        try:
            definition = _parse_definition(header, row)
            if definitions.setdefault((definition.name.casefold(), definition.asset), definition) is not definition:
                raise InvalidInputError(f"the tag {definition.name!r} is listed twice")
        except InvalidInputError as error:
            raise InvalidInputError(f"the tag table {path}, line {line_number}: {error}") from None
    return TagTable(definitions.values())


def _read_numbered_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the normalized cells of each row that is not blank, from the header on."""
    try:
        text = decode_text(path.read_bytes())
        lines = io.StringIO(text, newline=None).readlines()
        header_index = next((index for index, line in enumerate(lines) if _HEADER_PATTERN.search(line)), 0)
        header_line = next(filter(str.strip, lines[header_index:]), "")
        reader = csv.reader(lines[header_index:], delimiter=max(",;\t", key=header_line.count))
        return [
            (header_index + reader.line_num, list(map(normalize_name, row))) for row in reader if "".join(row).strip()
        ]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InvalidInputError(f"cannot read the tag table {path} as CSV: {error}") from None


def _find_header_error(header: list[str]) -> str | None:
    for column in header:
        if column and column not in _COLUMNS:
            return f"an unknown column {column!r}"
    for column in _COLUMNS:
        if header.count(column) > 1:
            return f"the column {column!r} twice"
    return None if "tag" in header else "no column 'tag'"


def _parse_definition(header: list[str], row: list[str]) -> TagDefinition:
    if any(row[len(header) :]):
        raise InvalidInputError(f"the row has more cells than the header: {len(row)} against {len(header)}")
    cells = {column: cell for column, cell in zip(header, row, strict=False) if cell}
    if "tag" not in cells:
        raise InvalidInputError("the column 'tag' is empty")
    definition = TagDefinition(cells["tag"], cells.get("asset", ""), cells.get("sensor", cells["tag"]))
    for name in (definition.asset, definition.sensor):
        if name and not is_valid_name(name):
            raise InvalidInputError(f"the name {name!r} must be printable and at most {MAX_NAME_BYTES} bytes")
    values: dict[str, Any] = {
        column: _parse_numeric_cell(column, cells[column]) for column in _NUMERIC_COLUMNS if column in cells
    }
    values |= {
        field_name: _parse_boolean_cell(column, cells[column])
        for column, field_name in _FIELDS_BY_BOOLEAN_COLUMN.items()
        if column in cells
    }
    values |= {column: _parse_choice_cell(column, cells[column]) for column in _CHOICES_BY_COLUMN if column in cells}
    definition = msgspec.structs.replace(definition, **values)
    if definition.scale == 0:
        raise InvalidInputError("scale must not be 0")
    if definition.low >= definition.high:
        raise InvalidInputError(f"low must be less than high, got {definition.low:g} and {definition.high:g}")
    _validate_rules(definition)
    return definition


def _validate_rules(definition: TagDefinition) -> None:
    for column in _NUMERIC_RULE_COLUMNS:
        if math.isinf(value := getattr(definition, column) or 0):
            raise InvalidInputError(f"{column} must be finite, got {value}")
    if definition.min_deviation and definition.min_deviation < 0:
        raise InvalidInputError(f"min_deviation must be at least 0, got {definition.min_deviation:g}")
    low = definition.process_low
    high = definition.process_high
    if low is not None and high is not None and low >= high:
        raise InvalidInputError(f"process_low must be less than process_high, got {low:g} and {high:g}")


def _parse_choice_cell(column: str, cell: str) -> str:
    """Return the choice that `cell` spells, ignoring letter case and separators: `Setpoint` is `set point`."""
    choices: tuple[str, ...] = _CHOICES_BY_COLUMN[column]
    for choice in choices:
        if re.sub(r"[ _-]", "", cell.lower()) == choice.replace(" ", ""):
            return choice
    raise InvalidInputError(f"{column} is {cell!r}, not one of {', '.join(choices)}")


def _parse_numeric_cell(column: str, cell: str) -> float:
    value = _parse_localized_number(cell)
    if math.isnan(value) or cell.isalpha():
        raise InvalidInputError(f"{column} is {cell!r}, not a number such as 0.5 or 1000")
    return value


def _parse_boolean_cell(column: str, cell: str) -> bool:
    value = _parse_localized_number(cell)
    if math.isnan(value):
        raise InvalidInputError(f"{column} is {cell!r}, not yes or no")
    return bool(value)


def _parse_localized_number(cell: str) -> float:
    """Parse a number with a decimal point or a decimal comma. An ambiguous comma, as in "1,000", gives NaN."""
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if _AMBIGUOUS_COMMA_PATTERN.fullmatch(cell):
        return math.nan
    if math.isnan(value := parse_number(cell.replace(",", "."))) and (match := _GROUPED_NUMBER_PATTERN.fullmatch(cell)):
        return parse_number(cell.replace(match["separator"], "").replace(",", "."))
    return value
