"""Fits one factor of a problem, with the others held where they are."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from hpctensor.fitting.driver import Descent, Driver, Journal, Limits, Observer
from hpctensor.fitting.initial import random_factors
from hpctensor.fitting.method import make_solver, plan
from hpctensor.fitting.problem import Problem
from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.layout import Factor, Layout
from hpctensor.objective.penalties import penalty
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.tensor import Array


@dataclass(frozen=True)
class _HeldStill(Objective):
    """L-BFGS acts row by row, so rows that never have a gradient never move."""

    free: slice

    def evaluate(self, x: Array, with_gradient: bool = True) -> Point:
        point = super().evaluate(x, with_gradient)
        if with_gradient:
            point.gradient[: self.free.start] = point.gradient[self.free.stop :] = 0
        return point


@dataclass(frozen=True)
class _ByComponent(Factor):
    """A factor whose strengths are arrays."""

    ridge: Any = 0.0
    l1: Any = 0.0

    @property
    def penalised(self) -> bool:
        return bool(np.any(self.ridge) or np.any(self.l1))

    @property
    def kinked(self) -> bool:
        return bool(np.any(self.l1)) and not self.nonnegative


def fit_one_factor(
    problem: Problem,
    held: Mapping[str, np.ndarray],
    start: np.ndarray,
    is_nonnegative: bool,
    strengths: np.ndarray,
    observer: Observer,
) -> tuple[SpreadRows, Descent]:
    """The factor that is not among the `held`. Each of its rows that has data begins at `start`. Collective."""
    settings, objective = plan(problem)
    layout, rank = problem.layout, problem.config.rank
    [n] = [n for n, factor in enumerate(layout.factors) if factor.name not in held]
    factors = random_factors(objective, rank, 0)
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        own = held[factor.name][factor.ownership.owned] if factor.name in held else start
        factors[rows] = objective.on_device(own) * (factor.name in held or factors[rows] > 0)

    def with_strengths(ridge: Any, l1: Any) -> _HeldStill:
        old = layout.factors[n]
        free = _ByComponent(old.name, old.ownership, old.nonnegative or is_nonnegative, old.rooted, ridge, l1)
        changed = Layout([free if factor is old else factor for factor in layout.factors], problem.tensors)
        parts = {field.name: getattr(objective, field.name) for field in fields(objective)}
        return replace(_HeldStill(**parts, free=layout.rows[n]), layout=changed)

    # A penalty on one mode alone is multiplied by the scale of the others, which has to be undone.
    unit = penalty(with_strengths(1.0, 1.0).moments(factors))
    still = with_strengths(*(strengths / np.maximum([unit.ridge[n], unit.l1[n]], 1e-200)))
    driver, limits = Driver(Journal(), observer, lambda _: False), Limits(settings.max_iterations, settings.tolerance)
    x = layout.to_unknowns(factors)
    run = driver.descend("projecting", lambda: x, lambda _: make_solver(problem, still, settings, 0), limits)
    found, ownership = problem.backend.to_host(layout.to_factors(run.x)[still.free]), layout.factors[n].ownership
    return SpreadRows(found, ownership.owned, ownership.length, problem.comm), run
