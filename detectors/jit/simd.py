"""Portable SIMD intrinsics for kernels. LLVM maps them to the vector registers of the target processor.

A vector holds FLOAT32_LANES float32 or FLOAT64_LANES float64 values. `+ - * /` are element-wise and broadcast a scalar
operand. `<`, `<=` and `>` return a mask: an integer with one bit per lane, which is 0 where either operand is NaN.
A vector of BYTE_LANES bytes supports only `load`, `store` and `match_byte`.

Kernels call each intrinsic without its `builder` argument. Arrays must be C-contiguous, offsets are indices into
`array.flat`, and bounds are not checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from detectors.jit import lowering
from detectors.jit.decorators import inline_kernel
from detectors.jit.lowering import (
    Emitter,
    SimdType,
    call_llvm_intrinsic,
    emit_broadcast,
    emit_concatenation,
    find_simd_type,
    register_intrinsic,
    simd_intrinsic,
)

type Vector = Any  # for annotations in kernels

FLOAT64_LANES = lowering.FLOAT64_LANES
FLOAT32_LANES = lowering.FLOAT32_LANES
BYTE_LANES = lowering.BYTE_LANES
FLOAT64_MANTISSA_BITS = 52


def _get_int64_type(*argument_types: Any) -> Any:
    return types.int64


def _get_none_type(*argument_types: Any) -> Any:
    return types.none


def _get_element_type(simd_type: SimdType) -> Any:
    return simd_type.dtype


def _get_loaded_type(array_type: Any, *other_types: Any) -> SimdType:
    return SimdType(array_type.dtype)


def _format_type_suffix(vector: Any) -> str:
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"


def _pack_mask(builder: Any, boolean_vector: Any) -> Any:
    return builder.zext(builder.bitcast(boolean_vector, ir.IntType(boolean_vector.type.count)), ir.IntType(64))


def _unpack_mask(builder: Any, mask: Any, lane_count: int) -> Any:
    return builder.bitcast(builder.trunc(mask, ir.IntType(lane_count)), ir.VectorType(ir.IntType(1), lane_count))


def _make_comparison(symbol: str) -> Emitter:
    return lambda builder, left, right: _pack_mask(builder, builder.fcmp_ordered(symbol, left, right))


_BINARY_SIGNATURES = (SimdType, SimdType), (SimdType, types.Float), (types.Float, SimdType)
register_intrinsic(operator.add, ir.IRBuilder.fadd, find_simd_type, *_BINARY_SIGNATURES)
register_intrinsic(operator.sub, ir.IRBuilder.fsub, find_simd_type, *_BINARY_SIGNATURES)
register_intrinsic(operator.mul, ir.IRBuilder.fmul, find_simd_type, *_BINARY_SIGNATURES)
register_intrinsic(operator.truediv, ir.IRBuilder.fdiv, find_simd_type, *_BINARY_SIGNATURES)
register_intrinsic(operator.lt, _make_comparison("<"), _get_int64_type, *_BINARY_SIGNATURES)
register_intrinsic(operator.le, _make_comparison("<="), _get_int64_type, *_BINARY_SIGNATURES)
register_intrinsic(operator.gt, _make_comparison(">"), _get_int64_type, *_BINARY_SIGNATURES)


@simd_intrinsic(SimdType, types.Float)
def broadcast(builder: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return scalar  # register_intrinsic has already broadcast it


@simd_intrinsic(_get_loaded_type, types.Array, types.Integer)
def load(builder: Any, array: Any, offset: Any) -> Any:
    """Load the vector that starts at `offset`."""
    lane_count = FLOAT64_LANES if array.type.pointee == ir.DoubleType() else FLOAT32_LANES
    vector_type = ir.VectorType(array.type.pointee, lane_count)
    return builder.load(builder.bitcast(builder.gep(array, [offset]), vector_type.as_pointer()), align=1)


@simd_intrinsic(_get_loaded_type, types.Array, types.Integer, types.Integer)
def masked_load(builder: Any, array: Any, offset: Any, mask: Any) -> Any:
    """Load the float64 lanes set in `mask`. The other lanes are 0, and their memory is not read."""
    vector_type = ir.VectorType(ir.DoubleType(), FLOAT64_LANES)
    address = builder.bitcast(builder.gep(array, [offset]), vector_type.as_pointer())
    operands = address, ir.IntType(32)(8), _unpack_mask(builder, mask, FLOAT64_LANES), vector_type(None)
    return call_llvm_intrinsic(builder, f"masked.load.v{FLOAT64_LANES}f64.p0", vector_type, *operands)


@simd_intrinsic(_get_loaded_type, types.Array, types.Array, types.Integer)
def gather(builder: Any, array: Any, indices: Any, offset: Any) -> Any:
    """Load `array[indices[offset : offset + FLOAT64_LANES]]` from a float64 array. Indices must be non-negative."""
    vector = ir.VectorType(ir.DoubleType(), FLOAT64_LANES)(None)
    for lane in range(FLOAT64_LANES):
        index = builder.load(builder.gep(indices, [builder.add(offset, offset.type(lane))]))
        value = builder.load(builder.gep(array, [builder.zext(index, offset.type)]))
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


@simd_intrinsic(_get_none_type, types.Array, types.Integer, SimdType)
def store(builder: Any, array: Any, offset: Any, vector: Any) -> None:
    """Store `vector` at `offset`."""
    if vector.type.element != ir.IntType(8):
        # LLVM would turn storing `select(mask, value, previous content)` into a masked store, which is slow on AMD.
        vector = call_llvm_intrinsic(builder, f"arithmetic.fence.{_format_type_suffix(vector)}", vector.type, vector)
    builder.store(vector, builder.bitcast(builder.gep(array, [offset]), vector.type.as_pointer()), align=1)


@simd_intrinsic(_get_none_type, types.Array, types.Integer, types.Integer, SimdType)
def masked_store(builder: Any, array: Any, offset: Any, mask: Any, vector: Any) -> None:
    """Store the float64 lanes set in `mask`."""
    address = builder.bitcast(builder.gep(array, [offset]), vector.type.as_pointer())
    operands = vector, address, ir.IntType(32)(8), _unpack_mask(builder, mask, FLOAT64_LANES)
    is_full_mask = builder.icmp_signed("==", mask, mask.type(2**FLOAT64_LANES - 1))
    with builder.if_else(is_full_mask) as (full_branch, partial_branch):
        with full_branch:  # a masked store stalls the next load from that address
            store(builder, array, offset, vector)
        with partial_branch:
            call_llvm_intrinsic(builder, f"masked.store.v{FLOAT64_LANES}f64.p0", ir.VoidType(), *operands)


@simd_intrinsic(_get_none_type, types.Array, types.Integer)
def prefetch(builder: Any, array: Any, offset: Any) -> None:
    """Prefetch the cache line at `offset`, which may be out of bounds."""
    address = builder.bitcast(builder.gep(array, [offset]), cgutils.voidptr_t)
    hints = map(ir.IntType(32), (0, 3, 1))  # read access, maximum locality, data cache
    call_llvm_intrinsic(builder, "prefetch.p0", ir.VoidType(), address, *hints)


@simd_intrinsic(find_simd_type, types.Type, types.Type, types.Type)
def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, fused if the processor supports it."""
    return call_llvm_intrinsic(builder, f"fmuladd.{_format_type_suffix(left)}", left.type, left, right, addend)


