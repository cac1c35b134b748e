"""Encodes JSON messages in bulk, without creating a Python object for any value.

Rows that differ only in their asset, timestamp and numbers share a template, which has a placeholder for each of those.
orjson formats whole columns, and a kernel copies the formatted cells into the placeholders.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from typing import Any

import msgspec
import numpy as np
import orjson

from detectors.arrays import Int64Array, UInt8Array
from detectors.jit.decorators import inline_kernel, kernel
from detectors.jit.simd import BYTE_LANES, count_trailing_zeros, load, match_byte, store
from worker.readings import Float64Array, TimestampArray

CHUNK_CELL_COUNT = 8000  # Few enough cells for their text to stay in the CPU cache.
PLACEHOLDER: Any = msgspec.Raw(b"\0")  # Valid JSON never contains this byte.

_TEMPLATE_TERMINATOR = b"\0\0"
_COMMA = ord(",")
_PADDING = b" " * BYTE_LANES  # `_copy_until` reads and writes whole vectors.
_MSGPACK_ARRAY32 = 0xDD
_MSGPACK_BIN32 = 0xC6
_MSGPACK_HEADER_BYTES = 5  # A type byte and a big-endian 32-bit length.
_ORJSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z
_decode_bytes_list = msgspec.msgpack.Decoder(list[bytes]).decode


def render_messages(
    build_template: Callable[[bytes], bytes],
    assets: list[bytes],
    times: TimestampArray,
    numbers: Float64Array,
    codes: UInt8Array,
) -> Iterator[bytes]:
    """Yield a message for each row of `assets` (n JSON strings), `times` (n,), `numbers` (n, c) and `codes` (n, m).

    `build_template` receives a row's signature: c bytes that mark its finite numbers, followed by its m codes.
    It returns JSON with a PLACEHOLDER for the asset, then one for the timestamp, and then one for each finite number.
    """
    templates: dict[bytes, bytes] = {}
    chunk_row_count = CHUNK_CELL_COUNT // (numbers.shape[1] + 1) + 1
    chunks = (slice(start, start + chunk_row_count) for start in range(0, len(times), chunk_row_count))
    return chain.from_iterable(
        _render_chunk(build_template, templates, assets[chunk], times[chunk], numbers[chunk], codes[chunk])
        for chunk in chunks
    )


def _render_chunk(
    build_template: Callable[[bytes], bytes],
    templates: dict[bytes, bytes],
    assets: list[bytes],
    times: TimestampArray,
    numbers: Float64Array,
    codes: UInt8Array,
) -> list[bytes]:
    """`templates` holds the previous chunk's templates by signature, and is updated to hold this chunk's."""
    finite_numbers, signature_rows, run_lengths = _find_signature_runs(numbers, codes)
    signatures = list(map(np.ndarray.tobytes, signature_rows))
    distinct_signatures = set(signatures)
    if templates:  # Evict the unused ones, since every row of a block can have its own signature.
        for signature in templates.keys() - distinct_signatures:
            del templates[signature]
    for signature in distinct_signatures:
        if signature not in templates:
            templates[signature] = build_template(signature) + _TEMPLATE_TERMINATOR
    run_templates = list(map(templates.__getitem__, signatures))

    times_text = orjson.dumps(times.astype("M8[us]"), option=_ORJSON_OPTIONS)[1:-1]
    numbers_text = orjson.dumps(finite_numbers, option=_ORJSON_OPTIONS)[1:-1]
    columns = [b"\0".join([*assets, b""]), times_text + b",", numbers_text + b","]
    source = np.frombuffer(b"".join([*columns, *run_templates, _PADDING]), np.uint8)
    offsets = np.array([*accumulate(map(len, [*columns, *run_templates]))])
    return _decode_bytes_list(_interpolate_values(source, offsets[0], offsets[1], offsets[2:], run_lengths).data)


@kernel
def _find_signature_runs(numbers: Float64Array, codes: UInt8Array) -> tuple[Float64Array, UInt8Array, Int64Array]:
    """Return the finite numbers in row order, and the signature and length of each run of rows with one signature."""
    row_count, column_count = numbers.shape
    finite_numbers = np.empty(numbers.size)
    run_lengths = np.zeros(row_count, np.int64)
    signatures = np.empty((row_count, column_count + codes.shape[1]), np.uint8)
    finite_count = 0
    run_count = 0
    for row in range(row_count):
        for column in range(column_count):
            is_finite = np.isfinite(numbers[row, column])
            finite_numbers[finite_count] = numbers[row, column]
            signatures[run_count, column] = is_finite
            finite_count += is_finite
        for column in range(codes.shape[1]):
            signatures[run_count, column_count + column] = codes[row, column]
        starts_run = run_count == 0
        for column in range(signatures.shape[1]):
            starts_run |= signatures[run_count, column] != signatures[run_count - 1, column]
        run_count += starts_run
        run_lengths[run_count - 1] += 1
    return finite_numbers[:finite_count], signatures[:run_count], run_lengths[:run_count]


@kernel
def _interpolate_values(
    source: UInt8Array, time_offset: int, number_offset: int, template_offsets: Int64Array, run_lengths: Int64Array
) -> UInt8Array:
    """Return the messages as a MessagePack array, which is the fastest way to create that many bytes objects.

    `source` holds zero-terminated assets from offset 0, comma-terminated timestamps from `time_offset` and numbers from
    `number_offset`, and each run's template at `template_offsets` (runs + 1,).
    """
    row_count = 0
    capacity = _MSGPACK_HEADER_BYTES + len(source)
    for run, run_length in enumerate(run_lengths):
        row_count += run_length
        capacity += run_length * (_MSGPACK_HEADER_BYTES + template_offsets[run + 1] - template_offsets[run])
    output = np.empty(capacity, np.uint8)
    _write_header(output, 0, _MSGPACK_ARRAY32, row_count)
    output_offset = _MSGPACK_HEADER_BYTES
    asset_offset = 0
    for run, run_length in enumerate(run_lengths):
        for _ in range(run_length):
            header_offset = output_offset
            output_offset += _MSGPACK_HEADER_BYTES
            template_offset, output_offset = _copy_until(source, template_offsets[run], 0, output, output_offset)
            asset_offset, output_offset = _copy_until(source, asset_offset, 0, output, output_offset)
            template_offset, output_offset = _copy_until(source, template_offset, 0, output, output_offset)
            time_offset, output_offset = _copy_until(source, time_offset, _COMMA, output, output_offset)
            template_offset, output_offset = _copy_until(source, template_offset, 0, output, output_offset)
            while source[template_offset]:
                number_offset, output_offset = _copy_until(source, number_offset, _COMMA, output, output_offset)
                template_offset, output_offset = _copy_until(source, template_offset, 0, output, output_offset)
            message_length = output_offset - header_offset - _MSGPACK_HEADER_BYTES
            _write_header(output, header_offset, _MSGPACK_BIN32, message_length)
    return output[:output_offset]


@inline_kernel
def _copy_until(
    source: UInt8Array, source_offset: int, delimiter: int, output: UInt8Array, output_offset: int
) -> tuple[int, int]:
    """Copy the bytes before the next `delimiter`. Up to BYTE_LANES bytes after the copy are overwritten.

    Returns the source offset after the delimiter, and the output offset after the copy.
    """
    vector = load(source, source_offset)
    while not match_byte(vector, delimiter):
        store(output, output_offset, vector)
        source_offset += BYTE_LANES
        output_offset += BYTE_LANES
        vector = load(source, source_offset)
    store(output, output_offset, vector)
    remaining_count = count_trailing_zeros(match_byte(vector, delimiter))
    return source_offset + remaining_count + 1, output_offset + remaining_count


@inline_kernel
def _write_header(output: UInt8Array, offset: int, type_byte: int, length: int) -> None:
    output[offset] = type_byte
    for index in range(1, _MSGPACK_HEADER_BYTES):
        output[offset + index] = length >> 8 * (_MSGPACK_HEADER_BYTES - 1 - index) & 255
