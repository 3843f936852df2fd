"""Draws whole problems from a seed, and keeps their data as dense arrays that no reader has seen."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import xarray as xr
from oracles import LOSS_TABLE

import hpctensor as ht

UNLABELLED = ["array", "fortran", "sparse", "share", "npy", "tns"]
TABLES = ["polars", "pandas", "csv", "parquet"]
LABELLED = [*TABLES, "xarray", "series", "listed"]
FILES = ["npy", "tns", "csv", "parquet", "wide"]
MEANS = {
    "poisson_log": np.exp,
    "bernoulli": lambda m: m / (1 + m),
    "bernoulli_logit": lambda m: (1 + np.tanh(m / 2)) / 2,
    "negative_binomial": lambda m: 3 * m,
}
SIGNED = ["gaussian", "huber", "poisson_log", "bernoulli_logit", "cauchy"]
CONSTRAINTS = [
    "nonnegative",
    "simplex",
    "unimodal",
    {"simplex": "rows"},
    {"smooth": 0.1},
    {"total_variation": 0.01},
    {"between": [0, 2]},
    {"group_l1": 0.01},
    {"l1": 0.01},
]


class Cauchy(ht.Loss):
    def value(self, x, m):
        return np.log1p((m - x) ** 2)

    def slope(self, x, m):
        return 2 * (m - x) / (1 + (m - x) ** 2)


LOSSES = LOSS_TABLE | {"cauchy": (Cauchy(), lambda x, m: np.log1p((m - x) ** 2), "real")}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def row_of(labels, label):
    """A label is its text."""
    return list(map(str, labels.tolist())).index(str(label))


def labels_of(kind, length):
    if kind == "days":
        return (np.datetime64("2023-01-02") + np.arange(length)).astype(str).tolist()
    return {
        "indices": list(range(length)),
        "numbers": [10 * n + 7 for n in range(length)],
        "fractions": [0.25 + n / 2 for n in range(length)],
        "text": [f"é {n + 8}" for n in range(length)],
    }[kind]


@dataclass
class Tensor:
    """`x` has an axis for each of `modes`, with the rows of `labels`. NaN is a missing cell."""

    name: str
    modes: list
    labels: list
    loss: str
    source: str
    absent: str = "zero"
    has_gaps: bool = False
    diagonal: bool = False
    bins: dict = field(default_factory=dict)
    statistic: str = "sum"
    extras: tuple = ()
    streamed: str = ""
    x: np.ndarray = None

    @property
    def axes(self):
        return [mode + "_2" * (mode in self.modes[:n]) for n, mode in enumerate(self.modes)]

    def mean(self, m):
        return MEANS.get(self.loss, np.asarray)(m)

    def draw_values(self, rng):
        """Every row has a value other than zero off the diagonal, so that any source shows all the labels."""
        shape, kind = list(map(len, self.labels)), LOSSES[self.loss][2]
        x = {
            "real": rng.normal(1, 1, shape).round(3) + 5e-4,
            "counts": rng.integers(1, 6, shape) * 1.0,
            "binary": np.ones(shape),
            "positive": rng.uniform(0.5, 3, shape).round(3),
        }[kind]
        is_kept = np.zeros(shape, bool)
        is_kept[tuple((np.arange(max(shape)) + (n == 1)) % length for n, length in enumerate(shape))] = True
        if kind != "positive" and self.source != "wide":
            x[~is_kept & (rng.random(shape) < 0.5)] = 0
        if self.has_gaps:
            x[~is_kept & (rng.random(shape) < 0.25)] = np.nan
        return x

    def keys(self, x, path, comm):
        """The tensor's keys, with `x` in the form of its source. A file is written at `path`, by process 0."""
        keys = {"loss": LOSSES[self.loss][0], "absent": self.absent, "modes": self.modes}
        measured = {"count": "poisson", "any": "bernoulli"}.get(self.statistic) if self.source in TABLES else None
        if "auto" in self.extras and self.loss == (measured or "gaussian") and self.statistic != "distinct":
            keys["loss"] = "auto"
        keys |= {"diagonal": "missing"} if self.diagonal else {}
        cells = np.argwhere(~np.isnan(x) if self.absent == "missing" else x != 0)
        values = x[tuple(cells.T)]
        columns = {axis: [own[i] for i in index] for axis, own, index in zip(self.axes, self.labels, cells.T)}  # noqa: B905
        if self.source in (*TABLES, "wide"):
            uses = zip(self.axes, self.modes, strict=True)
            keys["modes"] = {axis: {"column": axis, "factor": mode, **self.bins.get(mode, {})} for axis, mode in uses}
        if self.source == "wide":
            data = pl.DataFrame({self.axes[0]: self.labels[0], **dict(zip(self.labels[1], x.T, strict=True))})
            keys["modes"][self.axes[1]] = {"across": self.labels[1], "standardize": True}
            data = data.fill_nan(None)
        elif self.source in TABLES:
            data = self.table(columns, values, keys)
        elif self.source == "xarray":
            data = xr.DataArray(x.copy(), dict(zip(self.axes, self.labels, strict=True)), self.axes)
        elif self.source == "series":
            data = pd.Series(values, pd.MultiIndex.from_frame(pd.DataFrame(columns)))
        elif self.source == "sparse":
            data = scipy.sparse.coo_array((values, tuple(cells.T)), x.shape)
        elif self.source == "share":
            data = ht.Share(cells[comm.index :: comm.size], values[comm.index :: comm.size], x.shape)
        else:
            data = x.copy("F" if self.source == "fortran" else "C")
        if self.source == "listed":
            keys["modes"] = [{"name": mode, "labels": own} for mode, own in zip(self.modes, self.labels, strict=True)]
        if self.source not in FILES:
            return keys | {"data": data}
        path = path.with_suffix(".csv" if self.source == "wide" else f".{self.source}")
        if comm.is_root and self.source == "npy":
            np.save(path, data)
        elif comm.is_root and self.source == "tns":
            np.savetxt(path, np.column_stack([cells, values]), ["%d"] * x.ndim + ["%.17g"])
        elif comm.is_root and self.source == "parquet":
            data.write_parquet(path)
        elif comm.is_root:
            data.write_csv(path, include_header="header" not in keys)
        return keys | {"path": comm.broadcast(path)}

    def rows_in(self, values):
        """How many rows of a table each cell has. There are several, which different processes may read."""
        return values.astype(int) if self.statistic in ("count", "distinct") else np.full(len(values), 2)

    def table(self, columns, values, keys):
        """The table of these cells. It adds the keys that read it to `keys`."""
        cells = np.repeat(np.arange(len(values)), self.rows_in(values))
        numbers = {"sum": values[cells] / 2, "distinct": np.arange(len(cells))}.get(self.statistic, values[cells])
        table = pl.DataFrame(columns)[cells].with_columns(n=numbers, kept=1)
        keys["value"] = self.statistic if self.statistic in ("count", "any") else {self.statistic: "n"}
        if "where" in self.extras:
            table = pl.concat([table, table[:5].with_columns(kept=0)])
            keys["where"] = {"kept": 1}
        if "derive" in self.extras:
            axis = next(axis for axis in self.axes if axis in ("a", "v"))
            keys["derive"] = {"copied": axis}
            keys["modes"][axis]["column"] = "copied"
        if "header" in self.extras and self.source == "csv":
            keys["header"] = table.columns
        table = table.sample(fraction=1, shuffle=True, seed=0)
        return pd.DataFrame(table.to_dict(as_series=False)) if self.source == "pandas" else table

    def observed(self, x, labels, fitted=None):
        """`x` by a model's `labels`, with NaN for each missing cell; and the rows that the tensor spans."""
        rows = [[row_of(labels[mode], each) for each in own] for mode, own in zip(self.modes, self.labels)]  # noqa: B905
        # Of a stream's steps, a tensor spans only its own if it has no zeros, or if these are other data than those
        # `fitted`.
        times = ["day", "week"] if fitted is None and self.absent == "zero" else ["day", "week", self.streamed]
        spans = [
            np.arange(own[0], own[-1] + 1) if mode in times else np.arange(len(labels[mode]))
            for mode, own in zip(self.modes, rows, strict=True)
        ]
        dense = np.full([len(labels[mode]) for mode in self.modes], np.nan)
        dense[np.ix_(*spans)] = 0 if self.absent == "zero" else np.nan
        dense[np.ix_(*rows)] = x
        if self.source == "wide":
            basis = x if fitted is None else fitted
            dense[np.ix_(*rows)] = (x - np.nanmean(basis, axis=0)) / np.nanstd(basis, axis=0)
        if self.diagonal:
            dense[np.diag_indices(len(dense))] = np.nan
        return dense, spans


