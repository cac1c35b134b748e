from functools import partial

import pytest

from tests.support.records import make_command
from worker.monitoring.overrides import OverrideRegistry
from worker.readings import SECOND
from worker.store import outbox
from worker.stream.scorer import outages
from worker.stream.scorer.outages import OutageCoordinator, OverdueAsset, SilenceReport

ASSETS = [f"site/pump-{index:04}" for index in range(5000)]
TIMED_OUT = OverdueAsset(watermark=7, has_timed_out=True, is_time_stalled=False)


@pytest.fixture
def send_report(engine, monkeypatch):
    """A function that merges one report at a given second, and returns all alerts so far."""

    def send(second, silent=(), back=(), overdue=TIMED_OUT, **fields):
        monkeypatch.setattr(outages, "get_current_timestamp", partial(int, second * SECOND))
        coordinator = OutageCoordinator(engine)
        overdue_assets = dict.fromkeys(silent, overdue)
        withdrawn_assets = dict.fromkeys(back, overdue.watermark)
        coordinator.set_request(
            "scorer", SilenceReport(overdue_assets=overdue_assets, withdrawn_assets=withdrawn_assets, **fields)
        )
        coordinator.refresh()
        return [alert for _, alert in outbox.list_alerts_after(engine, 0)]

    return send


def test_outage_of_5000_assets_lists_all_and_clears_at_half(send_report):
    assert send_report(0, ASSETS[::2], overdue=TIMED_OUT._replace(has_timed_out=False)) == []
    [alert] = send_report(1, ASSETS[1::2])
    assert alert.assets == tuple(ASSETS)

    registry = OverrideRegistry()
    registry.apply_command(make_command("shadowed", "site/pump-0*"))
    assert registry.get_mute_reason(alert, 0) is None

    send_report(2, back=ASSETS[:2499])
    assert send_report(60) == [alert]
    send_report(61, back=ASSETS[2499:2500])
    _, cleared, remainder = send_report(75)
    assert (cleared.id, cleared.event, remainder.assets) == (alert.id, "cleared", tuple(ASSETS[2500:]))


def test_gradual_recovery_raises_no_further_alert(send_report):
    send_report(0, ASSETS[:40])
    for second in range(10):
        alerts = send_report(100 + second, back=ASSETS[4 * second : 4 * second + 4])
    assert [alert.event for alert in alerts] == ["raised", "cleared"]


def test_members_beyond_the_message_limit_get_another_alert(send_report):
    alerts = send_report(0, ASSETS[:100], max_member_bytes=1000)
    assert len({alert.id for alert in alerts}) == 2
    assert [asset for alert in alerts for asset in alert.assets] == ASSETS[:100]


def test_assets_that_no_worker_confirms_join_no_outage_and_leave_theirs(send_report):
    send_report(0, ASSETS[:2])
    assert send_report(3600, ASSETS[2:3]) == []
    send_report(3601, ASSETS[2:5])
    assert [alert.event for alert in send_report(3 * 86_400)] == ["raised", "cleared"]
