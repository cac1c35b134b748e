"""Min-max downsampling of time series for charts."""

import numpy as np

from worker.readings import Float64Array, IndexArray, TimestampArray


def select_extreme_rows(times: TimestampArray, values: Float64Array, bucket_count: int) -> IndexArray:
    """Return the ascending indices of the rows that hold each column's minimum and maximum in each time bucket.

    `times` (rows,) is ascending, and `values` is (rows,) or (rows, columns). The buckets are of equal duration.
    The first and last rows are kept, as is one row of a bucket in which a column is all NaN, so that its line breaks.
    At most `2 * bucket_count * columns + 2` rows are returned, and all rows if there are at most `2 * bucket_count`.
    """
    row_count = len(times)
    if row_count <= 2 * bucket_count:
        return np.arange(row_count)
    bucket_duration = (int(times[-1]) - int(times[0])) // bucket_count + 1
    bucket_starts = np.unique(np.searchsorted(times, times[0] + bucket_duration * np.arange(bucket_count)))
    bucket_starts = bucket_starts[bucket_starts < row_count]
    bucket_sizes = np.diff(bucket_starts, append=row_count)
    selected_rows = [np.array([0, row_count - 1])]
    for column in values.reshape(row_count, -1).T:
        for reduction in (np.fmin, np.fmax):
            extremes = reduction.reduceat(column, bucket_starts)
            is_extreme = column == np.repeat(extremes, bucket_sizes)
            is_extreme[bucket_starts[np.isnan(extremes)]] = True
            extreme_rows = np.flatnonzero(is_extreme)
            selected_rows.append(extreme_rows[np.searchsorted(extreme_rows, bucket_starts)])
    return np.unique(np.concatenate(selected_rows))
