"""Conversion of InfluxDB line protocol, Telegraf's default output, to the JSON that the `telegraf` mapping reads."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from line_protocol_parser import LineFormatError, parse_line

from worker.errors import InvalidInputError
from worker.inputs.config import LimitsConfig
from worker.inputs.decoding.batch import ConvertedMessage, MessageBatch
from worker.inputs.decoding.parsing import starts_like_json, validate_payload_size

_OPENING_BRACE = ord("{")
# A comment, or a line. Only a string field can contain a line break.
_LINE_PATTERN = re.compile(r'#[^\n]*+|(?:[^\n\\=]++|\\.?|="(?:[^"\\]++|\\.)*+"|=)++', re.DOTALL)


class LineProtocolConverter:
    def __init__(self, limits: LimitsConfig) -> None:
        self._limits = limits

    def needs_conversion(self, batch: MessageBatch) -> bool:
        """Return False if `convert_messages` would yield every message unchanged."""
        return not all(payload and payload[0] == _OPENING_BRACE for payload in batch.payloads)

    def convert_messages(self, batch: MessageBatch) -> Iterator[ConvertedMessage]:
        """Yield each message as JSON, and add the invalid ones to `batch.rejected`. JSON is passed on unchanged."""
        for index, (key, payload) in enumerate(zip(batch.keys, batch.payloads, strict=True)):
            if index in batch.rejected:
                continue
            try:
                validate_payload_size(payload, self._limits)
                if not starts_like_json(payload):
                    metrics = list(parse_metrics(payload, batch.messages[index].timestamp()[1]))
                    payload = msgspec.json.encode({"metrics": metrics})
                yield index, key, payload
            except InvalidInputError as error:
                batch.rejected[index] = str(error)


def parse_metrics(payload: bytes, default_timestamp: int) -> Iterator[dict[str, Any]]:
    """Yield each line as a metric in Telegraf's JSON format. Raises InvalidInputError for an invalid line."""
    for number, line in enumerate(_LINE_PATTERN.findall(payload.decode("utf-8-sig", "replace")), 1):
        try:
            point = parse_line(line) if line.strip() else None
        except LineFormatError as error:
            raise InvalidInputError(f"the message is neither JSON nor line protocol: line {number}: {error}") from None
        if point:
            yield {
                "name": point["measurement"],
                "tags": point["tags"],
                "fields": dict(reversed(point["fields"].items())),  # The parser returns the last field first.
                "timestamp": default_timestamp if point["time"] is None else point["time"],
            }
