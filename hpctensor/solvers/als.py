"""Alternating least squares, with coordinate descent (HALS) for factors that have a bound or an L1 penalty."""

import time
from dataclasses import replace

from hpctensor.backends.base import INNER_PRODUCT
from hpctensor.objective.coupled import Objective
from hpctensor.objective.moments import Moments, local_moments
from hpctensor.objective.penalties import penalty
from hpctensor.objective.preconditioner import row_hessian
from hpctensor.parallel.exchange import RowExchange
from hpctensor.solvers.base import Frozen, State
from hpctensor.solvers.rows import minimise_rows
from hpctensor.tensor import Array


class ALS:
    """For least squares with no missing cells."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._exchanges = [
            RowExchange([factor.ownership], objective.backend, objective.comm) for factor in objective.layout.factors
        ]

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        return State(self.objective.evaluate(x, with_gradient=False))

    def freeze(self, state: State) -> Frozen:
        return Frozen({}, {})

    def step(self, state: State) -> State:
        return self.start(self.sweep(state.point.x, 1))

    def judge(self, state: State, least_gain: float) -> State:
        return replace(state, status="converged")

    def sweep(self, start: Array, times: int) -> Array:
        objective, layout = self.objective, self.objective.layout
        x = objective.backend.zeros(start.shape)
        x[:] = start
        local = objective.exchange.split(objective.exchange.expand(x))
        moments = objective.moments(x)
        # Signed factors go first: a bounded one that meets the wrong signs goes to zero, and stays there.
        order = sorted(range(len(layout.factors)), key=lambda n: layout.factors[n].nonnegative)
        for _ in range(times):
            for n in order:
                exchange = self._exchanges[n]
                self._solve(n, x, exchange.fold(self._mttkrp(n, local)), moments)
                local[n] = exchange.expand(x[layout.rows[n]])
        return x

    def _mttkrp(self, n: int, local: list[Array]) -> Array:
        """The data's part of the gradient in one factor."""
        objective, start = self.objective, time.perf_counter()
        partial = objective.backend.zeros(local[n].shape)
        listed = sum(term.data.totals.listed for term in objective.terms)
        for term, modes in zip(objective.terms, objective.layout.modes, strict=True):
            if n in modes:
                outputs = [partial if mode == n else None for mode in modes]
                factors = [local[mode] for mode in modes]
                objective.backend.mttkrp(term.data.listed, factors, outputs, INNER_PRODUCT, -2 * term.weight)
                objective.work.passes += term.data.totals.listed / listed
        objective.work.kernel_seconds += time.perf_counter() - start
        return partial

    def _solve(self, n: int, x: Array, from_data: Array, moments: Moments) -> None:
        """Updates one factor in `x`, and its `moments`."""
        objective, layout = self.objective, self.objective.layout
        factor, cost, offset = layout.factors[n], penalty(moments), layout.rows[n].start
        numbers, segments = zip(*layout.segments_of[n], strict=True)
        for segment in segments:
            hessian = row_hessian(objective, moments, cost, segment)
            linear = from_data[segment.rows.start - offset : segment.rows.stop - offset]
            minimise_rows(x[segment.rows], hessian, linear, cost.l1[n], factor.nonnegative, objective.backend)
        flat = objective.add_up(local_moments(objective.backend, layout, x, segments))
        moments.table[list(numbers)] = flat.reshape(len(numbers), *moments.table.shape[1:])
