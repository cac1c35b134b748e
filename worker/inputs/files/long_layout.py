"""Reads a historian's long layout, which has a row per value. The sorter stores (tag code, value) rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

import msgspec
import numpy as np
import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files import column_names
from worker.inputs.files.cell_codes import encode_cells
from worker.inputs.files.column_names import is_label_name, matches_role, sanitize_name, to_name_key
from worker.inputs.files.export import AssetIndexEntry, rank_repeated_samples
from worker.inputs.files.interleaving import find_interleaving_column
from worker.inputs.files.read_context import ReadContext
from worker.inputs.files.row_timestamps import DIMENSION_SEPARATOR, SERIES_KEY, SERIES_KEY_SEPARATOR
from worker.inputs.files.time_parsing import TIME
from worker.inputs.tags import TagDefinition
from worker.readings import SECOND

_EXCLUDED_CODE = 0
_LABEL_CODE = 1
_FIRST_SENSOR_CODE = 2

type SensorKey = tuple[str, ...]  # a case-folded sensor name, followed by the series' dimensions
type SensorEntries = dict[SensorKey, tuple[int, TagDefinition]]  # with the tag code


class _SeriesEncoder:
    """Maps a series key to its series code, `asset key * codes_per_asset + tag code`."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._ignored_keys = set(map(to_name_key, context.options.ignore))
        self._kept_keys = set(map(to_name_key, context.options.keep))
        self.codes_per_asset = _FIRST_SENSOR_CODE + context.limits.sensors
        self.sensors_by_asset: dict[str, SensorEntries] = {}
        self.get_series_code = cache(self._assign_series_code)

    def combine_codes(self, asset: str, tag_code: int) -> int:
        return self._context.get_asset_key(asset) * self.codes_per_asset + tag_code

    def _assign_series_code(self, series_key: str) -> int:
        context = self._context
        file_asset, _, tag_key = series_key.rpartition(SERIES_KEY_SEPARATOR)
        file_asset = sanitize_name(file_asset)
        name, *dimensions = map(sanitize_name, tag_key.split(DIMENSION_SEPARATOR))
        sensor = name
        if (separator := context.options.split_tags) and separator in name and not context.tag_table.find_tag(name):
            prefix, _, sensor = name.rpartition(separator)
            file_asset = file_asset or prefix
        tag = context.resolve_tag(name, file_asset, sensor)
        name_keys = {to_name_key(name), to_name_key(tag.sensor)}
        if tag.is_ignored or name_keys & self._ignored_keys:
            context.excluded_columns[name] = "ignored in the tag table" if tag.is_ignored else "--ignore"
            return _EXCLUDED_CODE
        if is_label_name(tag.sensor) and not name_keys & self._kept_keys:
            context.excluded_columns[name] = "a label"
            is_fault_flag = matches_role(column_names.FAULT_FLAG, tag.sensor)
            return self.combine_codes(tag.asset, _LABEL_CODE) if is_fault_flag else _EXCLUDED_CODE
        sensors = self.sensors_by_asset.setdefault(tag.asset, {})
        tag_code, first_tag = sensors.setdefault(
            (tag.sensor.casefold(), *dimensions), (_FIRST_SENSOR_CODE + len(sensors), tag)
        )
        if (first_tag.scale, first_tag.offset) != (tag.scale, tag.offset):
            raise InvalidInputError(
                f"the tag table maps {first_tag.name!r} and {tag.name!r} to one sensor with different scaling"
            )
        context.validate_sensor_count(tag.asset, len(sensors))
        return self.combine_codes(tag.asset, tag_code)


