from worker.monitoring.backtesting.evaluation import evaluate_backtest
from worker.monitoring.backtesting.trace import ReplayBatch, collect_trace
from worker.monitoring.messages import Alert, EpisodeHistory, EpisodeSnapshot
from worker.readings import to_datetime


def make_alert(episode_id, event, scores, kind="process", tier="weak", **fields):
    """Return the alert at the last of `scores`, which are one a microsecond."""
    snapshots = [EpisodeSnapshot(to_datetime(time), score, f"score {score}", ()) for time, score in enumerate(scores)]
    history = EpisodeHistory(snapshots[0], max(snapshots, key=lambda snapshot: snapshot.score), snapshots[-1], ())
    return Alert(
        id=episode_id,
        event=event,
        kind=kind,
        asset="pump",
        started=to_datetime(0),
        time=history.present.time,
        score=scores[-1],
        incdgof=None,
        tier=tier,
        model=1,
        summary="latest",
        sensors=(),
        history=history,
        **fields,
    )


def test_episode_is_described_by_a_peak_that_only_its_cleared_alert_has():
    alerts = [
        make_alert("a", "raised", [2]),
        make_alert("a", "escalated", [2, 12], tier="strong"),
        make_alert("a", "updated", [2, 12, 3]),
        make_alert("a", "reading", [2, 12, 3, 4]),
        make_alert("a", "cleared", [2, 12, 3, 4, 20, 1], continued_by="b"),
    ]
    [episode] = collect_trace([ReplayBatch(None, alerts)]).episodes
    assert (episode.onset.score, episode.peak.score, episode.present.score) == (2, 20, 1)
    assert (episode.summary, episode.tier, episode.ended) == ("score 20", "strong", to_datetime(5))
    assert episode.continued_by == "b"
    assert [notification.event for notification in episode.notifications] == ["raised", "escalated", "updated"]


def test_worst_episode_is_the_process_episode_with_the_highest_peak():
    alerts = [
        make_alert("high at first", "raised", [9]),
        make_alert("high peak", "raised", [2]),
        make_alert("high peak", "cleared", [2, 15, 1]),
        make_alert("drift", "raised", [40], kind="drift"),
    ]
    summary = evaluate_backtest("pump", None, collect_trace([ReplayBatch(None, alerts)]), None, 0)
    assert (summary.worst_episode_id, summary.worst_summary) == ("high peak", "score 15")


def test_episode_that_is_open_at_the_end_has_its_latest_history():
    batch = ReplayBatch(None, [make_alert("a", "raised", [2])], [make_alert("a", "cleared", [2, 3.5, 3])])
    [episode] = collect_trace([batch]).episodes
    assert (episode.score, episode.present.score, episode.ended) == (3.5, 3, None)
