"""Applying the retention settings, and compressing what an earlier release stored."""

import msgspec

from worker.readings import DAY
from worker.store import Engine, readings, retention
from worker.store.audit_archive import archive_old_audits
from worker.store.config import StorageConfig
from worker.store.models import compress_stored_models

__all__ = ["RetentionResult", "apply_retention", "archive_old_audits", "compress_stored_models"]


class RetentionResult(msgspec.Struct):
    """The counts of what was deleted."""

    window_count: int
    model_count: int = 0
    audit_count: int = 0


def apply_retention(engine: Engine, config: StorageConfig, now: int) -> RetentionResult:
    """Delete what has expired at the timestamp `now`. Models and audits expire only if their setting is given."""
    result = RetentionResult(readings.delete_expired_readings(engine, now - int(config.keep_days * DAY)))
    if config.keep_model_days is not None:
        result.model_count = retention.prune_models(engine, now - int(config.keep_model_days * DAY))
    if config.keep_audit_days is not None:
        result.audit_count = retention.delete_old_audits(engine, now - int(config.keep_audit_days * DAY))
    return result