def read_long_rows(frames: Iterable[pl.DataFrame], context: ReadContext) -> dict[str, AssetIndexEntry]:
    """Store `frames` in the context's sorter, and return the index entry of each asset that has a sensor."""
    encoder = _SeriesEncoder(context)
    valid_counts = Counter[int]()  # by series code
    for frame_index, frame in enumerate(frames):
        series_codes = encode_cells(frame[SERIES_KEY], encoder.get_series_code)
        times = frame[TIME].to_numpy()
        values = context.parse_values(frame)[:, 0]
        if not frame_index and (name := find_interleaving_column(frame, values[:, None], context)):
            raise InvalidInputError(
                f"a tag's values alternate with the column {name!r}: specify --asset-column {name!r} if it identifies "
                f"the machine, or else --ignore {name!r}"
            )
        asset_keys, tag_codes = np.divmod(series_codes, encoder.codes_per_asset)
        sensor_mask = tag_codes >= _FIRST_SENSOR_CODE
        if context.number_parser.text_counts:
            _count_text_cells(frame.filter(sensor_mask & np.isnan(values)), context)
        samples = np.column_stack([tag_codes[sensor_mask], values[sensor_mask]])
        context.sorter.add_rows(asset_keys[sensor_mask], times[sensor_mask], samples)
        valid_counts.update(dict(pl.Series(series_codes[~np.isnan(values)]).value_counts().rows()))
        if context.layout.label_column is None:  # labels can only be the values of a label tag
            label_column = context.layout.value_columns[0]
            label_mask = tag_codes == _LABEL_CODE
        else:
            label_column = context.layout.label_column
            label_mask = sensor_mask
        label_cells = frame.to_series(label_column).filter(label_mask)
        context.label_collector.add_rows(asset_keys[label_mask], times[label_mask], label_cells)
    entries = {}
    for asset, sensors in encoder.sensors_by_asset.items():
        asset_key = context.get_asset_key(asset)
        _qualify_shared_names(sensors, context)
        counts = {code: valid_counts[encoder.combine_codes(asset, code)] for code, _ in sensors.values()}
        context.excluded_columns |= {tag.name: "no good number" for code, tag in sensors.values() if not counts[code]}
        if valid_sensors := {code: tag for code, tag in sensors.values() if counts[code]}:
            _validate_single_machine(context, asset_key)
            spacing = _measure_repeat_spacing(context, asset, asset_key)
            entries[asset] = AssetIndexEntry(asset_key, valid_sensors, max(counts.values()), "long", spacing)
    return entries


def _count_text_cells(frame: pl.DataFrame, context: ReadContext) -> None:
    """Count by tag the rows of the latest frame whose value is text."""
    value_column = context.layout.value_columns[0]
    cell = pl.nth(value_column).cast(pl.String)
    text_rows = frame.filter(cell.is_in(context.number_parser.latest_text_cells[value_column]))
    tag = pl.col(SERIES_KEY).str.split(DIMENSION_SEPARATOR).list.first().str.replace(SERIES_KEY_SEPARATOR, "/")
    for tag_name, count, example in text_rows.group_by(tag, maintain_order=True).agg(pl.len(), cell.first()).rows():
        name = sanitize_name(tag_name)
        earlier_count, first_example = context.text_by_tag.get(name, (0, example[:40]))
        context.text_by_tag[name] = earlier_count + count, first_example


def _qualify_shared_names(sensors: SensorEntries, context: ReadContext) -> None:
    """Prefix each sensor name that several series share with the dimensions in which they differ, in place."""
    keys_by_name = defaultdict(list)
    for key in sensors:
        keys_by_name[key[0]].append(key)
    for keys in keys_by_name.values():
        varying_indices = [index for index, cells in enumerate(zip(*keys, strict=True)) if len(set(cells)) > 1]
        for index in varying_indices:
            column_name = context.column_names[context.layout.dimension_columns[index - 1]]
            context.excluded_columns[column_name] = "part of the sensors' names"
        for key in keys if varying_indices else ():
            code, tag = sensors[key]
            name = "/".join(filter(None, [*(key[index] for index in varying_indices), tag.sensor]))
            sensors[key] = code, msgspec.structs.replace(tag, name=name, sensor=name)


def _measure_repeat_spacing(context: ReadContext, asset: str, asset_key: int) -> int:
    """Return the microseconds between a tag's values that share a timestamp, or 0 if no such values differ."""
    interval = None  # the shortest between distinct timestamps
    max_rank = 0
    repeat_count = 0
    for times, rows in context.sorter.iter_chunks(asset_key):
        ranks = rank_repeated_samples(times, rows)
        max_rank = max(max_rank, int(ranks.max()))
        repeat_count += int(np.count_nonzero(ranks))
        if len(differences := np.diff(times)[times[1:] > times[:-1]]):
            interval = min(int(differences.min()), interval or int(differences[0]))
    if not repeat_count:
        return 0
    spacing = max(1, (interval or SECOND) // (max_rank + 1))
    context.notes.append(
        f"{asset}: {repeat_count:,} values repeat their tag's time, and are read {spacing / SECOND:g} s apart"
    )
    return spacing


def _validate_single_machine(context: ReadContext, asset_key: int) -> None:
    """Reject an undetected asset column: assembly would keep one value per tag and time, from any of the machines."""
    if context.layout.asset_column is not None or not context.layout.asset_candidates:
        return
    times, rows = next(context.sorter.iter_chunks(asset_key))
    samples = pl.DataFrame({TIME: times, "tag": rows[:, 0], "value": rows[:, 1]}).unique()
    conflict_count = len(samples) - samples.n_unique([TIME, "tag"])
    if conflict_count >= 5 and 4 * conflict_count > len(samples):
        name = context.column_names[context.layout.asset_candidates[0]]
        raise InvalidInputError(
            f"tags have several values at one timestamp: specify --asset-column {name!r} if that column identifies "
            f"the machine, or else --ignore {name!r}"
        )
