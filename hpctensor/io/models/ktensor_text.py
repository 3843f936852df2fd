"""`ktensor` text, as pyttb, the MATLAB Tensor Toolbox and GenTen write and read it."""

import io
import math
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hpctensor.cp.ktensor import Ktensors, imported
from hpctensor.errors import InputError
from hpctensor.io.files import open_bytes
from hpctensor.tensor import MAX_ORDER

_MOST_HEAD_CHARACTERS = 2**16


def is_ktensor(path: Path) -> bool:
    with _opened(path) as text:
        head = text.read(_MOST_HEAD_CHARACTERS)
    return next(_content(head.split("\n")), (0, [""]))[1][0].lower() == "ktensor"


def read_ktensor(path: Path) -> Ktensors:
    with _opened(path) as text:
        lines = _Lines(path, text)
        lines.expect("the word ktensor", "ktensor")
        [order] = lines.counts(1, "the number of modes")
        if not 2 <= order <= MAX_ORDER:
            raise lines.error(f"a model has 2 to {MAX_ORDER} modes, not {order}")
        shape = lines.counts(order, f"the lengths of {order} modes")
        [rank] = lines.counts(1, "the rank")
        [weights] = lines.numbers(1, rank, f"{rank} weights")
        factors = []
        for rows in shape:
            lines.expect("the word matrix, which begins a factor", "matrix", "facmatrix")
            lines.expect("2, the number of a matrix's modes", "2")
            lines.expect(f"{rows} {rank}, the factor's size by the header", f"{rows} {rank}")
            factors.append(lines.numbers(rows, rank, f"a factor's row of {rank} numbers"))
        lines.expect_end()
    return imported(weights, factors)


def ktensor_text(model: Ktensors, tensor: str) -> Iterator[str]:
    """Yields the text in pieces. Every process has to take them all, and the first one gets their content."""
    import polars as pl

    weights, factors = model.weights[tensor], [model.factors[mode] for mode in model.modes[tensor]]
    shape = " ".join(str(factor.shape[0]) for factor in factors)
    yield f"ktensor\n{len(factors)}\n{shape}\n{len(weights)}\n{' '.join(map(repr, abs(weights).tolist()))}\n"
    for number, factor in enumerate(factors, 1):
        # GenTen refuses a negative weight, so the last mode takes its sign, even if another has the same factor.
        signs = np.where((weights < 0) & (number == len(factors)), -1.0, 1.0)
        yield f"matrix\n2\n{factor.shape[0]} {len(weights)}\n"
        for piece in factor.pieces():
            yield pl.from_numpy(piece * signs, orient="row").write_csv(include_header=False, separator=" ")


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, "utf-8-sig", errors="replace")


def _content(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that is neither blank nor a comment."""
    for number, line in enumerate(lines, 1):
        if (words := line.split()) and not words[0].startswith(("//", "#", "%")):
            yield number, words


class _Lines:
    def __init__(self, path: Path, text: Iterable[str]) -> None:
        self._path, self._lines, self._number = path, _content(text), 0

    def error(self, complaint: str) -> InputError:
        return InputError(f"{self._path}, line {self._number}: {complaint}. Correct it, or export the model again.")

    def expect(self, what: str, *spellings: str) -> None:
        if " ".join(words := self._next(what)).lower() not in spellings:
            raise self._mismatch(what, words)

    def expect_end(self) -> None:
        if line := next(self._lines, None):
            self._number, words = line
            raise self._mismatch("the end of the file", words)

    def counts(self, length: int, what: str) -> list[int]:
        words = self._next(what)
        if len(words) != length or not all(word.isdecimal() and len(word) < 20 and int(word) for word in words):
            raise self._mismatch(what, words)
        return list(map(int, words))

    def numbers(self, rows: int, columns: int, what: str) -> np.ndarray:
        # It grows with what is there, so a wrong header allocates nothing.
        numbers = array("d")
        for _ in range(rows):
            words = self._next(what)
            try:
                row = list(map(float, words))
            except ValueError:
                raise self._mismatch(what, words) from None
            if len(row) != columns or not all(map(math.isfinite, row)):
                raise self._mismatch(what, words)
            numbers.extend(row)
        return np.frombuffer(numbers).reshape(rows, columns)

    def _next(self, what: str) -> list[str]:
        if not (line := next(self._lines, None)):
            raise self.error(f"the file ends here, before {what}")
        self._number, words = line
        return words

    def _mismatch(self, what: str, words: list[str]) -> InputError:
        return self.error(f"expected {what}, but found {' '.join(words)[:60]!r}")
