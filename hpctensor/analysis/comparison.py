"""Pairs the components of two models, whose rows are matched by label."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from hpctensor.cp.congruence import best_pairing
from hpctensor.cp.ktensor import IMPORTED, Ktensors
from hpctensor.errors import InputError


@dataclass(frozen=True)
class Congruence:
    """Tucker's congruence between the components of two models, as arrays of one's rank x the other's."""

    cosines: dict[str, np.ndarray]
    """For each mode in which they have labels in common, the cosines between their columns."""
    terms: np.ndarray
    """For each tensor, its part of the cosine between two components, which goes by their `presence` in it."""

    @staticmethod
    def of(model: Ktensors, other: Ktensors) -> "Congruence":
        """Returns the congruence of two gathered models, over the tensors, modes and labels that both have."""
        tensors = _paired_tensors(model, other)
        modes = {
            mode: counterpart
            for name in tensors
            for mode, counterpart in _paired_modes(model, other, name, tensors[name])
        }
        found = {mode: _cosines(model, other, mode, counterpart) for mode, counterpart in modes.items()}
        cosines = {mode: table for mode, table in found.items() if table is not None}
        tensors = {
            name: counterpart for name, counterpart in tensors.items() if cosines.keys() & set(model.modes[name])
        }
        if not tensors:
            raise InputError("The models have no mode with a label in common. Compare models of like data.")
        ours, theirs = _loadings(model, tensors), _loadings(other, tensors.values())
        products = [np.prod([cosines[m] for m in model.modes[name] if m in cosines], axis=0) for name in tensors]
        return Congruence(cosines, np.einsum("tr,ts,trs->trs", ours, theirs, products))


def comparison(model: Ktensors, other: Ktensors) -> pl.DataFrame:
    """Pairs two gathered models' components so that their total congruence is highest, and returns the pairs.

    There is a line for each component of the first, and then for each of the other that has no partner.
    """
    congruence = Congruence.of(model, other)
    similarity = abs(congruence.terms).sum(axis=0).clip(max=1)
    ours, theirs = best_pairing(similarity)
    pairs = pl.DataFrame({"component": ours + 1, "other": theirs + 1, "similarity": similarity[ours, theirs]})
    for mode in model.factors:
        cosines = abs(congruence.cosines[mode][ours, theirs]) if mode in congruence.cosines else [None] * len(ours)
        pairs = pairs.with_columns(pl.Series(f"cosine_{mode}", cosines, pl.Float64))
    for key, share, each in (("other", "other_share", other), ("component", "share", model)):
        shares = pl.DataFrame({key: np.arange(each.rank) + 1, share: each.shares})
        pairs = pairs.join(shares, on=key, how="full", coalesce=True)
    first = ["component", "other", "similarity", "share", "other_share"]
    return pairs.select(*first, pl.exclude(first)).sort("component", "other", nulls_last=True)


def presence(model: Ktensors, tensor: str) -> np.ndarray:
    """Returns how much a tensor counts in each component: its share there, times the root of its nonzeros.

    A small table counts less, or its noise would hide a stable pattern.
    """
    return model.shares_of(tensor) * max(model.fitted_to(tensor).nonzeros, 1) ** 0.5


def _paired_tensors(model: Ktensors, other: Ktensors) -> dict[str, str]:
    """Returns the other model's tensor for each of the first's: that of the same name.

    If no names agree, a model's only tensor goes with the one that has most of its modes.
    """
    if named := {name: name for name in model.modes if name in other.modes}:
        return named
    pairs = [(a, b) for a in model.modes for b in other.modes if 1 in (len(model.modes), len(other.modes))]
    pairs.sort(key=lambda pair: -len(set(model.modes[pair[0]]) & set(other.modes[pair[1]])))
    if not pairs:
        raise InputError(f"The models have no tensor in common: {', '.join(model.modes)}; {', '.join(other.modes)}.")
    return dict(pairs[:1])


def _paired_modes(model: Ktensors, other: Ktensors, name: str, counterpart: str) -> list[tuple[str, str]]:
    """Returns the pairs of modes of two tensors: by name, or by position if no names agree."""
    ours, theirs = model.modes[name], other.modes[counterpart]
    if named := [(mode, mode) for mode in ours if mode in theirs]:
        return named
    return list(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else []


def _cosines(model: Ktensors, other: Ktensors, mode: str, counterpart: str) -> np.ndarray | None:
    """Returns the cosines between the columns of two factors, over the labels that both have, or None."""
    ours, theirs = model.labels[mode], other.labels[counterpart]
    # An array counts its rows from 0 and a file from 1, and an imported model's labels are only placeholders.
    are_counted = IMPORTED in (model.status, other.status) or (ours.are_indices() and theirs.are_indices())
    if IMPORTED in (model.status, other.status) and len(ours) != len(theirs):
        raise InputError(f"An imported model has no labels, so {mode} needs as many rows in both models.")
    rows = np.arange(len(ours)) if are_counted and len(ours) == len(theirs) else theirs.find(ours.gather())
    if (rows < 0).all():
        return None
    first, second = model.factors[mode].whole()[rows >= 0], other.factors[counterpart].whole()[rows[rows >= 0]]
    return (_unit_columns(first).T @ _unit_columns(second)).clip(-1, 1)


def _loadings(model: Ktensors, tensors: Iterable[str]) -> np.ndarray:
    """Returns tensors x rank, with unit columns: the signed root of each component's `presence`."""
    return _unit_columns(np.array([np.sign(model.weights[t]) * np.sqrt(presence(model, t)) for t in tensors]))


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    matrix = matrix.astype(float, copy=False)
    return matrix / np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)
