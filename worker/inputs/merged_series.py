"""Detection of distinct series that a source's mapping gives to one sensor."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from confluent_kafka import Message

from worker.errors import InvalidInputError
from worker.inputs.decoding.batch import KafkaMessage
from worker.inputs.decoding.decoder import DecodedBatch, MessageDecoder
from worker.inputs.decoding.line_protocol import parse_metrics
from worker.inputs.decoding.parsing import parse_lenient_json, starts_like_json
from worker.readings import Samples

type SeriesKey = frozenset[tuple[str, str]]  # the path and the value of a metric's name and of each of its tags

MERGED_SERIES_ADVICE = (
    "if it is several machines, set the source's `asset`; if several instruments, its `series`; if its timestamps are"
    " rounded, increase their precision"
)


def find_overwritten_assets(decoded: DecodedBatch) -> list[str]:
    """Return the assets of which over a tenth of the samples conflict: same sensor and time, different value."""
    blocks = decoded.keyed + decoded.unkeyed
    return [block.asset for block in blocks if isinstance(block, Samples) and _has_conflicts(block)]


def describe_merged_telegraf_series(
    decoder: MessageDecoder,
    topic: str,
    messages: Sequence[KafkaMessage],
    rejected: Container[int],
    max_metric_count: int,
) -> list[str]:
    """Return a line for each sensor with several series, with the paths in which they differ.

    Telegraf identifies a series by its name and all its tags. `rejected` holds the indices of the messages to skip.
    """
    source = decoder.find_source(topic)
    if not source or source.layout != "telegraf" or source.envelope:
        return []
    accepted = (message for index, message in enumerate(messages) if index not in rejected)
    metrics = ((message, metric) for message in accepted for metric in _iter_metrics(message))
    examples = {}
    for message, metric in islice(metrics, max_metric_count):
        tags = {f"tags.{name}": str(value) for name, value in metric.get("tags", {}).items()}
        series_key = frozenset((tags | {"name": str(metric.get("name"))}).items())
        examples[series_key, tuple(metric["fields"])] = message, metric
    series_by_sensor: dict[tuple[str, str], set[SeriesKey]] = defaultdict(set)
    for (series_key, _), (message, metric) in examples.items():
        example = Message(key=message.key(), value=msgspec.json.encode(metric), timestamp=message.timestamp())
        decoded = decoder.decode_messages(topic, [example])
        for block in decoded.keyed + decoded.unkeyed:
            for sensor in block.sensors:
                series_by_sensor[block.asset, sensor].add(series_key)
    lines = []
    for (asset, sensor), keys in series_by_sensor.items():
        if paths := {path for path, _ in frozenset.union(*keys) - frozenset.intersection(*keys)}:
            lines.append(f"{sensor} of {asset}: {'+'.join(sorted(paths))}")
    return lines


def _iter_metrics(message: KafkaMessage) -> Iterator[dict[str, Any]]:
    payload = message.value()
    with suppress(InvalidInputError):  # The payload has one of Schema Registry's encodings.
        if starts_like_json(payload):
            yield from _iter_json_metrics(parse_lenient_json(payload))
        else:
            yield from parse_metrics(payload, message.timestamp()[1])


def _iter_json_metrics(node: Any) -> Iterator[dict[str, Any]]:
    match node:
        case list(children) | {"metrics": list(children)}:
            for child in children:
                yield from _iter_json_metrics(child)
        case {"fields": dict()} if isinstance(node.get("tags", {}), dict):
            yield node


def _has_conflicts(samples: Samples) -> bool:
    order = np.lexsort((samples.times, samples.columns))
    is_same_cell = (np.diff(samples.columns[order]) == 0) & (np.diff(samples.times[order]) == 0)
    is_different_value = np.abs(np.diff(samples.values[order])) > 0
    return bool((is_same_cell & is_different_value).sum() > len(order) / 10)