@simd_intrinsic(find_simd_type, SimdType)
def sqrt(builder: Any, vector: Any) -> Any:
    return call_llvm_intrinsic(builder, f"sqrt.{_format_type_suffix(vector)}", vector.type, vector)


@simd_intrinsic(find_simd_type, SimdType)
def shift_to_exponent(builder: Any, vector: Any) -> Any:
    """Shift the lowest bits of each float64 lane into its exponent field, which gives a power of two."""
    integer_type = ir.VectorType(ir.IntType(64), FLOAT64_LANES)
    shift = integer_type([FLOAT64_MANTISSA_BITS] * FLOAT64_LANES)
    return builder.bitcast(builder.shl(builder.bitcast(vector, integer_type), shift), vector.type)


@simd_intrinsic(find_simd_type, types.Type, types.Type)
def minimum(builder: Any, left: Any, right: Any) -> Any:
    """Return the element-wise minimum, or `right` where either operand is NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@simd_intrinsic(find_simd_type, types.Type, types.Type)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    """Return the element-wise maximum, or `right` where either operand is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@simd_intrinsic(find_simd_type, types.Integer, types.Type, types.Type)
def select(builder: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    """Return `if_set` in the lanes set in `mask`, and `if_clear` in the others."""
    return builder.select(_unpack_mask(builder, mask, if_set.type.count), if_set, if_clear)


@simd_intrinsic(_get_loaded_type, types.Array)
def sum_rows(builder: Any, matrix: Any) -> Any:
    """Sum each row of a float64 matrix (FLOAT64_LANES, FLOAT64_LANES), in a fixed order."""
    rows = [load(builder, matrix, ir.IntType(64)(row * FLOAT64_LANES)) for row in range(FLOAT64_LANES)]
    while len(rows) > 1:
        rows = list(map(builder.fadd, _deinterleave(builder, rows, 0), _deinterleave(builder, rows, 1), strict=True))
    return rows[0]


@simd_intrinsic(_get_none_type, types.Array, types.Array, types.Integer, types.Array)
def transpose(builder: Any, array: Any, offsets: Any, first_row: Any, matrix: Any) -> None:
    """Set `matrix[row, lane] = array[offsets[lane] + row]` for two float64 rows from `first_row`."""
    pair_type = ir.VectorType(ir.DoubleType(), 2)
    pairs = []
    for lane in range(FLOAT64_LANES):
        offset = builder.add(builder.load(builder.gep(offsets, [first_row.type(lane)])), first_row)
        pairs.append(builder.load(builder.bitcast(builder.gep(array, [offset]), pair_type.as_pointer()), align=1))
    # These shuffles stay within 128-bit halves, which is fastest on every instruction set.
    even_lanes = emit_concatenation(builder, pairs[::2])
    odd_lanes = emit_concatenation(builder, pairs[1::2])
    for row in range(2):
        lanes = [lane - lane % 2 + row + lane % 2 * FLOAT64_LANES for lane in range(FLOAT64_LANES)]
        vector = builder.shuffle_vector(even_lanes, odd_lanes, ir.VectorType(ir.IntType(32), FLOAT64_LANES)(lanes))
        row_offset = builder.mul(builder.add(first_row, first_row.type(row)), first_row.type(FLOAT64_LANES))
        store(builder, matrix, row_offset, vector)


def _deinterleave(builder: Any, vectors: list[Any], parity: int) -> list[Any]:
    """Concatenate the even (`parity` 0) or odd (1) lanes of `vectors` into half as many vectors."""
    lanes = ir.VectorType(ir.IntType(32), FLOAT64_LANES)(list(range(parity, 2 * FLOAT64_LANES, 2)))
    return [builder.shuffle_vector(left, right, lanes) for left, right in zip(vectors[::2], vectors[1::2], strict=True)]


def _reduce_lanes(builder: Any, vector: Any, emit_operation: Emitter) -> Any:
    while (half_count := vector.type.count // 2) > 0:
        index_type = ir.VectorType(ir.IntType(32), half_count)
        low_half = builder.shuffle_vector(vector, vector, index_type(list(range(half_count))))
        high_half = builder.shuffle_vector(vector, vector, index_type(list(range(half_count, 2 * half_count))))
        vector = emit_operation(builder, low_half, high_half)
    return builder.extract_element(vector, ir.IntType(32)(0))


@simd_intrinsic(_get_element_type, SimdType)
def reduce_sum(builder: Any, vector: Any) -> Any:
    """Sum the lanes in a fixed order."""
    return _reduce_lanes(builder, vector, ir.IRBuilder.fadd)


@simd_intrinsic(_get_element_type, SimdType)
def reduce_min(builder: Any, vector: Any) -> Any:
    return _reduce_lanes(builder, vector, minimum)


@simd_intrinsic(_get_element_type, SimdType)
def reduce_max(builder: Any, vector: Any) -> Any:
    return _reduce_lanes(builder, vector, maximum)


@simd_intrinsic(_get_int64_type, SimdType, types.Integer)
def match_byte(builder: Any, vector: Any, byte: Any) -> Any:
    """Return the mask of the lanes that equal `byte`."""
    pattern = emit_broadcast(builder, builder.trunc(byte, vector.type.element), BYTE_LANES)
    return _pack_mask(builder, builder.icmp_unsigned("==", vector, pattern))


@simd_intrinsic(_get_int64_type, types.Integer)
def count_set_bits(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)


@simd_intrinsic(_get_int64_type, types.Integer)
def count_trailing_zeros(builder: Any, mask: Any) -> Any:
    return builder.cttz(mask, cgutils.false_bit)


@inline_kernel
def make_prefix_mask(lane_count: int) -> int:
    """Return the mask of the first `lane_count` lanes, with `lane_count` clamped to [0, FLOAT64_LANES]."""
    return (1 << min(max(lane_count, 0), FLOAT64_LANES)) - 1
