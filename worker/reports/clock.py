"""Display of times as the input file states them: in its time zone, or as row numbers if it has no times."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from worker.formatting import MISSING_VALUE, format_count, format_short_duration
from worker.inputs.files.file_clock import ROW_COUNTER_NAME, FileClock
from worker.readings import MICROSECOND, to_datetime, to_timestamp
from worker.reports.chart_data import MICROSECONDS_PER_MILLISECOND, Chart

_UTC_TIME_PATTERN = re.compile(r"\b(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)( UTC)?\b")


class ClockFormatter:
    def __init__(self, clock: FileClock) -> None:
        self._clock = clock
        self._counter = clock.counter
        self._zone = _parse_timezone(clock.timezone)

    def describe(self) -> str:
        """Return a sentence that tells a reader how times are shown."""
        if self._counter is None:
            return f"Times are in {self._clock.timezone_name}."
        if self._counter.name == ROW_COUNTER_NAME:
            return "The file has no times, so each asset's data rows are numbered from 1."
        return f"Times are the values of the file's column {self._counter.name}."

    def format_time(self, time: int | datetime | None) -> str:
        """Format a timestamp, with any fraction of a second."""
        if time is None:
            return MISSING_VALUE
        timestamp = to_timestamp(time) if isinstance(time, datetime) else int(time)
        if self._counter:
            digits = 0 if self._counter.name == ROW_COUNTER_NAME else 6
            return f"{self._counter.name} {round(self._convert_to_count(timestamp), digits):,.15g}"
        return f"{to_datetime(timestamp).astimezone(self._zone):%Y-%m-%d %H:%M:%S.%f}".rstrip("0").removesuffix(".")

    def format_duration(self, duration: timedelta) -> str:
        """Format the magnitude of `duration`."""
        if self._counter and self._counter.name == ROW_COUNTER_NAME:
            return format_count(round(abs(duration) / MICROSECOND / self._counter.interval), ROW_COUNTER_NAME)
        return format_short_duration(duration)

    def localize_text(self, text: str) -> str:
        """Convert the UTC times in a stored sentence, such as a line of the training report."""
        return _UTC_TIME_PATTERN.sub(self._localize_match, text)

    def localize_chart(self, chart: Chart) -> Chart:
        """Return a time chart with this clock on its x axis."""
        if self._counter is None:
            return replace(chart, timezone=self._clock.timezone, timezone_name=self._clock.timezone_name)

        def convert(milliseconds: float) -> float:
            return round(self._convert_to_count(round(milliseconds * MICROSECONDS_PER_MILLISECOND)), 6)

        return replace(
            chart,
            x_label=self._counter.name,
            x=list(map(convert, chart.x)),
            x_range=chart.x_range and (convert(chart.x_range[0]), convert(chart.x_range[1])),
            marks=[replace(mark, start=convert(mark.start), end=convert(mark.end)) for mark in chart.marks],
        )

    def _convert_to_count(self, timestamp: int) -> float:
        assert self._counter
        return self._counter.first_value + (timestamp - self._counter.origin) / self._counter.interval

    def _localize_match(self, match: re.Match[str]) -> str:
        try:
            return self.format_time(datetime.fromisoformat(match["time"]).replace(tzinfo=UTC))
        except ValueError, OverflowError:  # part of a sensor's name that only looks like a time
            return match[0]


def _parse_timezone(name: str) -> tzinfo:
    if name.startswith(("+", "-")):
        return datetime.strptime(name, "%z").tzinfo or UTC
    return ZoneInfo(name)
