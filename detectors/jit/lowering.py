"""The Numba type of a SIMD vector, and the registration of intrinsics that emit LLVM IR for it."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

type Emitter = Callable[..., Any]  # (IR builder, *LLVM values) -> LLVM value
type ReturnTypeRule = Callable[..., Any]  # (*Numba argument types) -> Numba type

FLOAT64_LANES = 8
FLOAT32_LANES = 32
BYTE_LANES = FLOAT32_LANES


class SimdType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lane_count: int | None = None) -> None:
        self.dtype = dtype
        self.lane_count = lane_count or (FLOAT64_LANES if dtype == types.float64 else FLOAT32_LANES)
        super().__init__(f"Simd({dtype}, {self.lane_count})")


class SimdDataModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, simd_type: SimdType) -> None:
        element_type = manager.lookup(simd_type.dtype).get_value_type()
        super().__init__(manager, simd_type, ir.VectorType(element_type, simd_type.lane_count))


register_model(SimdType)(SimdDataModel)


def find_simd_type(*numba_types: Any) -> SimdType | None:
    """Return the first vector type among `numba_types`, or None."""
    return next((numba_type for numba_type in numba_types if isinstance(numba_type, SimdType)), None)


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector with `scalar` in each of its `lane_count` lanes."""
    zeros = ir.VectorType(scalar.type, lane_count)(None)
    with_first_lane = builder.insert_element(zeros, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(with_first_lane, zeros, ir.VectorType(ir.IntType(32), lane_count)(None))


def emit_concatenation(builder: Any, parts: list[Any]) -> Any:
    """Emit the concatenation of a power-of-two number of equally long vectors."""
    while len(parts) > 1:
        lane_count = 2 * parts[0].type.count
        lanes = ir.VectorType(ir.IntType(32), lane_count)(list(range(lane_count)))
        parts = [builder.shuffle_vector(low, high, lanes) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), operands)


def register_intrinsic(
    function: Any, emit: Emitter, get_return_type: ReturnTypeRule, *signatures: tuple[Any, ...]
) -> None:
    """Compile calls of `function` to `emit(builder, *operands)` if the argument types match one of `signatures`.

    A signature is a tuple of Numba type classes. `emit` receives an array as its data pointer, an integer as int64,
    and a float broadcast to a vector.
    """

    def resolve_signature(self: Any, argument_types: tuple[Any, ...], keyword_types: Any) -> Any:
        # The intrinsics ignore strides, so they would misread any other layout.
        is_contiguous = all(
            numba_type.layout == "C" for numba_type in argument_types if isinstance(numba_type, types.Array)
        )
        is_match = any(
            len(argument_types) == len(signature) and all(map(isinstance, argument_types, signature, strict=True))
            for signature in signatures
        )
        if is_contiguous and is_match:
            return get_return_type(*argument_types)(*map(types.unliteral, argument_types))
        return None

    def lower_call(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        simd_type = find_simd_type(*signature.args, signature.return_type)

        def convert_operand(numba_type: Any, value: Any) -> Any:
            if isinstance(numba_type, types.Array):
                return context.make_array(numba_type)(context, builder, value).data
            if isinstance(numba_type, types.Integer):
                return context.cast(builder, value, numba_type, types.int64)
            if simd_type and isinstance(numba_type, types.Float):
                scalar = context.cast(builder, value, numba_type, simd_type.dtype)
                return emit_broadcast(builder, scalar, simd_type.lane_count)
            return value

        result = emit(builder, *map(convert_operand, signature.args, values, strict=True))
        return context.get_dummy_value() if signature.return_type == types.none else result

    template = type("IntrinsicTemplate", (AbstractTemplate,), {"key": function, "generic": resolve_signature})
    infer_global(function, types.Function(template))
    for signature in signatures:
        lower_builtin(function, *signature)(lower_call)


def simd_intrinsic(get_return_type: ReturnTypeRule, *signature: Any) -> Callable[[Emitter], Emitter]:
    """Register the decorated emitter as an intrinsic. Kernels call it without its `builder` argument."""

    def register_emitter(emit: Emitter) -> Emitter:
        register_intrinsic(emit, emit, get_return_type, signature)
        return emit

    return register_emitter
