"""The ridge and L1 strengths that a fit put on one mode's rows, in the units of the saved factor.

A fit shares each component's scale among its modes so as to pay the least penalty, as `objective.penalties`
measures it. A saved model has unit columns, so those scales are found again here.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from hpctensor.config import Config
from hpctensor.fitting.placement import for_each_mode, with_own_scales
from hpctensor.ktensor import Ktensors


def strengths(model: Ktensors, factors: Mapping[str, np.ndarray], config: Config, mode: str) -> np.ndarray:
    """The ridge above the L1 strength, for each component."""
    ridge, l1 = (for_each_mode(key, getattr(config, key), list(factors)) for key in ("ridge", "l1"))
    penalised, found = [name for name in factors if ridge.get(name) or l1.get(name)], np.zeros((2, config.rank))
    if not penalised:
        return found
    from scipy.linalg import null_space
    from scipy.optimize import minimize
    from scipy.special import logsumexp, softmax

    uses = Counter(name for modes in model.modes.values() for name in modes)
    tensors = list(with_own_scales(model.modes).values())
    names = list(dict.fromkeys(name for modes in tensors for name in modes))
    incidence, sums = np.array([np.isin(names, modes) for modes in tensors], float), {}
    # Each term of the penalty is a coefficient times a product of powers of the modes' scales.
    coefficients, powers, is_own_l1 = [], [], []
    for name in penalised:
        sums[name] = np.maximum(abs(factors[name]).sum(axis=0), 1e-300)
        for modes in (modes for modes in tensors if name in modes):
            free = [other for other in modes if other not in penalised]
            power = np.isin(names, [name]) + np.isin(names, free) / (len(modes) - len(free))
            coefficients += [
                np.full(config.rank, ridge.get(name, 0)) / uses[name],
                l1.get(name, 0) * sums[name] / uses[name],
            ]
            powers += [2 * power, power]
            is_own_l1 += [False, name == mode]
    slack, exponents = null_space(incidence), np.array(powers)
    with np.errstate(divide="ignore"):
        log_weights = np.log(np.maximum(abs(np.array(list(model.weights.values()))), 1e-100))
        logs = np.log(coefficients) + exponents @ np.linalg.pinv(incidence) @ log_weights
    for r, start in enumerate(logs.T):

        def log_penalty(shift: np.ndarray, start: np.ndarray = start) -> tuple[float, np.ndarray]:
            moved = start + exponents @ slack @ shift
            return logsumexp(moved), softmax(moved) @ exponents @ slack

        terms = np.exp(
            start + exponents @ slack @ minimize(log_penalty, np.zeros(slack.shape[1]), jac=True, tol=1e-10).x
        )
        from_l1 = terms[is_own_l1].sum()
        found[0, r] = max(terms @ exponents[:, names.index(mode)] - from_l1, 0) / 2
        found[1, r] = from_l1 and from_l1 / sums[mode][r]
    return found
