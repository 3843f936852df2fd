"""Regressions along one column, in which each row waits for the one before. They run on the host for any back end."""

import numpy as np

from hpctensor.backends.cpu.code import Function, Value, Variable
from hpctensor.backends.cpu.machine import address, host


def fused(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The `a` that minimises `sum(weights * (a - values)^2) / 2 + sum(abs(diff(a)))`, in linear time."""
    values, weights = (np.ascontiguousarray(each, float) for each in (values, weights))
    scratch = np.zeros((5, 2 * len(values) + 2))
    host().kernel(write_fused)(len(values), *map(address, (values, weights, *scratch)))
    return scratch[0, : len(values)]


def isotonic_gains(values: np.ndarray, weights: np.ndarray, low: float, high: float) -> np.ndarray:
    """For 0, 1, 2, ... leading values, how much of their weighted squares a rising fit within bounds removes."""
    values, weights = (np.ascontiguousarray(each, float) for each in (values, weights))
    scratch = np.zeros((4, len(values) + 1))
    host().kernel(write_isotonic_gains)(len(values), low, high, *map(address, (values, weights, *scratch)))
    return scratch[0]


def write_fused() -> Function:
    """Johnson's dynamic programme (2013).

    The least cost of the rows so far, as a function of the latest, has a piecewise linear derivative. Its knots lie in
    a queue, each with the change that it makes to the slope and the offset. Where the derivative passes -1 and 1 are
    the limits of this row, given the next.
    """
    arrays = "values", "weights", "lowest", "highest", "knots", "slopes", "offsets"
    code = Function({"length": "int64"} | dict.fromkeys(arrays, "float64[]"))
    values, weights, lowest, highest, knots, slopes, offsets = (code[name] for name in arrays)
    length, one = code["length"], code.constant(1.0)
    first, last = Variable(length + 1), Variable(length)

    def crossing(row: Value, end: Variable, side: int, level: Value) -> tuple[Value, Value, Value]:
        """Drops the knots at one end that lie beyond a level. Gives where that is met, and the line there."""
        weight = weights[row]
        slope, offset = Variable(weight), Variable((row > 0).choose(one * side, 0) - weight * values[row])

        def is_beyond() -> Value:
            return (first.value <= last.value) * (
                side * (slope.value * knots[end.value] + offset.value - level) > 0
            ) > 0

        with code.repeat(is_beyond):
            slope.value -= side * slopes[end.value]
            offset.value -= side * offsets[end.value]
            end.value -= side
        steepness = (slope.value > weight).choose(slope.value, weight)
        return (level - offset.value) / steepness, steepness, offset.value

    with code.loop(0, length - 1) as row:
        ends = (first, -1, lowest), (last, 1, highest)
        found = [crossing(row, end, side, one * side) for end, side, _ in ends]
        for (end, side, limits), (knot, slope, offset) in zip(ends, found, strict=True):
            end.value += side
            limits[row] = knots[end.value] = knot
            slopes[end.value] = -side * slope
            offsets[end.value] = 1 - side * offset
    lowest[length - 1] = crossing(length - 1, first, -1, one * 0)[0]
    with code.loop(1, length) as back:
        row = length - 1 - back
        lowest[row] = _clipped(lowest[row + 1], lowest[row], highest[row])
    return code.finish()


def write_isotonic_gains() -> Function:
    """Pools adjacent violators. The pools lie on a stack, each with its sums and the gain of all the pools up to it."""
    arrays = "values", "weights", "gains", "masses", "totals", "so_far"
    code = Function({"length": "int64", "low": "float64", "high": "float64"} | dict.fromkeys(arrays, "float64[]"))
    values, weights, gains, masses, totals, so_far = (code[name] for name in arrays)
    top = Variable(code.constant(0))
    with code.loop(0, code["length"]) as row:
        mass, total = Variable(weights[row]), Variable(weights[row] * values[row])
        # The stack's bottom has no mass, so it is never pooled.
        with code.repeat(lambda: totals[top.value] * mass.value > total.value * masses[top.value]):
            mass.value += masses[top.value]
            total.value += totals[top.value]
            top.value -= 1
        level = _clipped(total.value / mass.value, code["low"], code["high"])
        gains[row + 1] = so_far[top.value + 1] = so_far[top.value] + level * (2 * total.value - level * mass.value)
        top.value += 1
        masses[top.value] = mass.value
        totals[top.value] = total.value
    return code.finish()


def _clipped(value: Value, low: Value, high: Value) -> Value:
    return (value < low).choose(low, (value > high).choose(high, value))
