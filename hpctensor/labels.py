"""The labels of a mode's rows, and how the row of a label is found.

A label is its text. A mode keeps its labels as numbers where that loses nothing, so 7 and "7" are one label.
"""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from hpctensor.times import ISO_TIME

if TYPE_CHECKING:
    import polars as pl

WHOLE_WITH_ZEROS = r"^(-?[0-9]+)[.,]00?$"
"""How a column of floats writes a whole number."""
_CODE = re.compile(r"[+-]?0\d.*|\d+[eE]\d+")
_FEWEST_WORTH_SORTING = 100

Match = Literal["text", "spelling", "value"]


class Labels:
    """A label for each row of a mode: numbers, or `str` objects. They never change.

    Here every process has all of them, and every method is local. In a fit over several processes a long mode has
    `parallel.labels.SpreadLabels`, whose methods are collective. So that no such call hides in an expression, labels
    cannot be indexed, iterated or converted by NumPy.
    """

    __array__ = None

    def __init__(self, labels: np.ndarray) -> None:
        self.own = labels
        """Those that this process holds."""
        self._index: _Index | None = None

    def __len__(self) -> int:
        return len(self.own)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return Labels, (self.gather(),)

    @property
    def dtype(self) -> np.dtype:
        return self.own.dtype

    def gather(self) -> np.ndarray:
        """Returns all the labels, which the caller must not change."""
        return self.own

    def gathered(self) -> "Labels":
        """Returns the same labels, held whole by every process."""
        return self

    def take(self, rows: Any) -> np.ndarray:
        """Returns the labels of an array of rows. Negative rows count from the end."""
        return self.own.take(rows)

    def item(self, row: int | np.integer) -> Any:
        """Returns the label of one row as a Python value."""
        return self.take([row]).item()

    def pieces(self) -> Iterator[np.ndarray]:
        """Yields the labels in consecutive pieces. Only the first process is sure to get them."""
        yield self.own

    def find(self, wanted: "np.ndarray | pl.Series", by: Match = "value") -> np.ndarray:
        """Returns the row of each wanted label, or -1. `wanted` may be a Polars series of texts with no nulls.

        A label that is not there takes the row of the one label that is equivalent to it, if there is just one.

        | `by` | equivalent are |
        | --- | --- |
        | text | a fraction in single precision, and the one in double precision that rounds to it |
        | spelling | also "7.0" and "7", forms of Unicode, spaces at the ends, and two ways to write one time |
        | value | also "1.50" and the number 1.5, alone or as part of a compound label |
        """
        known = self.gathered()
        if not isinstance(wanted, np.ndarray):
            if (exact := known.find_all(wanted)) is not None:
                return exact
            wanted = wanted.to_numpy()
        rows = known._indexed().find(wanted)
        if wanted.dtype.kind == known.dtype.kind == "f":
            _match_precisions(rows, wanted, known.own)
        if by != "text" and object in (wanted.dtype, known.dtype):
            _match_keys(rows, wanted, known.own, _spelling_key)
            if by == "value":
                _match_keys(rows, wanted, known.own, _value_of if wanted.dtype != known.dtype else _values_of_parts)
        return rows

    def find_all(self, texts: "pl.Series") -> np.ndarray | None:
        """Returns the rows if every text is a label exactly as it is written, or else None. It is quick either way."""
        return self.gathered()._indexed().find_all(texts)

    def entered(self, wanted: np.ndarray) -> tuple[np.ndarray, "Labels"]:
        """Returns the row of each of some distinct labels, and these labels followed by those that they lacked.

        Its amortized time does not grow with the number of labels that there are.
        """
        known = self.gathered()
        rows = known.find(wanted, by="text")
        is_new = rows < 0
        rows[is_new] = len(known) + np.arange(is_new.sum())
        index = known._indexed()
        index.append(wanted[is_new])
        longer = Labels(index.labels)
        longer._index = index
        return rows, longer

    def largest(self) -> Any:
        """Returns the largest of labels that are numbers, or -1 if that is larger."""
        return self.gathered()._indexed().largest()

    def kind(self) -> str:
        """Returns "numbers", "times" or "text"."""
        if self.dtype != object:
            return "numbers"
        return "times" if all(map(ISO_TIME.fullmatch, self.own)) else "text"

    def are_indices(self) -> bool:
        """Returns whether the labels only count the rows: from 0 as in an array, or from 1 as in most files."""
        labels = self.gather()
        return any(np.array_equal(labels, base + np.arange(len(labels))) for base in (0, 1))

    def digest(self) -> str:
        """Returns a hash of the labels that does not depend on how they are held. Checkpoints store it."""
        total = hashlib.sha256()
        for n, piece in enumerate(self.pieces()):
            if self.dtype == object:
                total.update(("\0" * bool(n) + "\0".join(piece)).encode())
            else:
                total.update(piece.astype("<f8").tobytes())
        return total.hexdigest()

    def _indexed(self) -> "_Index":
        # An index that longer labels have taken over no longer describes these.
        if self._index is None or self._index.labels is not self.own:
            self._index = _Index(self.own)
        return self._index


