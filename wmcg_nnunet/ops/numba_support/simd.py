"""SIMD intrinsics for Numba kernels. A run is a vector of 8 consecutive voxels of 8 channels, held in registers.

Numba vectorizes only entire loops, which cannot keep sums in registers. Indices count float32 elements, and are not
bounds-checked. `Any` stands for Numba's and LLVM's untyped objects.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from wmcg_nnunet.ops.numba_support.vectors import emit_multiply_add

LANES = 8  # channels per vector
RUN_VOXELS = 8  # voxels per run
_VOXEL_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_RUN_VECTOR = ir.VectorType(ir.FloatType(), RUN_VOXELS * LANES)


class _RunType(types.Type):
    pass


_run_type = _RunType("run")


@register_model(_RunType)
class _RunModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: types.Type) -> None:
        super().__init__(manager, value_type, _RUN_VECTOR)


def _get_vector_pointer(
    context: Any, builder: Any, value_type: types.Array, array_and_index: Sequence, vector: ir.VectorType
) -> Any:
    array, index = array_and_index
    data = context.make_array(value_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), list(indices))
    return builder.shuffle_vector(first, second, mask)


def _split_voxels(builder: Any, run: Any) -> list[Any]:
    return [_shuffle(builder, run, run, range(start, start + LANES)) for start in range(0, RUN_VOXELS * LANES, LANES)]


@intrinsic
def create_zero_run(_: Any) -> Any:
    return _run_type(), lambda *_: ir.Constant(_RUN_VECTOR, None)


@intrinsic
def load_run(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, array, args, _RUN_VECTOR), align=4)

    return _run_type(array, types.intp), generate_code


@intrinsic
def store_run(_: Any, array: Any, index: Any, run: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _get_vector_pointer(context, builder, array, args[:2], _RUN_VECTOR), align=4)

    return types.void(array, types.intp, _run_type), generate_code


@intrinsic
def copy_voxel(_: Any, target: Any, target_index: Any, source: Any, source_index: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        voxel = builder.load(_get_vector_pointer(context, builder, source, args[2:], _VOXEL_VECTOR), align=4)
        builder.store(voxel, _get_vector_pointer(context, builder, target, args[:2], _VOXEL_VECTOR), align=4)

    return types.void(target, types.intp, source, types.intp), generate_code


@intrinsic
def add_weighted(_: Any, total: Any, run: Any, weights: Any, index: Any) -> Any:
    """`total + run * weights[index : index + LANES]`, with the same weights for every voxel."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        voxel = builder.load(_get_vector_pointer(context, builder, weights, args[2:], _VOXEL_VECTOR), align=4)
        return emit_multiply_add(
            builder, args[0], args[1], _shuffle(builder, voxel, voxel, list(range(LANES)) * RUN_VOXELS)
        )

    return _run_type(_run_type, _run_type, weights, types.intp), generate_code


@intrinsic
def add_products(_: Any, totals: Any, index: Any, first: Any, second: Any) -> Any:
    """`totals[index : index + LANES] += first * second`, summed over the voxels."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = _get_vector_pointer(context, builder, totals, args[:2], _VOXEL_VECTOR)
        total = builder.load(pointer, align=4)
        for factors in zip(_split_voxels(builder, args[2]), _split_voxels(builder, args[3]), strict=True):
            total = emit_multiply_add(builder, total, *factors)
        builder.store(total, pointer, align=4)

    return types.void(totals, types.intp, _run_type, _run_type), generate_code
