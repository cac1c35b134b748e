import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from worker.downsampling import select_extreme_rows


@given(st.lists(st.tuples(st.integers(0, 1000), st.floats(), st.floats()), max_size=60), st.integers(1, 8))
def test_select_extreme_rows_keeps_the_extremes_of_every_bucket(points, bucket_count):
    times = np.cumsum([point[0] for point in points], dtype=np.int64)
    values = np.array([point[1:] for point in points]).reshape(-1, 2)
    rows = select_extreme_rows(times, values, bucket_count)
    assert len(rows) <= 4 * bucket_count + 2
    assert (np.diff(rows) > 0).all()
    if not points:
        return
    assert (rows[0], rows[-1]) == (0, len(points) - 1)
    buckets = (times - times[0]) // ((times[-1] - times[0]) // bucket_count + 1)
    for bucket in np.unique(buckets):
        selected_values = values[rows[buckets[rows] == bucket]]
        for reduction in (np.fmin, np.fmax):
            np.testing.assert_array_equal(
                reduction.reduce(selected_values), reduction.reduce(values[buckets == bucket])
            )
