"""The messages that the OPC UA connector writes: `{"values": [{"id": tag, "v": value, "t": microseconds}]}`."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import batched
from operator import attrgetter

import msgspec
from asyncua import ua

from worker.inputs.values import MAX_ARRAY_LENGTH, parse_number
from worker.readings import get_current_timestamp, to_timestamp
from worker.stream.connectors.connection import PlantMessage

SAMPLES_PER_MESSAGE = 1000
_MIN_VALID_TIME = datetime(1980, 1, 1, tzinfo=UTC)  # An unset timestamp is in 1601 or 1970.
_MAX_VALID_TIME = datetime(3000, 1, 1, tzinfo=UTC)


class Sample(msgspec.Struct, gc=False):
    tag: str = msgspec.field(name="id")
    value: float | None = msgspec.field(name="v")  # None or NaN unless the status is Good.
    time: int = msgspec.field(name="t")


class SampleMessage(msgspec.Struct, gc=False):
    values: list[Sample]


class SampleConverter:
    """Converts the values of one variable. An array gives a sample for each element."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._element_tags: list[str] = []  # Of the last array, whose elements a bad status must all make missing.

    def convert_value(self, data_value: ua.DataValue) -> list[Sample]:
        time = _get_timestamp(data_value)
        is_good = data_value.StatusCode is None or data_value.StatusCode.is_good()
        value = data_value.Value.Value if is_good and data_value.Value else None
        if type(value) is list and 0 < len(value) <= MAX_ARRAY_LENGTH:
            self._element_tags = [f"{self._tag}[{index}]" for index in range(len(value))]
            pairs = zip(self._element_tags, value, strict=True)
            return [Sample(tag, parse_number(element), time) for tag, element in pairs]
        if self._element_tags:
            return [Sample(tag, None, time) for tag in self._element_tags]
        return [Sample(self._tag, parse_number(value), time)]


def encode_samples(samples: Iterable[Sample]) -> list[PlantMessage]:
    """Return the messages for `samples`, in time order."""
    chunks = batched(sorted(samples, key=attrgetter("time")), SAMPLES_PER_MESSAGE, strict=False)
    return [PlantMessage(None, msgspec.json.encode(SampleMessage(list(chunk)))) for chunk in chunks]


def decode_samples(value: bytes) -> list[Sample]:
    """Return the samples of a message, or none if a connector did not write it."""
    try:
        return msgspec.json.decode(value, type=SampleMessage).values
    except msgspec.DecodeError:
        return []


def _get_timestamp(data_value: ua.DataValue) -> int:
    for time in (data_value.SourceTimestamp, data_value.ServerTimestamp):
        if time and _MIN_VALID_TIME < time < _MAX_VALID_TIME:
            return to_timestamp(time)
    return get_current_timestamp()
