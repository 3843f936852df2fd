"""Easier objectives with nearly the same minima, on which the starts race."""

from collections.abc import Sequence
from dataclasses import replace

from hpctensor.config import Config
from hpctensor.cp.constraints import Constraint, Ridge
from hpctensor.cp.priors import PseudoEvents
from hpctensor.cp.structure import Structure
from hpctensor.fitting.problem import given_weights
from hpctensor.fitting.starts import spectral_tensor
from hpctensor.objective.losses import Poisson
from hpctensor.objective.objective import Objective
from hpctensor.objective.term import Term
from hpctensor.objective.thinning import few_entries

_DAMPING = 0.05
_MOST_MISSING, _MOST_ENTRIES = 0.15, 1 / 3


def stand_in_for(config: Config, objective: Objective) -> tuple[str, Objective] | None:
    """One of other losses or penalties, if there is one, after the name of its stage. Collective."""
    poisson = _poisson_stand_in(objective, given_weights(config, objective.layout.structure))
    damped = None if poisson or config.init == "marginals" else _damped_stand_in(objective, config.rank)
    if easier := _without_priors(poisson or damped or objective) or poisson:
        return "starting from a Poisson fit", easier
    return ("starting from a damped fit", damped) if damped else None


def thinned(objective: Objective) -> Objective | None:
    """The same on a draw of the large tensors' entries, if that leaves far less work. Collective."""
    terms, layout = list(objective.terms), objective.layout
    for t, (term, modes) in enumerate(zip(objective.terms, layout.modes, strict=True)):
        is_suited = term.loss.zero_sum and term.data.stats.missing <= _MOST_MISSING * term.data.stats.cells
        if is_suited and (data := few_entries(term.data, [layout.ownership[n] for n in modes], term.loss)):
            terms[t] = Term.measured(data, term.loss, term.weight, "closed form")
    few, every = (sum(term.data.stats.listed for term in each) for each in (terms, objective.terms))
    return replace(objective, terms=terms) if 0 < few <= _MOST_ENTRIES * every else None


def _poisson_stand_in(objective: Objective, weights: Sequence[float | None]) -> Objective | None:
    """Poisson finds the same patterns as the other losses of nonnegative models, sooner and with no pass over zeros."""
    terms = list(objective.terms)
    replaced = [
        t
        for t, term in enumerate(terms)
        if term.loss.nonnegative and not term.loss.zero_sum and term.data.stats.mass == term.data.stats.sum
    ]
    if not replaced or any(term.path == "fixed sample" and t not in replaced for t, term in enumerate(terms)):
        return None
    for t in replaced:
        data = terms[t].data
        terms[t] = Term.measured(data, Poisson(), weights[t], "closed form" if data.stats.zeros else "listed cells")
    return replace(objective, terms=terms)


def _without_priors(objective: Objective) -> Objective | None:
    """Made-up events are alike in all components, so under them components take far longer to part."""
    given = [factor.given for factor in objective.layout.factors]
    plain = [tuple(each for each in own if not isinstance(each, PseudoEvents)) for own in given]
    return None if list(map(len, plain)) == list(map(len, given)) else _under(objective, plain)


def _damped_stand_in(objective: Objective, rank: int) -> Objective | None:
    """Where few cells are observed, starts get caught with a component that grows in the others.

    A ridge on one mode alone is one on each component's whole norm. It rules that out, and spares weak components.
    """
    if (t := spectral_tensor(objective, rank)) is None:
        return None
    structure, term = objective.layout.structure, objective.terms[t]
    if not (own := [n for n in structure.modes[t] if structure.is_private(n)]):
        return None
    damping = Ridge(_DAMPING * term.weight * term.data.stats.observed / term.data.stats.cells)
    constraints = [
        [each for each in factor.given if not each.degree or n not in structure.modes[t]]
        for n, factor in enumerate(structure.factors)
    ]
    constraints[own[-1]].append(damping)
    return _under(objective, constraints)


def _under(objective: Objective, constraints: Sequence[Sequence[Constraint]]) -> Objective:
    """The objective with these constraints and penalties on its factors, in place of their own."""
    structure = objective.layout.structure
    factors = {f.name: replace(f, given=tuple(own)) for f, own in zip(structure.factors, constraints, strict=True)}
    other = Structure({name: structure.modes_of(name) for name in structure.tensors}, factors)
    return replace(objective, layout=objective.layout.with_constraints_of(other))
