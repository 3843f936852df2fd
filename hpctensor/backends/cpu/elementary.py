"""The functions that a loss's formula may call, for numbers and for vectors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from hpctensor.backends.cpu.code import DOUBLE, INTEGER, Value, call

_BITS_OF_ROOT_HALF, _BITS_OF_ONE = 0x3FE6A09E667F3BCD, 0x3FF0000000000000
_MANTISSA_BITS = 52
_SERIES_TERMS = 10


def evaluate(formula: str, x: Value, m: Value) -> Value:
    """`formula` is what `formulas.spell` wrote."""

    def with_values(function: Callable[..., Value]) -> Callable[..., Value]:
        return lambda *arguments: function(*(m.like(argument).to(DOUBLE) for argument in arguments))

    names: dict[str, Any] = {name: with_values(function) for name, function in _FUNCTIONS.items()}
    return m.like(eval(formula, names | {"x": x, "m": m, "inf": math.inf, "nan": math.nan})).to(DOUBLE)


def _log(x: Value) -> Value:
    """In line, since the C library's takes one number at a time, and costs as much as the rest of a Poisson pass."""
    is_subnormal = x < 2.0**-1022
    # x = 2^exponent * mantissa, with the mantissa between the square roots of 1/2 and 2.
    bits = is_subnormal.choose(x * 2.0**_MANTISSA_BITS, x).cast("bitcast", INTEGER) + (
        _BITS_OF_ONE - _BITS_OF_ROOT_HALF
    )
    mantissa = ((bits & (2**_MANTISSA_BITS - 1)) + _BITS_OF_ROOT_HALF).cast("bitcast", DOUBLE)
    exponent = (bits >> _MANTISSA_BITS).to(DOUBLE) - is_subnormal.choose(x.like(1023 + _MANTISSA_BITS), 1023)
    # log(mantissa) = 2 artanh(s) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
    s = (mantissa - 1) / (mantissa + 1)
    series, square = x.like(0), s * s
    for term in reversed(range(_SERIES_TERMS)):
        series = series * square + 2 / (2 * term + 1)
    ordinary = (x < math.inf).choose(exponent * math.log(2) + s * series, x)
    return (x > 0).choose(ordinary, (x == 0).choose(x.like(-math.inf), math.nan))


def _log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _log(rounded) + (_intrinsic("fabs", x) < 1).choose(lost, 0)


def _intrinsic(name: str, *arguments: Value) -> Value:
    first = arguments[0]
    full_name = f"llvm.{name}.{f'v{first.lanes}' if first.lanes else ''}f64"
    return Value(first.builder, call(first.builder, full_name, first.node.type, *(each.node for each in arguments)))


def _from_library(name: str, x: Value) -> Value:
    if not x.lanes:
        return Value(x.builder, call(x.builder, name, DOUBLE, x.node))
    result = x
    for lane in range(x.lanes):
        result = result.with_lane(lane, _from_library(name, x.lane(lane)))
    return result


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "log": _log,
    "log1p": _log1p,
    "where": lambda condition, yes, no: (condition != 0).choose(yes, no),
    "fmax": lambda a, b: (a < b).choose(b, a),
    "fmin": lambda a, b: (b < a).choose(b, a),
    **{name: partial(_intrinsic, name) for name in ("fabs", "sqrt", "exp", "pow")},
    **{name: partial(_from_library, name) for name in ("expm1", "tanh")},
}
