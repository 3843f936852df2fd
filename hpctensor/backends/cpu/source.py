"""Writes the kernel for one sort order, row width and integrand.

For a run of entries that share their outer rows, `u` is the product of those rows. Each entry adds to the
gradients of its inner rows and to `t`, which goes into the outer rows' gradients when the run ends. So one
pass gives the gradient in every mode.
"""

from dataclasses import dataclass
from textwrap import indent

# In entries. Where several modes are scattered the rows come from main memory, which takes longer.
_PREFETCH_DISTANCE = 12

_MODULE = """\
from math import exp, expm1, fabs, log, log1p, pow, sqrt, tanh

from numba import float64, njit, types, uint64

from hpctensor.backends.cpu.simd import Row, opaque, operations, total

splat, load, add_into, prefetch = operations(Row(types.{dtype}, {lanes}, {vectors}))
fmax, fmin = max, min


@njit(inline="always")
def where(condition, yes, no):
    return yes if condition else no


@njit("float64({signature})", nogil=True, cache=True, error_model="numpy")
def kernel({parameters}):
    result = 0.0
    entry, last = uint64(0), uint64(len(data) - 1)
    for run in range(len(ends)):
        u = {outer_product}
        t = splat(0.0)
        stop = uint64(ends[run])
        while entry < stop:
{each_entry}
            entry = opaque(entry + uint64(1))
{each_run}
{finally_}
    return result
"""


@dataclass(frozen=True)
class Variant:
    """Everything that a kernel is specialised for. Modes are numbered in sort order, outer ones first."""

    outer_modes: int
    index_types: tuple[str, ...]
    data_type: str
    dtype: str
    lanes: int
    vectors: int
    prefetched: tuple[int, ...]
    value: str | None
    slope: str | None
    linear: bool


def kernel_source(variant: Variant) -> str:
    modes = range(len(variant.index_types))
    matrix = f"{variant.dtype}[:, ::1]"
    parameters = {
        "ends": "int64[::1]",
        "data": f"{variant.data_type}[::1]",
        "model": "float64[::1]",
        "scale": "float64",
        "wanted": "int64",
        **{f"index{n}": f"{variant.index_types[n]}[::1]" for n in modes},
        **{f"factor{n}": matrix for n in modes},
        **{f"gradient{n}": matrix for n in modes},
    }
    outer, inner = modes[: variant.outer_modes], modes[variant.outer_modes :]
    return _MODULE.format(
        **vars(variant),
        signature=", ".join(parameters.values()),
        parameters=", ".join(parameters),
        outer_product=" * ".join(f"load(factor{n}, index{n}[run])" for n in outer) or "splat(1.0)",
        each_entry=indent("\n".join(_each_entry(variant, inner)), " " * 12),
        each_run=indent("\n".join(_each_run(variant, outer)), " " * 8),
        finally_=indent("\n".join(_sum_of_values(variant)), " " * 4),
    )


def _each_entry(variant: Variant, inner: range) -> list[str]:
    lines = [f"ahead = min(entry + uint64({_PREFETCH_DISTANCE * min(len(inner), 2)}), last)"]
    for n in variant.prefetched:
        lines += [f"prefetch(factor{n}, index{n}[ahead])"]
        lines += [f"if wanted & {1 << n}: prefetch(gradient{n}, index{n}[ahead])"]
    lines += [f"row{n} = load(factor{n}, index{n}[entry])" for n in inner]
    lines += ["v = " + " * ".join(f"row{n}" for n in inner), "x = float64(data[entry])"]
    if not variant.linear:
        lines += ["m = model[entry] = total(u * v)"]
    if variant.slope is not None:
        lines += [f"w = splat(scale * {variant.slope})", "t = t + w * v"]
        lines += _scatter("w * u", inner, "entry")
    return lines


def _each_run(variant: Variant, outer: range) -> list[str]:
    if variant.slope is None:
        return []
    # Loading the outer rows again leaves their registers free during the run.
    lines = [f"row{n} = load(factor{n}, index{n}[run])" for n in outer] + _scatter("t", outer, "run")
    return [*lines, "result += total(t * u)"] if variant.linear else lines


def _scatter(common: str, modes: range, position: str) -> list[str]:
    return [
        f"if wanted & {1 << n}: add_into(gradient{n}, index{n}[{position}], "
        + " * ".join([common, *(f"row{other}" for other in modes if other != n)])
        + ")"
        for n in modes
    ]


def _sum_of_values(variant: Variant) -> list[str]:
    # In a loop of its own, because a call to a logarithm would spill the rows from their registers.
    if variant.linear or variant.value is None:
        return []
    return [
        "for entry in range(len(data)):",
        "    x, m = float64(data[entry]), model[entry]",
        f"    result += scale * {variant.value}",
    ]
