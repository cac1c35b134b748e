"""Builders for alerts and commands at the current wall-clock time."""

from datetime import UTC, datetime

from worker.monitoring.messages import Alert, Command, SensorContribution


def make_live_alert(episode_id, event="raised", **fields):
    time = fields.get("time") or datetime.now(UTC)
    defaults = {
        "kind": "process",
        "asset": "pump-1",
        "started": time,
        "time": time,
        "score": 3.2,
        "incdgof": 41.7,
        "tier": "ordinary",
        "model": 1,
        "summary": "flow is 24.1, expected 31.8",
        "sensors": (SensorContribution("flow", 24.1, 31.8, 0.9, 5.4, "strong"),),
    }
    return Alert(id=episode_id, event=event, **defaults | fields)


def make_live_command(action, **fields):
    defaults = {"id": action, "action": action, "asset": "pump-*", "by": "operator", "time": datetime.now(UTC)}
    return Command(**defaults | fields)
