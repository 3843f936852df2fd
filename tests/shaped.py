"""Planted factors that obey each constraint, and checks of each that share no code with the package."""

import numpy as np
from scipy.optimize import isotonic_regression

import hpctensor as ht


class Rising(ht.Constraint):
    """A user's restriction: only a prox."""

    def prox(self, rows, step):
        return np.column_stack([isotonic_regression(column).x for column in rows.T])


class NearNeighbours(ht.Constraint):
    """A user's penalty: only a value, as one number, and a gradient."""

    def value(self, rows):
        return 3 * np.square(np.diff(rows, axis=0)).sum()

    def gradient(self, rows):
        return -6 * np.diff(np.diff(rows, axis=0), axis=0, prepend=0, append=0)


def bumps(rows, rank, rng):
    centres = (np.arange(rank) + rng.uniform(0.2, 0.8, rank)) / rank
    return np.exp(-(((np.linspace(0, 1, rows)[:, None] - centres) / rng.uniform(0.1, 0.25, rank)) ** 2))


def waves(rows, rank, rng):
    return 1.1 + np.sin(2 * np.pi * (np.arange(rows)[:, None] / rows * (1 + np.arange(rank) % 2) + rng.random(rank)))


def stairs(rows, rank, rng):
    levels = np.stack([rng.permutation([0.1, 0.6, 1.2, 2]) for _ in range(rank)], axis=1)
    return np.take_along_axis(levels, np.sort(rng.integers(0, 4, (rows, rank)), axis=0), 0)


def few_rows(rows, rank, rng):
    return rng.uniform(0.1, 2, (rows, rank)) * (rng.permutation(rows) < rows // 4)[:, None]


def is_unimodal(factor):
    return all(
        (np.diff(column[: column.argmax() + 1]) >= 0).all() and (np.diff(column[column.argmax() :]) <= 0).all()
        for column in factor.T
    )


def on_simplex(factor, axis):
    return factor.min() >= 0 and np.allclose(factor.sum(axis=axis), 1, atol=1e-12, rtol=0)


def anything(_):
    return True


# For each case: the constraint, a way to draw a factor, and whether a factor at the scale of its fit obeys.
SHAPES = {
    "smooth": ({"smooth": 20}, bumps, anything),
    "cyclic": ({"smooth": 20, "cyclic": True}, waves, anything),
    "total_variation": ({"total_variation": 3}, stairs, lambda a: (np.diff(a, axis=0) == 0).any()),
    "unimodal": ("unimodal", bumps, is_unimodal),
    "smooth unimodal": ([{"smooth": 20}, "unimodal", "nonnegative"], bumps, lambda a: is_unimodal(a) and a.min() >= 0),
    "simplex": (
        "simplex",
        lambda rows, rank, rng: rng.dirichlet(np.full(rows, 0.2), rank).T,
        lambda a: on_simplex(a / a.sum(axis=0), 0),
    ),
    "simplex rows": (
        {"simplex": "rows"},
        lambda rows, rank, rng: rng.dirichlet(np.full(rank, 0.3), rows),
        lambda a: on_simplex(a, 1),
    ),
    "between": (
        {"between": [0.2, 1]},
        lambda rows, rank, rng: np.clip(rng.uniform(-0.6, 1.8, (rows, rank)), 0.2, 1),
        lambda a: a.min() >= 0.2 - 1e-12 and a.max() <= 1 + 1e-12,
    ),
    "group_l1": ({"group_l1": 2}, few_rows, lambda a: (a == 0).all(axis=1).any()),
    "orthogonal": (
        "orthogonal",
        lambda rows, rank, rng: np.linalg.qr(rng.normal(size=(rows, rank)))[0],
        lambda a: np.allclose(a.T @ a, np.eye(a.shape[1]), atol=1e-12, rtol=0),
    ),
    "own prox": (
        Rising(),
        lambda rows, rank, rng: np.cumsum(bumps(rows, rank, rng) ** 30, axis=0),
        lambda a: (np.diff(a, axis=0) >= 0).all(),
    ),
    "own gradient": (NearNeighbours(), bumps, anything),
}


def planted_case(name, rng, shape=(40, 9, 8), rank=3):
    """Factors whose first has the shape that the constraint asks for. Their tensor's cells are about 1 in size."""
    first = SHAPES[name][1](shape[0], rank, rng)
    factors = [first, *(rng.gamma(1, 1, (rows, rank)) for rows in shape[1:])]
    return [factor / np.sqrt(np.square(factor).mean(axis=0)) / rank ** (1 / 6) for factor in factors]
