"""Parses time cells into timestamps. The format is detected once per file, and an ambiguous format is rejected."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import polars as pl

from worker.errors import InvalidInputError
from worker.inputs.files import column_names
from worker.inputs.files.column_names import to_name_key
from worker.inputs.files.file_clock import TimeCounter
from worker.inputs.files.format_detection import TIME_OF_DAY, infer_time_format, is_number_like
from worker.inputs.files.options import FileOptions
from worker.readings import DAY, EPOCH, HOUR, MINUTE, SECOND
lazy from worker.inputs.timestamps import convert_epoch_counts  # loads Numba, which most files do not need

# The columns of a parsed frame.
TIME = "time"  # microseconds since 1970; null if the cell could not be parsed
IS_UTC = "is_utc"  # false where TIME is a local time that still needs a time zone

_MIN_TIME = -25_567 * DAY  # the year 1900
_MAX_TIME = 84_006 * DAY  # the year 2200
_EPOCH_SERIAL_DAY = 25_569  # the spreadsheet serial number of 1970-01-01
# 1970-01-01 in Windows' ticks of 100 ns: a FILETIME counts from 1601 in UTC, and .NET from the year 1 in local time.
_EPOCH_TICKS = frozendict(filetime=116_444_736_000_000_000, ticks=621_355_968_000_000_000)
_TICKS_PER_MICROSECOND = 10
_ZONE_ABBREVIATION = r"(?:\d|[AP]M) ([A-Z]{1,3}T)\s*$"
_MAX_FORMATS_PER_CHUNK = 40
_NUMERIC_DATE = r"(?:^|\s)(\d{1,2}(?:[-/]|\. ?)\d{1,2}(?:[-/]|\. ?)(?:\d{4}|\d{2}))"
_MICROSECONDS_PER_UNIT = frozendict(ns=0.001, us=1, ms=1000, min=MINUTE, minutes=MINUTE, h=HOUR, hr=HOUR, hours=HOUR)
_ZONE_IN_FORMAT = re.compile(r"%[:#]*z|%[+s]|(?i:(?<!%)z|utc|gmt)")
_ZONE_IN_NAME = re.compile(r"(?i)(?<![a-z])(utc|gmt) ?((?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?![a-z])")


class TimeColumnParser:
    """Parses one time column into frames of TIME and IS_UTC.

    `representation` is "dates", "times of day", "epoch", "filetime", "ticks", "serial", "seconds" or a strftime format.
    """

    def __init__(self, name: str, chunks: Iterator[pl.Series], options: FileOptions) -> None:
        """Detect the format. `chunks` start at the first row, and are consumed until the date order is unambiguous."""
        self._name = name
        self._options = options
        self._date_order = options.date_order
        name_match = column_names.TIME.fullmatch(to_name_key(name))
        self._microseconds_per_unit = _MICROSECONDS_PER_UNIT.get(name_match["unit"] if name_match else "", SECOND)
        first_chunk = next(chunks)
        self._has_zone_abbreviations = (
            first_chunk.dtype == pl.String
            and not options.time_format
            and first_chunk.head(1000).str.contains(_ZONE_ABBREVIATION).any()
        )
        first_chunk = self._replace_zone_abbreviations(first_chunk)
        if first_chunk.dtype == pl.Datetime:
            self.representation = "dates"
        else:
            self.representation = options.time_format or self._detect_representation(first_chunk.cast(pl.String))
        is_relative = self.representation in ("seconds", "times of day")
        self._start_time, self._is_start_utc = parse_start_option(options) if is_relative else (0, False)
        if self.representation == "dates" and first_chunk.dtype == pl.String and not self._date_order:
            self._date_order = self._detect_date_order(first_chunk, chunks)

    def describe_format(self) -> str:
        """Describe the detected format for the user; empty for a date that needs no explanation."""
        return {
            "dates": {"dmy": "day first", "mdy": "month first"}.get(self._date_order or "", ""),
            "seconds": "counted from the start",
            "serial": "a spreadsheet's serial days",
        }.get(self.representation, self.representation)

    def parse_cells(self, cells: pl.Series) -> pl.DataFrame:
        """Parse `cells`, applying a UTC offset in the column's name to those that have none."""
        frame = self._parse_by_representation(self._replace_zone_abbreviations(cells))
        if (utc_offset := self.get_named_utc_offset()) is None:
            return frame
        utc_time = pl.when(IS_UTC).then(TIME).otherwise(pl.col(TIME) - utc_offset)
        return frame.with_columns(utc_time, pl.lit(True).alias(IS_UTC))

    def get_named_utc_offset(self) -> int | None:
        """Return the microseconds by which a name such as "time (UTC+2)" says that the cells are ahead of UTC."""
        if not (zone := _ZONE_IN_NAME.search(self._name)):
            return None
        sign = -1 if zone["sign"] == "-" else 1
        return sign * (int(zone["hours"] or 0) * HOUR + int(zone["minutes"] or 0) * MINUTE)

    def get_elapsed_time_counter(self) -> TimeCounter | None:
        """Return the meaning of the cells if they are elapsed times with no --start."""
        if self.representation != "seconds" or self._options.start:
            return None
        return TimeCounter(self._name, self._start_time, self._microseconds_per_unit, 0)

    def is_date_only(self, cell: str) -> bool:
        """Whether `cell` is a date without a time of day."""
        if self.representation == "serial":
            return cell.isdigit()
        time_format = infer_time_format(cell, "dmy")
        return time_format is not None and "%H" not in time_format and "%I" not in time_format

    def _replace_zone_abbreviations(self, cells: pl.Series) -> pl.Series:
        """Replace a suffix such as CDT with its UTC offset in --timezone. By itself, CST is ambiguous."""
        if not self._has_zone_abbreviations:
            return cells
        zone = ZoneInfo(self._options.timezone or "UTC")
        seasons = [datetime(year, month, 1, tzinfo=zone) for year in range(2000, 2040) for month in (1, 7)]
        offsets = {season.tzname(): f"{season:%z}" for season in seasons} | {"GMT": "+0000"}
        for abbreviation in cells.str.extract(_ZONE_ABBREVIATION).drop_nulls().unique(maintain_order=True):
            if abbreviation not in offsets:
                raise InvalidInputError(
                    f"column {self._name!r} has times in {abbreviation}: specify the --timezone that uses this "
                    "abbreviation, such as America/Chicago for CST and CDT"
                )
            cells = cells.str.replace(rf" {abbreviation}\s*$", f" {offsets[abbreviation]}")
        return cells

    def _parse_by_representation(self, cells: pl.Series) -> pl.DataFrame:
        if isinstance(cells.dtype, pl.Datetime):
            return _build_time_frame(cells.dt.epoch("us"), is_utc=cells.dtype.time_zone is not None)
        match self.representation:
            case "epoch":
                return _build_time_frame(_parse_epoch_counts(cells), is_utc=True)
            case "filetime" | "ticks":
                ticks = cells.cast(pl.String).str.strip_chars().cast(pl.Int64, strict=False)
                times = (ticks - _EPOCH_TICKS[self.representation]) // _TICKS_PER_MICROSECOND
                return _build_time_frame(times, is_utc=self.representation == "filetime")
            case "serial":
                milliseconds = _round_to_integers((_parse_floats(cells) - _EPOCH_SERIAL_DAY) * (DAY // 1000))
                return _build_time_frame(milliseconds * 1000, is_utc=False)
            case "seconds":
                elapsed = _round_to_integers(_parse_floats(cells) * self._microseconds_per_unit)
                return _build_time_frame(elapsed + self._start_time, is_utc=self._is_start_utc)
            case "times of day":
                start_date = EPOCH.date() + timedelta(days=self._start_time // DAY)
                return _parse_mixed_formats(f"{start_date} " + cells.cast(pl.String).str.strip_chars(), None)
            case "dates":
                return _parse_mixed_formats(cells.cast(pl.String), self._date_order)
            case time_format:
                return _parse_with_format(cells.cast(pl.String).str.strip_chars(), time_format)

    def _detect_representation(self, chunk: pl.Series) -> str:
        cells = [cell.strip() for cell in chunk.drop_nulls().gather_every(max(1, len(chunk) // 40)) if cell.strip()]

        def is_majority(matches: list[object]) -> bool:
            return 2 * sum(map(bool, matches)) > len(cells)

        if is_majority([TIME_OF_DAY.fullmatch(cell) for cell in cells]):
            if not self._options.start:
                raise InvalidInputError(
                    f"column {self._name!r} has times such as {cells[0]!r} but no date: specify --start DATE"
                )
            return "times of day"
        if is_majority([infer_time_format(cell, "dmy") for cell in cells]):
            return "dates"
        if not is_majority([is_number_like(cell) for cell in cells]):
            raise InvalidInputError(
                f"{next(iter(cells), '')[:40]!r} in column {self._name!r} is not a full date in a supported format: "
                "specify --time-format, such as '%d.%m.%Y %H:%M', or a fixed row interval with --every, such as 1h"
            )
        return self._detect_numeric_representation(cells, len(chunk))

    def _detect_numeric_representation(self, cells: list[str], row_count: int) -> str:
        numbers = _parse_floats(pl.Series(cells)).drop_nulls().sort()
        median = numbers[len(numbers) // 2] if len(numbers) else 0
        for representation, epoch_ticks in _EPOCH_TICKS.items():
            if 0 < (median - epoch_ticks) // _TICKS_PER_MICROSECOND < _MAX_TIME:
                return representation
        if 1e17 < median < 7e17:  # nanoseconds before 1992, or ticks from an unknown origin
            raise InvalidInputError(
                f"{cells[0]!r} in column {self._name!r} is not a Unix timestamp: specify --every, such as 1s"
            )
        if median >= 1e8 and numbers[0] > median / 100:
            return "epoch"
        if not 20_000 < median < 80_000 or numbers[0] < 1000 or self._microseconds_per_unit != SECOND:
            return "seconds"
        is_ambiguous = (numbers % 1 == 0).all() or numbers[-1] - numbers[0] >= row_count / 100 + 3660
        if is_ambiguous and to_name_key(self._name) not in ("date", "datum", "start", "startdate"):
            raise InvalidInputError(
                f"{cells[0]!r} in column {self._name!r} could be days or seconds: "
                "specify --time-format serial or --time-format seconds"
            )
        return "serial"

    def _detect_date_order(self, chunk: pl.Series | None, remaining_chunks: Iterator[pl.Series]) -> str | None:
        """Return the order under which the most dates are valid, or None if the column has no all-numeric dates."""
        dates_by_order: dict[str, dict[str, date | None]] = {"dmy": {}, "mdy": {}, "ymd": {}}
        best_orders: list[str] = []
        while chunk is not None and len(best_orders) != 1:
            if not best_orders and not chunk.head(1000).str.contains(_NUMERIC_DATE).any():
                return None
            for text in chunk.str.extract(_NUMERIC_DATE).drop_nulls().unique(maintain_order=True).head(5000):
                for order, dates in dates_by_order.items():
                    dates[text] = _parse_date(text, order)
            best_orders = _find_best_orders(dates_by_order)
            chunk = next(remaining_chunks, None) if len(best_orders) > 1 else None
        for text, parsed_date in dates_by_order[best_orders[0]].items():
            for order in best_orders:
                if (other_date := dates_by_order[order][text]) != parsed_date:
                    raise InvalidInputError(
                        f"{text!r} in column {self._name!r} could be {parsed_date} or {other_date}, and no row "
                        f"resolves the ambiguity: specify --date-order {' or '.join(best_orders)}"
                    )
        return best_orders[0]


def combine_time_columns(frame: pl.DataFrame, columns: tuple[int, ...]) -> pl.Series:
    """Join `ColumnLayout.time_columns` into one series for a TimeColumnParser."""
    if len(columns) == 1:
        return frame.to_series(columns[0])
    components = [pl.nth(column).cast(pl.String).str.strip_chars() for column in columns]
    if len(components) > 2:
        padded = [component.str.strip_suffix(".0").str.zfill(2) for component in components]
        return frame.select(pl.format("{}-{}-{} {}:{}:{}"[: 3 * len(components) - 1], *padded)).to_series()
    date_text, time_of_day = components
    epoch_day = date_text.str.extract(r"^(\d{5})(?:\.0)?$").cast(pl.Int32, strict=False) - _EPOCH_SERIAL_DAY
    date_text = pl.coalesce(epoch_day.cast(pl.Date).cast(pl.String), date_text)
    return frame.select(date_text.str.replace(r"[T ]0?0:00(:00.*)?$", "") + " " + time_of_day).to_series()


def parse_start_option(options: FileOptions) -> tuple[int, bool]:
    """Return (timestamp, is_utc) of the first row of a file that has no dates."""
    return parse_single_time(options.start or "2000-01-01", options.date_order)


def parse_single_time(text: str, date_order: str | None) -> tuple[int, bool]:
    """Return (timestamp, is_utc). Raises InvalidInputError if `text` is invalid or ambiguous."""
    orders = [date_order] if date_order else ["dmy", "mdy"]
    results = {_parse_mixed_formats(pl.Series([text]), order).row(0) for order in orders}
    valid_results = [(timestamp, is_utc) for timestamp, is_utc in results if timestamp is not None]
    if len(valid_results) != 1:
        raise InvalidInputError(f"{text!r} is not an unambiguous date: write it as 2026-03-13 or 2026-03-13T10:00:00")
    return valid_results[0]


def _find_best_orders(dates_by_order: dict[str, dict[str, date | None]]) -> list[str]:
    valid_dates = {order: list(filter(None, dates.values())) for order, dates in dates_by_order.items()}
    max_valid_count = max(map(len, valid_dates.values()))
    best_orders = [order for order, dates in valid_dates.items() if len(dates) == max_valid_count]
    # With two-digit years, an order in which most successive dates differ in year has mistaken the day for the year.
    plausible_orders = [
        order
        for order in best_orders
        if 2 * sum(first.year != second.year for first, second in pairwise(valid_dates[order])) < max_valid_count
    ]
    return plausible_orders or best_orders


def _parse_mixed_formats(cells: pl.Series, date_order: str | None) -> pl.DataFrame:
    """Parse with the first cell's format, which covers most files, then with the formats of the cells that remain."""
    first_cell = cells.drop_nulls().head(1)
    first_format = infer_time_format(first_cell[0], date_order) if len(first_cell) else None
    frame = _parse_with_format(cells, first_format or "%F")
    if frame[TIME].null_count() == cells.null_count():
        return frame
    unparsed_rows = (frame[TIME].is_null() & cells.is_not_null()).arg_true()
    unparsed_cells = cells.gather(unparsed_rows).str.replace_all(r"\s+", " ").str.strip_chars()
    signatures = unparsed_cells.str.replace_all(r"\d", "1").str.replace_all("[A-Za-z]{3,9}", "x")
    examples = unparsed_cells.filter(signatures.is_first_distinct()).head(25 * _MAX_FORMATS_PER_CHUNK)
    time_formats = list(dict.fromkeys(filter(None, (infer_time_format(cell, date_order) for cell in examples))))
    times, is_utc = frame.get_columns()
    for time_format in time_formats[:_MAX_FORMATS_PER_CHUNK]:
        parsed = _parse_with_format(unparsed_cells, time_format)
        is_parsed = parsed[TIME].is_not_null()
        times.scatter(unparsed_rows.filter(is_parsed), parsed[TIME].filter(is_parsed))
        is_utc.scatter(unparsed_rows.filter(is_parsed), parsed[IS_UTC].filter(is_parsed))
        unparsed_rows = unparsed_rows.filter(~is_parsed)
        unparsed_cells = unparsed_cells.filter(~is_parsed)
    return pl.DataFrame([times, is_utc])


def _parse_with_format(cells: pl.Series, time_format: str) -> pl.DataFrame:
    if re.search("%[HI]", time_format) and "%M" not in time_format:  # Polars requires minutes with hours
        cells = "00 " + cells
        time_format = "%M " + time_format
    try:
        datetimes = cells.str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
    except pl.exceptions.PolarsError as error:
        first_line = str(error).partition("\n")[0]
        raise InvalidInputError(f"cannot parse times with the format {time_format!r}: {first_line}") from None
    return _build_time_frame(datetimes.dt.epoch("us"), is_utc=bool(_ZONE_IN_FORMAT.search(time_format)))


def _build_time_frame(times: pl.Series, is_utc: bool) -> pl.DataFrame:
    """Out-of-range times become null. That also catches a two-digit year that was parsed as a full year."""
    time = pl.col(TIME)
    time_in_range = pl.when(time > _MIN_TIME, time < _MAX_TIME).then(time)
    return times.to_frame(TIME).with_columns(time_in_range, pl.lit(is_utc).alias(IS_UTC))


def _parse_date(text: str, date_order: str) -> date | None:
    with suppress(ValueError, re.error):
        if not (date_order == "ymd" and text[-4:].isdigit()):
            return datetime.strptime(text, infer_time_format(text, date_order) or "").date()  # noqa: DTZ007
    return None


def _parse_floats(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        cells = cells.str.strip_chars().str.replace(",", ".", literal=True)
    return cells.cast(pl.Float64, strict=False).fill_nan(None)


def _round_to_integers(floats: pl.Series) -> pl.Series:
    return floats.clip(-8e15, 8e15).round().cast(pl.Int64)


def _parse_epoch_counts(cells: pl.Series) -> pl.Series:
    floats = _parse_floats(cells).fill_null(0)
    is_valid = floats.is_between(1e8, 9e18)
    integers = (cells.str.strip_chars() if cells.dtype == pl.String else cells).cast(pl.Int64, strict=False)
    # Integers are preferred, because a float cannot represent a nanosecond count exactly.
    is_integral = not cells.dtype.is_float() and not (is_valid & integers.is_null()).any()
    counts = (integers.fill_null(0) if is_integral else floats).clip(0, 9 * 10**18)
    return pl.Series(convert_epoch_counts(counts.to_numpy())).set(~is_valid, None)
