"""Joins the labels that several tensors give one mode."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.reading import Axis

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WEEKDAY = re.compile(rf"({'|'.join(WEEKDAYS)})( \d\d:\d\d)?")
ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_NUMBERS = re.compile(r"-?\d+(\.\d+)?(, -?\d+(\.\d+)?)+")
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class JoinedMode:
    labels: np.ndarray
    rows: dict[str, np.ndarray]
    """For each tensor whose rows move, where they go."""
    spans: dict[str, range]
    overlaps: dict[str, int]


def label_text(label: object) -> str:
    """A number as a person writes it: 7 for 7.0, and no exponent."""
    return np.format_float_positional(label + 0.0, trim="-") if isinstance(label, float) else str(label)


def compound_label(parts: Iterable[str]) -> str:
    """Parts are quoted as in CSV where they need it, so that no two combinations read the same."""
    return ", ".join(
        '"{}"'.format(part.replace('"', '""')) if ", " in part or part[:1] == '"' else part for part in parts
    )


def natural_order(texts: Iterable[str]) -> np.ndarray:
    """The distinct texts, sorted so that a2 comes before A10, Thu before Fri, and a grid's cells by their corners."""

    def key(text: str) -> tuple[int, tuple[float, ...], str, str]:
        day = WEEKDAYS.index(text[:3]) if _WEEKDAY.fullmatch(text) else len(WEEKDAYS)
        corner = tuple(map(float, text.split(","))) if _NUMBERS.fullmatch(text) else ()
        return day, corner, _DIGITS.sub(lambda digits: digits[0].zfill(24), text.casefold()), text

    return np.array(sorted(set(texts), key=key), dtype=object)


def positions(wanted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands among `labels`, which if numbers are in order."""
    if labels.dtype != object:
        return np.searchsorted(labels, wanted)
    rows = {label: row for row, label in enumerate(labels)}
    return np.fromiter((rows[label] for label in wanted), np.int64, len(wanted))


def join(mode: str, axes: Mapping[str, Axis]) -> JoinedMode:
    """The union of the tensors' labels. `axes` is keyed by tensor."""
    kinds = {name: kind_of_labels(axis.labels) for name, axis in axes.items()}
    _check_alike(mode, axes, kinds)
    labels, *others = (axis.labels for axis in axes.values())
    if not all(np.array_equal(labels, other) for other in others):
        is_text = labels.dtype == object
        labels = natural_order(np.concatenate([labels, *others])) if is_text else reduce(np.union1d, others, labels)
    rows = {
        name: positions(axis.labels, labels)
        for name, axis in axes.items()
        if axis.labels is not labels and not np.array_equal(axis.labels, labels)
    }
    own: dict[str, slice | np.ndarray] = {}
    spans = {}
    for name, axis in axes.items():
        span = axis.span or range(len(axis.labels))
        own[name] = slice(span.start, span.stop)
        if name in rows:
            own[name] = moved = rows[name][own[name]]
            span = range(int(moved.min()), int(moved.max()) + 1)
        spans[name] = span if axis.span or kinds[name] == "times" else range(len(labels))
    return JoinedMode(labels, rows, spans, _overlaps(mode, labels, own) if others else {})


def kind_of_labels(labels: np.ndarray) -> str:
    if labels.dtype != object:
        return "numbers"
    return "times" if all(map(ISO_TIME.fullmatch, labels)) else "text"


def _check_alike(mode: str, axes: Mapping[str, Axis], kinds: dict[str, str]) -> None:
    bins = {name: axis.bins for name, axis in axes.items() if axis.bins}
    lengths = {name: f"{len(axis.labels):,} rows" for name, axis in axes.items() if axis.declared}
    # Rows 0 to 9 beside rows 1 to 10 are meant to be the same ten.
    bases = {name: f"rows counted from {axis.labels[0]}" for name, axis in axes.items() if _is_numbered(axis)}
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


def _overlaps(mode: str, labels: np.ndarray, own: dict[str, slice | np.ndarray]) -> dict[str, int]:
    users = np.zeros(len(labels), np.uint32)
    for rows in own.values():
        users[rows] += 1
    overlaps = {name: int((users[rows] > 1).sum()) for name, rows in own.items()}
    if alone := next((name for name in own if not overlaps[name]), None):
        other = next(name for name in own if name != alone)
        raise InputError(
            f"Mode {mode} has no label in common between {alone} ({_sample(labels[own[alone]])}) and {other} "
            f"({_sample(labels[own[other]])}). Make the labels agree, or name the two modes apart."
        )
    return overlaps


def _sample(labels: np.ndarray) -> str:
    return f"{labels[0]} to {labels[-1]}" if len(labels) > 1 else f"{labels[0]}"
