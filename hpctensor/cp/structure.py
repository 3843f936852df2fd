"""Which factor each axis of each tensor uses, and what holds for each factor."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpctensor.cp.constraints import Constraint, Constraints, Nonnegative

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
        needed = (Nonnegative(),) if self.positive and Nonnegative() not in self.given else ()
        members = () if self.is_fixed else sorted(self.given + needed, key=lambda each: not each.is_penalty)
        smooth = tuple(constraint for constraint in members if constraint.is_smooth(self.nonnegative))
        return Constraints(smooth, tuple(c for c in members if not c.is_smooth(self.nonnegative)))

    @cached_property
    def penalties(self) -> list[Constraint]:
        return [constraint for constraint in self.constraints if constraint.is_penalty]

    @cached_property
    def sqrt_parametrized(self) -> bool:
        """Whether a fit's unknowns are its square roots: losses that are infinite at zero converge far faster so."""
        return self.positive and self.constraints.nonsmooth == (Nonnegative(),)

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

        A tensor with no free mode of its own gets one more, of a single row, or it could not take its own scale.
        """
        uses = Counter(mode for own in modes.values() for mode in own)
        given = {mode: Factor(mode, tuple((constraints or {}).get(mode, ()))) for mode in uses}
        extended = {}
        for tensor, own in modes.items():
            extended[tensor] = tuple(own)
            if all(uses[mode] > 1 or given[mode].is_fixed for mode in own):
                name = WEIGHTS_PREFIX + tensor
                # Signed weights could turn a nonnegative model negative.
                given[name] = Factor(name, (Nonnegative(),) * all(given[mode].nonnegative for mode in own))
                extended[tensor] += (name,)
        above_zero = {mode for tensor in positive for mode in extended[tensor]}
        return cls(extended, {mode: Factor(mode, each.given, mode in above_zero) for mode, each in given.items()})

    def modes_of(self, tensor: str) -> tuple[str, ...]:
        return tuple(self.names[n] for n in self.modes[self.tensors.index(tensor)])

    def is_private(self, factor: int) -> bool:
        return self.incidence[:, factor].sum() == 1

    @cached_property
    def is_penalised(self) -> bool:
        return any(factor.penalties for factor in self.factors)

    def balanced(self, log_weights: np.ndarray) -> np.ndarray:
        """The column norms that are as equal as can be, and give each tensor these weights. Factors x rank."""
        return np.exp(np.linalg.pinv(self.incidence) @ log_weights)

    def signs(self, negative: np.ndarray) -> np.ndarray:
        """The signs of columns that make these weights negative, as far as signed factors can. Factors x rank."""
        signed = [n for n, factor in enumerate(self.factors) if not factor.nonnegative]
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
