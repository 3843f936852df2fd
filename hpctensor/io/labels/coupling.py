"""Joins the labels that several tensors give one mode.

A shared mode's rows are the union of its labels in natural order: numbers by size, `a2` before `a10`, and weekdays from
Monday. So index 1 of a `.tns` file meets the second row of an array. A fraction in float32 and the one in float64 that
rounds to it are one label.

These are refused:

- times beside other labels, numbers beside text that spells none of them, or different bins or parts;
- a tensor with no label in common with any other that shares the mode;
- declared shapes that differ in the mode's length, or that count its rows from 0 in one and from 1 in another.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.labels import sort_order
from hpctensor.io.reading import Axis, Reading
from hpctensor.labels import Labels, are_single, as_text, label_series
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.labels import SpreadLabels
from hpctensor.parallel.spread_array import SpreadArray, own_share
from hpctensor.tensor import mode_of


@dataclass(frozen=True)
class JoinedMode:
    labels: Labels
    rows: Mapping[str, np.ndarray | SpreadArray]
    """For each tensor whose rows move, where they go."""
    spans: dict[str, range]
    overlaps: dict[str, int]

    def gathered(self) -> "JoinedMode":
        """The mode with nothing spread. Collective."""
        return replace(self, labels=self.labels.gathered(), rows=self.whole_rows())

    def whole_rows(self) -> dict[str, np.ndarray]:
        """Collective."""
        return {name: own.gather() if isinstance(own, SpreadArray) else own for name, own in self.rows.items()}


def user_of(tensor: str, axis: str) -> str:
    """The key of a tensor's axis in a `JoinedMode`."""
    return tensor if axis == mode_of(axis) else f"{tensor} (use {axis.partition('/')[2]})"


def join_all(readings: Mapping[str, Reading], tables: Collection[str], must_meet: bool = True) -> dict[str, JoinedMode]:
    """Every mode of the tensors. One that a tensor uses twice covers the same rows both times."""
    users: dict[str, dict[str, tuple[str, Axis]]] = {}
    for name, reading in readings.items():
        for axis, rows in reading.axes.items():
            users.setdefault(mode_of(axis), {})[user_of(name, axis)] = name, rows
    modes = {}
    for mode, own in users.items():
        tensors = {user: name for user, (name, _) in own.items()}
        joined = join(
            mode, {user: rows for user, (_, rows) in own.items()}, [u for u in own if tensors[u] in tables], must_meet
        )
        spans = {}
        for user, name in tensors.items():
            alike = [joined.spans[other] for other in own if tensors[other] == name]
            spans[user] = range(min(span.start for span in alike), max(span.stop for span in alike))
        overlaps = {name: count for name, count in joined.overlaps.items() if name in readings}
        modes[mode] = replace(joined, spans=spans, overlaps=overlaps if len(overlaps) > 1 else {})
    return modes


def join(mode: str, axes: Mapping[str, Axis], tables: Collection[str], must_meet: bool = True) -> JoinedMode:
    """The union of the tensors' labels. `axes` is keyed by tensor, and `tables` names those read from tables."""
    kinds = {name: axis.labels.kind() for name, axis in axes.items()}
    spread = [axis.labels for axis in axes.values() if isinstance(axis.labels, SpreadLabels)]
    if spread and len(axes) > 1:
        comm = spread[0].parts.comm
        floats = [axis.labels.own for axis in axes.values() if axis.labels.dtype.kind == "f"]
        precisions = {all(comm.allgather(are_single(own))) for own in floats}
        is_plain = set(kinds.values()) == {"numbers"} or (set(kinds.values()) == {"text"} and set(axes) <= set(tables))
        if is_plain and len(precisions) < 2 and not any(axis.span for axis in axes.values()):
            _check_alike(mode, axes, kinds)
            return _join_spread(mode, axes, must_meet, comm)
        # Spellings, precisions and spans are matched on whole labels.
        axes = {name: replace(axis, labels=axis.labels.gathered()) for name, axis in axes.items()}
    spelled = _spelled_alike(axes, kinds, tables)
    _check_alike(mode, axes, kinds | dict.fromkeys(spelled, "text"))
    axes = {name: replace(axis, labels=spelled.get(name, axis.labels)) for name, axis in axes.items()}
    labels, rows = _union({name: axis.labels for name, axis in axes.items()})
    own: dict[str, slice | np.ndarray] = {}
    spans = {}
    for name, axis in axes.items():
        span = axis.span or range(len(axis.labels))
        own[name] = slice(span.start, span.stop)
        if name in rows:
            own[name] = moved = rows[name][own[name]]
            span = range(int(moved.min()), int(moved.max()) + 1)
        spans[name] = span if axis.span or kinds[name] == "times" else range(len(labels))
    return JoinedMode(labels, rows, spans, _overlaps(mode, labels, own) if len(axes) > 1 and must_meet else {})


def _union(labels_of: Mapping[str, Labels]) -> tuple[Labels, dict[str, np.ndarray]]:
    """Returns all the labels, sorted unless the tensors agree; and for each tensor whose rows move, where they go."""
    first, *others = labels_of.values()
    if all(np.array_equal(first.gather(), other.gather()) for other in others):
        return first, {}
    union = Labels(np.zeros(0, first.dtype))
    places = {}
    for name, labels in labels_of.items():
        places[name], union = union.entered(labels.gather())
    order = sort_order(union.gather())
    row_of_place = np.argsort(order)
    rows = {name: row_of_place[own] for name, own in places.items()}
    moved = {name: own for name, own in rows.items() if not np.array_equal(own, np.arange(len(union)))}
    return Labels(union.take(order)), moved


