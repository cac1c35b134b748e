"""Progress events. A long-running service passes them to its `on_event` callback as they occur."""

from collections.abc import Callable
from pathlib import Path

import msgspec


class ExportLoaded(msgspec.Struct, frozen=True):
    """A file was read. `excluded_columns` maps each column or tag that is not a sensor to the reason."""

    path: Path
    sensors: tuple[str, ...]
    assets: tuple[str, ...]
    excluded_columns: dict[str, str]
    notes: tuple[str, ...]


class AssetsSelected(msgspec.Struct, frozen=True):
    """This many assets will be trained."""

    asset_count: int


class SuspectReadingsExcluded(msgspec.Struct, frozen=True):
    """Stored readings inside episodes and findings are excluded from training."""

    asset: str
    reading_count: int


class FleetReferenceRejected(msgspec.Struct, frozen=True):
    """An asset cannot share its fleet's reference, and is trained separately."""

    asset: str
    reason: str


class ModelTrained(msgspec.Struct, frozen=True):
    """A model was trained. It is not stored yet."""

    asset: str
    report_lines: tuple[str, ...]


type ProgressEvent = ExportLoaded | AssetsSelected | SuspectReadingsExcluded | FleetReferenceRejected | ModelTrained
type ProgressCallback = Callable[[ProgressEvent], None]
