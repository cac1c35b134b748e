"""Tables of named tuples, so that one kernel call can loop over many parameter records of one type.

Numba converts every array of an argument on each call, which costs more than scoring a reading. A record is therefore
packed into bytes once, and a kernel reads it in place.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from detectors.arrays import Int64Array, UInt8Array
from detectors.jit.decorators import inline_kernel

WORD_BYTES = 8
SCALAR_FORMATS = frozendict({int: "q", np.int64: "q", float: "d", np.float64: "d"})


class PackedRecord[Record](NamedTuple):
    """`content` has the fields in order: a scalar as one word, and an array as its shape and then its padded data."""

    record: Record
    layout: tuple[object, ...]  # equal for records that have the same Numba type
    content: bytes


class RecordTable[Record](NamedTuple):
    prototype: Record  # only its type is used
    content: UInt8Array
    offsets: Int64Array


def pack_record[Record: tuple[Any, ...]](record: Record) -> PackedRecord[Record]:
    """Pack a named tuple of ints, floats, C-ordered arrays and other such tuples."""
    layout: list[Any] = []
    parts = []
    for field in _flatten_fields(record):
        if isinstance(field, np.ndarray):
            if not field.flags.c_contiguous:
                raise TypeError(f"{type(record).__name__} must have only C-ordered arrays")
            layout.append((field.dtype, field.ndim))
            parts += [struct.pack(f"{field.ndim}q", *field.shape), field.tobytes(), bytes(-field.nbytes % WORD_BYTES)]
        else:
            layout.append(SCALAR_FORMATS[type(field)])
            parts.append(struct.pack(layout[-1], field))
    return PackedRecord(record, _intern_layout(tuple(layout)), b"".join(parts))


def build_table[Record](records: Sequence[PackedRecord[Record]]) -> RecordTable[Record]:
    """Join one or more `records`. Raises TypeError if their fields have different types."""
    if len(layouts := set(map(attrgetter("layout"), records))) != 1:
        raise TypeError(f"records must have one layout, got {len(layouts)}")
    contents = list(map(attrgetter("content"), records))
    sizes = np.fromiter(map(len, contents), np.int64, len(contents))
    return RecordTable(records[0].record, np.frombuffer(b"".join(contents), np.uint8), sizes.cumsum() - sizes)


@inline_kernel
def get_record[Record](table: RecordTable[Record], index: int) -> Record:
    """Return record `index`. Only for kernels. Its arrays are views of `table`, and must not be written or returned."""
    record: Record = _unpack_record(table.prototype, table.content, table.offsets[index])
    return record


@inline_kernel
def copy_rows(source: NDArray[Any], target: NDArray[Any], start_row: int) -> None:
    """Copy the matrix `source` into `target` from `start_row`. A slice assignment takes seconds to compile."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[start_row + row, column] = source[row, column]


@cache
def _intern_layout(layout: tuple[object, ...]) -> tuple[object, ...]:
    """Equal layouts share one tuple, which is then compared by identity."""
    return layout


def _flatten_fields(record: tuple[Any, ...]) -> Iterator[Any]:
    for field in record:
        yield from _flatten_fields(field) if isinstance(field, tuple) else (field,)


@intrinsic  # type: ignore[untyped-decorator]
def _unpack_record(typing_context: Any, record_type: Any, content_type: Any, offset_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        content = context.make_array(content_type)(context, builder, arguments[1])
        cursor = cgutils.pointer_add(builder, content.data, arguments[2])

        def get_constant(value: int) -> Any:
            return context.get_constant(types.intp, value)

        def advance_cursor(element_type: Any, byte_count: Any) -> Any:
            nonlocal cursor
            pointer = builder.bitcast(cursor, context.get_data_type(element_type).as_pointer())
            cursor = cgutils.pointer_add(builder, cursor, byte_count)
            return pointer

        def read_value(value_type: Any) -> Any:
            if isinstance(value_type, types.BaseTuple):
                return context.make_tuple(builder, value_type, [read_value(field_type) for field_type in value_type])
            if not isinstance(value_type, types.Array):
                return builder.load(advance_cursor(value_type, get_constant(WORD_BYTES)))
            shape = [read_value(types.intp) for _ in range(value_type.ndim)]
            strides = [get_constant(context.get_abi_sizeof(context.get_data_type(value_type.dtype)))]
            for length in reversed(shape):
                strides.insert(0, builder.mul(strides[0], length))
            byte_count = strides.pop(0)
            padding = builder.and_(builder.neg(byte_count), get_constant(WORD_BYTES - 1))
            array = context.make_array(value_type)(context, builder)
            data = advance_cursor(value_type.dtype, builder.add(byte_count, padding))
            populate_array(array, data, shape, strides, itemsize=strides[-1], meminfo=None)
            return array._getvalue()

        return read_value(record_type)

    return record_type(record_type, content_type, offset_type), generate_code
