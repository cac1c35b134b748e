"""Options and limits for reading an export. The command line imports this at startup: do not load Polars or NumPy."""

import re
from dataclasses import dataclass
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from worker.errors import InvalidInputError

MAX_COLUMN_COUNT = 5_000
MAX_LINE_LENGTH = 1_000_000  # characters
MAX_WORKBOOK_BYTES = 1_000_000_000  # uncompressed: a sheet can only be loaded whole
LABEL_ROLES = ("asset", "start", "end", "description", "sensor", "time", "anomaly")

_MICROSECONDS_PER_UNIT = frozendict(ms=1_000, s=1_000_000, m=60_000_000, h=3_600_000_000, d=86_400_000_000)


@dataclass(frozen=True)
class FileOptions:
    """One field per command-line option, as described in docs/files.md. An invalid value raises InvalidInputError."""

    timezone: str | None = None
    date_order: str | None = None
    time_format: str | None = None
    every: str | None = None
    start: str | None = None
    time_column: str | None = None
    asset_column: str | None = None
    tag_column: str | None = None
    split_tags: str | None = None
    keep: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    header_row: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    good: tuple[str, ...] = ()
    hold: bool = False
    skip_bad_rows: bool = False
    label_column: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise InvalidInputError(f"--date-order must be dmy, mdy or ymd, got {self.date_order!r}")
        if self.decimal not in (None, "point", "comma"):
            raise InvalidInputError(f"--decimal must be point or comma, got {self.decimal!r}")
        for role, name in self.label_column_names.items():
            if role not in LABEL_ROLES or not name:
                raise InvalidInputError(f"--label-column must be ROLE=NAME with a role in {LABEL_ROLES}, got {role!r}")
        if self.row_interval <= 0:
            raise InvalidInputError(f"--every must be a duration such as 100ms, 1s, 5m, 1h or 1d, got {self.every!r}")
        try:
            ZoneInfo(self.timezone or "UTC")
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise InvalidInputError(
                f"--timezone must be a time zone such as Europe/Berlin or UTC, got {self.timezone!r}"
            ) from None
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError, ValueError:
            raise InvalidInputError(
                f"--encoding must be a text encoding such as utf-8 or cp1251, got {self.encoding!r}"
            ) from None

    @property
    def label_column_names(self) -> dict[str, str]:
        """The names in `label_column`, by role."""
        return dict(assignment.partition("=")[::2] for assignment in self.label_column)

    @property
    def row_interval(self) -> int:
        """Microseconds between rows that are timestamped by their order; 0 if `every` is malformed."""
        match = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?(ms|s|m|h|d)", self.every or "1s")
        return round(float(match[1]) * _MICROSECONDS_PER_UNIT[match[2]]) if match else 0
