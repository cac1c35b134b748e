"""The JSON that static/chart.js draws. Times are in milliseconds since the Unix epoch, as in JavaScript."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np
from markupsafe import Markup

from worker.downsampling import select_extreme_rows
from worker.readings import Float64Array, TimeRange, TimestampArray

STATIC_DIRECTORY = Path(__file__).with_name("static")
# Relative to STATIC_DIRECTORY, in loading order.
CHART_SCRIPTS = ("uplot/uPlot.iife.min.js", "chart.js")
CHART_STYLE_SHEETS = ("uplot/uPlot.min.css", "chart.css")

MICROSECONDS_PER_MILLISECOND = 1000
DEFAULT_BUCKET_COUNT = 1000
MAX_MAGNITUDE = 1e100  # larger values overflow the axis arithmetic
SCORE_DIGITS = 4
RANGE_DIGITS = 5  # the significant digits kept of a sensor's plotted range

type ChartValues = list[float | None]


class ChartLine(msgspec.Struct, frozen=True, omit_defaults=True):
    """`band` is the half-width of a shaded band around the line: one value, or one for each point."""

    label: str
    values: ChartValues
    style: Literal["actual", "expected", "threshold"] = "actual"
    band: float | ChartValues | None = None


class ChartMark(msgspec.Struct, frozen=True, omit_defaults=True):
    """A shaded x range. `style` is a CSS class and its name in the legend; `label` is shown under the cursor."""

    start: float
    end: float
    style: str
    label: str = ""
    href: str | None = None

    @classmethod
    def from_range(cls, time_range: TimeRange, style: str, label: str = "", href: str | None = None) -> Self:
        return cls(to_milliseconds(time_range.start), to_milliseconds(time_range.last), style, label, href)


class Chart(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    title: str
    x: list[float]  # ascending
    lines: Sequence[ChartLine]
    marks: Sequence[ChartMark] = ()  # in drawing order
    is_logarithmic: bool = False
    x_label: str | None = None  # if set, x is a plain number with this name, and not a time
    x_range: tuple[float, float] | None = None  # the initial view; by default the range of x
    timezone: str | None = None  # an IANA name or an offset such as +02:00; by default the viewer's
    timezone_name: str | None = None  # shown in place of `timezone`
    group: str | None = None  # charts of one group share their cursor and view
    url: str | None = None  # answers ?start=...&end=... (ISO 8601) with the Chart of that range


def to_milliseconds(timestamp: int) -> float:
    return timestamp / MICROSECONDS_PER_MILLISECOND


def build_score_chart(
    title: str,
    times: TimestampArray,
    scores: Float64Array,
    marks: Sequence[ChartMark] = (),
    label: str = "score",
    bucket_count: int = DEFAULT_BUCKET_COUNT,
) -> Chart:
    """Return a logarithmic chart of `scores`, with the threshold at 1. `times` is ascending, and NaN leaves a gap."""
    rows = select_extreme_rows(times, scores, bucket_count)
    lines = [
        ChartLine(label, round_significant(scores[rows], SCORE_DIGITS)),
        ChartLine("threshold", [1] * len(rows), "threshold"),
    ]
    return Chart(title=title, x=_convert_times(times[rows]), lines=lines, marks=marks, is_logarithmic=True)


def build_sensor_chart(
    title: str,
    times: TimestampArray,
    actual: Float64Array,
    expected: Float64Array | None = None,
    band: float | Float64Array | None = None,
    marks: Sequence[ChartMark] = (),
    bucket_count: int = DEFAULT_BUCKET_COUNT,
) -> Chart:
    """Return a chart of one sensor. `band` is the half-width of the normal band around `expected`, in its units."""
    rows = select_extreme_rows(times, actual, bucket_count)
    digits = _count_required_digits(actual[rows])
    lines = [ChartLine("actual", round_significant(actual[rows], digits))]
    if expected is not None:
        half_width = round_significant(band[rows], SCORE_DIGITS) if isinstance(band, np.ndarray) else band
        lines.append(ChartLine("expected", round_significant(expected[rows], digits), "expected", half_width))
    return Chart(title=title, x=_convert_times(times[rows]), lines=lines, marks=marks)


def round_significant(values: Float64Array, digits: int) -> ChartValues:
    """Return `values` with `digits` significant digits, which shortens their JSON. NaN becomes None."""
    clipped = np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE).tolist()
    return [None if math.isnan(value) else float(f"{value:.{digits}g}") for value in clipped]


def encode_chart(chart: Chart) -> Markup:
    """Return JSON that is safe inside a script element."""
    return Markup(msgspec.json.encode(chart).decode().replace("<", "\\u003c"))


def _convert_times(times: TimestampArray) -> list[float]:
    milliseconds: list[float] = (times / MICROSECONDS_PER_MILLISECOND).tolist()
    return milliseconds


def _count_required_digits(values: Float64Array) -> int:
    """Return the significant digits that resolve the range of `values`, however far it is from 0."""
    values = np.clip(values[~np.isnan(values)], -MAX_MAGNITUDE, MAX_MAGNITUDE)
    if not len(values) or not (value_range := float(np.ptp(values))):
        return np.finfo(np.float64).precision
    return RANGE_DIGITS + max(0, int(math.log10(np.abs(values).max() / value_range)))
