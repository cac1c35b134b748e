"""Register tiles: TILE_ROW_COUNT rows of FLOAT32_LANES 32-bit lanes, which compile to one wide vector.

The row count depends on the target processor. A tile supports the element-wise operations of `simd`, and `store`.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core.codegen import get_host_cpu_features

from detectors.jit.lowering import (
    FLOAT32_LANES,
    SimdType,
    call_llvm_intrinsic,
    emit_broadcast,
    emit_concatenation,
    find_simd_type,
    simd_intrinsic,
)

type Tile = Any  # for annotations in kernels

TARGET_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# An accumulator tile takes 8 of AVX-512's 32 registers, or 8 of AVX2's 16: enough to hide latency without spilling.
TILE_ROW_COUNT = 4 if "+avx512f" in TARGET_FEATURES else 2
TILE_LANES = TILE_ROW_COUNT * FLOAT32_LANES


def _get_tile_type(array_type: Any, offset_type: Any) -> SimdType:
    return SimdType(array_type.dtype, TILE_LANES)


def _load_lanes(builder: Any, array: Any, offset: Any, lane_count: int) -> Any:
    vector_type = ir.VectorType(array.type.pointee, lane_count)
    return builder.load(builder.bitcast(builder.gep(array, [offset]), vector_type.as_pointer()), align=1)


def _select_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


@simd_intrinsic(_get_tile_type, types.Array, types.Integer)
def load_tile(builder: Any, array: Any, offset: Any) -> Any:
    """Load consecutive rows from `offset`."""
    return _load_lanes(builder, array, offset, TILE_LANES)


@simd_intrinsic(_get_tile_type, types.Array, types.Integer)
def load_row(builder: Any, array: Any, offset: Any) -> Any:
    """Load the FLOAT32_LANES values at `offset` into every row."""
    row = _load_lanes(builder, array, offset, FLOAT32_LANES)
    return _select_lanes(builder, row, [lane % FLOAT32_LANES for lane in range(TILE_LANES)])


@simd_intrinsic(_get_tile_type, types.Array, types.Integer)
def load_column(builder: Any, array: Any, offset: Any) -> Any:
    """Fill each row of a tile with `array[offset + row]`."""
    parts = []
    for row in range(TILE_ROW_COUNT):
        scalar = builder.load(builder.gep(array, [builder.add(offset, offset.type(row))]))
        parts.append(emit_broadcast(builder, scalar, FLOAT32_LANES))
    return emit_concatenation(builder, parts)


@simd_intrinsic(lambda: SimdType(types.float32, TILE_LANES))
def create_zero_tile(builder: Any) -> Any:
    return ir.VectorType(ir.FloatType(), TILE_LANES)(None)


@simd_intrinsic(lambda: SimdType(types.int32, TILE_LANES))
def create_integer_zero_tile(builder: Any) -> Any:
    return ir.VectorType(ir.IntType(32), TILE_LANES)(None)


@simd_intrinsic(lambda left, right, addend: addend, SimdType, SimdType, SimdType)
def multiply_add_pairs(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Read each lane's bits as two int16 values, and add the dot product of the two pairs to the int32 `addend`."""
    int16_type = ir.VectorType(ir.IntType(16), 2 * TILE_LANES)
    left, right = (builder.bitcast(tile, int16_type) for tile in (left, right))
    if "+avx2" not in TARGET_FEATURES:
        int32_type = ir.VectorType(ir.IntType(32), 2 * TILE_LANES)
        products = builder.mul(builder.sext(left, int32_type), builder.sext(right, int32_type))
        for parity in (0, 1):
            addend = builder.add(addend, _select_lanes(builder, products, list(range(parity, 2 * TILE_LANES, 2))))
        return addend
    # LLVM does not reliably select PMADDWD for the portable form above.
    name, width = ("avx512.pmaddw.d.512", 32) if "+avx512bw" in TARGET_FEATURES else ("avx2.pmadd.wd", 16)
    sums = []
    for start in range(0, 2 * TILE_LANES, width):
        operands = (_select_lanes(builder, tile, list(range(start, start + width))) for tile in (left, right))
        sums.append(call_llvm_intrinsic(builder, f"x86.{name}", ir.VectorType(ir.IntType(32), width // 2), *operands))
    return builder.add(addend, emit_concatenation(builder, sums))


@simd_intrinsic(lambda tile: SimdType(types.float32, TILE_LANES), SimdType)
def convert_to_float(builder: Any, tile: Any) -> Any:
    return builder.sitofp(tile, ir.VectorType(ir.FloatType(), TILE_LANES))


@simd_intrinsic(find_simd_type, SimdType, SimdType)
def zero_within(builder: Any, tile: Any, limits: Any) -> Any:
    """Return `tile` with 0 in the lanes that do not exceed `limits`. NaN is preserved."""
    return builder.select(builder.fcmp_ordered("<=", tile, limits), tile.type(None), tile)
