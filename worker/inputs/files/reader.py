"""Reads an export in one pass: open the table, detect the layout, parse times and numbers, and group by asset."""

from pathlib import Path

from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig
from worker.inputs.files.column_names import sanitize_name, to_name_key
from worker.inputs.files.columns import ColumnSelector
from worker.inputs.files.export import AssetIndexEntry, Export
from worker.inputs.files.layout import detect_layout
from worker.inputs.files.long_layout import read_long_rows
from worker.inputs.files.options import FileOptions
from worker.inputs.files.paired_columns import stack_paired_columns
from worker.inputs.files.read_context import ReadContext, validate_name
from worker.inputs.files.row_timestamps import RowTimestamper
from worker.inputs.files.table import open_table
from worker.inputs.files.wide_layout import read_wide_rows

_DEFAULT_OPTIONS = FileOptions()
_DEFAULT_CONFIG = InputConfig()
_MAX_MISSING_VALUE_NOTES = 8


def read_export(
    path: Path, options: FileOptions = _DEFAULT_OPTIONS, asset: str | None = None, config: InputConfig = _DEFAULT_CONFIG
) -> Export:
    """Parse and validate the whole file. Raises InvalidInputError with the cause and the option that resolves it.

    `asset` selects one asset of a fleet, or names the file's only asset. The default name is the file's stem.
    """
    stem = Path(path.stem).stem if path.suffix.casefold() == ".gz" else path.stem
    with open_table(path, options) as table:
        selector = stack_paired_columns(ColumnSelector(table, options))
        layout = detect_layout(selector)
        context = ReadContext(selector, layout, config, asset or sanitize_name(stem))
        if not layout.value_columns and len(table.names) == 1:
            raise InvalidInputError("the only column has no numbers: cells must be separated by , ; | or a tab")
        if not layout.value_columns:
            raise _build_no_sensor_error(context.excluded_columns)
        timestamper = RowTimestamper(selector, layout)
        is_long = layout.tag_column is not None
        read_rows = read_long_rows if is_long else read_wide_rows
        entries = read_rows(timestamper.iter_frames(context.number_parser.float_columns), context)
        context.validate_quality_flags()
        if not entries:
            raise _build_no_sensor_error(context.excluded_columns)
        if is_long and layout.asset_column is None and not (asset or options.split_tags or context.tag_table):
            _validate_tag_prefixes(entries[context.default_asset])
        empty_assets = []
        if asset is None:
            used_keys = {entry.key for entry in entries.values()}
            empty_assets = [name for name, key in context.asset_keys.items() if name and key not in used_keys]
        else:
            entries = {asset: _select_asset(entries, asset)}
        for name, entry in entries.items():
            _validate_asset(name, entry, context)
    labels = {name: context.label_collector.build_labels(entry.key) for name, entry in entries.items()}
    return Export(
        sorter=context.sorter,
        asset_index=entries,
        tag_table=context.tag_table,
        assembly_config=config.assembly,
        # An empty column without a name comes from a trailing separator, and is not worth reporting.
        excluded_columns={
            name: reason
            for name, reason in context.excluded_columns.items()
            if reason != "empty" or not name.startswith("column ")
        },
        labels={name: asset_labels for name, asset_labels in labels.items() if asset_labels is not None},
        notes=_build_notes(context, timestamper, entries),
        empty_assets=[name for name in empty_assets if name not in entries],
        clock=timestamper.get_clock(),
    )


def _build_no_sensor_error(excluded_columns: dict[str, str]) -> InvalidInputError:
    reasons = "; ".join(f"{name[:40]!r} is {reason}" for name, reason in list(excluded_columns.items())[:5])
    return InvalidInputError(
        f"no column contains sensor values ({reasons or 'there are only times'}); see --header-row and --keep"
    )


def _validate_tag_prefixes(entry: AssetIndexEntry) -> None:
    """Reject tags such as a:rpm and b:rpm, which may belong to two machines or to two instruments on one."""
    names = [tag.name for tag in entry.sensors.values()]
    if all(":" in name for name in names) and len({name.rpartition(":")[2] for name in names}) < len(names):
        raise InvalidInputError(
            f"tags such as {names[0]!r} may belong to several machines: specify --split-tags : if each is "
            "asset:sensor, or --asset NAME if all belong to one"
        )


def _select_asset(entries: dict[str, AssetIndexEntry], asset: str) -> AssetIndexEntry:
    if asset not in entries and len(entries) > 1:
        raise InvalidInputError(
            f"none of its {len(entries):,} assets is {asset!r}: specify --asset with one of {list(entries)[:10]}"
        )
    return entries.get(asset) or next(iter(entries.values()))


def _validate_asset(asset: str, entry: AssetIndexEntry, context: ReadContext) -> None:
    validate_name(asset)
    context.validate_sensor_count(asset, len(entry.sensors))
    tag_names_by_sensor: dict[str, str] = {}
    for tag in entry.sensors.values():
        validate_name(tag.sensor)
        if (other_name := tag_names_by_sensor.setdefault(tag.sensor.casefold(), tag.name)) != tag.name:
            raise InvalidInputError(
                f"both {other_name!r} and {tag.name!r} map to the sensor {tag.sensor!r}: specify --ignore for one"
            )


def _build_notes(context: ReadContext, timestamper: RowTimestamper, entries: dict[str, AssetIndexEntry]) -> list[str]:
    notes = [f"time: {timestamper.describe_times()}"]
    for role, column in (("asset", context.layout.asset_column), ("tag", context.layout.tag_column)):
        if column is not None:
            notes.append(f"{role}: {context.column_names[column]}")
    if any(entry.layout == "sparse" for entry in entries.values()):
        notes.append("empty cells: each sensor's last value is held, as for tags that come one by one")
    if descriptions := _describe_missing_values(context):
        omitted_count = len(descriptions) - _MAX_MISSING_VALUE_NOTES
        suffix = f"; and {omitted_count:,} more columns" if omitted_count > 0 else ""
        notes.append(f"missing values: {'; '.join(descriptions[:_MAX_MISSING_VALUE_NOTES])}{suffix}")
    tag_names = [tag.name for entry in entries.values() for tag in entry.sensors.values()]
    name_keys = set(map(to_name_key, [*tag_names, *context.column_names, *context.excluded_columns]))
    for name in (*context.options.keep, *context.options.ignore):
        if to_name_key(name) not in name_keys:
            notes.append(f"no column or tag is named {name!r}")
    if timestamper.skipped_row_count:
        notes.append(f"bad rows skipped: {timestamper.skipped_row_count:,}")
    if missing_count := context.label_collector.missing_count:
        notes.append(f"missing labels: {missing_count:,} cells hold an error")
    return notes + context.notes[:_MAX_MISSING_VALUE_NOTES]


def _describe_missing_values(context: ReadContext) -> list[str]:
    names = context.column_names
    parser = context.number_parser
    text_cells = [
        f"{count:,} in {tag}, such as {example!r}" for tag, (count, example) in context.text_by_tag.items()
    ] or [
        f"{count:,} in {names[column]}, such as {parser.text_examples[column]!r}"
        for column, count in sorted(parser.text_counts.items())
        if not parser.is_text_column(column)
    ]
    bad_flags = [f"{count:,} flagged in {names[column]}" for column, count in context.bad_flag_counts.items() if count]
    return text_cells + bad_flags
