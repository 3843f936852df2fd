"""The index with which a page finds the components that use a label. Its size is bounded by the rank.

A component uses a label if it accounts for a fifth of it, or for more than any other does, or if the label's entry is
at least a fifth of the component's largest. Of a long mode, the index has the largest rows and each component's leading
ones.
"""

from typing import Any

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.report.subject import Subject
from hpctensor.words import printable

# A component uses a label that has this part of its largest entry, or of which it accounts for this part.
_LEAST_PART = 0.2
_LABELS_A_COMPONENT = 500
_MOST_LABELS = 30_000
_MOST_PARTS = 10
_NUMBERS_AT_ONCE = 2**20


def search_index(subject: Subject) -> list[dict[str, Any]]:
    """For each mode and category, its `labels`, their `parts`, and the `sizes` of the components.

    A label's parts are a text: its size, and then the components that have most of it, each with its percentage and
    with a star if it uses the label, as in "0.02 1:75* 3:4". Sizes are shares of the tensors that have the mode.
    """
    index = []
    for mode, attributes in subject.attributes.items():
        factor, masses = subject.model.factors[mode].whole(), subject.units.masses(mode)
        leading = [
            rows[abs(factor[rows, r]) >= _LEAST_PART * abs(factor[rows[:1], r])]
            for r, rows in enumerate(subject.leading[mode])
        ]
        totals = np.array([abs(column).sum(dtype=float) for column in factor.T]) * masses
        parts = slices(len(factor), len(masses), _NUMBERS_AT_ONCE)
        sizes = np.concatenate([abs(factor[part]) @ masses for part in parts])
        heaviest = np.argsort(-sizes, kind="stable")[: min(_LABELS_A_COMPONENT * len(masses), _MOST_LABELS)]
        rows = np.union1d(heaviest, np.concatenate(leading))
        leads = np.column_stack([np.isin(rows, own) for own in leading])
        index.append(_entry(mode, attributes.labels[rows], abs(factor[rows]) * masses, leads, len(factor), totals))
        for column, grouping in attributes.groupings.items():
            sums = np.column_stack([grouping.sums(abs(own)) for own in factor.T])
            rows = np.argsort(-sums @ masses, kind="stable")[:_MOST_LABELS]
            leads = sums[rows] >= _LEAST_PART * sums.max(axis=0)
            index.append(_entry(column, grouping.names[rows], sums[rows] * masses, leads, len(sums), totals))
    return index


def _entry(
    name: str, labels: np.ndarray, masses: np.ndarray, leads: np.ndarray, rows: int, totals: np.ndarray
) -> dict[str, Any]:
    sizes = masses.sum(axis=1)
    parts = masses / np.maximum(sizes[:, None], 1e-300)
    is_used = (leads | (parts >= _LEAST_PART) | (parts == parts.max(axis=1, keepdims=True))) & (parts > 0)
    percentages = np.rint(100 * parts).astype(int)
    # Small parts of many labels add up, where a search finds them all.
    is_kept = is_used | ((parts >= np.sort(parts, axis=1)[:, -_MOST_PARTS:][:, :1]) & (percentages > 0))
    texts = [f"{size:.3g}" for size in sizes]
    kept = np.argwhere(is_kept).tolist(), percentages[is_kept].tolist(), is_used[is_kept].tolist()
    for (row, r), percentage, uses in zip(*kept, strict=True):
        texts[row] += f" {r + 1}:{percentage}{'*' * uses}"
    return {
        "mode": printable(name),
        "labels": list(map(printable, labels)),
        "parts": texts,
        "rows": rows,
        "sizes": " ".join(f"{total:.3g}" for total in totals),
    }
