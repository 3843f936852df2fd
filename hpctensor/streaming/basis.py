"""The factors of every mode but the streamed one. Each process holds them whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend, Integrand
from hpctensor.backends.dense import moments
from hpctensor.fitting.placement import with_own_scales
from hpctensor.objective.loss import Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Absent, Array


@dataclass(frozen=True)
class Outline:
    """What is known of a tensor before there is a model."""

    modes: tuple[str, ...]
    absent: Absent


@dataclass(frozen=True)
class Member:
    """A tensor of the stream."""

    name: str
    modes: tuple[str, ...]
    """Those of its slices, and a private mode of one row for its weights if it shares all the others."""
    absent: Absent
    loss: Loss
    weight: float
    signs: np.ndarray
    """Of each component, since nonnegative factors cannot hold a negative weight."""
    typical: float
    """About what the model's value is at a listed cell."""
    observed: float
    """The share of its cells that are not missing."""

    @cached_property
    def zero_sum(self) -> str | None:
        return self.loss.zero_sum if self.absent == "zero" else None

    @cached_property
    def at_listed(self) -> Integrand:
        return self.loss.excess if self.zero_sum else self.loss.whole

    @cached_property
    def slopes(self) -> dict[str, Integrand]:
        """Integrands that spare the kernels the loss's value."""
        slope = self.loss.slope
        return {
            "listed": Integrand(None, self.at_listed.slope),
            "zeros": Integrand(None, self.loss.weighted_zero.slope),
            "as if zero": Integrand(None, lambda x, m: slope(0.0, m)),
            "pull": Integrand(None, lambda x, m: slope(0.0, m) - slope(x, m)),
        }


def slice_modes(outlines: Mapping[str, Outline], streamed: str) -> dict[str, tuple[str, ...]]:
    modes = with_own_scales({name: outline.modes for name, outline in outlines.items()})
    return {name: tuple(mode for mode in own if mode != streamed) for name, own in modes.items()}


@dataclass
class Basis:
    members: dict[str, Member]
    factors: dict[str, Array]
    nonnegative: set[str]
    """The modes that are, the streamed one among them."""
    ridge: float
    l1: float
    backend: Backend
    comm: Communicator

    @cached_property
    def positive(self) -> set[str]:
        """The modes under a loss that is infinite at zero."""
        return {mode for member in self.members.values() if member.loss.nonnegative for mode in member.modes}

    def grow(self, lengths: Mapping[str, int]) -> None:
        for mode, factor in self.factors.items():
            if lengths.get(mode, 0) > len(factor):
                fill = self.least(mode) if mode in self.positive else 0
                self.factors[mode] = extended(factor, lengths[mode], fill, self.backend)

    def least(self, mode: str) -> Array:
        """What a positive factor's entries are kept above, so that an unseen row can come alive."""
        return PRIOR * column_means(self.factors[mode], self.backend)

    def moments(self, member: Member, without: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The elementwise products, over the tensor's modes, of the Gram matrices and of the column sums."""
        product = np.outer(np.append(member.signs, 1), member.signs)
        for mode in member.modes:
            if mode != without:
                product *= self.backend.to_host(moments(self.backend, self.factors[mode]))
        return product[:-1], product[-1]

    def add_up(self, array: Array) -> Array:
        """Over processes. Collective."""
        return array if self.comm.size == 1 else self.on_device(self.comm.sum(self.backend.to_host(array)))

    def on_device(self, array: Any) -> Array:
        return self.backend.xp.asarray(np.asarray(array, self.backend.dtype))


PRIOR = 2e-3
"""Of its column's mean."""


def column_means(rows: Array, backend: Backend) -> Array:
    return backend.xp.full(len(rows), 1 / len(rows), rows.dtype) @ rows


def extended(rows: Array, length: int, fill: Array, backend: Backend) -> Array:
    if length <= len(rows):
        return rows
    longer = backend.zeros((length, rows.shape[1]))
    longer[: len(rows)], longer[len(rows) :] = rows, fill
    return longer
