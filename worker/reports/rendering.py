"""HTML rendering with Jinja. All values are escaped, and a page loads no external resource."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from worker.formatting import (
    MISSING_VALUE,
    format_count,
    format_deviation,
    format_number,
    format_percent,
    format_short_duration,
    format_timestamp,
    pluralize,
)
from worker.monitoring.messages import Estimate
from worker.monitoring.severity import get_badge_text, get_severity
from worker.reports.chart_data import encode_chart


def format_score(value: float | None) -> str:
    """Format `value` with two decimals below 10, and with three significant digits from there."""
    return f"{value:.2f}" if value is not None and value < 10 else format_number(value)


def format_estimate(estimate: Estimate | None) -> str:
    """Format a value and its interval, such as "12 (8 to 20)" or "12 (8 or more)"."""
    match estimate:
        case None:
            return MISSING_VALUE
        case Estimate(value, None, None):
            return format_number(value)
        case Estimate(value, low, None):
            return f"{format_number(value)} ({format_number(low)} or more)"
        case Estimate(value, None, high):
            return f"{format_number(value)} ({format_number(high)} or less)"
    return f"{format_number(estimate.value)} ({format_number(estimate.low)} to {format_number(estimate.high)})"


def create_environment(*packages: str) -> Environment:
    """Return an environment that loads templates from `packages`, then from this package."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "worker.reports")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        severity=get_severity,
        badge_text=get_badge_text,
        encode_chart=encode_chart,
        format_count=format_count,
        format_deviation=format_deviation,
        format_estimate=format_estimate,
        format_duration=format_short_duration,
        format_number=format_number,
        format_percent=format_percent,
        format_score=format_score,
        format_timestamp=format_timestamp,
        pluralize=pluralize,
    )
    return environment


_environment = create_environment()


def render_template(template_name: str, **context: Any) -> str:
    return _environment.get_template(template_name).render(context)
