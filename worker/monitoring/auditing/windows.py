"""The length of an asset's audit windows. A window starts at a multiple of its length."""

from worker.readings import DAY, HOUR, MINUTE, TimeRange

PRECEDING_WINDOW_COUNT = 7  # with windows of a day, this includes the same day of the previous week
MIN_READINGS_BY_WINDOW_LENGTH = frozendict(
    {MINUTE: 1000, 10 * MINUTE: 1000, HOUR: 1000, 6 * HOUR: 1000, DAY: 100, 7 * DAY: 0}
)


def get_window_length(sample_interval: int | None) -> int:
    """Return the shortest length that holds enough readings, or an hour if `sample_interval` is None.

    Both are in microseconds.
    """
    if sample_interval is None:
        return HOUR
    return next(
        length
        for length, min_reading_count in MIN_READINGS_BY_WINDOW_LENGTH.items()
        if length >= min_reading_count * sample_interval
    )


def list_preceding_windows(window: TimeRange) -> list[TimeRange]:
    """Return the time ranges of the windows whose levels an audit of `window` allows for."""
    starts = range(window.start - PRECEDING_WINDOW_COUNT * window.duration, window.start, window.duration)
    return [TimeRange(start, start + window.duration) for start in starts]
