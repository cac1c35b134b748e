"""Links a worker's scorers to the sources topic: Sparkplug's certificates, and the assets of each connector."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from confluent_kafka import Message

from worker.inputs.decoding.decoder import DecodedBatch, MessageDecoder
from worker.inputs.decoding.sparkplug.converter import SparkplugConverter
from worker.settings import Settings
from worker.stream.connector_heartbeats import HeartbeatGroup, HeartbeatMonitor
from worker.stream.scorer.certificate_scanner import CertificateScanner
from worker.stream.scorer.decoding_reporter import DecodingReporter
from worker.stream.source_log import SourceLog, format_record_key


class DisconnectedAssets(NamedTuple):
    """The assets of the connectors that are not connected."""

    reported: frozenset[str] = frozenset()  # Their connector has an open alert.
    interrupted: frozenset[str] = frozenset()  # It is reconnecting, is being replaced, or is about to raise one.


class SourceTracker:
    """It outlives the restart of a scorer, and uses Kafka only for a source that needs it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._decoder = MessageDecoder(settings.inputs)
        self._reporter = DecodingReporter(self._decoder)
        self._source_log = SourceLog(settings)
        self._scanners: dict[str, CertificateScanner] = {}
        self._assets_by_topic: dict[str, set[str]] = {
            source.kafka_topic: set() for source in settings.inputs.connector_sources
        }
        self._heartbeat_monitor = HeartbeatMonitor(self._assets_by_topic, HeartbeatGroup(settings).poll_heartbeats)
        self._heartbeat_lock = threading.Lock()
        for topic in settings.inputs.consumed_topics:
            if converter := self._decoder.get_sparkplug_converter(topic):
                converter.load_certificates = partial(self._scan_certificates, converter)

    def decode_messages(self, topic: str, messages: Sequence[Message]) -> DecodedBatch:
        """Decode messages of a sensor topic. If a connector writes it, record the assets that are new."""
        decoded = self._decoder.decode_messages(topic, messages)
        self._reporter.report_batch(topic, messages, decoded)
        if (known_assets := self._assets_by_topic.get(topic)) is not None:
            new_assets = {block.asset for block in decoded.keyed + decoded.unkeyed} - known_assets
            if admitted_assets := sorted(new_assets)[: self._settings.inputs.limits.assets - len(known_assets)]:
                self._source_log.write_records(
                    {format_record_key("asset", topic, asset): b"1" for asset in admitted_assets}
                )
                known_assets.update(admitted_assets)
        return decoded

    def fetch_disconnected_assets(self) -> DisconnectedAssets:
        """Any scorer may call it."""
        if not self._assets_by_topic:
            return DisconnectedAssets()
        self._source_log.refresh()
        reported_topics = self._assets_by_topic.keys() & self._source_log.list_topics("outage")
        with self._heartbeat_lock:
            interrupted_topics = self._heartbeat_monitor.list_interrupted_topics()
        return DisconnectedAssets(self._list_assets(reported_topics), self._list_assets(interrupted_topics))

    def _list_assets(self, topics: set[str]) -> frozenset[str]:
        return frozenset(asset for topic in topics for asset in self._source_log.get_records("asset", topic))

    def _scan_certificates(self, converter: SparkplugConverter, topic: str, oldest_ms: int, newest_ms: int) -> None:
        if topic not in self._scanners:
            registry = converter.registries[topic]
            self._scanners[topic] = CertificateScanner(self._settings, topic, self._decoder, registry, self._source_log)
        self._scanners[topic].scan_until(oldest_ms, newest_ms)
