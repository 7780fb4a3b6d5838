"""A float32 vector type for Numba kernels, with arithmetic operators, whose width follows the CPU.

A kernel takes the width as `lanes`, a tuple of that length. The length is part of the tuple's Numba type, so each width
is compiled and cached separately. Indices count float32 elements, and are not bounds-checked. `Any` stands for Numba's
and LLVM's untyped objects.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Lanes = tuple[int, ...]

MIN_LANE_COUNT = 8
MAX_LANE_COUNT = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else MIN_LANE_COUNT
CACHE_LINE_VALUES = 16
_INT32 = ir.IntType(32)


def select_lanes(value_count: int) -> Lanes:
    """Return the CPU's widest vector if it divides `value_count`, and otherwise the narrowest."""
    return (0,) * (MIN_LANE_COUNT if value_count % MAX_LANE_COUNT else MAX_LANE_COUNT)


class _VectorType(types.Type):
    def __init__(self, lane_count: int) -> None:
        super().__init__(f"float32x{lane_count}")
        self.lane_count = lane_count


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: _VectorType) -> None:
        super().__init__(manager, value_type, ir.VectorType(ir.FloatType(), value_type.lane_count))


def emit_pointer(context: Any, builder: Any, array_type: types.Array, array: Any, index: Any) -> Any:
    """Emit the address of the element `index` of a contiguous array."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _emit_vector_pointer(builder: Any, pointer: Any, lane_count: int, vector_index: int) -> Any:
    vector = ir.VectorType(ir.FloatType(), lane_count)
    return builder.gep(builder.bitcast(pointer, vector.as_pointer()), [_INT32(vector_index)])


def emit_load(builder: Any, pointer: Any, lane_count: int, vector_index: int = 0) -> Any:
    return builder.load(_emit_vector_pointer(builder, pointer, lane_count, vector_index), align=4)


def emit_store(builder: Any, vector: Any, pointer: Any, vector_index: int = 0) -> None:
    builder.store(vector, _emit_vector_pointer(builder, pointer, vector.type.count, vector_index), align=4)


def emit_broadcast(builder: Any, value: Any, lane_count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, lane_count)(None))


def emit_multiply_add(builder: Any, total: Any, first: Any, second: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=("contract",)), flags=("contract",))


def _register_operator(function: Callable, emit: Callable[[Any, Any, Any], Any]) -> None:
    """Define `function` for two vectors, and for a vector and a number in either order."""

    @type_callable(function)
    def create_typer(_: Any) -> Callable:
        return lambda first, second: next((side for side in (first, second) if isinstance(side, _VectorType)), None)

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = []
        for value_type, value in zip(signature.args, args, strict=True):
            if not isinstance(value_type, _VectorType):
                number = context.cast(builder, value, value_type, types.float32)
                value = emit_broadcast(builder, number, signature.return_type.lane_count)
            operands.append(value)
        return emit(builder, *operands)


_register_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=("contract",)))
_register_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=("contract",)))
_register_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=("contract",)))
_register_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_register_operator(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@intrinsic
def clear_sign(_: Any, vector: Any) -> Any:
    """Return the absolute values."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.VectorType(_INT32, vector.lane_count))
        return builder.bitcast(builder.and_(bits, bits.type([2**31 - 1] * vector.lane_count)), args[0].type)

    return vector(vector), generate_code


@intrinsic
def create_zero_vector(_: Any, lanes: Any) -> Any:
    return _VectorType(len(lanes))(lanes), lambda *_: ir.VectorType(ir.FloatType(), len(lanes))(None)


@intrinsic
def load_vector(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit_load(builder, emit_pointer(context, builder, array, *args[:2]), len(lanes))

    return _VectorType(len(lanes))(array, types.intp, lanes), generate_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_store(builder, args[2], emit_pointer(context, builder, array, *args[:2]))

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def prefetch_line(_: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of the element `index` into the L2 cache. An invalid `index` has no effect."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = builder.bitcast(emit_pointer(context, builder, array, *args), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        is_write, locality, is_data = _INT32(0), _INT32(2), _INT32(1)
        builder.call(function, [pointer, is_write, locality, is_data])

    return types.void(array, types.intp), generate_code
