"""The `input` alert of a lost connection. It is kept in the sources topic, so that any worker can clear it."""

from contextlib import closing
from typing import NamedTuple

import msgspec

from worker.inputs.config import SourceConfig
from worker.monitoring.messages import Alert
from worker.readings import get_current_timestamp
from worker.settings import Settings
from worker.stream import metrics
from worker.stream.commands import open_command_log
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_producer
from worker.stream.serialization import encode_json
from worker.stream.source_log import SourceLog, format_record_key
from worker.stream.stream_alerts import build_cleared_alert, build_notice, build_raised_alert

MAX_LISTED_ASSETS = 1000


class ConnectionReport(NamedTuple):
    """`failure` is the cause if the connection is down. `warning` describes what a working connection has missed."""

    failure: str = ""
    warning: str = ""


class OutageAlerts:
    """Turns the reports of one source into alerts. Only the owner of the connection may use it."""

    def __init__(self, settings: Settings, source: SourceConfig) -> None:
        self._settings = settings
        self._source = source

    def publish_report(self, report: ConnectionReport) -> None:
        """Raise or clear the source's alert if that is due, and clear those of sources that were removed."""
        settings = self._settings
        topic = self._source.kafka_topic
        producer = create_producer(settings, transactional_id=f"{settings.name}.connector.{topic}")
        producer.init_transactions(REQUEST_TIMEOUT_SECONDS)  # Fences the previous owner before its records are read.
        with closing(SourceLog(settings)) as source_log:
            source_log.refresh()
            changes = self._list_changes(source_log, report)
        if not changes:
            return
        with closing(open_command_log(settings)) as command_log:
            overrides = command_log.overrides
        producer.begin_transaction()
        for alert_topic, alert in changes:
            value = encode_json(
                msgspec.structs.replace(alert, muted=overrides.get_mute_reason(alert, get_current_timestamp()))
            )
            producer.produce(settings.get_topic_name("alerts"), value, alert.asset)
            if not alert.notice:
                record = value if alert.event == "raised" else None
                producer.produce(source_log.topic, record, format_record_key("outage", alert_topic), 0)
        producer.commit_transaction(REQUEST_TIMEOUT_SECONDS)
        for _, alert in changes:
            metrics.ALERTS.labels(alert.kind, alert.event).inc()

    def _list_changes(self, source_log: SourceLog, report: ConnectionReport) -> list[tuple[str, Alert]]:
        """Return the alerts to publish, each with its source's Kafka topic."""
        url = self._source.public_url
        topic = self._source.kafka_topic
        open_alerts = {
            alert_topic: msgspec.json.decode(source_log.get_records("outage", alert_topic)[""], type=Alert)
            for alert_topic in source_log.list_topics("outage")
        }
        configured_topics = self._settings.inputs.consumed_topics
        changes = []
        if self._source == self._settings.inputs.connector_sources[0]:
            changes = [
                (alert_topic, build_cleared_alert(alert, f"{alert.asset} is no longer a source"))
                for alert_topic, alert in open_alerts.items()
                if alert_topic not in configured_topics
            ]
        if report.failure and topic not in open_alerts:
            assets = tuple(sorted(source_log.get_records("asset", topic))[:MAX_LISTED_ASSETS])
            summary = f"no connection to {url}: {report.failure}"
            changes.append((topic, build_raised_alert("input", url, f"connection {topic}", summary, assets)))
        elif not report.failure and topic in open_alerts:
            summary = "; ".join(filter(None, (f"connected to {url} again", report.warning)))
            changes.append((topic, build_cleared_alert(open_alerts[topic], summary)))
        elif report.warning:
            changes.append((topic, build_notice(url, f"session {topic}", f"connected to {url}, but {report.warning}")))
        return changes
