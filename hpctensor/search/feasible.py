"""Brings a start within its constraints, and changes its model as little as it can."""

import numpy as np

from hpctensor.cp.constraints import Constraints, column_sums
from hpctensor.cp.factors import Layout
from hpctensor.errors import InputError
from hpctensor.objective.objective import Objective
from hpctensor.search.starts import observed_rows
from hpctensor.tensor import Array

_RESCALINGS = 20


def feasible(objective: Objective, x: Array) -> Array:
    """Changes the unknowns in place. Those that a solver has left stay as they are. Collective."""
    layout = objective.layout
    if ordered := [n for n, factor in enumerate(layout.factors) if factor.needs_order]:
        observed = observed_rows(objective)[:, 0]
        for rows in (layout.rows[n] for n in ordered):
            _fill_gaps(layout, x[rows], observed[rows])
    for n, (factor, rows) in enumerate(zip(layout.factors, layout.rows, strict=True)):
        if factor.nonsmooth:
            restrictions = factor.constraints.where(lambda each: not each.is_penalty)
            is_rigid = (factor.fixes_scale or restrictions.joint) and layout.structure.can_rescale(n)
            if is_rigid and not _holds(layout, restrictions, x[rows]):
                _check_is_projection(layout, n, restrictions, x[rows])
                _rescale(layout, x, n, restrictions)
            x[rows] = restrictions.prox(x[rows], 1.0)
    return x


def _fill_gaps(layout: Layout, rows: Array, is_observed: np.ndarray) -> None:
    """Rows that nothing has told about, and that are still zero, start on a line between their neighbours."""
    if is_observed.all():
        return
    values = layout.backend.to_host(rows)
    known = np.flatnonzero(is_observed | values.any(axis=1))
    filled = np.column_stack([np.interp(np.arange(len(values)), known, column[known]) for column in values.T])
    [rows[:]] = layout.backend.to_device(filled)


def _holds(layout: Layout, restrictions: Constraints, rows: Array) -> bool:
    squares, _, distances = _compared(layout, restrictions, rows)
    return bool((distances <= np.finfo(rows.dtype).eps * squares).all())


def _check_is_projection(layout: Layout, n: int, restrictions: Constraints, rows: Array) -> None:
    """A penalty's prox with no value would give wrong answers in silence, since no solver could weigh it."""
    short, long = (restrictions.prox(rows.copy(), step) for step in (2.0**-20, 1.0))
    difference, size = (
        layout.add_up([column_sums(abs(each)) for each in (short - long, short)]).reshape(2, -1).sum(axis=1)
    )
    if (joint := restrictions.joint) and difference > 1e-4 * size:
        raise InputError(
            f"constraints.{layout.factors[n].name}: the prox of {joint.name} depends on its step, as that of a penalty "
            "does. Define `value` too."
        )


def _rescale(layout: Layout, x: Array, n: int, restrictions: Constraints) -> None:
    """Gives each column the scale and sign at which it is nearest to being allowed. Other factors make up for it."""
    structure, backend, rows = layout.structure, layout.backend, x[layout.rows[n]]
    uses = structure.incidence[:, n, None]
    scales, distances = _nearest(layout, n, restrictions, rows)
    if structure.factors[n].fixes_sign:
        turned, nearer = _nearest(layout, n, restrictions, -rows)
        is_turned = nearer < distances
        # As far as other factors can turn the component back.
        negative = uses * is_turned % 2
        is_turned &= (structure.incidence @ (structure.signs(negative) < 0) % 2 == negative).all(axis=0)
        scales = np.where(is_turned, -turned, scales)
    changes = structure.signs(uses * (scales < 0) % 2)
    for t in np.flatnonzero(uses).tolist():
        m = structure.scale_takers(t)[-1]
        changes[m] /= abs(scales) ** (uses[t] / (1 + structure.factors[m].sqrt_parametrized))
    changes[n] *= scales
    for own, change in zip(layout.rows, *backend.to_device(changes), strict=True):
        x[own] *= change


def _nearest(layout: Layout, n: int, restrictions: Constraints, rows: Array) -> tuple[np.ndarray, np.ndarray]:
    """Scales above 0, by turns of projecting and of fitting to the projection; and the relative distances left."""
    squares, _, distances = _compared(layout, restrictions, rows)
    scales = np.ones(len(squares))
    if layout.factors[n].fixes_scale:
        scales = np.sqrt(layout.ownership[n].length / np.where(squares > 0, squares, 1))
        for _ in range(_RESCALINGS):
            squares, products, distances = _compared(layout, restrictions, rows * layout.backend.to_device(scales)[0])
            scales *= np.divide(products, squares, out=np.ones_like(scales), where=products > 0)
    return scales, distances / np.where(squares > 0, squares, 1)


def _compared(layout: Layout, restrictions: Constraints, rows: Array) -> np.ndarray:
    """For each column, its squared norm, its product with its projection, and its squared distance from that."""
    allowed = restrictions.prox(rows.copy(), 1.0)
    sums = [column_sums(each) for each in (rows * rows, rows * allowed, np.square(rows - allowed))]
    return layout.add_up(sums).reshape(3, -1)
