"""Dense brute force and planted models, with no code in common with the package."""

from functools import reduce

import numpy as np
from scipy.optimize import linear_sum_assignment

E = 1e-10

# Each loss as published, with its configuration and a way to draw data in its domain.
LOSS_TABLE = {
    "gaussian": ("gaussian", lambda x, m: (x - m) ** 2, "real"),
    "poisson": ("poisson", lambda x, m: m - x * np.log(m + E), "counts"),
    "poisson_log": ("poisson_log", lambda x, m: np.exp(m) - x * m, "counts"),
    "bernoulli": ("bernoulli", lambda x, m: np.log(1 + m) - x * np.log(m + E), "binary"),
    "bernoulli_logit": ("bernoulli_logit", lambda x, m: np.logaddexp(0, m) - x * m, "binary"),
    "beta": ("beta", lambda x, m: 2 * (m + E) ** 0.5 + 2 * x * (m + E) ** -0.5, "counts"),
    "beta0": ({"name": "beta", "b": 0}, lambda x, m: x / (m + E) + np.log(m + E), "positive"),
    "beta1": ({"name": "beta", "b": 1}, lambda x, m: m - x * np.log(m + E), "counts"),
    "gamma": ("gamma", lambda x, m: x / (m + E) + np.log(m + E), "positive"),
    "rayleigh": ("rayleigh", lambda x, m: 2 * np.log(m + E) + np.pi / 4 * (x / (m + E)) ** 2, "positive"),
    "negative_binomial": (
        {"name": "negative_binomial", "r": 3},
        lambda x, m: (3 + x) * np.log(1 + m) - x * np.log(m + E),
        "counts",
    ),
    "huber": (
        {"name": "huber", "d": 0.5},
        lambda x, m: np.where(abs(x - m) <= 0.5, (x - m) ** 2, abs(x - m) - 0.25),
        "real",
    ),
}


def draw(kind, shape, rng, density=0.4):
    values = {
        "real": lambda: rng.normal(size=shape),
        "counts": lambda: rng.integers(1, 5, shape),
        "binary": lambda: np.ones(shape),
        "positive": lambda: rng.uniform(0.5, 3, shape),
    }[kind]()
    return np.where(rng.random(shape) < (1 if kind == "positive" else density), values, 0.0)


def dense(factors, weights=1.0):
    """The tensor that factors stand for."""
    return (reduce(lambda so_far, factor: so_far[..., None, :] * factor, factors) * weights).sum(axis=-1)


def reconstruct(model, tensor="x"):
    return dense([model.factors[mode] for mode in model.modes[tensor]], model.weights[tensor])


def planted(shape, rank, rng, share=0.6):
    """Nonnegative factors in which each component uses a share of the rows."""
    return [rng.uniform(0.5, 2, (rows, rank)) * (rng.random((rows, rank)) < share) + 0.01 for rows in shape]


def match_score(found, truth):
    unit = [[factor / np.maximum(np.linalg.norm(factor, axis=0), 1e-300) for factor in side] for side in (found, truth)]
    cosines = np.prod([abs(a.T @ b[: len(a)]) for a, b in zip(*unit, strict=True)], axis=0)
    return cosines[linear_sum_assignment(-cosines)].mean()
