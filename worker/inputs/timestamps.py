"""Parsing of message timestamps: ISO 8601, or a count of seconds, ms, µs or ns since the Unix epoch."""

from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import inline_kernel, kernel
from worker.readings import SECOND, TimestampArray, to_timestamp

INVALID_TIMESTAMP = np.iinfo(np.int64).min

_MIN_ISO_TIMESTAMP = -2_208_988_800 * SECOND  # the year 1900
_MAX_ISO_TIMESTAMP = 221_845_392_000 * SECOND  # the year 9000
# Exclusive upper bounds of counts in seconds, milliseconds and microseconds. Each is the year 1973 in the next unit.
_EPOCH_UNIT_BOUNDS = (10**11, 10**14, 10**17)

# MessagePack format bytes.
_FLOAT64 = 0xCB
_UINT32 = 0xCE
_UINT64 = 0xCF
_TIMESTAMP32 = 0xD6
_TIMESTAMP64 = 0xD7


def convert_epoch_counts(counts: NDArray[Any]) -> TimestampArray:
    """Convert integer or finite float epoch counts to timestamps. Each count's unit is inferred from its magnitude."""
    unit_indices = np.searchsorted(_EPOCH_UNIT_BOUNDS, counts, side="right")
    scaled = counts * np.array([SECOND, 1000, 1, 1])[unit_indices]
    times: TimestampArray = np.rint(scaled).astype(np.int64) if counts.dtype.kind == "f" else scaled
    times[unit_indices == 3] //= 1000
    return times


def parse_timestamps(values: list[Any], zone: tzinfo) -> TimestampArray:
    """Parse each of the non-empty `values`, or give INVALID_TIMESTAMP. `zone` applies to those without an offset."""
    # The fast path fails unless all values have the same form.
    with suppress(OverflowError, TypeError, UnicodeError, msgspec.ValidationError):
        converted = msgspec.convert(values, list[datetime]) if type(values[0]) is str else values
        if type(converted[0]) is datetime and converted[0].tzinfo is None:
            converted = [
                value.replace(tzinfo=value.tzinfo or zone) if type(value) is datetime else value for value in converted
            ]
        times = np.empty(len(values), np.int64)
        if _unpack_timestamps(np.frombuffer(msgspec.msgpack.encode(converted), np.uint8), times):
            return times
    non_null_indices = [index for index, value in enumerate(values) if value is not None]
    if 0 < len(non_null_indices) < len(values):
        times = np.full(len(values), INVALID_TIMESTAMP)
        times[non_null_indices] = parse_timestamps([values[index] for index in non_null_indices], zone)
        return times
    return _parse_mixed_timestamps(values, zone)


def _parse_mixed_timestamps(values: list[Any], zone: tzinfo) -> TimestampArray:
    times = np.full(len(values), INVALID_TIMESTAMP)
    counts_by_type: dict[type, dict[int, float]] = {int: {}, float: {}}
    for index, value in enumerate(values):
        if isinstance(value, str):
            value = _parse_timestamp_text(value.strip())
        if isinstance(value, datetime):
            timestamp = to_timestamp(value if value.tzinfo else value.replace(tzinfo=zone))
            times[index] = timestamp if _MIN_ISO_TIMESTAMP <= timestamp <= _MAX_ISO_TIMESTAMP else INVALID_TIMESTAMP
        elif type(value) in counts_by_type and 0 <= value < 2**63:
            counts_by_type[type(value)][index] = value
    for counts_by_index in filter(None, counts_by_type.values()):
        times[list(counts_by_index)] = convert_epoch_counts(np.array(list(counts_by_index.values())))
    return times


def _parse_timestamp_text(text: str) -> datetime | float | None:
    with suppress(ValueError):
        if text.replace(".", "", 1).isdigit():
            return float(text) if "." in text else int(text)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(text, datetime)  # tried first, so that nanoseconds round as in the fast path
        return datetime.fromisoformat(text)
    return None


@kernel
def _unpack_timestamps(packed: NDArray[np.uint8], times: TimestampArray) -> bool:
    """Decode a MessagePack array into `times`, which is ten times as fast as converting each Python object.

    Returns False unless each element is a 32- or 64-bit count, a float, or an aware timestamp from 1970 to 2514.
    """
    offset = 1 if len(times) < 16 else 3 if len(times) < 65536 else 5  # the size of the array header
    for index in range(len(times)):
        format_byte = packed[offset]
        if format_byte not in (_UINT32, _UINT64, _FLOAT64, _TIMESTAMP32, _TIMESTAMP64):
            return False
        offset += 2 if format_byte >= _TIMESTAMP32 else 1
        bits = _read_uint32(packed, offset)
        offset += 4
        if format_byte != _UINT32 and format_byte != _TIMESTAMP32:
            bits = bits << 32 | _read_uint32(packed, offset)
            offset += 4
        if format_byte >= _TIMESTAMP32:
            seconds = bits & (1 << 34) - 1
            nanoseconds = bits >> 34 & (1 << 30) - 1
            times[index] = seconds * SECOND + nanoseconds // 1000
        elif format_byte == _FLOAT64:
            count = np.int64(bits).view(np.float64)
            if not 0 <= count < _EPOCH_UNIT_BOUNDS[0]:
                return False
            times[index] = np.rint(count * SECOND)
        elif bits < 0:
            return False
        elif bits < _EPOCH_UNIT_BOUNDS[1]:
            times[index] = bits * (SECOND if bits < _EPOCH_UNIT_BOUNDS[0] else 1000)
        else:
            times[index] = bits if bits < _EPOCH_UNIT_BOUNDS[2] else bits // 1000
    return True


@inline_kernel
def _read_uint32(packed: NDArray[np.uint8], offset: int) -> int:
    """Read a big-endian unsigned 32-bit integer."""
    return int(
        np.int64(packed[offset]) << 24
        | np.int64(packed[offset + 1]) << 16
        | np.int64(packed[offset + 2]) << 8
        | packed[offset + 3]
    )
