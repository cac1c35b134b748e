"""Auditing the assets of an export file with FOLOF, without a model."""

import numpy as np

from worker.errors import InvalidInputError
from worker.inputs.files.export import Export
from worker.monitoring.auditing.audit import audit_window
from worker.monitoring.auditing.preparation import MIN_ROWS_WITHOUT_MODEL
from worker.monitoring.auditing.records import AuditResult
from worker.readings import Readings, TimeRange, concatenate_readings
from worker.services.errors import OversizedTimeRangeError

MAX_VALUES_PER_ASSET = 20_000_000


def audit_export(export: Export, time_range: TimeRange) -> list[AuditResult]:
    """Audit each asset's rows in `time_range` as one window.

    Raises OversizedTimeRangeError if an asset has too many values, and InvalidInputError if no asset has enough rows.
    """
    audits = [audit_window(_load_window(export, asset, time_range), None) for asset in export.asset_names]
    if not any(audit.audited_count for audit in audits):
        raise InvalidInputError(
            f"an audit needs at least {MIN_ROWS_WITHOUT_MODEL} rows of an asset that have half their values"
        )
    return audits + [AuditResult(asset, row_count=0) for asset in export.empty_assets]


def _load_window(export: Export, asset: str, time_range: TimeRange) -> Readings:
    chunks = []
    value_count = 0
    for chunk in export.iter_chunks(asset):
        rows = time_range.find_slice(chunk.times)
        # An index array copies the rows. A slice would keep the whole chunk in memory.
        chunks.append(chunk.select_rows(np.arange(rows.start, rows.stop)))
        value_count += chunks[-1].values.size
        if value_count > MAX_VALUES_PER_ASSET:
            raise OversizedTimeRangeError(f"{asset} has over {MAX_VALUES_PER_ASSET:,} values")
    return concatenate_readings(chunks)
