"""Prometheus metrics. Only the unreadable-value counter has asset or sensor labels, and their number is capped."""

from prometheus_client import Counter, Gauge, Histogram

READINGS = Counter("plantwatch_readings", "Readings scored, by status and reason.", ["status", "reason"])
ALERTS = Counter("plantwatch_alerts", "Alerts published.", ["kind", "event"])
DEAD_LETTERS = Counter("plantwatch_dead_letters", "Messages that could not be read.")
UNREADABLE_VALUES = Counter(
    "plantwatch_unreadable_values", "Values that are not numbers, in accepted messages.", ["asset", "sensor"]
)
RECORDED = Counter("plantwatch_recorded_readings", "Readings written to the database.")
AUDITS = Counter("plantwatch_audits", "Windows audited.")
LAG = Gauge("plantwatch_lag_messages", "Messages that an agent has not committed, in the whole deployment.", ["agent"])
STALLED_PARTITIONS = Gauge(
    "plantwatch_stalled_partitions",
    "The deployment's partitions with waiting input and no progress.",
    ["agent"],
)
AGENT_READY = Gauge("plantwatch_agent_ready", "1 if the agent passes this worker's readiness check.", ["agent"])
CONNECTIONS = Gauge("plantwatch_source_connected", "1 if this worker is connected to the source.", ["topic"])
ASSETS = Gauge("plantwatch_assets", "Assets on this worker.", ["agent"])
OPEN_EPISODES = Gauge("plantwatch_open_episodes", "Open episodes on this worker.", ["agent"])
MODELS = Gauge("plantwatch_models", "Models in this worker's memory.")
MODEL_AGE = Gauge("plantwatch_model_age_seconds", "Age of the oldest model in use on this worker.")
AUDIT_BACKLOG = Gauge("plantwatch_audit_backlog_windows", "Closed windows that wait for an audit.")
FORWARDED = Counter("plantwatch_forwarded_alerts", "Attempts to send an alert to the receiver.", ["outcome"])
UNDELIVERED = Gauge("plantwatch_undelivered_alerts", "Alerts that the receiver has yet to accept.")
LATENCY = Histogram(
    "plantwatch_latency_seconds",
    "From the Kafka timestamp of a batch's oldest message to the commit of its scores.",
    buckets=(0.025, 0.05, 0.1, 0.25, 0.5, 1, 5, 30, 300, 3600),
)
