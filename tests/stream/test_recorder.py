"""The recorder's write interval."""

import pytest

from worker.settings import Settings
from worker.stream.recorder import compute_buffer_seconds


@pytest.mark.parametrize(
    ("asset_count", "settings", "expected_seconds"),
    [
        (0, {}, 2),
        (200, {}, 2),
        (500, {}, 5),
        (10_000, {}, 15),
        (10_000, {"storage": {"audit_idle": 600}}, 20),
        (10_000, {"alerting": {"silence": 20}}, 5),
        (10_000, {"storage": {"audit_idle": 12}}, 3),
        (10_000, {"storage": {"audit_idle": 1}}, 2),
    ],
)
def test_buffer_time_grows_with_the_fleet_and_stays_below_idle_timeouts(asset_count, settings, expected_seconds):
    assert compute_buffer_seconds(Settings(**settings), asset_count) == expected_seconds
