"""A finished factor whose rows stay with their owners until someone asks for them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hpctensor.parallel.communicator import Communicator

NUMBERS_IN_A_PIECE = 2**21


@dataclass(frozen=True)
class SpreadRows:
    """`rows` are those with the ascending global `ids`. Rows that no process has are zero."""

    rows: np.ndarray
    ids: np.ndarray
    length: int
    comm: Communicator

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.rows.shape[1]

    def pieces(self) -> Iterator[np.ndarray]:
        step = max(NUMBERS_IN_A_PIECE // self.shape[1], 1)
        for start in range(0, self.length, step):
            mine = slice(*np.searchsorted(self.ids, [start, start + step]))
            piece = np.zeros((min(step, self.length - start) * self.comm.is_root, self.shape[1]), self.rows.dtype)
            for ids, rows in self.comm.gather((self.ids[mine], self.rows[mine])):
                piece[ids - start] = rows
            yield piece

    def whole(self) -> np.ndarray:
        return np.concatenate([self.comm.broadcast(piece) for piece in self.pieces()])

    def largest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and values of each column's largest entries by size, as `count` x rank arrays."""

        def select(ids: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if len(rows) > count:
                best = np.argpartition(-abs(rows), count, axis=0)[:count]
                ids, rows = np.take_along_axis(ids, best, 0), np.take_along_axis(rows, best, 0)
            order = np.lexsort((ids, -abs(rows)), axis=0)
            return np.take_along_axis(ids, order, 0), np.take_along_axis(rows, order, 0)

        ids, rows = zip(
            *self.comm.allgather(select(np.broadcast_to(self.ids[:, None], self.rows.shape), self.rows)),
            strict=True,
        )
        return select(np.concatenate(ids), np.concatenate(rows))
