"""Puts what a fit or a stream has found into a model, with a summary that JSON can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpctensor.backends.base import Integrand
from hpctensor.config import Config
from hpctensor.cp.constraints import column_sums
from hpctensor.cp.factors import Factors, Layout
from hpctensor.cp.ktensor import Components, FittedTensor, TimeAxis, standard_form, tensors_of
from hpctensor.io.fingerprint import Fingerprint
from hpctensor.io.models.fitted import FittedModel, Run, typed
from hpctensor.io.models.settings import plain_keys, settings_from
from hpctensor.labels import Labels
from hpctensor.objective.data import TensorStats
from hpctensor.objective.losses import Loss
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.tensor import Array, SparseTensor, Standardization

_TOP_LABELS = 4
_ONES = Integrand(None, lambda x, m: 1.0)
_WEIGHTS_LESS_ONE = Integrand(None, lambda x, m: 0.0, counted=_ONES)


@dataclass(frozen=True)
class TensorResult:
    """How one tensor was fitted."""

    name: str
    modes: tuple[str, ...]
    spans: tuple[range, ...]
    stats: TensorStats
    loss: Loss
    weight: float
    loss_value: float
    is_exact: bool
    left_out: dict[str, int]
    standardization: Standardization | None = None
    totals: np.ndarray | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """More for the summary."""

    def record(self, shares: np.ndarray) -> FittedTensor:
        observed = self.stats.observed / self.stats.cells
        return FittedTensor(
            self.spans,
            self.weight,
            self.stats.listed,
            observed,
            self.standardization,
            self.totals,
            shares,
            self.loss.parameters,
        )

    def described(self, labels: dict[str, Labels]) -> dict[str, Any]:
        stats, value = self.stats, self.loss_value
        if self.loss.zero_sum == "squares":
            quality = {"fit": 1 - (max(value, 0) / (stats.sum_of_squares or 1)) ** 0.5}
        else:
            quality = {"loss_per_nonzero": value / (stats.listed or 1)}
            quality |= {"loss_per_event": value / (stats.sum or 1)} if self.loss.zero_sum == "total" else {}
        return {
            "modes": list(self.modes),
            "shape": [len(labels[mode]) for mode in self.modes],
            "spans": [[span.start, span.stop] for span in self.spans],
            "nonzeros": stats.listed,
            "missing": stats.missing,
            "sum": stats.sum,
            **({"total_cell_weight": stats.total_weight} if stats.is_weighted else {}),
            "left_out": self.left_out,
            "loss": self.loss.name,
            "weight": self.weight,
            "exact": self.is_exact,
            "loss_value": value,
            **quality,
            **self.facts,
        }


def assemble(
    config: Config,
    layout: Layout,
    components: Components,
    labels: dict[str, Labels],
    tensors: Sequence[TensorResult],
    status: str,
    history: dict[str, np.ndarray],
    facts: dict[str, Any],
) -> FittedModel:
    """The model. `facts` go into its summary. Collective."""
    backend, comm = layout.backend, layout.comm
    modes = {tensor.name: tensor.modes for tensor in tensors}
    summary = {
        "status": status,
        "rank": config.rank,
        "tensors": {tensor.name: tensor.described(labels) for tensor in tensors},
        "components": _described(components, modes, labels),
        "backend": backend.name,
        "hardware": backend.description,
        "processes": comm.size,
        "warnings": [],
    }
    plain = config.plain()
    weighted = {
        t.name: plain.tensors[t.name].model_copy(
            update={"weight": t.weight, "loss": config.tensors[t.name].loss.settled(**t.loss.parameters)}
        )
        for t in tensors
    }
    resolved = plain.model_copy(update={"backend": backend.name, "tensors": weighted})
    summary = comm.broadcast(summary | facts)
    return FittedModel(
        factors=components.factors,
        labels=labels,
        weights=components.weights,
        modes=modes,
        losses={tensor.name: tensor.loss.name for tensor in tensors},
        history=history,
        status=status,
        scales=components.scales,
        tensors={tensor.name: tensor.record(components.tensor_shares[tensor.name]) for tensor in tensors},
        time=time_axis(config, is_streamed=status == "streamed"),
        settings=settings_from(plain_keys(resolved), modes),
        config=resolved.to_yaml(),
        facts=summary,
        run=typed(Run, summary),
        warnings=tuple(facts.get("warnings", ())),
    )


def with_fingerprints(model: FittedModel, fingerprints: dict[str, Fingerprint]) -> FittedModel:
    """Returns the model with the fingerprints that its data had when they were read."""
    return replace(model, fingerprints=fingerprints)


def with_uncovered(model: FittedModel, tensors: Sequence[SparseTensor]) -> FittedModel:
    """Returns the model with how much of the first and last bin of time each tensor's table left out."""
    records = dict(model.tensors)
    for tensor in tensors:
        if model.time and model.time.mode in tensor.uncovered:
            records[tensor.name] = replace(records[tensor.name], uncovered=tensor.uncovered[model.time.mode])
    return replace(model, tensors=records)


