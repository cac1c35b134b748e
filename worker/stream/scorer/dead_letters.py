"""Turns rejected messages into dead letters, and raises an alert for a flood of them."""

from collections.abc import Callable

import structlog
from confluent_kafka import Message

from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.transaction import BatchOutput
from worker.stream.serialization import encode_dead_letter
from worker.stream.stream_alerts import build_raised_alert

log = structlog.get_logger()

FLOOD_COUNT = 50
FLOOD_RESET_SECONDS = 300  # This long without a dead letter resets the count, and clears the alert.
MAX_SUMMARY_REASON_LENGTH = 300


class DeadLetterTracker:
    """Counts one scorer's dead letters, and truncates each to `max_bytes`. `clock` returns monotonic seconds."""

    def __init__(self, max_bytes: int, clock: Callable[[], float]) -> None:
        self._max_bytes = max_bytes
        self._clock = clock
        self._count = 0
        self._last_rejected_at = clock()
        self._last_state: PartitionState | None = None
        self._last_reason = ""

    def add_rejections(self, state: PartitionState, rejections: list[tuple[Message, str]], output: BatchOutput) -> None:
        """Append a dead letter to `output` for each (message, reason) pair."""
        if not rejections:
            return
        output.dead_letters += [encode_dead_letter(message, reason, self._max_bytes) for message, reason in rejections]
        if not self._count:
            log.warning("dead letter", topic=state.partition.topic, reason=rejections[0][1])
        self._count += len(rejections)
        self._last_rejected_at = self._clock()
        self._last_state = state
        self._last_reason = rejections[-1][1]

    def update_flood_alert(self, states: list[PartitionState], output: BatchOutput) -> None:
        """Raise or clear the flood alert, which is kept in the ledger of one of `states`."""
        open_floods = [
            (state, alert) for state in states for alert in state.ledger.open_alerts if alert.kind == "input"
        ]
        if self._clock() - self._last_rejected_at > FLOOD_RESET_SECONDS:
            self._count = 0
            summary = f"no dead letter for {FLOOD_RESET_SECONDS // 60} minutes"
            output.alerts += [state.clear_open_alert(alert, summary) for state, alert in open_floods]
        elif self._count >= FLOOD_COUNT and not open_floods and self._last_state and self._last_state in states:
            reason = self._last_reason[:MAX_SUMMARY_REASON_LENGTH]
            summary = f"{self._count} messages have gone to the dead letters, the last because: {reason}"
            alert = build_raised_alert("input", self._last_state.partition.topic, "flood", summary)
            self._last_state.add_open_alert(alert)
            output.alerts.append(alert)
