import pytest

from worker.settings import Settings
from worker.stream.kafka.metadata import Watermarks
from worker.stream.stream_alerts import resolve_start_offset


@pytest.mark.parametrize(
    ("topic", "low_watermark", "expected_lost_count"),
    [("plantwatch.alerts", 11, None), ("plantwatch.alerts", 15, 5), ("sensors", 11, 1)],
)
def test_resolve_start_offset_reports_deleted_messages_but_not_a_deleted_commit_marker(
    topic, low_watermark, expected_lost_count
):
    offset, notice = resolve_start_offset(Settings(), "reader", (topic, 0), 10, Watermarks(low_watermark, 20))
    assert offset == low_watermark
    assert (notice and int(notice.summary.split()[0])) == expected_lost_count
