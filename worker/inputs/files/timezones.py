"""Converts local times to UTC, including the hours that daylight saving time (DST) skips or repeats."""

from collections.abc import Collection
from datetime import datetime
from zoneinfo import ZoneInfo

import polars as pl

from worker.inputs.files.options import FileOptions
from worker.inputs.files.time_parsing import IS_UTC, TIME, parse_single_time
from worker.readings import DAY, MINUTE, to_datetime, to_timestamp

_QUARTER_HOUR = 15 * MINUTE
# Together, these zones have DST transitions at the same local hours as nearly every zone that observes DST.
_REPRESENTATIVE_DST_ZONES = (
    "Europe/London",
    "Europe/Berlin",
    "Europe/Athens",
    "America/New_York",
    "Australia/Sydney",
    "America/Santiago",
)


def split_transition_rows(frame: pl.DataFrame, timezone: str | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the unambiguous rows converted to UTC, and the unconverted rows that may lie in a DST transition."""
    in_transition = _compute_transition_mask(frame, [timezone] if timezone else _REPRESENTATIVE_DST_ZONES)
    in_transition &= ~frame[IS_UTC]
    unambiguous = frame.filter(~in_transition) if in_transition.any() else frame
    if timezone:
        unambiguous = unambiguous.with_columns(build_utc_expression(timezone, pl.lit("earliest")))
    return unambiguous, frame.filter(in_transition)


def build_fold_expression(series_column: str) -> pl.Expr:
    """True for rows in the second occurrence of a repeated hour (`datetime.fold`), per series and day.

    That occurrence starts where the time decreases. In a file sorted by local time, it is each duplicate time.
    """
    time = pl.col(TIME)
    is_after_decrease = (time.diff().fill_null(0) < 0).cum_sum() > 0
    is_fold = pl.when(is_after_decrease.any()).then(is_after_decrease).otherwise(~time.is_first_distinct())
    return is_fold.over(series_column, time // DAY)


def build_utc_expression(timezone: str | None, ambiguous: pl.Expr) -> pl.Expr:
    """TIME in UTC, or null if DST skips it. `ambiguous` is "earliest", "latest" or "null", as in Polars."""
    local = pl.col(TIME).cast(pl.Datetime("us"))
    aware = local.dt.replace_time_zone(timezone, ambiguous=ambiguous, non_existent="null")
    return pl.when(IS_UTC).then(TIME).otherwise(aware.dt.epoch("us")).alias(TIME)


def parse_option_timestamp(text: str, options: FileOptions) -> int:
    """Parse a command-line date with the file's time zone and date order, and return its UTC timestamp."""
    return convert_to_utc(*parse_single_time(text, options.date_order), options)


def convert_to_utc(timestamp: int, is_utc: bool, options: FileOptions) -> int:
    if is_utc:
        return timestamp
    return to_timestamp(to_naive_datetime(timestamp).replace(tzinfo=ZoneInfo(options.timezone or "UTC")))


def to_naive_datetime(timestamp: int) -> datetime:
    return to_datetime(timestamp).replace(tzinfo=None)


def _compute_transition_mask(frame: pl.DataFrame, timezones: Collection[str]) -> pl.Series:
    quarter_hours = frame[TIME] // _QUARTER_HOUR * _QUARTER_HOUR
    distinct = quarter_hours.rle().struct.field("value").to_frame(TIME).with_columns(pl.lit(False).alias(IS_UTC))
    is_transition = pl.any_horizontal(build_utc_expression(zone, pl.lit("null")).is_null() for zone in timezones)
    return quarter_hours.is_in(distinct.filter(is_transition)[TIME].implode())
