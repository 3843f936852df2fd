"""What gradient steps keep of the past: nothing, a window of time rows, or a window of whole slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.streaming.basis import Basis
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.terms import Term, terms_of
from hpctensor.streaming.updater import Seen
from hpctensor.tensor import Array


class History:
    """OnlineSGD (Mardani, Mateos and Giannakis, 2015) sees the latest slice alone."""

    def begin(self, seen: Seen) -> tuple[float, float]:
        """The share of the penalties that falls to this slice, and of the rate that its steps should take."""
        return 1.0, 1.0

    def add_gradient(self, seen: Seen, terms: Sequence[Term], step: int, gradients: dict[str, Array]) -> None:
        for term in terms:
            term.add_gradient(seen.time_row, gradients, term.member.weight)

    def remember(self, seen: Seen, terms: Sequence[Term] | None) -> None:
        pass

    def freeze(self) -> Any:
        return None

    def thaw(self, frozen: Any) -> None:
        pass


class _Window(History):
    """A reservoir: a random sample of the past, which leans to recent slices as the decay does."""

    def __init__(self, basis: Basis, size: int, decay: float, key: int) -> None:
        self._basis, self._size, self._decay, self._key = basis, size, decay, key
        self._kept: list[Seen] = []
        self._memory = 0.0
        """The decayed number of slices seen."""

    def remember(self, seen: Seen, terms: Sequence[Term] | None) -> None:
        self._memory = self._decay * self._memory + 1
        if len(self._kept) < self._size:
            self._kept.append(seen)
        elif (place := int(self._uniform(seen.number) * max(self._memory, self._size))) < self._size:
            self._kept[place] = seen

    def freeze(self) -> Any:
        kept = [[seen.number, seen.time_row, seen.piece and vars(seen.piece)] for seen in self._kept]
        return {"kept": kept, "memory": self._memory}

    def thaw(self, frozen: Any) -> None:
        self._kept = [Seen(number, row, piece and Slice(**piece)) for number, row, piece in frozen["kept"]]
        self._memory = frozen["memory"]

    def _uniform(self, *counters: int) -> float:
        return (derive_key(self._key, *counters) >> 11) / 2**53


class ModelWindow(_Window):
    """OnlineGCP (Phipps, Johnson and Kolda, 2023) keeps the model near what it was, at the window's time rows."""

    def __init__(self, basis: Basis, size: int, decay: float, key: int, weight: float) -> None:
        super().__init__(basis, size, decay, key)
        self._weight = weight

    def begin(self, seen: Seen) -> tuple[float, float]:
        self._old = {mode: factor.copy() for mode, factor in self._basis.factors.items()}
        self._times = sum(
            self._decay ** (seen.number - past.number) * np.outer(past.time_row, past.time_row) for past in self._kept
        )
        return 1.0, 1.0

    def add_gradient(self, seen: Seen, terms: Sequence[Term], step: int, gradients: dict[str, Array]) -> None:
        super().add_gradient(seen, terms, step, gradients)
        basis = self._basis
        if not basis.comm.is_root:
            return
        grams = {mode: (factor.T @ factor, self._old[mode].T @ factor) for mode, factor in basis.factors.items()}
        for member in basis.members.values():
            times = 2 * self._weight * member.weight * self._times * np.outer(member.signs, member.signs)
            for mode in member.modes:
                new = mixed = basis.on_device(times)
                for other in member.modes:
                    if other != mode:
                        new, mixed = new * grams[other][0], mixed * grams[other][1]
                gradients[mode] += basis.factors[mode] @ new - self._old[mode] @ mixed

    def remember(self, seen: Seen, terms: Sequence[Term] | None) -> None:
        super().remember(seen._replace(piece=None), None)


class Rehearsal(_Window):
    """Steps on slices drawn from the window, so that the past counts in the data's own loss."""

    def __init__(self, basis: Basis, size: int, decay: float, key: int) -> None:
        super().__init__(basis, size, decay, key)
        self._terms: dict[int, Sequence[Term]] = {}

    def begin(self, seen: Seen) -> tuple[float, float]:
        return 1 / (self._memory + 1), (self._memory + 1) ** -0.5

    def add_gradient(self, seen: Seen, terms: Sequence[Term], step: int, gradients: dict[str, Array]) -> None:
        slices = [past for past in self._kept if past.piece]
        if step % 2 and slices:
            seen = slices[int(self._uniform(seen.number, step) * len(slices))]
            if seen.number not in self._terms and seen.piece:
                self._terms[seen.number] = terms_of(seen.piece, derive_key(self._key, seen.number), self._basis)
            terms = self._terms[seen.number]
        super().add_gradient(seen, terms, step, gradients)

    def remember(self, seen: Seen, terms: Sequence[Term] | None) -> None:
        super().remember(seen, terms)
        self._terms = {past.number: self._terms[past.number] for past in self._kept if past.number in self._terms}
