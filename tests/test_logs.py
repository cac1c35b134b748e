"""Log configuration."""

import json
import logging

import pytest
import structlog

from worker.logs import configure_logging


@pytest.fixture
def read_log_events(capsys):
    original_handlers = logging.root.handlers[:]
    yield lambda: [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    logging.root.handlers = original_handlers
    structlog.reset_defaults()


def test_repeated_warning_is_logged_once_and_distinct_warning_is_kept(read_log_events):
    configure_logging()
    for elapsed_ms in range(50):
        structlog.get_logger().warning("kafka", problem=f"Connection refused (after {elapsed_ms}ms in state CONNECT)")
    structlog.get_logger().warning("kafka", problem="Authentication failed")
    assert [event["problem"].split()[0] for event in read_log_events()] == ["Connection", "Authentication"]


def test_traceback_is_json_and_omits_local_variables(read_log_events):
    configure_logging()
    password = "open-sesame"
    try:
        int(len(password) / 0)
    except ZeroDivisionError:
        structlog.get_logger().exception("failed")
    [event] = read_log_events()
    assert "ZeroDivisionError" in event["exception"]
    assert password not in event["exception"]
