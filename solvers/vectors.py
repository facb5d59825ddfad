"""A SIMD vector type for Numba.

LLVM will not vectorise loops as short as a hidden layer unless their length is a compile-time
constant. Explicit vectors let one compiled kernel serve every layer size.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils, codegen
from numba.extending import lower_builtin, models, register_model, type_callable

from solvers.compiling import Decorator, compiler

# Two registers wide, so that four rows of accumulators fill the FMA pipes and do not spill.
LANES = 32 if "+avx512f" in codegen.get_host_cpu_features() else 16

Vector = Any  # Only compiled code holds one.
intrinsic: Decorator = extending.intrinsic  # Callers leave out the first argument.
# Without Numba's runtime there is no reference counting, so kernels allocate nothing.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
INNER: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True}
kernel: Decorator = njit(**INNER)
inline: Decorator = njit(forceinline=True, **INNER)
entry: Decorator = compiler(**OPTIONS)


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


def _first_vector(*kinds: Any) -> VectorType | None:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _shuffle(builder: Any, vector: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks))


def _widen(context: Any, builder: Any, value: Any, kind: Any, target: VectorType) -> Any:
    """A vector as it is, or a number repeated in every lane."""
    if isinstance(kind, VectorType):
        return value
    blank = ir.Constant(context.get_value_type(target), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, kind, target.dtype), ir.IntType(32)(0))
    return _shuffle(builder, first, [0] * target.lanes)


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    pairs = zip(values, signature.args, strict=True)
    return [_widen(context, builder, value, kind, signature.return_type) for value, kind in pairs]


def _define(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda left, right: _first_vector(left, right))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, values), flags=["contract"])

    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *kinds)(lower)


for _function, _instruction in (
    (operator.add, "fadd"),
    (operator.iadd, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define(_function, _instruction)


def _address(context: Any, builder: Any, signature: Any, values: Any, lanes: int) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, values[0])
    index = [context.cast(builder, values[i], signature.args[i], types.intp) for i in (1, 2)]
    pointer = cgutils.get_item_pointer(context, builder, kind, array, index)
    return builder.bitcast(pointer, context.get_value_type(VectorType(kind.dtype, lanes)).as_pointer())


def loader(lanes: int, dtype: Any = None) -> Any:
    """A function for array[row, column : column + lanes], widened to `dtype` if one is given."""

    def load(_: Any, array: Any, row: Any, column: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vector = builder.load(_address(context, builder, signature, values, lanes), align=4)
            return builder.fpext(vector, context.get_value_type(signature.return_type))

        return VectorType(dtype or array.dtype, lanes)(array, row, column), lower

    return intrinsic(load)


load = loader(LANES)


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    """Write a vector, or LANES copies of a number, from array[row, column] on."""
    target = VectorType(array.dtype, getattr(value, "lanes", LANES))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = builder.fptrunc(_widen(context, builder, values[3], value, target), context.get_value_type(target))
        builder.store(vector, _address(context, builder, signature, values, target.lanes), align=4)

    return types.void(array, row, column, value), lower


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then` where left < right, and `otherwise` elsewhere, as where either is NaN."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _operands(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", *operands[:2]), *operands[2:])

    return (left if isinstance(left, VectorType) else right)(left, right, then, otherwise), lower


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rest, half = values[0], vector.lanes // 2
        while half:
            halves = (_shuffle(builder, rest, list(range(first, first + half))) for first in (0, half))
            rest, half = builder.fadd(*halves), half // 2
        return builder.extract_element(rest, ir.IntType(32)(0))

    return vector.dtype(vector), lower


@intrinsic
def element(_: Any, vector: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.dtype(vector, index), lower


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, name = values[0].type, f"llvm.sqrt.v{vector.lanes}f{vector.dtype.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind]), name), values)

    return vector(vector), lower


@intrinsic
def _exponential(_: Any, vector: Any) -> Any:
    """(2^n, e^r - 1), where the argument is n log 2 + r. The caller keeps it within the float's range."""
    bits = vector.dtype.bitwidth
    fraction, bias, degree = (23, 127, 6) if bits == 32 else (52, 1023, 13)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (x,) = values
        integers = ir.VectorType(ir.IntType(bits), LANES)

        def constant(number: float, kind: Any = x.type) -> Any:
            return ir.Constant(kind, [number] * LANES)

        def fma(left: Any, right: Any, addend: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])

        # Adding this rounds to a whole number and leaves the biased exponent in the lowest bits.
        shifter = constant(1.5 * 2**fraction + bias)
        shifted = fma(x, constant(1 / math.log(2)), shifter)
        rest = fma(builder.fsub(shifted, shifter), constant(-math.log(2)), x)
        power = builder.shl(builder.bitcast(shifted, integers), constant(fraction, integers))
        series = constant(1 / math.factorial(degree))
        for order in range(degree - 1, 0, -1):
            series = fma(series, rest, constant(1 / math.factorial(order)))
        parts = [builder.bitcast(power, x.type), builder.fmul(series, rest, flags=["contract"])]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(vector, 2)(vector), lower


@inline
def clamp(x: Vector, limit: float) -> Vector:
    return if_less(x, -limit, -limit, if_less(limit, x, limit, x))


@inline
def exp(x: Vector) -> Vector:
    power, rest = _exponential(clamp(x, 80.0))
    return power * rest + power


@inline
def expm1(x: Vector) -> Vector:
    power, rest = _exponential(clamp(x, 80.0))
    return power * rest + (power - 1.0)


@inline
def tanh(x: Vector) -> Vector:
    grown = expm1(x + x)
    return grown / (grown + 2.0)
