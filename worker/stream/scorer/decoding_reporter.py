"""Reports the values that decoding loses without rejecting their message."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

import structlog
from confluent_kafka import Message

from worker.formatting import format_list
from worker.inputs.decoding.decoder import DecodedBatch, MessageDecoder
from worker.inputs.merged_series import MERGED_SERIES_ADVICE, describe_merged_telegraf_series, find_overwritten_assets
from worker.stream import metrics

MAX_LABELLED_SENSORS = 1000  # Further sensors share the empty labels, which bounds the number of time series.
CONFLICT_CHECK_SECONDS = 60  # The check sorts every sample, so it runs on one batch in this interval.
MAX_COMPARED_METRICS = 100  # Each distinct Telegraf series is decoded by itself.

log = structlog.get_logger()


class DecodingReporter:
    def __init__(self, decoder: MessageDecoder, clock: Callable[[], float] = time.monotonic) -> None:
        self._decoder = decoder
        self._clock = clock
        self._labelled_sensors: set[tuple[str, str]] = set()
        self._counted_offsets: dict[tuple[str, int | None], int] = {}  # by topic and partition
        self._conflicts_checked_at: dict[str, float] = {}  # by topic

    def report_batch(self, topic: str, messages: Sequence[Message], decoded: DecodedBatch) -> None:
        """Report on `messages` of one partition. The values of a message that is decoded again are counted once."""
        if decoded.unreadable:
            self._count_unreadable_values(topic, messages, decoded)
        is_check_due = self._clock() - self._conflicts_checked_at.get(topic, -math.inf) >= CONFLICT_CHECK_SECONDS
        if is_check_due and len(messages) > 1:
            self._conflicts_checked_at[topic] = self._clock()
            self._log_merged_series(topic, messages, decoded)

    def _log_merged_series(self, topic: str, messages: Sequence[Message], decoded: DecodedBatch) -> None:
        if assets := find_overwritten_assets(decoded):
            event = "a sensor has several values for one time"
            log.warning(event, topic=topic, assets=format_list(assets), advice=MERGED_SERIES_ADVICE)
        elif sensors := describe_merged_telegraf_series(
            self._decoder, topic, messages, dict(decoded.rejected), MAX_COMPARED_METRICS
        ):
            log.warning("series are merged", topic=topic, sensors=format_list(sensors), advice=MERGED_SERIES_ADVICE)

    def _count_unreadable_values(self, topic: str, messages: Sequence[Message], decoded: DecodedBatch) -> None:
        partition = topic, messages[0].partition()
        counted_offset = self._counted_offsets.get(partition, -1)
        self._counted_offsets[partition] = max(counted_offset, messages[-1].offset() or 0)
        counts = Counter(
            (value.asset, value.sensor)
            for value in decoded.unreadable
            if (messages[value.message_index].offset() or 0) > counted_offset
        )
        for labels, count in counts.items():
            if len(self._labelled_sensors) < MAX_LABELLED_SENSORS:
                self._labelled_sensors.add(labels)
            metrics.UNREADABLE_VALUES.labels(*(labels if labels in self._labelled_sensors else ("", ""))).inc(count)
