"""Template filters of the console."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import urlencode

from markupsafe import Markup, escape

from worker.formatting import MISSING_VALUE, format_timestamp

_TIME_PATTERN = r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)"


def render_time(time: datetime | None) -> Markup:
    """Return a <time> element in UTC, which the page's script converts to the viewer's zone."""
    if time is None:
        return Markup(MISSING_VALUE)
    return Markup('<time datetime="{}">{} UTC</time>').format(time.astimezone(UTC).isoformat(), format_timestamp(time))


def render_text_times(text: str, is_utc_implied: bool = False) -> Markup:
    """Escape `text`, with each time in UTC as a <time> element. A time without a zone needs `is_utc_implied`."""

    def render_match(match: re.Match[str]) -> str:
        try:
            return render_time(datetime.fromisoformat(match[1]).replace(tzinfo=UTC))
        except ValueError:  # text in a note
            return match[0]

    zone_pattern = r"(?:\+00:00| UTC)" + "?" * is_utc_implied
    return Markup(re.sub(_TIME_PATTERN + zone_pattern, render_match, str(escape(text))))


def build_url(path: str, parameters: Mapping[str, object] = frozendict(), /, **changes: object) -> str:
    """Return a relative URL with `parameters` and `changes`, omitting those that are None or empty."""
    query = urlencode({name: value for name, value in {**parameters, **changes}.items() if value not in (None, "")})
    return f"{path}?{query}" if query else path
