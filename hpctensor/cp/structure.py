"""Which factor each axis of each tensor uses, and what holds for each factor."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import numpy as np

from hpctensor.cp.constraints import Between, Constraint, Constraints, Nonnegative
from hpctensor.errors import InputError
from hpctensor.tensor import axes_of, mode_of

WEIGHTS_PREFIX = "weights/"
"""Begins the name of a tensor's private mode of length 1. No user's mode has a slash in its name."""


@dataclass(frozen=True)
class Factor:
    name: str
    given: tuple[Constraint, ...] = ()
    positive: bool = False
    """Whether it is part of a model that a loss needs to be above zero."""
    source: str | None = None
    """The factor that it is a fixed linear map of, if it has no unknowns of its own."""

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
        return self.is_fixed or bool(self.source) or any(constraint.fixes_scale for constraint in self.constraints)

    @cached_property
    def fixes_sign(self) -> bool:
        return self.nonnegative or bool(self.source) or any(constraint.fixes_sign for constraint in self.constraints)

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
        return (self.fixes_scale or self.is_undivided) and not self.source

    @cached_property
    def penalties(self) -> list[Constraint]:
        return [constraint for constraint in self.constraints if constraint.is_penalty]

    @cached_property
    def is_about_mean(self) -> bool:
        return any(constraint.is_about_mean for constraint in self.constraints)

    @cached_property
    def sqrt_parametrized(self) -> bool:
        """Whether a fit's unknowns are its square roots: losses that are infinite at zero converge far faster so."""
        return self.positive and self.constraints.nonsmooth == (Nonnegative(),)

    @cached_property
    def is_scaled_as_em(self) -> bool:
        """Whether the loss curves the more in an entry, the smaller that is."""
        return self.positive and not self.is_fixed

    @cached_property
    def nonsmooth(self) -> bool:
        """Whether a fit's unknowns meet a bound or a corner."""
        return bool(self.constraints.nonsmooth) and not self.sqrt_parametrized


@dataclass(frozen=True)
class Offset:
    """A term b for each row of one mode of a tensor, under the penalty strength * sum((b - mean)^2)."""

    tensor: str
    mode: str
    strength: float = 0.0
    mean: float | None = None
    """None stands for the mean of b itself, which leaves the tensor's level free."""
    is_fixed: bool = False


def finest_first(sources: Mapping[str, str]) -> list[str]:
    """The modes that are made of others, each after its source."""
    try:
        order = list(TopologicalSorter({mode: [source] for mode, source in sources.items()}).static_order())
    except CycleError as error:
        raise InputError(f"Mode {error.args[1][0]} is made of itself, through `of`. Remove one of those.") from None
    return [mode for mode in order if mode in sources]


class Structure:
    """A coupled CP model without its numbers. Tensors and factors are numbered in the order in which they are named."""

    def __init__(
        self, modes: Mapping[str, Sequence[str]], factors: Mapping[str, Factor], offsets: Sequence[Offset] = ()
    ) -> None:
        self.offsets = tuple(offsets)
        self.tensors = list(modes)
        self.names = list(dict.fromkeys(mode for own in modes.values() for mode in own))
        self.factors = [factors[name] for name in self.names]
        self.modes = [tuple(map(self.names.index, own)) for own in modes.values()]
        """For each tensor, the numbers of its factors."""
        order = finest_first({factor.name: factor.source for factor in self.factors if factor.source})
        self.sources = {self.names.index(name): self.names.index(str(factors[name].source)) for name in order}
        """For each factor that is a map of another, that one. A source comes before what is made of it."""
        self.roots = list(range(len(self.names)))
        """For each factor, the one whose unknowns it is made of."""
        for n, source in self.sources.items():
            self.roots[n] = self.roots[source]
        self.incidence = np.array(
            [np.bincount([self.roots[n] for n in own], minlength=len(self.names)) for own in self.modes], float
        )
        """Tensors by factors: the power of a factor's scale in a tensor's model."""

    @classmethod
    def of(
        cls,
        modes: Mapping[str, Sequence[str]],
        constraints: Mapping[str, Sequence[Constraint]] | None = None,
        positive: Collection[str] = (),
        finer: Mapping[str, str] | None = None,
        on_weights: Sequence[Constraint] = (),
        offsets: Sequence[Offset] = (),
    ) -> "Structure":
        """From each tensor's modes, each mode's constraints, and the tensors whose models have to be positive.

        `finer` says what each coarse mode is made of, and a mode's second use in a tensor is made of its first.
        A tensor gets one more mode, of a single row, if no other can take its scale or if there is a constraint for it.
        """
        axes = {tensor: axes_of(own) for tensor, own in modes.items()}
        names = [name for own in axes.values() for name in own]
        sources = {name: mode_of(name) for name in names if name != mode_of(name)} | dict(finer or {})
        root = {name: name for name in names}
        for name in finest_first(sources):
            root[name] = root[sources[name]]
        uses = Counter(root[name] for name in names)
        given = {
            name: Factor(
                name, () if name in sources else tuple((constraints or {}).get(name, ())), source=sources.get(name)
            )
            for name in names
        }
        for tensor, own in axes.items():
            if on_weights or all(uses[name] > 1 or given[name].fixes_scale for name in own):
                # Signed weights could turn a nonnegative model negative.
                bounds = (Nonnegative(),) * all(given[root[name]].nonnegative for name in own)
                name = root[name] = WEIGHTS_PREFIX + tensor
                given[name] = Factor(name, (*on_weights, *bounds))
                axes[tensor] += (name,)
        above_zero = {root[name] for tensor in positive for name in axes[tensor]}
        return cls(axes, {name: replace(each, positive=name in above_zero) for name, each in given.items()}, offsets)

    def with_constraints(self, change: Callable[[Factor, Constraint], Constraint]) -> "Structure":
        """The same, with what `change` makes of each constraint that was given."""
        changed = copy.copy(self)
        changed.factors = [replace(f, given=tuple(change(f, each) for each in f.given)) for f in self.factors]
        return changed

    def modes_of(self, tensor: str) -> tuple[str, ...]:
        return tuple(self.names[n] for n in self.modes[self.tensors.index(tensor)])

    def is_private(self, factor: int) -> bool:
        return self.incidence[:, factor].sum() == 1

    def scale_takers(self, tensor: int) -> list[int]:
        """The factors that only this tensor uses, and whose columns may have any scale. A projection may have none."""
        return [n for n in self.modes[tensor] if self.is_private(n) and not self.factors[n].fixes_scale]

    def can_rescale(self, factor: int) -> bool:
        return all(map(self.scale_takers, np.flatnonzero(self.incidence[:, factor]).tolist()))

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
        system = np.hstack([self.incidence[:, signed] % 2, negative]).astype(bool)
        pivots: dict[int, int] = {}
        for column, factor in enumerate(signed):
            if rows := [t for t in np.flatnonzero(system[:, column]).tolist() if t not in pivots]:
                pivots[rows[0]] = factor
                system[system[:, column] & (np.arange(len(system)) != rows[0])] ^= system[rows[0]].copy()
        signs = np.ones((len(self.factors), negative.shape[1]))
        for t, factor in pivots.items():
            signs[factor] = np.where(system[t, len(signed) :], -1, 1)
        return signs
