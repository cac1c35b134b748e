"""Progress messages for the compilation of kernels, which delays the first command after an installation."""

import logging
import sys
from typing import override

from worker.cli.output import print_warning


class CompilationProgressHandler(logging.Handler):
    """Prints an explanation before the first kernel, and then a line for each."""

    def __init__(self) -> None:
        super().__init__()
        self._has_printed_heading = False

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if not self._has_printed_heading:
            print_warning("Compiling numerical kernels for this processor. They are cached for later commands.")
            self._has_printed_heading = True
        print_warning(f"  {record.getMessage()}")


def enable_compilation_progress() -> None:
    """Report each compilation if stderr is a terminal. Otherwise a program may be parsing stderr."""
    if sys.stderr.isatty():
        logger = logging.getLogger("detectors.jit")
        logger.setLevel(logging.INFO)
        logger.addHandler(CompilationProgressHandler())
        logger.propagate = False
