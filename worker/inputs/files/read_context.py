"""The state and operations that the wide and long layouts share while a file is read."""

from functools import cache, partial

import numpy as np
import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig
from worker.inputs.files.cell_codes import encode_cells, normalize_flag
from worker.inputs.files.column_names import sanitize_name, to_name_key
from worker.inputs.files.columns import ColumnSelector
from worker.inputs.files.external_sort import ExternalSorter
from worker.inputs.files.labels import RowLabelCollector
from worker.inputs.files.layout import ColumnLayout
from worker.inputs.files.number_parsing import NumberParser
from worker.inputs.tags import MAX_NAME_BYTES, TagDefinition, is_valid_name, read_tag_table
from worker.inputs.values import is_good_quality
from worker.readings import Float64Array


class ReadContext:
    """Accumulates one file's values and labels under integer asset keys."""

    def __init__(self, selector: ColumnSelector, layout: ColumnLayout, config: InputConfig, default_asset: str) -> None:
        """`default_asset` receives the sensors that neither the file nor the tag table assigns to an asset."""
        self.column_names = selector.table.names
        self.options = selector.options
        self.layout = layout
        self.tag_table = read_tag_table(config.tags)
        self.limits = config.limits
        self.default_asset = default_asset
        self.number_parser = NumberParser(selector.table, selector.sample, layout.value_columns, self.options.decimal)
        self.sorter = ExternalSorter()
        self.label_collector = RowLabelCollector()
        self.asset_keys: dict[str, int] = {}
        self.excluded_columns = {
            self.column_names[column]: reason for column, reason in sorted(layout.excluded_columns.items())
        }
        self.bad_flag_counts = dict.fromkeys(layout.quality_columns.values(), 0)  # by quality column
        self.text_by_tag: dict[str, tuple[int, str]] = {}  # of a long layout: the count of text cells, and an example
        self.notes: list[str] = []
        self._row_count = 0
        self.get_asset_key = cache(self._assign_asset_key)

    def parse_values(self, frame: pl.DataFrame) -> Float64Array:
        """Return shape (rows, value columns), with NaN where the quality flag is not good."""
        values = self.number_parser.parse_frame(frame)
        self._row_count += len(frame)
        for quality_column in self.bad_flag_counts:
            flags = frame.to_series(quality_column).cast(pl.String).fill_null("")
            bad_rows = np.flatnonzero(encode_cells(flags, partial(self._is_good_flag, quality_column)) == 0)
            flagged_indices = [
                index
                for index, column in enumerate(self.layout.value_columns)
                if self.layout.quality_columns.get(column) == quality_column
            ]
            values[np.ix_(bad_rows, np.array(flagged_indices, np.intp))] = np.nan
            self.bad_flag_counts[quality_column] += len(bad_rows)
        return values

    def resolve_tag(self, name: str, file_asset: str, sensor: str = "") -> TagDefinition:
        """Return the definition of a column or tag, with its asset and sensor set.

        `file_asset` and `sensor` are what the file itself specifies, or empty. The tag table takes precedence.
        """
        asset = file_asset or self.default_asset
        tag = self.tag_table.find_tag(name, asset) or (None if file_asset else self.tag_table.find_tag(name))
        if tag is None:
            return TagDefinition(name, asset, sensor or name)
        return TagDefinition(name, tag.asset or asset, tag.sensor, tag.scale, tag.offset, is_ignored=tag.is_ignored)

    def validate_quality_flags(self) -> None:
        """Reject a file that is mostly flagged bad: some historians write 0 for good, which would invert the filter."""
        counts = self.bad_flag_counts
        if 2 * sum(counts.values()) > self._row_count * len(counts) and not self.options.good:
            name = self.column_names[max(counts, key=counts.__getitem__)]
            raise InvalidInputError(
                f"column {name!r} marks most values as bad, since only 1, 192 and words such as Good are good: "
                f"specify the good flag, as in --good 0, or --ignore {name!r} to accept every value"
            )

    def validate_sensor_count(self, asset: str, sensor_count: int) -> None:
        if sensor_count > self.limits.sensors:
            raise InvalidInputError(f"{asset!r} has more sensors than inputs.limits.sensors, {self.limits.sensors:,}")

    def _assign_asset_key(self, cell: str) -> int:
        asset = sanitize_name(cell)
        if cell:
            validate_name(asset)
        key = self.asset_keys.setdefault(asset, len(self.asset_keys))
        if key >= self.limits.assets:
            raise InvalidInputError(f"the file has more assets than inputs.limits.assets, {self.limits.assets:,}")
        return key

    def _is_good_flag(self, quality_column: int, flag: str) -> bool:
        if self.options.good:
            return flag.strip().casefold() in ("", *map(str.casefold, self.options.good))
        is_opc_ua = to_name_key(self.column_names[quality_column]) == "statuscode"
        return is_good_quality(normalize_flag(flag), is_opc_ua=is_opc_ua)


def validate_name(name: str) -> None:
    """Raise InvalidInputError unless `name` is a valid asset or sensor name."""
    if "\ufffd" in name:
        raise InvalidInputError(f"the name {name[:40]!r} has undecodable bytes: specify --encoding, such as cp1252")
    if not is_valid_name(name):
        raise InvalidInputError(f"a name must be printable and 1 to {MAX_NAME_BYTES} bytes long, got {name[:40]!r}")
