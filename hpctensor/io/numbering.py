"""Finds labels among others that were read apart, where 7 may have been a number once and text another time."""

import numpy as np

from hpctensor.io.labels import label_text, natural_order


def find_rows(wanted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands among `labels`, which are in any order, or -1."""
    if object in (wanted.dtype, labels.dtype) or not len(labels):
        rows = {label: row for row, label in enumerate(as_text(labels))}
        return np.fromiter((rows.get(label, -1) for label in as_text(wanted)), np.int64, len(wanted))
    order = np.argsort(labels, kind="stable")
    nearest = order[np.searchsorted(labels, wanted, sorter=order).clip(max=len(labels) - 1)]
    return np.where(labels[nearest] == wanted, nearest, -1)


def joined(labels: np.ndarray, more: np.ndarray) -> np.ndarray:
    is_text = object in (labels.dtype, more.dtype)
    return np.concatenate([as_text(labels), as_text(more)] if is_text else [labels, more])


def sort_order(labels: np.ndarray) -> np.ndarray:
    return find_rows(natural_order(labels), labels) if labels.dtype == object else np.argsort(labels)


def as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        return labels
    return np.array(list(map(label_text, labels.tolist())), object)


def are_indices(labels: np.ndarray) -> bool:
    """An array counts its rows from 0, and most files from 1."""
    return any(np.array_equal(labels, base + np.arange(len(labels))) for base in (0, 1))