def label_text(label: object) -> str:
    """Returns a label's text. A number is written as a person would: 7 for 7.0, and with no exponent."""
    return np.format_float_positional(label + 0.0, trim="-") if isinstance(label, float) else str(label)


def as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        return labels
    return np.array(list(map(label_text, labels.tolist())), object)


def label_series(name: str, labels: np.ndarray) -> "pl.Series":
    import polars as pl

    return pl.Series(name, labels.tolist(), pl.String) if labels.dtype == object else pl.Series(name, labels)


def joined(labels: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Returns the one array followed by the other, as text if either is."""
    is_text = object in (labels.dtype, more.dtype)
    return np.concatenate([as_text(labels), as_text(more)] if is_text else [labels, more])


def widened(numbers: np.ndarray) -> np.ndarray:
    """Returns floats in double precision with the digits that they print with: 0.1, and not 0.10000000149011612."""
    return numbers.astype(str).astype(float) if numbers.dtype in (np.float16, np.float32) else numbers


def are_single(numbers: np.ndarray) -> bool:
    """Returns whether all the floats may have come from single precision, exactly or as `widened` gives them."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32)
    return np.array_equal(numbers, rounded) or np.array_equal(numbers, widened(rounded))


class _Index:
    """Finds labels that are written exactly alike, and adds labels. Its tables are made when first needed."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        self._room = labels
        self._row_of_text: dict[str, int] = {}
        self._enum: pl.Enum | None = None
        self._sorted = labels[:0]
        """The first labels in ascending order, if they are numbers. Later ones are few, and are searched apart."""
        self._order: np.ndarray | None = None
        self._largest: Any = -1
        self._compared = 0

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """Returns the row of each, or -1."""
        if object in (wanted.dtype, self.labels.dtype):
            known = len(self._row_of_text)
            self._row_of_text.update(zip(as_text(self.labels[known:]), range(known, len(self.labels)), strict=True))
            return np.fromiter((self._row_of_text.get(text, -1) for text in as_text(wanted)), np.int64, len(wanted))
        if (len(self.labels) - len(self._sorted)) ** 2 > len(self._sorted) * max(len(wanted), _FEWEST_WORTH_SORTING):
            self._order = None if (self.labels[1:] > self.labels[:-1]).all() else np.argsort(self.labels)
            self._sorted = self.labels if self._order is None else self.labels[self._order]
        rows = self._search(wanted) if len(self._sorted) else np.full(len(wanted), -1)
        if len(later := self.labels[len(self._sorted) :]):
            among_later = _Index(later).find(wanted)
            rows = np.where(among_later < 0, rows, among_later + len(self._sorted))
        return rows

    def find_all(self, texts: "pl.Series") -> np.ndarray | None:
        """Returns the rows if every text is a label, or else None. It makes no Python object for a text."""
        import polars as pl

        if self.labels.dtype == object:
            self._enum = self._enum or pl.Enum(label_series("", self.labels))
            found = texts.cast(self._enum, strict=False)
            return None if found.has_nulls() else found.to_physical().to_numpy().astype(np.int64)
        integers = texts.cast(pl.Int64, strict=False)
        if self.labels.dtype != np.int64 or not integers.cast(pl.String).eq_missing(texts).all():
            return None
        rows = self.find(integers.to_numpy())
        return None if (rows < 0).any() else rows

    def largest(self) -> Any:
        self._largest = self.labels[self._compared :].max(initial=self._largest)
        self._compared = len(self.labels)
        return self._largest

    def append(self, labels: np.ndarray) -> None:
        start = len(self.labels)
        stop = start + len(labels)
        if start == stop:
            return
        if not start:
            self._room = labels.copy()
        elif stop <= len(self._room) and joined(self.labels[:0], labels).dtype == self.labels.dtype:
            self._room[start:stop] = joined(self.labels[:0], labels)
        else:
            whole = joined(self.labels, labels)
            self._room = np.concatenate([whole, whole[: stop // 4]])
        self.labels = self._room[:stop]
        self._enum = None

    def _search(self, wanted: np.ndarray) -> np.ndarray:
        known = self._sorted
        are_consecutive = known.dtype == wanted.dtype == np.int64 and int(known[-1]) - int(known[0]) == len(known) - 1
        nearest = (wanted - known[0] if are_consecutive else np.searchsorted(known, wanted)).clip(0, len(known) - 1)
        return np.where(known[nearest] == wanted, nearest if self._order is None else self._order[nearest], -1)


def _match_precisions(rows: np.ndarray, wanted: np.ndarray, known: np.ndarray) -> None:
    """Fills in the rows of labels that are equal in single precision, if all those of one side came from there.

    Whole numbers are left alone, since neighbouring ids above 2^24 are equal in single precision.
    """
    if not ((rows < 0) & (wanted != np.floor(wanted))).any():
        return
    with np.errstate(over="ignore"):
        ours, theirs = wanted.astype(np.float32), known.astype(np.float32)
    if not np.isin(ours[rows < 0], theirs).any() or not (are_single(wanted) or are_single(known)):
        return
    found = _Index(theirs).find(ours)
    is_clear = (found >= 0) & _is_alone(theirs)[found] & _is_alone(ours, wanted)
    is_fraction = (wanted != np.floor(wanted)) & (known != np.floor(known))[found]
    np.copyto(rows, found, where=(rows < 0) & is_clear & is_fraction)


def _is_alone(rounded: np.ndarray, numbers: np.ndarray | None = None) -> np.ndarray:
    """Returns for each number whether no different one rounds to the same. Without `numbers`, all are different."""
    distinct = rounded if numbers is None else rounded[np.unique(numbers, return_index=True)[1]]
    values, counts = np.unique(distinct, return_counts=True)
    return counts[np.searchsorted(values, rounded)] == 1


def _match_keys(rows: np.ndarray, wanted: np.ndarray, known: np.ndarray, key: Callable[[str], Hashable]) -> None:
    """Fills in the rows of labels whose key is that of exactly one known label."""
    if len(lost := np.flatnonzero(rows < 0)):
        row_of_key: dict[Hashable, int] = {}
        for row, each in enumerate(map(key, as_text(known))):
            row_of_key[each] = -1 if each in row_of_key else row
        rows[lost] = [row_of_key.get(key(text), -1) for text in as_text(wanted[lost])]


def _spelling_key(text: str) -> Hashable:
    """Returns what two programs' spellings of one label have in common. A day is its own midnight."""
    text = unicodedata.normalize("NFC", re.sub("[\u00a0\u202f]", " ", text).replace("\0", "").strip())
    with suppress(ValueError):
        if ISO_TIME.match(text):
            time = datetime.fromisoformat(text)
            if time.tzinfo or ISO_TIME.fullmatch(text):
                return time
    return tuple(re.sub(WHOLE_WITH_ZEROS, r"\1", part) for part in text.split(", "))


def _values_of_parts(text: str) -> Hashable:
    return tuple(map(_value_of, text.split(", "))) if ", " in text else text


def _value_of(text: str) -> Hashable:
    """The number that a text spells, unless it is a code such as 007 or 12E3."""
    if not _CODE.fullmatch(text := text.strip()) and "_" not in text:
        bare = re.sub("[' \u00a0\u202f\u2019]", "", text).replace("\u2212", "-")
        thousands = "." if bare.count(".") > 1 or (bare.count(",") == 1 and bare.find(",") > bare.find(".")) else ","
        for read in (int, float):
            with suppress(ValueError):
                return read(bare.replace(thousands, "").replace(",", "."))
    return text
