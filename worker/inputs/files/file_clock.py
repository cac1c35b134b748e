"""How an export states its times, so that a report can state them in the same way."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo, available_timezones

from worker.readings import to_datetime

ROW_COUNTER_NAME = "row"

_UTC_OFFSET_SUFFIX = re.compile(r"\d:\d\d(?:[.,]\d+)? ?(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>[0-5]\d)?\s*$")


class TimeCounter(NamedTuple):
    """A count that stands for a time: `first_value` at the timestamp `origin`, and 1 more each `interval`."""

    name: str
    origin: int
    interval: float  # microseconds
    first_value: int


class FileClock(NamedTuple):
    timezone: str = "UTC"  # an IANA name, or an offset such as +02:00
    timezone_name: str = "UTC"  # for display
    counter: TimeCounter | None = None  # set if the file has row numbers or elapsed times, and no dates

    @classmethod
    def from_timezone(cls, timezone: str | None) -> Self:
        """Return the clock of an IANA time zone, by default UTC."""
        return cls(timezone or "UTC", timezone or "UTC")


def parse_utc_offset(cell: str) -> timedelta | None:
    """Return the offset at the end of a time such as 10:00:00+02:00, or None if it has none."""
    if not (match := _UTC_OFFSET_SUFFIX.search(cell)):
        return None
    offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
    return -offset if match["sign"] == "-" else offset


def infer_clock(offsets_by_timestamp: Mapping[int, timedelta]) -> FileClock:
    """Return a clock that has the given UTC offsets, or UTC if no time zone has them all."""
    offset_texts = sorted(map(_format_utc_offset, set(offsets_by_timestamp.values())))
    if not offset_texts or offset_texts == ["+00:00"]:
        return FileClock()
    timezone_name = " or ".join(f"UTC{text}" for text in offset_texts)
    if len(offset_texts) == 1:
        return FileClock(offset_texts[0], timezone_name)
    # The offsets change with daylight saving time. Any zone that agrees with them shows the same times.
    for timezone in sorted(available_timezones()):
        zone = ZoneInfo(timezone)
        if all(
            to_datetime(time).astimezone(zone).utcoffset() == offset for time, offset in offsets_by_timestamp.items()
        ):
            return FileClock(timezone, timezone_name)
    return FileClock()


def _format_utc_offset(offset: timedelta) -> str:
    hours, minutes = divmod(abs(offset) // timedelta(minutes=1), 60)
    return f"{'-' if offset < timedelta() else '+'}{hours:02}:{minutes:02}"
