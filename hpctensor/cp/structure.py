"""Which factor each axis of each tensor uses, and what holds for each factor."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpctensor.cp.constraints import Between, Constraint, Constraints, Nonnegative

WEIGHTS_PREFIX = "weights/"
"""Begins the name of a tensor's private mode of length 1. No user's mode has a slash in its name."""


@dataclass(frozen=True)
class Factor:
    name: str
    given: tuple[Constraint, ...] = ()
    positive: bool = False
    """Whether it is part of a model that a loss needs to be above zero."""

    @property
    def is_weights(self) -> bool:
        return self.name.startswith(WEIGHTS_PREFIX)

    @cached_property
    def is_fixed(self) -> bool:
        return any(constraint.is_fixed for constraint in self.given)

    @cached_property
    def nonnegative(self) -> bool:
        return self.positive or any(constraint.bounds[0] >= 0 for constraint in self.given)

    @cached_property
    def constraints(self) -> Constraints:
        """Those that a solver has to heed. On a fixed factor, none has any effect."""
        if self.is_fixed:
            return Constraints()
        members = sorted((each.in_a_fit() for each in self.given), key=lambda each: not each.is_penalty)
        smooth = Constraints(tuple(each for each in members if each.is_smooth(self.nonnegative)))
        nonsmooth = [each for each in members if not each.is_smooth(self.nonnegative) and each != Nonnegative()]
        nonsmooth += [Between(smooth.bounds)] if smooth.bounds != Constraint.bounds else []
        nonsmooth += [Nonnegative()] if self.positive or Nonnegative() in members else []
        return Constraints(smooth.smooth, tuple(nonsmooth))

    @cached_property
    def fixes_scale(self) -> bool:
        return self.is_fixed or any(constraint.fixes_scale for constraint in self.constraints)

    @cached_property
    def fixes_sign(self) -> bool:
        return self.nonnegative or any(constraint.fixes_sign for constraint in self.constraints)

    @cached_property
    def needs_order(self) -> bool:
        return any(constraint.needs_order for constraint in self.constraints)

    @cached_property
    def is_linked(self) -> bool:
        """Whether a smooth penalty ties each row to its neighbours."""
        return any(constraint.has("hessian") for constraint in self.constraints.smooth)

    @cached_property
    def is_undivided(self) -> bool:
        """Whether one process has to own all of it."""
        return any(constraint.together == "factor" for constraint in self.constraints)

    @cached_property
    def keeps_empty_rows(self) -> bool:
        """Whether a row with no data may be anything but zero."""
        return self.fixes_scale or self.is_undivided or any(each.is_about_mean for each in self.constraints)

    @cached_property
    def penalties(self) -> list[Constraint]:
        return [constraint for constraint in self.constraints if constraint.is_penalty]

    @cached_property
    def sqrt_parametrized(self) -> bool:
        """Whether a fit's unknowns are its square roots: losses that are infinite at zero converge far faster so."""
        return self.positive and self.constraints.nonsmooth == (Nonnegative(),)

    @property
    def is_scaled_as_em(self) -> bool:
        """Whether the loss curves the more in an entry, the smaller that is."""
        return self.positive and not self.is_fixed

    @cached_property
    def nonsmooth(self) -> bool:
        """Whether a fit's unknowns meet a bound or a corner."""
        return bool(self.constraints.nonsmooth) and not self.sqrt_parametrized


class Structure:
    """A coupled CP model without its numbers. Tensors and factors are numbered in the order in which they are named."""

    def __init__(self, modes: Mapping[str, Sequence[str]], factors: Mapping[str, Factor]) -> None:
        self.tensors = list(modes)
        self.names = list(dict.fromkeys(mode for own in modes.values() for mode in own))
        self.factors = [factors[name] for name in self.names]
        self.modes = [tuple(map(self.names.index, own)) for own in modes.values()]
        """For each tensor, the numbers of its factors."""
        self.incidence = np.array([[n in own for n in range(len(self.names))] for own in self.modes], float)
        """Tensors by factors."""

    @classmethod
    def of(
        cls,
        modes: Mapping[str, Sequence[str]],
        constraints: Mapping[str, Sequence[Constraint]] | None = None,
        positive: Collection[str] = (),
    ) -> "Structure":
        """From each tensor's modes, each mode's constraints, and the tensors whose models have to be positive.

        A tensor with no freely scaled mode of its own gets one more, of a single row, to take its scale.
        """
        uses = Counter(mode for own in modes.values() for mode in own)
        given = {mode: Factor(mode, tuple((constraints or {}).get(mode, ()))) for mode in uses}
        extended = {}
        for tensor, own in modes.items():
            extended[tensor] = tuple(own)
            if all(uses[mode] > 1 or given[mode].fixes_scale for mode in own):
                name = WEIGHTS_PREFIX + tensor
                # Signed weights could turn a nonnegative model negative.
                given[name] = Factor(name, (Nonnegative(),) * all(given[mode].nonnegative for mode in own))
                extended[tensor] += (name,)
        above_zero = {mode for tensor in positive for mode in extended[tensor]}
        return cls(extended, {mode: Factor(mode, each.given, mode in above_zero) for mode, each in given.items()})

    def with_constraints(self, change: Callable[[Factor, Constraint], Constraint]) -> "Structure":
        """The same, with what `change` makes of each constraint that was given."""
        changed = copy.copy(self)
        changed.factors = [replace(f, given=tuple(change(f, each) for each in f.given)) for f in self.factors]
        return changed

    def modes_of(self, tensor: str) -> tuple[str, ...]:
        return tuple(self.names[n] for n in self.modes[self.tensors.index(tensor)])

    def is_private(self, factor: int) -> bool:
        return self.incidence[:, factor].sum() == 1

    def scale_taker(self, tensor: int) -> int:
        """A factor that only this tensor uses, and whose columns may have any scale."""
        return next(n for n in reversed(self.modes[tensor]) if self.is_private(n) and not self.factors[n].fixes_scale)

    @property
    def takes_any_rank(self) -> bool:
        """A user's constraint may hold numbers for each component."""
        return all(constraint.is_built_in for factor in self.factors for constraint in factor.constraints)

    @cached_property
    def is_penalised(self) -> bool:
        return any(factor.penalties for factor in self.factors)

    def balanced(self, log_weights: np.ndarray) -> np.ndarray:
        """The column norms that are as equal as can be, and give each tensor these weights. Factors x rank."""
        return np.exp(np.linalg.pinv(self.incidence) @ log_weights)

    def signs(self, negative: np.ndarray) -> np.ndarray:
        """The signs of columns that make these weights negative, as far as signed factors can. Factors x rank."""
        signed = [n for n, factor in enumerate(self.factors) if not factor.fixes_sign]
        signed.sort(key=lambda n: not self.is_private(n))
        # Gaussian elimination modulo 2.
        system = np.hstack([self.incidence[:, signed], negative]).astype(bool)
        pivots: dict[int, int] = {}
        for column, factor in enumerate(signed):
            if rows := [t for t in np.flatnonzero(system[:, column]).tolist() if t not in pivots]:
                pivots[rows[0]] = factor
                system[system[:, column] & (np.arange(len(system)) != rows[0])] ^= system[rows[0]].copy()
        signs = np.ones((len(self.factors), negative.shape[1]))
        for t, factor in pivots.items():
            signs[factor] = np.where(system[t, len(signed) :], -1, 1)
        return signs
