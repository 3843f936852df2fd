"""The CPU's tiles, and the kernels that pass over entries or draw them.

The MTTKRP is written out for one sort order, row width and integrand. For a run of entries that share their
outer rows, `u` is the product of those rows. Each entry adds to the gradients of its inner rows and to `t`, which goes
into the outer rows' gradients when the run ends. So one pass gives the gradient in every mode.
"""

import operator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from hpctensor.backends.base import TYPE_NAMES, Arrangement
from hpctensor.backends.cpu.code import DOUBLE, INTEGER, TYPES, Function, Memory, Value, Variable, evaluate, product
from hpctensor.backends.cpu.machine import address
from hpctensor.backends.hashing import scramble
from hpctensor.backends.tiling import run_starts
from hpctensor.tensor import Entries

# In entries. Where several modes are scattered the rows come from main memory, which takes longer.
_PREFETCH_DISTANCE = 14
_CACHE_LINE = 64


@dataclass(frozen=True)
class Runs:
    """Entries in runs that share their outer rows. Outer modes have an index for each run, inner for each entry."""

    arrangement: Arrangement
    ends: np.ndarray
    indices: tuple[np.ndarray, ...]
    values: np.ndarray
    weights: np.ndarray | None
    _compacted: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(entries: Entries, arrangement: Arrangement) -> "Runs":
        outer = [entries.coords[mode] for mode in arrangement.outer]
        starts = run_starts(outer) if outer else np.zeros(1, np.int64)
        return Runs(
            arrangement,
            ends=np.append(starts[1:], len(entries)),
            indices=(
                *(index.take(starts).astype(np.uint32) for index in outer),
                *(np.ascontiguousarray(entries.coords[mode]) for mode in arrangement.inner),
            ),
            values=np.ascontiguousarray(entries.values),
            weights=None if entries.weights is None else np.ascontiguousarray(entries.weights),
        )

    def entries(self) -> Entries:
        lengths, modes = np.diff(self.ends, prepend=0), self.arrangement.modes
        indices = [
            np.repeat(index, lengths) if mode in self.arrangement.outer else index
            for mode, index in zip(modes, self.indices, strict=True)
        ]
        return Entries(tuple(indices[modes.index(mode)] for mode in sorted(modes)), self.values, self.weights)

    def compacted(self, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ascending rows that the tile touches in a mode, and each index's position among them."""
        if mode not in self._compacted:
            index = self.indices[self.arrangement.modes.index(mode)]
            is_touched = np.zeros(int(index.max()) + 1, bool)
            is_touched[index] = True
            rows = np.flatnonzero(is_touched)
            positions = np.empty(len(is_touched), np.uint32)
            positions[rows] = np.arange(len(rows))
            self._compacted[mode] = rows, positions.take(index)
        return self._compacted[mode]

    @cached_property
    def types(self) -> tuple[tuple[str, ...], str, str | None]:
        """Those of the indices, of the values and of any weights."""
        of_weights = None if self.weights is None else TYPE_NAMES[self.weights.dtype]
        return tuple(TYPE_NAMES[index.dtype] for index in self.indices), TYPE_NAMES[self.values.dtype], of_weights

    @cached_property
    def arguments(self) -> tuple[int, ...]:
        """The kernel's first ones."""
        weights = () if self.weights is None else (self.weights,)
        return len(self.ends), len(self.values), *map(address, (self.ends, self.values, *weights, *self.indices))


class CpuVariant(NamedTuple):
    """Everything that a kernel is specialised for. Modes are numbered in sort order, outer ones first."""

    outer_modes: int
    index_types: tuple[str, ...]
    data_type: str
    dtype: str
    lanes: int
    vectors: int
    wanted: tuple[int, ...]
    """The modes whose gradient it adds."""
    prefetched: tuple[int, ...]
    value: str | None
    slope: str
    linear: bool
    value_lanes: int
    compact: tuple[int, ...] = ()
    """The modes whose gradient has only the rows that the tile touches."""
    weight_type: str | None = None


@dataclass(frozen=True)
class Row:
    """A factor's row in SIMD registers. One long vector of odd width would compile to slower code."""

    vectors: list[Value]

    def __mul__(self, other: "Row") -> "Row":
        return Row([a * b for a, b in zip(self.vectors, other.vectors, strict=True)])

    def folded(self) -> Value:
        return reduce(operator.add, self.vectors)


def write_mttkrp(variant: CpuVariant) -> Function:
    return _Writer(variant).write()


class _Writer:
    def __init__(self, variant: CpuVariant) -> None:
        self._variant, modes = variant, range(len(variant.index_types))
        self._outer, self._inner = modes[: variant.outer_modes], modes[variant.outer_modes :]
        self._code = Function(
            {"runs": "int64", "entries": "int64", "ends": "int64[]", "data": f"{variant.data_type}[]"}
            | ({"weights": f"{variant.weight_type}[]"} if variant.weight_type else {})
            | {f"index{n}": f"{variant.index_types[n]}[]" for n in modes}
            | {f"{kind}{n}": f"{variant.dtype}[]" for kind in ("factor", "gradient") for n in modes}
            | {"model": "float64[]"}
            | {f"position{n}": "uint32[]" for n in variant.compact}
            | {"scale": "float64"}
        )
        self._gradient_index = [self._code[f"position{n}" if n in variant.compact else f"index{n}"] for n in modes]

    def write(self) -> Function:
        code, variant = self._code, self._variant
        scale, start = self._row_of(code["scale"]), Variable(code.constant(0))
        inner_product = Variable(code.constant(0.0).spread(variant.lanes))
        with code.loop(0, code["runs"]) as run:
            u = product([self._load(n, run) for n in self._outer] or [self._row_of(code.constant(1.0))])
            sums, stop = [Variable(zero) for zero in self._row_of(code.constant(0.0)).vectors], code["ends"][run]
            # A linear integrand needs no model values, and so only the scaled product has to stay in registers.
            scaled_u = scale * u
            with code.loop(start.value, stop) as entry:
                self._add_entry(entry, u, scaled_u, sums)
            start.value, t = stop, Row([total.value for total in sums])
            # Loading the outer rows again leaves their registers free during the run.
            self._scatter(scale * t, {n: self._load(n, run) for n in self._outer}, run)
            if variant.linear:
                inner_product.value += (t * scaled_u).folded().to(DOUBLE)
        if variant.linear or variant.value is None:
            return code.finish(inner_product.value.total())
        return code.finish(code["scale"] * self._sum_of_values(variant.value))

    def _add_entry(self, entry: Value, u: Row, scaled_u: Row, sums: list[Variable]) -> None:
        code, variant = self._code, self._variant
        ahead = entry + _PREFETCH_DISTANCE * min(len(self._inner), 2)
        ahead = (ahead < code["entries"]).choose(ahead, entry)
        for n in variant.prefetched:
            self._prefetch(code[f"factor{n}"], code[f"index{n}"][ahead])
            if n in variant.wanted:
                self._prefetch(code[f"gradient{n}"], self._gradient_index[n][ahead])
        rows = {n: self._load(n, entry) for n in self._inner}
        v, slope = product(rows.values()), code["data"][entry]
        weight = code["weights"][entry].to(DOUBLE) if variant.weight_type else None
        if not variant.linear:
            m = code["model"][entry] = (u * v).folded().total().to(DOUBLE)
            slope = evaluate(variant.slope, slope, m, weight)
        elif weight is not None:
            slope = weight * slope.to(DOUBLE)
        w = self._row_of(slope)
        for total, addend in zip(sums, (w * v).vectors, strict=True):
            total.value += addend
        self._scatter(w * scaled_u, rows, entry)

    def _scatter(self, common: Row, rows: dict[int, Row], position: Value) -> None:
        for n in rows.keys() & self._variant.wanted:
            addend = product([common, *(row for other, row in rows.items() if other != n)])
            gradient = self._code[f"gradient{n}"]
            for at, vector in zip(self._places(self._gradient_index[n][position]), addend.vectors, strict=True):
                gradient[at] = gradient.load(at, self._variant.lanes) + vector

    def _sum_of_values(self, formula: str) -> Value:
        """In a loop of its own, where it can take a vector of entries at a time."""
        code, lanes = self._code, self._variant.value_lanes
        sums = [Variable(code.constant(0.0).spread(step)) for step in (lanes, 1)]
        for part, (at, step) in enumerate(code.vector_loops(code["entries"], lanes)):
            x = code["data"].load(at, step).to(DOUBLE)
            weights = code["weights"].load(at, step).to(DOUBLE) if self._variant.weight_type else None
            sums[part].value += evaluate(formula, x, code["model"].load(at, step), weights)
        return sums[0].value.total() + sums[1].value.total()

    def _load(self, n: int, position: Value) -> Row:
        places = self._places(self._code[f"index{n}"][position])
        return Row([self._code[f"factor{n}"].load(at, self._variant.lanes) for at in places])

    def _prefetch(self, matrix: Memory, row: Value) -> None:
        vector_bytes = self._variant.lanes * (8 if matrix.scalar == DOUBLE else 4)
        for at in self._places(row)[:: max(_CACHE_LINE // vector_bytes, 1)]:
            matrix.prefetch(at)

    def _places(self, row: Value) -> list[Value]:
        lanes, vectors = self._variant.lanes, self._variant.vectors
        first = row * (lanes * vectors)
        return [first + lanes * vector for vector in range(vectors)]

    def _row_of(self, number: Value) -> Row:
        return Row([number.to(TYPES[self._variant.dtype]).spread(self._variant.lanes)] * self._variant.vectors)


def write_draw_positions() -> Function:
    code = Function({"bound": "int64", "key": "int64", "count": "int64", "positions": "int64[]"})
    with code.loop(0, code["count"]) as draw:
        code["positions"][draw] = _below(code["bound"], code["key"], draw)
    return code.finish()


def write_draw_cells() -> Function:
    """`buckets` says where the rejected keys start that have each value of the bits above `shift`."""
    arrays = {"rows": "uint32", "odds": "float64", "starts": "int64", "rejected": "int64", "buckets": "int64"}
    code = Function(
        {name: f"{kind}[]" for name, kind in arrays.items()}
        | {"coords": "uint32[]", "weights": "float64[]"}
        | dict.fromkeys(("shift", "key", "order", "count"), "int64")
    )
    starts, rejected = code["starts"], code["rejected"]
    with code.loop(0, code["count"]) as draw:
        weight, cell = Variable(code.constant(1.0)), Variable(code.constant(0))
        with code.loop(0, code["order"]) as mode:
            counter = mode * code["count"] + draw
            slot = starts[mode] + _below(starts[mode + 1] - starts[mode], code["key"], counter)
            row = code["coords"][counter] = code["rows"][slot]
            weight.value *= code["odds"][slot]
            cell.value = scramble(cell.value, row)
        bucket = cell.value >> code["shift"]
        low = Variable(code["buckets"][bucket])
        length = Variable(code["buckets"][bucket + 1] - low.value)
        with code.repeat(lambda: length.value > 1):
            half = length.value >> 1
            low.value += (rejected[low.value + half] <= cell.value).choose(half, 0)
            length.value -= half
        with code.loop(0, length.value):
            weight.value *= rejected[low.value] != cell.value
        code["weights"][draw] = weight.value
    return code.finish()


def _below(bound: Value, key: Value, counter: Value) -> Value:
    return ((scramble(key, counter) >> 11).to(DOUBLE) * 2.0**-53 * bound.to(DOUBLE)).cast("fptosi", INTEGER)
