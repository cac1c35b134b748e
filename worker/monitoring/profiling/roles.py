"""Inference of each sensor's role from its values alone."""

import math

import numpy as np
from msgspec.structs import replace

from worker.monitoring.model.profile import Circle, SensorProfile
from worker.monitoring.profiling.runs import find_value_runs
from worker.monitoring.profiling.switches import MIN_SET_POINT_RUN_LENGTH
from worker.readings import Float64Array, Role

MIN_COUNTER_INCREASE_COUNT = 30
MAX_COUNTER_DECREASE_FRACTION = 0.15  # a counter that is reset each day and logged each hour has 0.04
CIRCLES = ((0.0, 360.0), (-180.0, 360.0), (0.0, math.tau), (-math.pi, math.tau))  # (start, period)
MIN_LEADER_RESULTANT = 0.8  # the mean resultant length of the difference between two angles that turn together
MAX_SWITCH_STATE_COUNT = 2
MAX_HELD_LEVEL_COUNT = 8
MAX_HELD_PRESENT_FRACTION = 0.5
MIN_SET_POINT_JUMP_FRACTION = 0.3  # of changes; a rounded measurement nearly always moves to an adjacent level
MIN_SET_POINT_DWELL_FRACTION = 0.9  # of the readings, in runs of at least MIN_SET_POINT_RUN_LENGTH
MAX_CONTROL_SPREAD = 0.1  # the standard deviation of a controlled sensor, as a fraction of its set point
MAX_CONTROL_ERROR = 0.3  # its mean error, in standard deviations


def infer_conversion(name: str, column: Float64Array, declared_role: Role | None) -> SensorProfile:
    """Return the profile of the raw `column` (n,) as a counter, an angle, a held switch or a plain measurement.

    `declared_role` replaces the inferred one.
    """
    values = column[~np.isnan(column)]
    if not len(values):
        return SensorProfile(name=name)
    if declared_role == "counter" or (not declared_role and _is_counter(values)):
        return SensorProfile(name=name, role="counter")
    if declared_role == "angle":
        return SensorProfile(name=name, role="angle", circle=_fit_circle(values, *_select_circle(values)))
    if not declared_role:
        outlier_count = len(values) // 1000
        low, high = np.sort(values)[[outlier_count, -outlier_count - 1]]
        for start, period in CIRCLES:
            fills_circle = -0.003 <= (low - start) / period < 0.02 and 0.98 < (high - start) / period <= 1.003
            if fills_circle and _wraps_around((values - start) / period):
                return SensorProfile(name=name, role="angle", circle=_fit_circle(values, start, period))
    if len(values) < MAX_HELD_PRESENT_FRACTION * len(column):
        if declared_role in ("switch", "set point"):
            return SensorProfile(name=name, role=declared_role, is_held=True)
        if not declared_role and _is_logged_on_change(column):
            return SensorProfile(name=name, role="switch", is_held=True)
    return SensorProfile(name=name)


def link_angles(sensors: list[SensorProfile], values: Float64Array) -> list[SensorProfile]:
    """Give each angle that turns with an earlier one that leader, so that both cross their seam in the same reading."""
    linked = list(sensors)
    leaders: list[tuple[int, Circle]] = []
    for column, sensor in enumerate(sensors):
        if not (circle := sensor.circle):
            continue
        for leader_column, leader_circle in leaders:
            resultant = _compute_resultant(values[:, column] - values[:, leader_column], circle.period)
            if circle.period == leader_circle.period and abs(resultant) >= MIN_LEADER_RESULTANT:
                offset = float(np.angle(resultant)) * circle.period / math.tau
                linked_circle = replace(circle, centre=offset, leader=sensors[leader_column].name)
                linked[column] = replace(sensor, circle=linked_circle)
                break
        else:
            leaders.append((column, circle))
    return linked


def infer_discrete_role(column: Float64Array) -> Role:
    """Return `switch` or `set point` if `column` (n,) holds discrete states, and otherwise `measurement`."""
    values = column[~np.isnan(column)]
    run_starts, run_lengths = find_value_runs(values)
    run_values = values[run_starts]
    levels = np.unique(run_values)
    if set(levels[: MAX_SWITCH_STATE_COUNT + 1].tolist()) <= {0, 1}:
        return "switch" if len(levels) == MAX_SWITCH_STATE_COUNT else "measurement"
    is_dwelling = run_lengths[run_lengths >= MIN_SET_POINT_RUN_LENGTH].sum() >= MIN_SET_POINT_DWELL_FRACTION * len(
        values
    )
    # A rounded measurement flickers between adjacent levels, in short runs.
    if len(levels) > 1 and is_dwelling and np.median(run_lengths) >= MIN_SET_POINT_RUN_LENGTH:
        steps = np.abs(np.diff(run_values))
        has_jumps = np.mean(steps > 1.5 * np.diff(levels).min()) >= MIN_SET_POINT_JUMP_FRACTION
        if has_jumps or run_lengths[1:-1].min(initial=len(values)) >= MIN_SET_POINT_RUN_LENGTH:
            return "set point"
    return "measurement"


