"""Parsing and formatting of durations, timestamps, numbers, counts and lists for display."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from worker.errors import InvalidInputError
from worker.readings import SECOND, TimeRange, to_datetime

MISSING_VALUE = "\N{EN DASH}"
MAX_SIGNIFICANT_DIGITS = 17  # distinguishes any two float64 values

_DURATION_PATTERN = re.compile(r"(?P<amount>\d{1,4}(?:\.\d+)?) ?(?P<unit>[smhdw])")
_TIMEDELTA_KEYWORDS = frozendict(s="seconds", m="minutes", h="hours", d="days", w="weeks")
_DISPLAY_UNITS = ((86_400, "days", "days"), (3600, "hours", "h"), (60, "minutes", "min"))  # seconds, name, abbreviation


def parse_duration(text: str) -> timedelta:
    """Parse a number followed by s, m, h, d or w. Raises InvalidInputError for any other `text`."""
    if not (match := _DURATION_PATTERN.fullmatch(text)):
        raise InvalidInputError(f"{text!r} is not a duration such as 30m, 8h or 2d")
    return timedelta(**{_TIMEDELTA_KEYWORDS[match["unit"]]: float(match["amount"])})


def format_duration(microseconds: float) -> str:
    """Format a duration for a sentence, such as "2.5 hours", in the largest unit that gives at least 2."""
    seconds = microseconds / SECOND
    for unit_seconds, unit_name, _ in _DISPLAY_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f}".removesuffix(".0") + f" {unit_name}"
    return f"{seconds:.3g} s"


def format_short_duration(duration: int | timedelta | None) -> str:
    """Format the magnitude of a duration for a table, such as "2.5 h". An integer is in microseconds."""
    if duration is None:
        return MISSING_VALUE
    seconds = abs(duration.total_seconds() if isinstance(duration, timedelta) else duration / SECOND)
    for unit_seconds, _, abbreviation in _DISPLAY_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{format_number(round(seconds / unit_seconds, 1), 2)} {abbreviation}"
    return f"{format_number(seconds, 1)} s"


def format_timestamp(timestamp: int | datetime | None) -> str:
    """Format a timestamp in UTC, truncated to the second."""
    if timestamp is None:
        return MISSING_VALUE
    utc_datetime = timestamp.astimezone(UTC) if isinstance(timestamp, datetime) else to_datetime(timestamp)
    return f"{utc_datetime:%Y-%m-%d %H:%M:%S}"


def format_time_range(time_range: TimeRange) -> str:
    """Format the first and last timestamps of a bounded range."""
    return f"{format_timestamp(time_range.start)} to {format_timestamp(time_range.last)}"


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` with at least `digits` significant digits, and without an exponent from 1e-4 up to 1e10."""
    if value is None or math.isnan(value):
        return MISSING_VALUE
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e10 else f"{value:.{digits}g}"


def format_deviation(value: float | None, expected: float | None, min_digits: int = 4) -> tuple[str, str]:
    """Format `value` and `expected` with the fewest digits, from `min_digits`, that show their difference."""
    digits = min_digits
    if value and expected and value != expected and math.isfinite(value - expected):
        # The last digit is worth at most a fifth of the difference.
        last_digit_exponent = math.floor(math.log10(abs(value - expected)) - math.log10(5))
        first_digit_exponent = math.floor(math.log10(max(abs(value), abs(expected))))
        digits = min(max(first_digit_exponent - last_digit_exponent + 1, min_digits), MAX_SIGNIFICANT_DIGITS)
    return format_number(value, digits), format_number(expected, digits)


def format_percent(fraction: float | None) -> str:
    if fraction is None:
        return MISSING_VALUE
    return "under 0.1%" if 0 < fraction < 0.001 else f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def pluralize(noun: str, count: float) -> str:
    """Append "s" to `noun` unless `count` is 1."""
    return noun if count == 1 else f"{noun}s"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 reading" or "1,200 readings"."""
    return f"{count:,} {pluralize(noun, count)}"


def split_words(text: str) -> tuple[str, ...]:
    """Return the case-folded words and numbers of `text`, so that "Pump 01" and "pump-1" compare equal."""
    return tuple(re.findall(r"[^\W\d_]+|[1-9]\d*|0(?!\d)", text.casefold()))


def format_list(names: Sequence[str], max_items: int = 12) -> str:
    """Join the first `max_items` of `names` with commas, followed by the number omitted."""
    omitted_count = len(names) - max_items
    return ", ".join(names[:max_items]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
