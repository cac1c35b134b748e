"""The `storage` and `retraining` sections of the settings."""

from typing import Annotated

from pydantic import Field

from worker.config_section import config_section


@config_section
class StorageConfig:
    """How long readings, models and audits are retained, and when readings are audited."""

    keep_days: Annotated[float, Field(gt=0, le=36_500)] = 35
    """Days after their arrival that stored readings are deleted."""
    keep_model_days: Annotated[float, Field(gt=0, le=36_500)] | None = None
    """Days after its last use that a model is deleted, unless a rollback, gate or episode needs it. Default: never."""
    keep_audit_days: Annotated[float, Field(gt=0, le=36_500)] | None = None
    """Days after which an audit is deleted, unless it has stored readings or overlaps an episode. Default: never."""
    audit_idle: Annotated[float, Field(gt=0, le=86_400)] = 60
    """Seconds without a new reading after which a window is audited, even if event time has not passed its end."""


@config_section
class RetrainingConfig:
    """Which stored readings `plantwatch retrain` uses, and when it needs approval."""

    days: Annotated[float, Field(gt=0, le=36_500)] = 28
    """Days of stored readings to train on, counted back from each asset's newest."""
    max_drift: Annotated[float, Field(gt=0)] = 1.0
    """Standard deviations that a sensor may move from the last approved model before a candidate is held."""
