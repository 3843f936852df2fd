"""A factor row as a Numba value that lives in SIMD registers."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_INT32 = ir.IntType(32)
_FUSABLE = ("contract",)


class Row(types.Type):
    """Several vectors of the machine's own width. One long vector of odd width compiles to slower code."""

    def __init__(self, scalar: Any, lanes: int, vectors: int) -> None:
        self.scalar, self.lanes, self.vectors = scalar, lanes, vectors
        super().__init__(f"Row({scalar}, {lanes}, {vectors})")

    @property
    def vector(self) -> ir.VectorType:
        return ir.VectorType(ir.DoubleType() if self.scalar == types.float64 else ir.FloatType(), self.lanes)

    def split(self, builder: Any, row: Any) -> list:
        return [builder.extract_value(row, n) for n in range(self.vectors)]

    def pointers(self, context: Any, builder: Any, signature: Any, arguments: Any) -> list:
        """The addresses of the vectors of `matrix[index]`, the first two of the arguments."""
        matrix = context.make_array(signature.args[0])(context, builder, arguments[0])
        index = context.cast(builder, arguments[1], signature.args[1], types.intp)
        first = builder.mul(index, index.type(self.vectors))
        vectors = builder.bitcast(matrix.data, self.vector.as_pointer())
        return [builder.gep(vectors, [builder.add(first, index.type(n))]) for n in range(self.vectors)]


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, ir.ArrayType(row.vector, row.vectors))


def operations(row: Row) -> tuple[Callable, ...]:
    """`splat`, `load`, `add_into` and `prefetch`, for matrices whose rows are exactly as wide as `row`."""
    alignment = row.scalar.bitwidth // 8

    @intrinsic
    def splat(_: Any, number: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            scalar = context.cast(builder, arguments[0], number, row.scalar)
            first = builder.insert_element(row.vector(ir.Undefined), scalar, _INT32(0))
            return cgutils.pack_array(builder, [_shuffle(builder, first, [0] * row.lanes)] * row.vectors)

        return row(number), emit

    @intrinsic
    def load(_: Any, matrix: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointers = row.pointers(context, builder, signature, arguments)
            return cgutils.pack_array(builder, [builder.load(p, align=alignment) for p in pointers])

        return row(matrix, index), emit

    @intrinsic
    def add_into(_: Any, matrix: Any, index: Any, addend: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointers = row.pointers(context, builder, signature, arguments)
            for pointer, part in zip(pointers, row.split(builder, arguments[2]), strict=True):
                total = builder.fadd(builder.load(pointer, align=alignment), part, flags=_FUSABLE)
                builder.store(total, pointer, align=alignment)

        return types.void(matrix, index, addend), emit

    @intrinsic
    def prefetch(_: Any, matrix: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            read, keep_close, data = _INT32(0), _INT32(3), _INT32(1)
            vectors_per_line = max(64 // (row.lanes * alignment), 1)
            for pointer in row.pointers(context, builder, signature, arguments)[::vectors_per_line]:
                builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), read, keep_close, data])

        return types.void(matrix, index), emit

    return splat, load, add_into, prefetch


@intrinsic
def total(_: Any, row: Any) -> Any:
    """The sum of a row, as a float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = reduce(lambda a, b: builder.fadd(a, b, flags=_FUSABLE), row.split(builder, arguments[0]))
        while (half := vector.type.count // 2) > 0:
            low, high = (_shuffle(builder, vector, list(range(n, n + half))) for n in (0, half))
            vector = builder.fadd(low, high)
        return context.cast(builder, builder.extract_element(vector, _INT32(0)), row.scalar, types.float64)

    return types.float64(row), emit


@intrinsic
def opaque(_: Any, counter: Any) -> Any:
    """Hides a loop's length, so that it is not unrolled: on short runs the extra branches are mispredicted."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        return builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", arguments, side_effect=False)

    return counter(counter), emit


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(lanes))


def _define(operation: Callable, instruction: str) -> None:
    @intrinsic
    def elementwise(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(*(left.split(builder, row) for row in arguments), strict=True)
            return cgutils.pack_array(builder, [getattr(builder, instruction)(*p, flags=_FUSABLE) for p in pairs])

        return left(left, right), emit

    overload(operation)(lambda a, b: (lambda a, b: elementwise(a, b)) if isinstance(a, Row) else None)


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