def find_controlled_columns(values: Float64Array) -> dict[int, int]:
    """Return the column that varies closely around it, for each constant column of `values` (n, d) that has one."""
    minima = np.fmin.reduce(values)
    is_constant = minima == np.fmax.reduce(values)
    means = np.nanmean(values, 0)
    stds = np.where(is_constant, np.nan, np.nanstd(values, 0))
    controlled_columns = {}
    for column in np.flatnonzero(is_constant & (minima != 0) & (minima != 1)).tolist():
        errors = np.where(
            stds < MAX_CONTROL_SPREAD * abs(minima[column]), np.abs(means - minima[column]) / stds, np.inf
        )
        if errors.min() < MAX_CONTROL_ERROR:
            controlled_columns[column] = int(errors.argmin())
    return controlled_columns


def find_duplicates(values: Float64Array) -> dict[int, int]:
    """Return the earlier column with the same values, for each varying column of `values` (n, d) that has one."""
    first_columns: dict[bytes, int] = {}
    duplicates = {}
    for column, column_values in enumerate(values.T):
        is_varying = np.fmin.reduce(column_values) < np.fmax.reduce(column_values)
        if is_varying and (first := first_columns.setdefault(column_values.tobytes(), column)) != column:
            duplicates[column] = first
    return duplicates


def _is_counter(values: Float64Array) -> bool:
    """A counter decreases only by dropping to near its minimum. A tank that is emptied in one reading does so too."""
    differences = np.diff(values)
    increases = differences[differences > 0]
    decrease_rows = np.flatnonzero(differences < 0)
    if len(increases) < MIN_COUNTER_INCREASE_COUNT or values.min() < 0:
        return False
    if len(decrease_rows) > MAX_COUNTER_DECREASE_FRACTION * len(increases):
        return False
    is_reset = values[decrease_rows + 1] <= 0.5 * values[decrease_rows]
    # One decrease in a thousand may be a manual correction.
    return bool(np.count_nonzero(~is_reset) <= len(increases) // 1000)


def _wraps_around(turns: Float64Array) -> bool:
    """Return whether `turns`, in which the circle is 0 to 1, pass continuously from one end to the other."""
    steps = np.abs(np.diff(turns))
    wrap_rows = np.flatnonzero(steps > 0.75)
    # A machine that stops also jumps to zero, but always to the same level, or from well inside the circle.
    low_ends = np.minimum(turns[wrap_rows], turns[wrap_rows + 1])
    is_crossing = len(wrap_rows) >= 2 and np.ptp(turns[turns < 0.25]) > 0.03 and len(np.unique(low_ends)) > 1
    return bool(is_crossing and len(wrap_rows) > np.count_nonzero(np.abs(steps - 0.5) < 0.1))


def _select_circle(values: Float64Array) -> tuple[float, float]:
    """Return the smallest of CIRCLES that contains nearly all `values`, or else the first."""
    low, high = np.quantile(values, [0.01, 0.99])
    fitting = [(start, period) for start, period in CIRCLES if start <= low and high <= start + period]
    return min(fitting, key=lambda circle: circle[1], default=CIRCLES[0])


def _fit_circle(values: Float64Array, start: float, period: float) -> Circle:
    mean_angle = float(np.angle(_compute_resultant(values, period))) * period / math.tau
    return Circle(start, period, centre=start + (mean_angle - start) % period)


def _compute_resultant(angles: Float64Array, period: float) -> complex:
    """Return the mean of the unit vectors of the `angles` that are not NaN."""
    present_angles = angles[~np.isnan(angles)]
    return complex(np.exp(1j * math.tau / period * present_angles).sum() / max(len(present_angles), 1))


def _is_logged_on_change(column: Float64Array) -> bool:
    """Return whether the sparse `column` has a few integer states, and is not just a short stretch of dense values."""
    present_rows = np.flatnonzero(~np.isnan(column))
    levels = np.unique(column[present_rows])
    is_discrete = 1 < len(levels) <= MAX_HELD_LEVEL_COUNT and (levels == levels.round()).all()
    return bool(is_discrete and np.median(np.diff(present_rows)) > 1)
