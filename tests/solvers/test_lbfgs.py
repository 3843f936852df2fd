from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctensor.backends.choice import make_backend
from hpctensor.solvers.two_loop import CurvaturePairs

pytestmark = pytest.mark.usefixtures("in_any_job")


def two_loop(gradient, pairs, initial):
    """Algorithm 7.4 of Nocedal and Wright, on whole vectors."""
    q, alphas = gradient.copy(), []
    for s, y in reversed(pairs):
        alphas.append(s @ q / (s @ y))
        q -= alphas[-1] * y
    s, y = pairs[-1]
    r = (s @ y) / (y @ (initial * y)) * initial * q
    for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
        r += (alpha - y @ r / (s @ y)) * s
    return -r


@pytest.mark.parametrize("is_short", [False, True])
@given(memory=st.integers(1, 5), masked=st.booleans(), seed=st.integers(0, 999))
def test_the_direction_is_that_of_the_two_loop_recursion(comm, is_short, memory, masked, seed):
    rng, length, mine = np.random.default_rng(seed), 23, slice(comm.index, None, comm.size)
    curvature, initial = rng.uniform(1, 9, length), rng.uniform(0.5, 2, length)
    backend = make_backend("numpy", "float64")
    history = CurvaturePairs(memory, len(initial[mine]), backend, comm, is_short)

    def precondition(piece, first_row, result):
        result += initial[mine, None][first_row : first_row + piece.shape[-2]] * piece

    x, pairs = rng.normal(size=length), []
    for _ in range(8):
        new_x, free = rng.normal(size=length), rng.random(length) < (0.7 if masked else 1)
        gradient = curvature * new_x
        history.remember(*(vector[mine, None] for vector in (x, new_x, curvature * x, gradient)))
        pairs, x = [*pairs, (new_x - x, curvature * (new_x - x))][-memory:], new_x

        direction, slope = history.direction(
            gradient[mine, None],
            SimpleNamespace(
                apply=precondition, apply_to_each=lambda stack, out: precondition(stack, 0, out), blocks=()
            ),
            1,
            free[mine, None] if masked else None,
        )
        expected = two_loop(gradient * free, [(s * free, y * free) for s, y in pairs], initial)
        np.testing.assert_allclose(direction[:, 0], expected[mine], rtol=1e-9, atol=1e-12)
        assert slope == pytest.approx(gradient @ expected, rel=1e-9)
