"""The surrogate objective: an easier one with nearly the same minima, on which the search is made."""

from dataclasses import replace

from hpctensor.cp.constraints import Ridge
from hpctensor.cp.structure import Structure
from hpctensor.objective.objective import Objective
from hpctensor.search.starts import needs_offset
from hpctensor.search.strategy import DAMPING, Strategy


def surrogate_of(objective: Objective, strategy: Strategy) -> Objective:
    """Returns Poisson's loss for positive models, damping for a completion, or else the objective. Collective."""
    if not strategy.surrogate:
        return objective
    if strategy.damped:
        objective = _damped(objective, objective.layout.structure.tensors.index(strategy.damped))
    return objective.with_poisson_losses()


def _damped(objective: Objective, t: int) -> Objective:
    """Returns the objective with a ridge on one of a tensor's own modes, in place of its penalties on their scale.

    Where few cells are observed, a descent gets caught with a component that grows in the others. This ridge is one on
    each component's whole norm. It rules that out, and shrinks weak components by no larger a share than strong ones.
    A strong penalty on every mode would instead wipe out a start's components before they had found a pattern.
    """
    structure = objective.layout.structure
    term = objective.terms[t]
    own = [n for n in structure.modes[t] if structure.is_private(n) and not structure.factors[n].is_fixed]
    if not own or needs_offset(objective, t):
        return objective
    damping = Ridge(DAMPING * term.weight * term.data.stats.total_weight / term.data.stats.cells)
    factors = {factor.name: factor for factor in structure.factors}
    for n in structure.modes[t]:
        kept = tuple(each for each in structure.factors[n].given if not each.degree)
        factors[structure.names[n]] = replace(structure.factors[n], given=kept + (damping,) * (n == own[-1]))
    damped = Structure({name: structure.modes_of(name) for name in structure.tensors}, factors, structure.offsets)
    return replace(objective, layout=objective.layout.with_constraints_of(damped))