def _join_spread(mode: str, axes: Mapping[str, Axis], must_meet: bool, comm: Communicator) -> JoinedMode:
    """The union of labels that are spelled alike, from each process's share of them."""
    shares = {}
    for name, axis in axes.items():
        share = own_share(len(axis.labels), comm)
        shares[name] = axis.labels.take(np.arange(share.start, share.stop))
    first = next(iter(axes))
    labels = axes[first].labels
    if not comm.max([int(not all(np.array_equal(shares[first], share) for share in shares.values()))])[0]:
        overlaps = dict.fromkeys(axes, len(labels)) if must_meet else {}
        return JoinedMode(labels, {}, dict.fromkeys(axes, range(len(labels))), overlaps)
    from hpctensor.io.labels.numbering import number_labels

    labels, rows = number_labels(label_series("", np.concatenate(list(shares.values()))), comm)
    moves = dict(zip(axes, np.split(rows, np.cumsum(list(map(len, shares.values())))[:-1]), strict=True))
    overlaps = {}
    if must_meet:
        users = SpreadArray.zeros(len(labels), np.int64, comm)
        users.combine(np.add, *np.unique(rows.astype(np.int64), return_counts=True))
        overlaps = {name: int(comm.sum([(users.take(moved) > 1).sum()])[0]) for name, moved in moves.items()}
        _check_overlaps(mode, overlaps, lambda name: axes[name].labels)
    spread = {name: SpreadArray.of_parts(moved, comm) for name, moved in moves.items()}
    return JoinedMode(labels, spread, dict.fromkeys(axes, range(len(labels))), overlaps)


def _spelled_alike(axes: Mapping[str, Axis], kinds: dict[str, str], tables: Collection[str]) -> dict[str, Labels]:
    """Text for the labels that have no spelling of their own to keep: numbers, and those of stored tensors."""
    texts = [name for name in axes if kinds[name] == "text"]
    spellers = [name for name in texts if name in tables] or texts[:1]
    others = [name for name in axes if name not in spellers and kinds[name] != "times"]
    if not spellers or not others:
        return {}
    known = Labels(
        np.array(list(dict.fromkeys(np.concatenate([axes[name].labels.gather() for name in spellers]))), object)
    )
    spelled = {}
    for name in others:
        rows = known.find(axes[name].labels.gather(), by="spelling" if name in tables else "value")
        if (found := np.flatnonzero(rows >= 0)).size:
            alone = found[np.bincount(rows[found])[rows[found]] == 1]
            respelled = as_text(axes[name].labels.gather()).copy()
            respelled[alone] = known.take(rows[alone])
            spelled[name] = Labels(respelled)
    return spelled


def _check_alike(mode: str, axes: Mapping[str, Axis], kinds: dict[str, str]) -> None:
    bins = {name: axis.bins for name, axis in axes.items() if axis.bins}
    lengths = {name: f"{len(axis.labels):,} rows" for name, axis in axes.items() if axis.declared}
    # Rows 0 to 9 beside rows 1 to 10 are meant to be the same ten.
    bases = {name: f"rows counted from {axis.labels.item(0)}" for name, axis in axes.items() if _is_numbered(axis)}
    for facts in (bins, kinds, lengths, bases):
        first = next(iter(facts), "")
        if other := next((name for name in facts if facts[name] != facts[first]), None):
            one, two = (f"{facts[name]} in {name} ({_sample(axes[name].labels)})" for name in (first, other))
            advice = "Make them agree, or name the two modes apart"
            if facts is bases:
                advice = f"Set index_base on one of them, or write its mode as {{name: {mode}, from: 1, every: 1}}"
            raise InputError(f"Mode {mode} has {one}, but {two}. {advice}.")


def _is_numbered(axis: Axis) -> bool:
    return axis.declared and axis.labels.dtype != object and len(axis.labels) > 0


def _overlaps(mode: str, labels: Labels, own: dict[str, slice | np.ndarray]) -> dict[str, int]:
    users = np.zeros(len(labels), np.uint32)
    for rows in own.values():
        users[rows] += 1
    overlaps = {name: int((users[rows] > 1).sum()) for name, rows in own.items()}
    _check_overlaps(mode, overlaps, lambda name: Labels(labels.gather()[own[name]]))
    return overlaps


def _check_overlaps(mode: str, overlaps: dict[str, int], labels_of: Callable[[str], Labels]) -> None:
    if alone := next((name for name in overlaps if not overlaps[name]), None):
        other = next(name for name in overlaps if name != alone)
        raise InputError(
            f"Mode {mode} has no label in common between {alone} ({_sample(labels_of(alone))}) and {other} "
            f"({_sample(labels_of(other))}). Make the labels agree, or name the two modes apart."
        )


def _sample(labels: Labels) -> str:
    return f"{labels.item(0)} to {labels.item(-1)}" if len(labels) > 1 else f"{labels.item(0)}"