@dataclass
class Problem:
    tensors: list
    coupling: str
    keys: dict
    is_streamed: bool
    time: str
    """The mode that is time: `day` if its labels are dates, and else `step`."""


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    coupling = pick(rng, ["none", "none", "shared", "shared", "partial", "twice", "nested", "wide"])
    is_streamed = rng.random() < 0.25 and coupling not in ("twice", "nested")
    is_labelled = coupling in ("partial", "nested", "wide") or rng.random() < 0.6
    time = "day" if coupling == "nested" or (is_labelled and rng.random() < 0.6) else "step"
    lengths = {"a": rng.integers(6, 9), "b": rng.integers(3, 6), "v": rng.integers(3, 5), time: rng.integers(12, 16)}
    kinds = ["indices", "numbers", "fractions", "text"] if is_labelled else ["indices"]
    labels = {mode: labels_of(pick(rng, kinds), length) for mode, length in lengths.items()}
    labels[time] = labels_of("days" if time == "day" else "indices", lengths[time])
    bins = {"day": {"every": "1d"}}

    def tensor(name, modes, sources=None, **changes):
        source = pick(rng, sources or (LABELLED if is_labelled else UNLABELLED))
        loss = "gaussian" if source == "wide" else pick(rng, ["gaussian", "poisson", *LOSSES])
        own = Tensor(name, modes, [(labels | changes)[mode] for mode in modes], loss, source, bins=bins)
        own.streamed = time if is_streamed else ""
        own.has_gaps = rng.random() < 0.4
        # Only arrays can mark a cell as missing among zeros, and a positive tensor has no zeros to fill in.
        can_mark = source not in (*TABLES, "tns")
        needs_missing = source == "wide" or LOSSES[loss][2] == "positive" or (own.has_gaps and not can_mark)
        own.absent = "missing" if needs_missing or rng.random() < 0.2 else "zero"
        own.diagonal = len(set(modes)) < len(modes) and rng.random() < 0.6
        of_zeros = {"counts": ["count", "distinct"], "binary": ["any"]}.get(LOSSES[loss][2], [])
        own.statistic = pick(rng, ["sum", *(of_zeros if own.absent == "zero" else ["mean", "max"])])
        own.extras = tuple(key for key in ("where", "derive", "header") if rng.random() < 0.25)
        own.x = own.draw_values(rng)
        own.extras += ("auto",) * (seed % 3 > 0)
        return own

    first = ["a", "a", time] if coupling == "twice" else pick(rng, [["a", "b", time], [time, "a", "b"], ["a", time]])
    tensors = [
        tensor(
            "x", first, TABLES if coupling in ("nested", "wide") or (coupling == "partial" and time == "day") else None
        )
    ]
    shared = time if is_streamed or rng.random() < 0.5 else "a"
    if coupling == "shared":
        tensors.append(tensor("y", pick(rng, [[shared, "v"], ["v", "a", time]])))
    elif coupling == "partial":
        tensors.append(tensor("y", [shared, "v"], TABLES, **{shared: labels[shared][2:-1]}))
    elif coupling == "nested":
        bins["week"] = {"every": "1w", "of": "day"}
        tensors.append(tensor("y", ["v", "week"], TABLES, week=labels["day"][::7]))
    elif coupling == "wide":
        tensors.append(tensor("y", [shared, "v"], ["wide"], v=labels_of("text", lengths["v"])))

    keys = {"rank": int(rng.integers(1, 4)), "seed": seed, "backend": "numpy", "starts": 1, "max_iterations": 4}
    keys["dtype"] = pick(rng, ["float64", "float64", "float32"])
    modes = list(dict.fromkeys(mode for own in tensors for mode in own.modes if mode != "week"))
    if rng.random() < 0.9:
        keys |= {"ridge": pick(rng, [0, 0, 0.01, {pick(rng, modes): 0.01}]), "prior": 0}
    if rng.random() < 0.3:
        keys["nonnegative"] = pick(rng, [True, [pick(rng, modes)]])
    if rng.random() < 0.4 and not is_streamed:
        constraint = pick(rng, CONSTRAINTS)
        needs_order = constraint == "unimodal" or {"smooth", "total_variation"} & set(constraint)
        keys["constraints"] = {time if needs_order else pick(rng, modes): constraint}
    if len(tensors) > 1 and not is_streamed and rng.random() < 0.2:
        keys["private"] = True
    return Problem(tensors, coupling, keys, is_streamed, time)