def components_of(objective: Objective, x: Array) -> Components:
    """The standard form of a fit's unknowns. Collective."""
    layout = objective.layout
    buffer = layout.to_factors(x)
    factors = fitted = [buffer[rows] for rows in layout.rows]
    if has_svd_form(objective):
        moments = layout.moments(buffer)
        grams = [moments.of(n)[:-1] for n in range(len(factors))]
        # The signs of eigenvectors depend on the processor, so one process finds them.
        turns = layout.comm.broadcast(_turns_to_svd(objective, grams) if layout.comm.is_root else [])
        factors = [rows @ turn for rows, turn in zip(factors, layout.backend.to_device(*turns), strict=True)]
    sizes = _observed_sizes(
        objective, buffer if factors is fitted else np.concatenate([*factors, buffer[layout.offset_rows]])
    )
    components = standard_form(layout.structure, [layout.spread(n, rows) for n, rows in enumerate(factors)], sizes)
    if factors is fitted or not layout.structure.is_penalised:
        return components
    # A penalty holds for the factors as they were fitted, so the way back to those is kept.
    scales = {}
    for (name, unit), rows in zip(components.factors.items(), fitted, strict=True):
        gram, cross = layout.comm.sum([unit.rows.T @ side for side in (unit.rows, layout.backend.to_host(rows))])
        scales[name] = np.linalg.pinv(gram) @ cross
    return replace(components, scales=layout.comm.broadcast(scales))


def _observed_sizes(objective: Objective, buffer: Array) -> np.ndarray:
    """What `standard_form` takes as `sizes`."""
    layout, sizes = objective.layout, []
    moments = layout.moments(buffer)
    for t, (term, modes) in enumerate(zip(objective.terms, layout.modes, strict=True)):
        grams, sums = moments.product(t)
        size = sums if term.loss.nonnegative else grams.diagonal()
        data = term.data
        if data.stats.missing or data.stats.is_weighted:
            # A sum over some cells, component by component, is a factor's rows times its MTTKRP with ones.
            factors = Factors(layout, buffer if term.loss.nonnegative else buffer * buffer)
            only_listed = data.absent == "missing"
            own = [OverEntries(layout.backend, data.listed if only_listed else data.missing, _ONES, 1 / term.weight)]
            if data.stats.is_weighted and not only_listed:
                own.append(OverEntries(layout.backend, data.listed, _WEIGHTS_LESS_ONE, -1 / term.weight))
            parts, n = [own * (other is term) for other in objective.terms], modes[0]
            products = objective.factor_gradient(parts, factors, n) * factors[n]
            marked = layout.add_up([column_sums(products)]) / modes.count(n)
            size = marked if only_listed else size - marked
        sizes.append(np.maximum(size, 0))
    return np.array(sizes)


