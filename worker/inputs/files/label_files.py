"""Reads a file of known faults: either a label per timestamp, or a list of work orders."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from worker.errors import InvalidInputError
from worker.formatting import split_words
from worker.inputs.files import column_names
from worker.inputs.files.cell_codes import encode_cells
from worker.inputs.files.column_names import sanitize_name, to_name_key
from worker.inputs.files.columns import ColumnSelector
from worker.inputs.files.labels import FaultLabel, RowLabelCollector, is_faulty
from worker.inputs.files.layout import ColumnLayout
from worker.inputs.files.options import FileOptions
from worker.inputs.files.row_timestamps import SERIES_KEY, RowTimestamper
from worker.inputs.files.table import ROW_NUMBER, open_table
from worker.inputs.files.time_parsing import TIME, TimeColumnParser, combine_time_columns
from worker.inputs.files.timezones import convert_to_utc
from worker.readings import to_datetime, to_timestamp

_PREFIX = "(fault|failure|event|anomaly|actual|downtime|outage|malf|malfunction|date|time)?"
_SUFFIX = "(at|on|date)?(time)?(stamp|utc)?"
_START_ROLE = re.compile(rf"{_PREFIX}(start|started|begin|from|opened){_SUFFIX}|(date|time|datetime)on|ontime")
_END_ROLE = re.compile(
    rf"{_PREFIX}(end|ended|stop|finish|finished|to|until|closed|completed){_SUFFIX}|(date|time|datetime)off|offtime"
)
_DATE_ROLE = re.compile(r".*date|day|(created|reported|raised)(at|on)?")
_MIDNIGHT = re.compile(r"[T ]00:00:00(\.0+)?$")
_SENSOR_ROLE = re.compile(r"(sensor|tag|instrument|culprit)(s|names?)?")
_DESCRIPTION_ROLE = re.compile(
    r"description|title|summary|name|workorder|order|fault|failure|label|cause|notes?|comment"
)
_ROLES = frozendict(
    asset=column_names.ASSET,
    start=_START_ROLE,
    end=_END_ROLE,
    description=_DESCRIPTION_ROLE,
    sensor=_SENSOR_ROLE,
    time=column_names.TIME,
    anomaly=column_names.FAULT_FLAG,
)

log = logging.getLogger(__name__)  # Without a handler, a warning goes to stderr.


def read_labels(path: Path, options: FileOptions, assets: Sequence[str]) -> dict[str, list[FaultLabel]]:
    """Return the faults of each of `assets` in time order. A file without an asset column applies to all of them.

    An asset's name may differ in case and punctuation. The faults of any other asset are returned under its own name.
    `options` are those of the readings file; the layout options among them are ignored. Raises InvalidInputError.
    """
    options = replace(options, time_column=None, header_row=None, sheet=None, keep=(), ignore=())
    with open_table(path, options) as raw_table:
        table = replace(raw_table, names=_rename_columns(raw_table.names, options.label_column_names))
        if options.asset_column and to_name_key(options.asset_column) not in map(to_name_key, table.names):
            options = replace(options, asset_column=None)
        try:
            labels = _parse_labels(ColumnSelector(table, replace(options, time_format=None)))
        except InvalidInputError:  # the two files need not share a time format, so --time-format is the second choice
            if not options.time_format:
                raise
            labels = _parse_labels(ColumnSelector(table, options))
        if "" in labels:
            return dict.fromkeys(assets, labels[""])
        return _assign_to_assets(labels, assets)


def _rename_columns(names: list[str], names_by_role: Mapping[str, str]) -> list[str]:
    """Give each column of --label-column its role as its name, and hide any other column that has such a name."""
    keys = list(map(to_name_key, names))
    renamed = [
        column_names.get_default_name(column) if any(_ROLES[role].fullmatch(key) for role in names_by_role) else name
        for column, (name, key) in enumerate(zip(names, keys, strict=True))
    ]
    for role, name in names_by_role.items():
        if to_name_key(name) not in keys:
            raise InvalidInputError(f"--label-column names {name!r}, but the columns are {names[:30]}")
        renamed[keys.index(to_name_key(name))] = role
    return renamed


def _assign_to_assets(labels: dict[str, list[FaultLabel]], assets: Sequence[str]) -> dict[str, list[FaultLabel]]:
    assets_by_words: dict[tuple[str, ...], list[str]] = {}
    for asset in assets:
        assets_by_words.setdefault(split_words(asset), []).append(asset)
    assigned: dict[str, list[FaultLabel]] = {asset: [] for asset in assets}
    has_any_match = False
    for name, name_labels in labels.items():
        candidates = assets_by_words.get(split_words(name), [])
        if len(candidates) > 1:
            candidates = [asset for asset in candidates if asset.casefold() == name.casefold()]
        asset = candidates[0] if len(candidates) == 1 else name
        has_any_match |= asset in candidates
        assigned[asset] = sorted([*assigned.get(asset, ()), *name_labels])
    if not has_any_match:
        raise InvalidInputError(
            f"the labels are for {list(labels)[:5]} but the readings are for {list(assets)[:5]}: specify --asset"
        )
    return assigned


def _parse_labels(selector: ColumnSelector) -> dict[str, list[FaultLabel]]:
    """Return the faults by asset name, which is empty if the file has no asset column."""
    if start_columns := _find_time_columns(selector, _START_ROLE) or _find_event_time_columns(selector):
        return _parse_work_orders(selector, start_columns)
    return _parse_row_labels(selector)


def _find_event_time_columns(selector: ColumnSelector) -> tuple[int, ...]:
    """Return the time columns of a table whose rows are all faults, such as `asset,date,description`, or else ()."""
    columns = _find_time_columns(selector, column_names.TIME) or _find_time_columns(selector, _DATE_ROLE)
    if not columns:
        return ()
    if (label_column := selector.find_label_column()) is None:
        is_event_list = bool(selector.find_by_role(_DESCRIPTION_ROLE)) or not selector.find_by_type("number")
    else:
        label_cells = _get_text_cells(selector.sample, (label_column,)).unique()
        is_event_list = len(columns) == 1 and selector.types[columns[0]] == "date" and all(map(is_faulty, label_cells))
    return columns if is_event_list else ()


def _parse_row_labels(selector: ColumnSelector) -> dict[str, list[FaultLabel]]:
    layout = ColumnLayout(asset_column=selector.claim_asset_column(), time_columns=selector.claim_time_columns())
    label_column = selector.find_label_column()
    if label_column is None and selector.unclaimed == selector.find_by_type("number")[:1]:
        label_column = selector.claim_first(selector.unclaimed)
    if label_column is None:
        raise InvalidInputError(
            "labels need the columns time and anomaly, or start and end; asset is optional: "
            "name others with --label-column, as in start=tripped"
        )
    if not layout.time_columns and not selector.options.every:
        raise InvalidInputError("the labels have no time column: add one, or specify --every for both files")
    layout.value_columns = [label_column]
    sensor_column = selector.claim_first(selector.find_by_role(_SENSOR_ROLE))
    is_daily = [selector.types[column] for column in layout.time_columns] == ["date"] and not selector.options.every
    sensor_frames = []
    collector = RowLabelCollector()
    asset_keys: dict[str, int] = {}
    for frame in RowTimestamper(selector, layout).iter_frames(()):
        keys = encode_cells(frame[SERIES_KEY], lambda cell: asset_keys.setdefault(sanitize_name(cell), len(asset_keys)))
        collector.add_rows(keys, frame[TIME].to_numpy(), frame.to_series(label_column))
        if sensor_column is not None:
            sensors = _get_text_cells(frame, (sensor_column,))
            sensor_frames.append(
                pl.DataFrame({"key": keys, TIME: frame[TIME], "sensors": sensors}).filter(sensors != "")
            )
    if collector.missing_count:
        column_name = selector.table.names[label_column]
        log.warning("missing labels: %d cells of %r hold an error", collector.missing_count, column_name)
    labels = {}
    for asset, key in asset_keys.items():
        labels[asset] = collector.build_labels(key) or []
        if sensor_frames:
            sensor_rows = pl.concat(sensor_frames).filter(key=key)
            labels[asset] = [_describe_by_sensors(label, sensor_rows) for label in labels[asset]]
        if is_daily:
            labels[asset] = [_extend_to_end_of_day(label, selector.options) for label in labels[asset]]
    return labels


def _describe_by_sensors(label: FaultLabel, sensor_rows: pl.DataFrame) -> FaultLabel:
    cells = sensor_rows.filter(pl.col(TIME).is_between(label.first_time, label.last_time))["sensors"]
    return label._replace(description=sanitize_name(", ".join(cells.unique(maintain_order=True))))


def _extend_to_end_of_day(label: FaultLabel, options: FileOptions) -> FaultLabel:
    """Move `last_time` from a local midnight to just before the next one, which may be 23 or 25 hours later."""
    midnight = to_datetime(label.last_time).astimezone(ZoneInfo(options.timezone or "UTC"))
    return label._replace(last_time=to_timestamp(midnight + timedelta(days=1)) - 1)


def _parse_work_orders(selector: ColumnSelector, start_columns: tuple[int, ...]) -> dict[str, list[FaultLabel]]:
    asset_column = selector.claim_asset_column()
    description_column = selector.claim_first(
        sorted(selector.find_by_role(_DESCRIPTION_ROLE), key=lambda column: selector.types[column] != "text")
    )
    sensor_column = selector.claim_first(selector.find_by_role(_SENSOR_ROLE))
    frame = pl.concat(selector.iter_frames())
    assets = _get_text_cells(frame, () if asset_column is None else (asset_column,))
    descriptions = _get_text_cells(frame, () if description_column is None else (description_column,))
    sensors = _get_text_cells(frame, () if sensor_column is None else (sensor_column,))
    start_cells = _get_text_cells(frame, start_columns)
    end_cells = _get_text_cells(frame, _find_time_columns(selector, _END_ROLE))
    has_only_midnights = [selector.types[column] for column in start_columns] == ["date"]
    # Starts and ends are parsed together, so that both contribute to detecting the date order.
    time_cells = pl.concat([start_cells, end_cells]).replace("", None)
    start_column_name = selector.table.names[start_columns[0]]
    parser = TimeColumnParser(start_column_name, iter([time_cells]), selector.options)
    times = [
        None if timestamp is None else convert_to_utc(timestamp, is_utc, selector.options)
        for timestamp, is_utc in parser.parse_cells(time_cells).rows()
    ]
    labels: dict[str, list[FaultLabel]] = {}
    rows = zip(frame[ROW_NUMBER], assets, descriptions, start_cells, end_cells, strict=True)
    for index, (row_number, asset, description, start_cell, end_cell) in enumerate(rows):
        if not (asset or start_cell or end_cell):
            continue
        first_time = times[index]
        last_time = times[len(frame) + index]
        if first_time is None or (end_cell and last_time is None):
            invalid_cell = start_cell if first_time is None else end_cell
            raise InvalidInputError(f"row {row_number}: {invalid_cell[:40]!r} is not a time in the column's format")
        if asset_column is not None and not asset:
            raise InvalidInputError(f"row {row_number} has no asset")
        if last_time is None:
            last_time = first_time
        label = FaultLabel(first_time, last_time, sanitize_name(": ".join(filter(None, (sensors[index], description)))))
        # A database exports a date as a midnight, so a column that has only midnights holds dates.
        is_midnight_date = has_only_midnights and last_time == first_time and _MIDNIGHT.search(start_cell)
        if is_midnight_date or parser.is_date_only(end_cell or start_cell):
            label = _extend_to_end_of_day(label, selector.options)
        if label.last_time < first_time:
            raise InvalidInputError(f"row {row_number} ends before it starts: {start_cell!r} to {end_cell!r}")
        labels.setdefault(sanitize_name(asset), []).append(label)
    return {asset: sorted(asset_labels) for asset, asset_labels in labels.items()}


def _find_time_columns(selector: ColumnSelector, role: re.Pattern[str]) -> tuple[int, ...]:
    """Return one column, or a date column and a time-of-day column."""
    columns = sorted(selector.find_by_role(role), key=lambda column: selector.types[column] == "time_of_day")
    times_of_day = [column for column in columns[1:] if selector.types[column] == "time_of_day"]
    return tuple(columns[:1] + times_of_day[:1])


def _get_text_cells(frame: pl.DataFrame, columns: tuple[int, ...]) -> pl.Series:
    """Return the combined `columns` as stripped strings, which are empty where a cell or the column is absent."""
    if not columns:
        return pl.Series([""] * len(frame))
    return combine_time_columns(frame, columns).cast(pl.String).str.strip_chars().fill_null("")
