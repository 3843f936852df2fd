"""Says when a fit should not be trusted."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpctensor.cp.congruence import flaws
from hpctensor.cp.factors import Factors
from hpctensor.cp.ktensor import Components
from hpctensor.io.reading import unmatched_warnings
from hpctensor.labels import Labels
from hpctensor.objective.objective import Objective
from hpctensor.search.driver import Descent
from hpctensor.tensor import Dataset
from hpctensor.tuning.tuner import HeldOutLoss

# A fit is overfitted if held-out cells keep less than this share of what it gains on the mean, and that gain counts.
_KEPT_GAIN, _LEAST_GAIN = 0.5, 0.1
_FEWEST_CELLS_PER_UNKNOWN = 2
# A gap has so many bins, would have held so many nonzeros, and is so many times as long as the usual one.
_SHORTEST_GAP, _LEAST_LOST, _LONGER_THAN_USUAL = 3, 20, 3
_FEWEST_EVENTS = 5
# Times the variance of Poisson's counts.
_OVERDISPERSION = 2
_MOST_LISTED = 5


def warnings_of(
    objective: Objective,
    components: Components,
    run: Descent,
    held_out: Mapping[str, HeldOutLoss],
    dataset: Dataset,
    time: str | None,
) -> list[dict[str, Any]]:
    """A `kind` and a `message` for each doubt, with the `tensor` that it concerns. Collective."""
    found = [each for tensor in dataset.tensors for each in unmatched_warnings(tensor.name, tensor.unmatched)]
    for t, (term, loss) in enumerate(zip(objective.terms, run.losses, strict=True)):
        name = term.data.name
        # A prior keeps a surplus component just above zero.
        factors = [objective.layout.factors[n] for n in objective.layout.modes[t]]
        has_prior = term.loss.counts_events and any(factor.is_about_mean for factor in factors)
        least_share = _FEWEST_EVENTS * term.data.stats.mean_listed_weight / term.data.stats.mass if has_prior else 0.0
        doubts = [
            *_flawed_components(components, name, dataset.modes[name], least_share),
            *_overfitting(objective, t, len(components.shares), loss, held_out.get(name)),
            *_overdispersion(objective, t, run),
            *(_gaps(objective, t, time, dataset.labels[time]) if time and time in dataset.modes[name] else ()),
        ]
        found += [{"kind": kind, "tensor": name, "message": f"Tensor {name}: {text}"} for kind, text in doubts]
    return found


def _flawed_components(
    components: Components, name: str, modes: tuple[str, ...], least_share: float
) -> Iterator[tuple[str, str]]:
    found = flaws(components, {name: modes}, least_share)
    advice = {
        "degenerate": "largely cancel each other, so neither means anything alone. Lower the rank, or add a ridge.",
        "duplicated": "are one component, cut in two. Lower the rank.",
    }
    # A small tensor has room for fewer distinct components than the others may need.
    lengths = sorted(components.factors[mode].length for mode in modes)
    for kind, text in advice.items():
        if found[kind] and (
            kind == "degenerate" or len(components.weights) == 1 or lengths[0] > len(components.shares)
        ):
            yield kind, f"components {_listed([f'{r} and {s}' for r, s in found[kind]], '; ')} {text}"
    # One that is exactly absent here, and present elsewhere, is another tensor's own.
    is_private = (components.weights[name] == 0) & np.any(list(components.weights.values()), axis=0)
    if empty := [r for r in found["empty"] if not is_private[r - 1]]:
        subject = f"component {empty[0]} is" if len(empty) == 1 else f"components {_listed(empty, ', ')} are"
        yield "empty", f"{subject} empty there. The data support fewer, or a penalty is too strong."


def _overfitting(
    objective: Objective, t: int, rank: int, loss: float, held_out: HeldOutLoss | None
) -> Iterator[tuple[str, str]]:
    term, layout = objective.terms[t], objective.layout
    if held_out:
        gain, kept = 1 - (loss - term.scales.floor) / term.variation, 1 - held_out.loss / held_out.of_mean
        if gain > _LEAST_GAIN and kept < _KEPT_GAIN * gain:
            explained = f"{gain:.0%} of the variation in the fitted cells, but {max(kept, 0):.0%} in held-out ones"
            yield "overfit", f"the model explains {explained}. Lower the rank."
    elif term.data.stats.missing and not layout.structure.is_penalised:
        unknowns = rank * sum(layout.row_counts[n] for n in layout.modes[t] if layout.structure.is_private(n))
        if term.data.stats.observed < _FEWEST_CELLS_PER_UNKNOWN * unknowns:
            cells = f"{term.data.stats.observed:,} cells are observed, for {unknowns:,} unknowns with no penalty"
            yield "overfit", f"only {cells}, so predictions may be wild. Lower the rank, or set a ridge."


def _overdispersion(objective: Objective, t: int, run: Descent) -> Iterator[tuple[str, str]]:
    """Counts that stray from a Poisson model by far more than their mean, and by more than the model explains."""
    term = objective.terms[t]
    stats = term.data.stats
    if term.loss.zero_sum != "total":
        return
    terms = [other.as_least_squares() if other is term else other for other in objective.terms]
    error = replace(objective, terms=terms).losses(Factors(objective.layout, objective.layout.to_factors(run.x)))[t]
    variation = stats.sum_of_squares - stats.sum * stats.mean
    if error > max(_OVERDISPERSION * stats.sum, (1 - _KEPT_GAIN) * variation):
        variance = f"the counts vary {error / stats.sum:,.0f} times as much about the model as Poisson's would"
        yield "overdispersed", f"{variance}, so bursts may decide the components. Try negative_binomial, or value: any."


def _gaps(objective: Objective, t: int, time: str, labels: Labels) -> Iterator[tuple[str, str]]:
    """A long run of time bins with no data, in a tensor whose unlisted cells count as zeros."""
    layout, data = objective.layout, objective.terms[t].data
    if data.absent != "zero":
        return
    n = layout.structure.names.index(time)
    axis, owned = layout.modes[t].index(n), layout.ownership[n].owned
    span, has_data = layout.spans[t][axis], np.zeros(len(labels), np.int8)
    has_data[owned] = (data.row_mass[axis] > 0) | (data.row_coverage[axis] <= 0)
    is_empty = layout.comm.max(has_data)[span.start : span.stop] == 0
    starts, stops = np.flatnonzero(np.diff(is_empty, prepend=False, append=False)).reshape(-1, 2).T + span.start
    if not len(starts):
        return
    lengths, longest = stops - starts, int(np.argmax(stops - starts))
    # Closing every night is no gap.
    usual = np.median(lengths) if len(lengths) >= 4 else 0
    lost = lengths[longest] * data.stats.listed / (~is_empty).sum()
    if lengths[longest] >= max(_SHORTEST_GAP, _LONGER_THAN_USUAL * usual) and lost >= _LEAST_LOST:
        first, last = labels.take([starts[longest], stops[longest] - 1])
        bins = f"the {lengths[longest]:,} bins of {time} from {first} to {last}"
        yield "gap", f"{bins} have no data, and count as zeros. If they were not recorded, set empty_bins: drop."


def _listed(items: list[Any], separator: str) -> str:
    more = f", and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return separator.join(map(str, items[:_MOST_LISTED])) + more