def row_totals(objective: Objective, t: int, time: TimeAxis | None) -> np.ndarray | None:
    """A tensor's total in each row of the time mode, if no cell is negative, missing or weighted. Collective."""
    layout, data = objective.layout, objective.terms[t].data
    modes = [layout.structure.names[n] for n in layout.modes[t]]
    stats = data.stats
    is_plain = not stats.missing and not stats.is_weighted and stats.sum >= (1 - 1e-9) * stats.mass
    if not time or time.mode not in modes or not is_plain:
        return None
    axis = modes.index(time.mode)
    ownership, span = layout.ownership[layout.modes[t][axis]], layout.spans[t][axis]
    totals = np.full(ownership.length, np.nan)
    totals[span] = layout.comm.sum(np.bincount(ownership.owned, data.row_mass[axis], ownership.length).astype(float))[
        span
    ]
    return totals


def has_svd_form(objective: Objective) -> bool:
    """Whether it is least squares of matrices alone, with no constraint but on squares: rotations then fit alike."""
    layout = objective.layout
    return (
        all(len(modes) == 2 for modes in layout.modes)
        and not layout.structure.sources
        and all(constraint.name in ("ridge", "shrink") for factor in layout.factors for constraint in factor.given)
        and all(term.loss.zero_sum == "squares" for term in objective.terms)
    )


def _turns_to_svd(objective: Objective, grams: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each factor, what makes it the singular vectors of the weighted models laid side by side."""
    layout = objective.layout
    # Every matrix has a factor of its own, or it would have a third mode for its weights.
    opposite: dict[int, dict[int, float]] = {}
    for term, (first, second) in zip(objective.terms, layout.modes, strict=True):
        shared, own = (first, second) if layout.structure.is_private(second) else (second, first)
        opposite.setdefault(shared, {})[own] = term.weight
    turns: dict[int, np.ndarray] = {}
    for shared, weights in opposite.items():
        norms = np.sqrt(np.where(grams[shared].diagonal() > 0, grams[shared].diagonal(), 1))
        values, vectors = np.linalg.eigh(grams[shared] / norms / norms[:, None])
        alive = values > 100 * np.finfo(layout.backend.dtype).eps
        roots = np.sqrt(np.where(alive, values, 1))
        to_orthonormal = vectors / norms[:, None] / roots * alive
        compensation = vectors * norms[:, None] * roots * alive
        _, turn = np.linalg.eigh(compensation.T @ sum(w * grams[n] for n, w in weights.items()) @ compensation)
        turns |= {shared: to_orthonormal @ turn} | dict.fromkeys(weights, compensation @ turn)
    return [turns[n] for n in range(len(grams))]


def _described(
    components: Components, modes: dict[str, tuple[str, ...]], labels: dict[str, Labels]
) -> list[dict[str, Any]]:
    """Returns each component's share, the tensors that it is in, and its leading labels in their modes. Collective."""
    largest = {mode: factor.largest(_TOP_LABELS) for mode, factor in components.factors.items()}
    described = []
    for r, share in enumerate(components.shares.tolist()):
        tensors = tensors_of(components.tensor_shares, r)
        top, signs = {}, {}
        for mode, (ids, values) in largest.items():
            if any(mode in modes[name] for name in tensors):
                # Labels far below a component's leading one would only mislead.
                is_shown = abs(values[:, r]) > 0.1 * abs(values[0, r])
                top[mode] = labels[mode].take(ids[is_shown, r]).tolist()
                signs[mode] = np.sign(values[is_shown, r]).astype(int).tolist()
        described.append({"share": share, "tensors": tensors, "top": top, "signs": signs})
    return described


def time_axis(config: Config, is_streamed: bool = False) -> TimeAxis | None:
    """The streamed mode, or else the first that is made of consecutive bins of time."""
    widths = {}
    for tensor in config.tensors.values():
        for mode, keys in (*tensor.table_modes.items(), *tensor.labelled_modes.items()):
            if isinstance(keys.every, str) and not getattr(keys, "part", None):
                widths[mode] = keys.every
    time = config.stream.mode if is_streamed and config.stream else next(iter(widths), None)
    return None if time is None else TimeAxis(time, widths.get(time))
