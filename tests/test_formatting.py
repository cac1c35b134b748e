"""Parsing and formatting for display."""

from datetime import timedelta

import pytest

from worker.errors import InvalidInputError
from worker.formatting import (
    format_count,
    format_deviation,
    format_duration,
    format_list,
    format_short_duration,
    format_time_range,
    parse_duration,
)
from worker.readings import DAY, MINUTE, SECOND, TimeRange


@pytest.mark.parametrize(("text", "seconds"), [("30m", 1800), ("1.5 h", 5400), ("0s", 0), ("1w", 604_800)])
def test_parse_duration_converts_units(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["", "30", "-1h", "2 days", "10000d"])
def test_parse_duration_rejects_invalid_text(text):
    with pytest.raises(InvalidInputError, match="is not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("duration", "expected", "expected_short"),
    [
        (119 * SECOND, "119 s", "119 s"),
        (2 * MINUTE, "2 minutes", "2 min"),
        (150 * MINUTE, "2.5 hours", "2.5 h"),
        (1200 * DAY, "1,200 days", "1,200 days"),
    ],
)
def test_duration_uses_largest_unit_that_gives_at_least_two(duration, expected, expected_short):
    assert format_duration(duration) == expected
    assert format_short_duration(duration) == expected_short


def test_format_time_range_shows_last_included_second():
    assert format_time_range(TimeRange(0, MINUTE)) == "1970-01-01 00:00:00 to 1970-01-01 00:00:59"


def test_format_count_pluralizes_noun():
    assert [format_count(count, "row") for count in (0, 1, 1200)] == ["0 rows", "1 row", "1,200 rows"]


def test_format_list_counts_omitted_items():
    assert format_list(["a", "b"], max_items=2) == "a, b"
    assert format_list(["a", "b", "c"], max_items=2) == "a, b and 1 more"


@pytest.mark.parametrize(
    ("value", "expected", "texts"),
    [
        (24.123456, 31.8, ("24.12", "31.8")),
        (50.0031, 49.9999, ("50.0031", "49.9999")),
        (101_325.42, 101_325.01, ("101325.42", "101325.01")),
        (0.0, 1e-7, ("0", "1e-07")),
        (3.0, None, ("3", "\N{EN DASH}")),
    ],
)
def test_format_deviation_shows_the_difference(value, expected, texts):
    assert format_deviation(value, expected) == texts
