"""Detection of the stretches of a history in which a sensor repeats one value instead of measuring."""

import numpy as np

from worker.monitoring.profiling.runs import find_value_runs
from worker.readings import Float64Array

MIN_FROZEN_ROW_COUNT = 30
MIN_RUN_COUNT = 50  # a sensor that changes less often is a switch or a set point
MAX_FROZEN_STRETCH_COUNT = 5  # more runs of a similar length are normal for the sensor
FROZEN_LENGTH_FACTOR = 10  # of the longest normal run
SATURATION_FRACTION = 0.05  # of the range: a sensor that comes this near to a constant extreme saturates there
MIN_SATURATION_APPROACH_COUNT = 3


def find_frozen_stretches(values: Float64Array) -> list[tuple[int, slice]]:
    """Return the column and the rows of each frozen stretch in `values` (n, d)."""
    candidates = [
        (column, rows, value)
        for column, column_values in enumerate(np.ascontiguousarray(values.T))
        for rows, value in _find_long_runs(column_values)
    ]
    zero_runs = [(column, rows) for column, rows, value in candidates if value == 0]

    def is_at_rest(column: int, rows: slice) -> bool:
        """Zero is a level of rest if the sensor is there at other times, or another sensor leaves it with this one."""
        is_zero_elsewhere = np.count_nonzero(values[:, column] == 0) > np.count_nonzero(values[rows, column] == 0)
        return bool(is_zero_elsewhere) or any(
            other_column != column and abs(other_rows.stop - rows.stop) <= 2 for other_column, other_rows in zero_runs
        )

    return [(column, rows) for column, rows, value in candidates if value != 0 or not is_at_rest(column, rows)]


def _find_long_runs(column: Float64Array) -> list[tuple[slice, float]]:
    """Return the rows and the value of each run that is far longer than the others, unless the sensor saturates."""
    present_rows = np.flatnonzero(~np.isnan(column))
    values = column[present_rows]
    starts, lengths = find_value_runs(values)
    if len(starts) < MIN_RUN_COUNT:
        return []
    max_normal_length = np.sort(lengths)[-MAX_FROZEN_STRETCH_COUNT - 1]
    is_long = lengths >= max(FROZEN_LENGTH_FACTOR * max_normal_length, MIN_FROZEN_ROW_COUNT)
    runs = []
    for start, length in zip(starts[is_long].tolist(), lengths[is_long].tolist(), strict=True):
        value = float(values[start])
        distances = np.abs(values - value)
        approach_count = np.count_nonzero((distances > 0) & (distances < SATURATION_FRACTION * np.ptp(values)))
        if value not in (values.min(), values.max()) or approach_count < MIN_SATURATION_APPROACH_COUNT:
            runs.append((slice(int(present_rows[start]), int(present_rows[start + length - 1]) + 1), value))
    return runs
