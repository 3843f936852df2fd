"""Offsets in a fit: a term for each row of a mode, which is added to a tensor's components.

An offset is a component whose other factors are all ones, so the kernels take it as one more column. Its unknowns lie
after the factors in the buffer, in the first column of rows of their own. Whatever goes through the factors, such as a
constraint or the replacement of a component, therefore leaves them alone.
"""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hpctensor.tensor import Array

if TYPE_CHECKING:
    from hpctensor.cp.factors import Layout


def widened(layout: "Layout", t: int, parts: Sequence[Array]) -> list[Array]:
    """Returns the factors of tensor t with a column for each of its offsets, from the rows of all of both."""
    matrices = []
    for n in layout.modes[t]:
        rows, rank = parts[n].shape
        matrix = layout.backend.empty((rows, rank + len(layout.offsets_of[t])))
        matrix[:, :rank] = parts[n]
        for column, placed in enumerate(layout.offsets_of[t], rank):
            matrix[:, column] = parts[placed.number][:, 0] if placed.factor == n else 1
        matrices.append(matrix)
    return matrices


def add_narrowed(layout: "Layout", t: int, wide: Sequence[Array], gradients: Sequence[Array | None]) -> None:
    """Adds a gradient in the `widened` factors to those of the factors and offsets that are not None."""
    for n, addend in zip(layout.modes[t], wide, strict=True):
        rank = addend.shape[1] - len(layout.offsets_of[t])
        if (gradient := gradients[n]) is not None:
            gradient += addend[:, :rank]
        for column, placed in enumerate(layout.offsets_of[t], rank):
            if placed.factor == n and (gradient := gradients[placed.number]) is not None:
                gradient[:, 0] += addend[:, column]


class OffsetMoments:
    """Sums over the offsets of all processes, from which follow their penalty and their part of the closed forms."""

    def __init__(self, layout: "Layout", buffer: Array) -> None:
        """Collective."""
        self._layout = layout
        self._buffer = buffer
        self._rank = buffer.shape[1]
        columns = [buffer[placed.rows, 0].astype(float) for placed in layout.offsets]
        pieces = [np.stack([column.sum(), column @ column]) for column in columns]
        self._spanned: dict[int, list[Array]] = {}
        for t in (t for t, own in enumerate(layout.offsets_of) if own):
            wide = widened(layout, t, layout.parts_of(buffer))
            self._spanned[t] = [
                rows[layout.spanned(t, n)].astype(float) for n, rows in zip(layout.modes[t], wide, strict=True)
            ]
            pieces += [(rows.T @ rows).ravel() for rows in self._spanned[t]]
        sums = iter(np.split(layout.add_up(pieces), np.cumsum([len(piece) for piece in pieces])))
        self.means: list[float] = []
        """For each offset, what its penalty draws it to."""
        self.squares: list[float] = []
        """For each offset, its sum of squares about that."""
        for placed in layout.offsets:
            total, squares = next(sums).tolist()
            count = layout.row_counts[placed.factor]
            mean = total / count if placed.offset.mean is None else placed.offset.mean
            self.means.append(mean)
            self.squares.append(max(squares - mean * (2 * total - count * mean), 0.0))
        self._grams = {t: [next(sums).reshape(rows.shape[1], -1) for rows in own] for t, own in self._spanned.items()}

    @property
    def penalty(self) -> float:
        pairs = zip(self._layout.offsets, self.squares, strict=True)
        return math.fsum(placed.offset.strength * squares for placed, squares in pairs)

    def add_penalty_gradient(self, gradient: Array) -> None:
        for placed, mean in zip(self._layout.offsets, self.means, strict=True):
            if placed.offset.strength:
                gradient[placed.rows, 0] += 2 * placed.offset.strength * (self._buffer[placed.rows, 0] - mean)

    def added_squares(self, t: int) -> float:
        """Returns what the offsets add to the sum of the model's squares over all the cells of tensor t."""
        return float(self._product(t).sum())

    def add_squares_gradient(self, t: int, weight: float, gradient: Array, wanted: Collection[int]) -> None:
        """Adds the gradient of `weight` times `added_squares`, in the factors and offsets that are wanted."""
        layout = self._layout
        wide = []
        for axis, (n, rows) in enumerate(zip(layout.modes[t], self._spanned[t], strict=True)):
            [product] = layout.backend.to_device(2 * weight * self._product(t, without=axis))
            wide.append(layout.backend.zeros((len(layout.ownership[n].owned), rows.shape[1])))
            wide[-1][layout.spanned(t, n)] = rows @ product
        add_narrowed(layout, t, wide, [own if n in wanted else None for n, own in enumerate(layout.parts_of(gradient))])

    def _product(self, t: int, without: int | None = None) -> np.ndarray:
        """Returns the elementwise product of the widened factors' Gram matrices, less the components' own block."""
        product = np.prod([gram for axis, gram in enumerate(self._grams[t]) if axis != without], axis=0)
        product[: self._rank, : self._rank] = 0
        return product
