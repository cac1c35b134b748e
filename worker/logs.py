"""Logging to standard error: plain text on a terminal, JSON otherwise."""

import logging
import re
import sys
import time

import structlog
from structlog.typing import EventDict, Processor

DEDUPLICATION_INTERVAL_SECONDS = 60
_VARIABLE_TEXT_PATTERN = re.compile(r"\(after .*|\d+")  # numbers, and librdkafka's "(after 3ms in state ...)"


class WarningDeduplicator:
    """A structlog processor that passes each distinct warning with a `problem` key once per interval.

    During an outage, every Kafka client reports the same error many times a second.
    """

    def __init__(self) -> None:
        self._fingerprints: set[str] = set()
        self._interval_start = time.monotonic()

    def __call__(self, logger: object, level: str, event: EventDict) -> EventDict:
        if time.monotonic() - self._interval_start > DEDUPLICATION_INTERVAL_SECONDS:
            self._fingerprints = set()
            self._interval_start = time.monotonic()
        if level == "warning" and "problem" in event:
            fingerprint = _VARIABLE_TEXT_PATTERN.sub("", " ".join(map(str, event.values())))
            if fingerprint in self._fingerprints:
                raise structlog.DropEvent
            self._fingerprints.add(fingerprint)
        return event


def configure_logging(level: int = logging.INFO) -> None:
    """Log plantwatch's events from `level` up, and those of libraries from WARNING up."""
    shared_processors: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,  # rich tracebacks would print local variables, including secrets
    ]
    renderer = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, repr_native_str=True)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=shared_processors))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    structlog.configure(
        processors=[WarningDeduplicator(), *shared_processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _get_application_logger(level),
    )


def _get_application_logger(level: int) -> logging.Logger:
    logger = logging.getLogger("plantwatch")
    logger.setLevel(level)
    return logger
