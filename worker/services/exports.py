"""Loading an export file for training, backtesting, auditing or replay."""

from pathlib import Path

from worker.formatting import format_time_range
from worker.inputs.config import InputConfig
from worker.inputs.files.export import Export
from worker.inputs.files.options import FileOptions
from worker.inputs.files.reader import read_export
from worker.readings import TimeRange
from worker.services.events import ExportLoaded, ProgressCallback


def load_export(
    path: Path, options: FileOptions, config: InputConfig, on_event: ProgressCallback, asset: str | None = None
) -> Export:
    """Read a file and emit `ExportLoaded`. `asset` selects one asset of a fleet, or names the only one."""
    export = read_export(path, options, asset, config)
    sensors = dict.fromkeys(sensor for name in export.asset_names for sensor in export.get_sensors(name))
    on_event(
        ExportLoaded(path, tuple(sensors), tuple(export.asset_names), export.excluded_columns, tuple(export.notes))
    )
    return export


def describe_time_bounds(export: Export, asset: str) -> str:
    """Return a clause for error messages that gives the times of the asset's first and last rows."""
    return f"the file runs from {format_time_range(TimeRange.from_inclusive(*export.get_time_bounds(asset)))} UTC"
