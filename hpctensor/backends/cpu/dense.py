"""Compiled operations on factors that come from main memory, and are too narrow for BLAS to be quick."""

import math

import numpy as np

from hpctensor.backends.boxes import Counted
from hpctensor.backends.cpu.code import DOUBLE, Function, Variable, evaluate
from hpctensor.backends.cpu.machine import Machine, address
from hpctensor.backends.dense import Products

WIDEST = 32


class CompiledProducts(Products):
    """For float64. Each row of `vectors` is contiguous."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._lanes = machine, machine.vector_bytes // 8

    def cross(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left, right = map(_plain, (left, right))
        table, width = np.empty((left.shape[1] + 1, right.shape[1])), right.shape[1]
        at_once = max((18 if self._lanes != 4 else 10) // math.ceil(width / self._lanes), 1)
        kernel = self._machine.kernel(_write_cross, left.shape[1], width, at_once)
        kernel(len(left), *map(address, (left, right, table)))
        return table

    def inner(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self.cross(left, right)[:-1]

    def add_product(self, target: np.ndarray, rows: np.ndarray, matrix: np.ndarray) -> None:
        if not target.flags.c_contiguous:
            return super().add_product(target, rows, matrix)
        rows, matrix = map(_plain, (rows, matrix))
        self._machine.kernel(_write_add_product, len(matrix))(len(rows), *map(address, (target, rows, matrix)))

    def dots(self, vectors: np.ndarray, vector: np.ndarray) -> np.ndarray:
        dots, kernel = np.empty(len(vectors)), self._machine.kernel(_write_dots, len(vectors), 2 * self._lanes)
        kernel(len(vector), vectors.strides[0] // 8, *map(address, (vectors, vector, dots)))
        return dots

    def add_combination(self, target: np.ndarray, coefficients: np.ndarray, vectors: np.ndarray) -> None:
        kernel = self._machine.kernel(_write_add_combination, len(vectors), self._lanes)
        kernel(len(target), vectors.strides[0] // 8, *map(address, (vectors, target, coefficients)))


def write_add_rows(dtype: str, lanes: int) -> Function:
    """Adds chosen rows of one array to chosen rows of another, in one pass and with no copy between."""
    sizes, indices = dict.fromkeys(("count", "width"), "int64"), dict.fromkeys(("positions", "picks"), "int64[]")
    code = Function(sizes | indices | dict.fromkeys(("target", "rows"), f"{dtype}[]"))
    target, rows = code["target"], code["rows"]
    with code.loop(0, code["count"]) as n:
        position, pick = code["positions"][n] * code["width"], code["picks"][n] * code["width"]
        for at, step in code.vector_loops(code["width"], lanes):
            target[position + at] = target.load(position + at, step) + rows.load(pick + at, step)
    return code.finish()


def write_slopes(data_type: str, counted: Counted, value: str | None, slope: str, lanes: int) -> Function:
    """Replaces the model's values in a box by the integrand's slopes, and returns the sum of its values."""
    sizes = dict.fromkeys(("height", "width", "stride"), "int64")
    code = Function(sizes | {"data": f"{data_type}[]", "model": "float64[]"})
    sums = [Variable(code.constant(0.0).spread(step)) for step in (lanes, 1)]
    with code.loop(0, code["height"]) as row:
        for total, (at, step) in zip(sums, code.vector_loops(code["width"], lanes), strict=True):
            x = code["data"].load(row * code["stride"] + at, step).to(DOUBLE)
            m = code["model"].load(place := row * code["width"] + at, step)
            counts = {"unknown": x != x, "nonzero": x.emit("fcmp_ordered", "!=", x, x.like(0))}.get(counted, x == x)
            x = x.like(1) if counted == "unknown" else x
            code["model"][place] = counts.choose(evaluate(slope, x, m), 0)
            total.value += counts.choose(evaluate(value or "0.0", x, m), 0)
    return code.finish(sums[0].value.total() + sums[1].value.total())


def _plain(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float64)


def _write_cross(height: int, width: int, at_once: int) -> Function:
    """As many rows of the table at once as the registers hold."""
    code = Function({"rows": "int64"} | dict.fromkeys(("left", "right", "table"), "float64[]"))
    for first in range(0, height + 1, at_once):
        sums = {k: Variable(code.constant(0.0).spread(width)) for k in range(first, min(first + at_once, height + 1))}
        with code.loop(0, code["rows"]) as row:
            right = code["right"].load(row * width, width)
            for k, total in sums.items():
                total.value += right * code["left"][row * height + k].spread(width) if k < height else right
        for k, total in sums.items():
            code["table"][k * width] = total.value
    return code.finish()


def _write_add_product(width: int) -> Function:
    code = Function({"count": "int64"} | dict.fromkeys(("target", "rows", "matrix"), "float64[]"))
    with code.loop(0, code["count"] * width, width) as at:
        addends = [code["rows"][at + k].spread(width) * code["matrix"].load(k * width, width) for k in range(width)]
        code["target"][at] = sum(addends, code["target"].load(at, width))
    return code.finish()


def _write_dots(count: int, lanes: int) -> Function:
    code = _over_vectors("dots")
    sums = [(Variable(code.constant(0.0).spread(lanes)), Variable(code.constant(0.0).spread(1))) for _ in range(count)]
    for part, (at, step) in enumerate(code.vector_loops(code["length"], lanes)):
        for n, totals in enumerate(sums):
            totals[part].value += code["vectors"].load(code["stride"] * n + at, step) * code["vector"].load(at, step)
    for n, (wide, rest) in enumerate(sums):
        code["dots"][n] = wide.value.total() + rest.value.total()
    return code.finish()


def _write_add_combination(count: int, lanes: int) -> Function:
    code = _over_vectors("coefficients")
    coefficients = [code["coefficients"][n] for n in range(count)]
    for at, step in code.vector_loops(code["length"], lanes):
        addends = (
            c.spread(step) * code["vectors"].load(code["stride"] * n + at, step) for n, c in enumerate(coefficients)
        )
        code["vector"][at] = sum(addends, code["vector"].load(at, step))
    return code.finish()


def _over_vectors(last: str) -> Function:
    return Function({"length": "int64", "stride": "int64"} | dict.fromkeys(("vectors", "vector", last), "float64[]"))
