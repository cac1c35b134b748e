"""Writing of report pages: single HTML files that say when and from what they were made."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from markupsafe import Markup

from worker.formatting import format_timestamp
from worker.inputs.files.file_clock import FileClock
from worker.readings import get_current_timestamp
from worker.reports.chart_data import CHART_SCRIPTS, CHART_STYLE_SHEETS, STATIC_DIRECTORY
from worker.reports.clock import ClockFormatter
from worker.reports.rendering import render_template


class PageWriter:
    """Writes the pages of one run into `output_directory`."""

    def __init__(self, output_directory: Path, clock: FileClock, source: str, options: Sequence[str]) -> None:
        """`source` names the readings, and `options` are the command-line options that affect the result."""
        self.output_directory = output_directory
        self.clock = ClockFormatter(clock)
        self._common_context = {
            "clock": self.clock,
            "source": source,
            "options": options,
            "created_at": f"{format_timestamp(get_current_timestamp())} UTC",
            "version": version("plantwatch"),
            "style_sheet": _read_static_files(*CHART_STYLE_SHEETS, "report.css"),
            "script": _read_static_files(*CHART_SCRIPTS),
        }

    def write_page(self, relative_path: str, template_name: str, **context: Any) -> None:
        path = self.output_directory / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_text(render_template(template_name, **self._common_context, **context), "utf-8")


@cache
def _read_static_files(*names: str) -> Markup:
    return Markup("\n".join((STATIC_DIRECTORY / name).read_text("utf-8") for name in names))
