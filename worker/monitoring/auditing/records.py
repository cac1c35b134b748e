"""The results of an audit."""

from collections.abc import Mapping, Sequence

import msgspec

from worker.monitoring.messages import SensorContribution, Tier
from worker.readings import Float64Array, Readings, TimestampArray


class WindowContext(msgspec.Struct, frozen=True, eq=False):
    """The levels that an asset had before a window. A row at such a level is not a new finding."""

    preceding_windows: Sequence[Readings] = ()
    drift_offsets: Mapping[str, float] = frozendict()  # of open drift episodes, in sensor units


class Finding(msgspec.Struct, frozen=True):
    """Outlying rows from the timestamp `started` to `ended`, inclusive.

    `factor` and `tier` are those of the worst row, at the timestamp `peak`. `sensors` has every blamed sensor, the
    worst first, each with its own rows and its values at its own peak.
    """

    started: int
    ended: int
    peak: int
    row_count: int = msgspec.field(name="rows")
    factor: float  # 1 at the threshold, and roughly proportional to the fault's size
    tier: Tier
    sensors: tuple[SensorContribution, ...]
    summary: str


class AuditDiagnostics(msgspec.Struct, frozen=True, eq=False):
    """FOLOF's intermediate results, for a report. The rows are the audited ones, in time order."""

    sensors: tuple[str, ...]
    times: TimestampArray  # (rows,)
    factors: Float64Array  # (rows,): 1 at the threshold
    dof: Float64Array  # (rows,): DOF / AvgDOF
    pruning_threshold: float  # T: a row with a higher `dof` is a candidate
    elbow_costs: Float64Array  # the clustering cost for 1, 2, ... clusters
    sensor_weights: Float64Array  # (sensors,): entropy weights


class AuditResult(msgspec.Struct, frozen=True):
    asset: str
    row_count: int
    audited_count: int = 0  # rows with enough values; 0 means that the window was not audited, not that it is clean
    off_count: int = 0  # rows that were not audited because the asset was off or starting up
    cluster_count: int = 0
    candidate_count: int = 0
    threshold: float = 0.0  # on FOLOF's score
    findings: tuple[Finding, ...] = ()
    drift: dict[str, float] = {}  # each sensor's median residual against the model, in healthy standard deviations
    diagnostics: AuditDiagnostics | None = None

    @property
    def worst_finding(self) -> Finding | None:
        return max(self.findings, key=lambda finding: finding.factor, default=None)
