"""Liveness and readiness of the agents, derived from their heartbeats."""

import time
from collections.abc import Callable
from dataclasses import dataclass

LIVENESS_TIMEOUT_SECONDS = 120.0  # Longer than any single wait for Kafka or the database.


@dataclass(frozen=True)
class Heartbeat:
    recorded_at: float
    error: str | None
    timeout_seconds: float


class HealthMonitor:
    """Holds each agent's last heartbeat. Any thread may call it. `clock` returns monotonic seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._heartbeats: dict[str, Heartbeat] = {}

    def record_heartbeat(
        self, agent_name: str, error: str | None = None, timeout_seconds: float = LIVENESS_TIMEOUT_SECONDS
    ) -> None:
        """The agent counts as live for the next `timeout_seconds`, and as ready unless `error` is given."""
        self._heartbeats[agent_name] = Heartbeat(self.clock(), error, timeout_seconds)

    def is_agent_ready(self, agent_name: str) -> bool:
        return not self._heartbeats[agent_name].error and agent_name not in self.get_expired_agents()

    def get_expired_agents(self) -> dict[str, str]:
        """Return `<agent>: <cause>`, by agent name, for each agent whose heartbeat has timed out."""
        now = self.clock()
        return {
            agent_name: f"{agent_name}: {heartbeat.error or 'stuck'}"
            for agent_name, heartbeat in self._heartbeats.copy().items()
            if now - heartbeat.recorded_at >= heartbeat.timeout_seconds
        }

    def get_liveness_failures(self) -> list[str]:
        """Return the failures that only a restart can fix."""
        return list(self.get_expired_agents().values())

    def get_readiness_failures(self) -> list[str]:
        """Return the errors that agents have reported and the liveness failures, sorted."""
        errors = [
            f"{agent_name}: {heartbeat.error}"
            for agent_name, heartbeat in self._heartbeats.copy().items()
            if heartbeat.error
        ]
        return sorted({*errors, *self.get_liveness_failures()})
