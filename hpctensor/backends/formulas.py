"""Turns a formula written with NumPy's functions into source text that is both Python and C."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hpctensor.backends.base import Integrand
from hpctensor.errors import InputError

_SPELLINGS: dict[Any, str] = {
    np.add: "({} + {})",
    np.subtract: "({} - {})",
    np.multiply: "({} * {})",
    np.divide: "({} / {})",
    np.negative: "(-{})",
    np.less: "({} < {})",
    np.less_equal: "({} <= {})",
    np.greater: "({} > {})",
    np.greater_equal: "({} >= {})",
    np.equal: "({} == {})",
    np.not_equal: "({} != {})",
    np.square: "({0} * {0})",
    np.sign: "where({0} > 0.0, 1.0, where({0} < 0.0, -1.0, 0.0))",
    np.power: "pow({}, {})",
    np.absolute: "fabs({})",
    np.maximum: "fmax({}, {})",
    np.minimum: "fmin({}, {})",
    np.where: "where({}, {}, {})",
    **{call: call.__name__ + "({})" for call in (np.sqrt, np.exp, np.expm1, np.log, np.log1p, np.tanh)},
}


@lru_cache(maxsize=256)
def spell(formula: Callable[..., Any], variables: str = "xm") -> str:
    """The formula as an expression in its variables, which are single letters."""
    return _text(formula(*map(_Symbol, variables)))


def spelled(integrand: Integrand, is_weighted: bool) -> tuple[str | None, str]:
    """Returns the value and the slope as expressions in `x` and `m`, and for weighted entries in `w` too."""
    value, slope = integrand.formulas(is_weighted)
    variables = "xmw" if is_weighted else "xm"
    return spell(value, variables) if value else None, spell(slope, variables)


@dataclass(frozen=True, eq=False)
class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for an array, and writes down what is done to it."""

    text: str

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _apply(ufunc, inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return _apply(function, inputs)

    def __bool__(self) -> bool:
        raise InputError("A loss cannot branch with `if`, `min` or `max`. Use np.where, np.minimum or np.maximum.")

    def __float__(self) -> float:
        raise InputError("A loss must use NumPy's functions, such as np.log, not those of `math`.")


def _apply(function: Any, inputs: tuple[Any, ...]) -> Any:
    if function not in _SPELLINGS:
        known = ", ".join(sorted(known.__name__ for known in _SPELLINGS))
        raise InputError(f"A loss cannot use np.{function.__name__}. It can use: {known}.")
    # A compiler may not drop `0 * log(m)`, and every loss at an unlisted cell has such a term.
    multiplicands = {np.multiply: inputs, np.divide: inputs[:1]}.get(function, ())
    if any(not isinstance(operand, _Symbol) and operand == 0 for operand in multiplicands):
        return 0.0
    return _Symbol(_SPELLINGS[function].format(*map(_text, inputs)))


def _text(operand: Any) -> str:
    return operand.text if isinstance(operand, _Symbol) else f"({float(operand)!r})"
