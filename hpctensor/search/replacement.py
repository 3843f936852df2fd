"""Gives a model more components where its residual is largest, and prunes those that it can best do without."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hpctensor.cp.constraints import column_sums
from hpctensor.cp.factors import Factors, Moments
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.search import strategy
from hpctensor.search.starts import balanced, moved_off_zero, random_factors, signed_factors
from hpctensor.solvers.preconditioner import damped_inverse
from hpctensor.tensor import Array

EXTRA_COMPONENTS = 2
"""One for a pattern that is spread over the residual, and one for a pattern around its worst cell."""

# Of the smallest component's size: small enough to leave the residual as it is, to first order.
_INFINITESIMAL = 1e-4
# Of a row that is split. It has to be able to grow back.
_LEAST_PART = 0.05
# Of a Gram matrix's diagonal. It keeps the matrix regular where two components are the same.
_JITTER = 1e-6


def with_residual_components(objective: Objective, x: Array, key: int) -> Array:
    """Returns unknowns with two more components, which start from patterns that the model lacks. Collective.

    They are rank-one models of the residual, or under a link function of the loss's gradient tensor, by one sweep of
    the higher-order power method (De Lathauwer, De Moor and Vandewalle, 2000). One starts at random, and the other from
    the cell that is fitted worst. A positive component cannot cancel part of another, so there the random one gives way
    to half of the largest component, which is the likeliest to hold two patterns.
    """
    layout = objective.layout
    rank = x.shape[1]
    factors = layout.backend.zeros((len(x), rank + EXTRA_COMPONENTS))
    factors[:, :rank] = balanced(objective, layout.to_factors(x).copy())
    norms = np.sqrt(layout.moments(factors).squared_norms()[:, :rank])
    # A component that has vanished would leave the new ones no size to start from.
    smallest = np.maximum(norms.min(axis=1), np.median(norms, axis=1) / 10)[:, None]
    order = max(map(len, layout.modes))
    is_of_logarithms = any(term.is_of_logarithms for term in objective.terms)
    # Positive factors overlap a faint block far more than those about zero. Models of logarithms fit worse from them.
    columns = (signed_factors if is_of_logarithms else random_factors)(objective, EXTRA_COMPONENTS, key)
    columns[:, -1] = columns[:, -1] != 0

    def with_columns(size: float) -> Array:
        squares = layout.add_up([column_sums(np.square(columns[rows], dtype=float)) for rows in layout.rows])
        scales = smallest * size ** (1 / order) / np.sqrt(np.maximum(squares, 1e-60)).reshape(-1, EXTRA_COMPONENTS)
        for rows, scale in zip(layout.rows, *layout.backend.to_device(scales), strict=True):
            factors[rows, rank:] = columns[rows] * scale
        return factors

    # The worst cell is found one coordinate at a time. Attempts begin with different modes.
    for n in np.roll(np.arange(len(layout.factors)), key % len(layout.factors)).tolist():
        columns[layout.rows[n], -1] = _worst_row(objective, with_columns(_INFINITESIMAL), n)
    # Poisson's own gradient is led by lone events where the model is all but zero.
    terms = [term.as_least_squares() if term.loss.zero_sum == "total" else term for term in objective.terms]
    residuals = replace(objective, terms=terms)
    for step in range(order):
        gradient = residuals.loss_gradient(Factors(layout, with_columns(_INFINITESIMAL)), range(len(layout.factors)))
        objective.work.passes += 1
        for n, (factor, rows) in enumerate(zip(layout.factors, layout.rows, strict=True)):
            # All modes at once would swing between two signs, so they take turns.
            if n % order == step:
                gains = -gradient[rows, rank:]
                columns[rows] = np.maximum(gains, 0) + _INFINITESIMAL * abs(gains) if factor.nonnegative else gains

    def unknowns(size: float) -> Array:
        return layout.to_unknowns(with_columns(size).copy())

    if is_of_logarithms:
        # A component that lies in a few cells could overflow.
        return _lowest(objective, (unknowns(strategy.SEED_SIZE / 10**k) for k in range(4)))
    widened = with_columns(strategy.SEED_SIZE)
    if all(term.loss.nonnegative for term in objective.terms):
        widened = _with_largest_split(objective, widened, rank, key)
    return moved_off_zero(objective, layout.to_unknowns(widened))


def _with_largest_split(objective: Objective, factors: Array, new: int, key: int) -> Array:
    """Cuts the largest component of a positive model in two, and puts one part in column `new`.

    In every mode, each row goes almost wholly to one part or the other, at random. Together they keep the total.
    """
    layout = objective.layout
    before = layout.moments(factors)
    totals = np.array([before.product(t)[1] for t in range(len(layout.modes))])
    weights = [term.weight for term in objective.terms]
    largest = objective.comm.broadcast(int(np.argmax(weights @ totals[:, :new])))
    shares = np.where(random_factors(objective, 1, key)[:, 0] > 0.5, 1 - _LEAST_PART, _LEAST_PART)
    factors[:, new] = factors[:, largest] * shares
    factors[:, largest] *= 1 - shares
    after = layout.moments(factors)
    parts = [largest, new]
    growth = np.zeros_like(totals)
    for t in range(len(layout.modes)):
        growth[t, parts] = np.log((totals[t, largest] + 1e-300) / (after.product(t)[1][parts].sum() + 1e-300))
    return balanced(objective, factors, growth)


def _worst_row(objective: Objective, factors: Array, n: int) -> Array:
    """Returns the indicator of the row of mode n whose misfits, weighted by the last component, are largest."""
    backend = objective.backend
    parts = [[OverEntries(backend, term.data.listed, term.loss.misfit)] for term in objective.terms]
    sums = backend.to_host(objective.factor_gradient(parts, Factors(objective.layout, factors), n)[:, -1])
    objective.work.passes += 1
    largest = objective.comm.max([float(sums.max(initial=0))])[0]
    # Rows that tie up to rounding are all taken, whatever the order of the sums.
    return backend.to_device(1.0 * (sums >= largest * (1 - np.finfo(backend.dtype).eps ** 0.5)))[0]


def pruned(objective: Objective, x: Array, rank: int) -> Array:
    """Returns unknowns of a lower rank. Each step removes the component whose loss costs the objective least."""
    layout = objective.layout
    is_free = len(layout.modes) == 1 and not any(f.nonnegative or f.nonsmooth or f.fixes_scale for f in layout.factors)
    while x.shape[1] > rank:
        factors = layout.to_factors(x)
        moments = layout.moments(factors)
        pairs = _redundant_pairs(layout.moments(x))
        mixes = np.array([_merger(moments, *pair) for pair in pairs])
        if is_free:
            _refit_neighbours(np.array([moments.of(n)[:-1] for n in range(len(layout.factors))]), pairs, mixes)
        # Processors may round their way to different mixes.
        candidates = (_mixed(objective, factors, mix) for mix in objective.comm.broadcast(mixes))
        x = _lowest(objective, candidates)
    return x


def _redundant_pairs(moments: Moments) -> list[tuple[int, int]]:
    """Returns the components that are likeliest to be spared, each with the one most like it.

    If the others may change in mode n, the squared error of doing without component s is |a_s|^2 / (G^-1)_ss, where G
    is the Gram matrix of the other modes' Khatri-Rao product. The candidates have the least such error, as it is and
    relative to their size. The unknowns of a positive model are square roots, which makes it a Hellinger distance.
    """
    layout = moments.layout
    errors = np.zeros((len(layout.factors), moments.rank))
    overlaps = np.zeros((moments.rank, moments.rank))
    for t, modes in enumerate(layout.modes):
        whole = moments.product(t)[0]
        total = max(whole.trace(), 1e-300)
        overlaps += whole / total
        for n in range(len(layout.factors)):
            gram = moments.product(t, without=n)[0]
            unexplained = 1 / np.linalg.inv(gram + np.diag(_JITTER * gram.diagonal() + 1e-30)).diagonal()
            errors[n] += unexplained * (moments.of(n, t).diagonal() if n in modes else 1) / total
    error = errors.min(axis=0)
    sizes = overlaps.diagonal() + 1e-300
    spared = np.union1d(
        np.argsort(error)[: strategy.CANDIDATES], np.argsort(error / sizes)[: strategy.CANDIDATES]
    ).tolist()
    likeness = abs(overlaps) / np.sqrt(sizes)
    np.fill_diagonal(likeness, -1)
    return [(s, int(likeness[s].argmax())) for s in spared]


def _merger(moments: Moments, s: int, r: int) -> np.ndarray:
    """Returns for each factor the mix of its columns that drops s, and makes r a rank-one model of the sum of both.

    In each mode n, a_r += a_s * prod_{m != n} q_m. For signed factors q = <a_s, a_r> / <a_r, a_r>, a step of the power
    method. For positive ones q = sum(a_s) / sum(a_r), which adds up the marginals, as maximum likelihood does.
    """
    layout = moments.layout
    structure = layout.structure
    products = [moments.of(n)[-1 if layout.factors[root].positive else r] for n, root in enumerate(structure.roots)]
    ratios = np.array([own[s] / own[r] if own[r] else 0.0 for own in products])
    additions = np.zeros(len(layout.factors))
    for n, factor in enumerate(layout.factors):
        addition = np.mean([math.prod(ratios[m] for m in modes if m != n) for modes in layout.modes if n in modes])
        additions[n] = max(addition, 0) if factor.nonnegative else addition
    # Every mode has now made up for all of s, where together they should.
    wanted = [1 + math.prod(ratios[n] for n in modes) for modes in layout.modes]
    found = [math.prod(1 + additions[n] * ratios[n] for n in modes) for modes in layout.modes]
    scales = structure.balanced(np.log(np.abs(wanted) + 1e-30) - np.log(np.abs(found) + 1e-30))
    mixes = np.tile(np.eye(moments.rank), (len(layout.factors), 1, 1))
    mixes[:, r, r] = scales
    mixes[:, s, r] = scales * additions
    return np.delete(mixes, s, axis=2)


def _refit_neighbours(grams: np.ndarray, pairs: list[tuple[int, int]], mixes: np.ndarray) -> None:
    """Refits, in place, the components that are most like each spared one, and the newest.

    The others stay, and so cancel from the error. The cost is then that of a low rank, where it would grow as its cube.
    """
    overlaps = grams.prod(axis=0)
    likeness = abs(overlaps) / np.sqrt(overlaps.diagonal() + 1e-300)
    likeness[:, -EXTRA_COMPONENTS - 1 :] = np.inf
    factors = np.arange(len(grams))
    own_grams = []
    blocks: list[tuple] = []
    for candidate, (s, r) in enumerate(pairs):
        closeness = likeness[s].copy()
        closeness[[s, r]] = np.inf
        near = np.sort(np.argsort(-closeness, kind="stable")[: strategy.REFIT_COMPONENTS])
        kept = near[near != s]
        own_grams.append(grams[np.ix_(factors, near, near)])
        blocks.append((candidate, *np.ix_(factors, near, kept - (kept > s))))
    refitted = _refitted(np.array(own_grams), np.array([mixes[block] for block in blocks]))
    for block, mix in zip(blocks, refitted, strict=True):
        mixes[block] = mix


def _refitted(grams: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """Improves mixes of each factor's columns by ALS on the model itself, which needs only the Gram matrices.

    That finds three components that share the work of two. `mixes` is candidates x factors x rank x (rank - 1), and
    `grams` is candidates x factors x rank x rank.
    """
    cross = grams @ mixes
    own = mixes.mT @ cross
    for sweep in range(strategy.REFIT_SWEEPS):
        # The newest components sit out at first, or they would be drawn into the gap that a large one has left.
        free = slice(None, -EXTRA_COMPONENTS if 2 * sweep < strategy.REFIT_SWEEPS else None)
        for n in range(grams.shape[1]):
            others = np.arange(grams.shape[1]) != n
            products = own[:, others].prod(axis=1)
            residual = cross[:, others].prod(axis=1) - mixes[:, n] @ products
            mixes[:, n, :, free] += residual[..., free] @ damped_inverse(products[:, free, free], _JITTER**2)
            cross[:, n] = grams[:, n] @ mixes[:, n]
            own[:, n] = mixes[:, n].mT @ cross[:, n]
    return mixes


def _mixed(objective: Objective, factors: Array, mixes: np.ndarray) -> Array:
    layout = objective.layout
    parts = [factors[rows] @ mix for rows, mix in zip(layout.rows, layout.backend.to_device(*mixes), strict=True)]
    parts += [factors[placed.rows, : mixes.shape[-1]] for placed in layout.offsets]
    return layout.to_unknowns(balanced(objective, np.concatenate(parts)))


def _lowest(objective: Objective, candidates: Iterable[Array]) -> Array:
    """Returns the unknowns with the lowest objective. Of two that differ only by rounding, it is the earlier.

    Merging r into s gives the same model as merging s into r, and the order of a sum must not choose between them.
    """
    best = None
    to_beat = math.inf
    for x in candidates:
        with np.errstate(all="ignore"):
            point = objective.evaluate(x, with_gradient=False)
        if best is None or point.value < to_beat:
            best = x
            to_beat = point.value - 100 * objective.noise(point) if math.isfinite(point.value) else math.inf
    return best
