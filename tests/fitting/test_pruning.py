"""Pruning at a rank that is too high for all the components to be refitted."""

import numpy as np
from rigs import Rig

from hpctensor.parallel.communicator import Communicator
from hpctensor.search.replacement import pruned


def test_a_component_that_was_split_is_joined_again():
    rng, rank = np.random.default_rng(0), 40
    factors = [rng.standard_normal((rows, rank)) for rows in (30, 25, 20)]
    x = np.einsum("ir,jr,kr->ijk", *factors)
    rig = Rig(x, Communicator(), rank=rank, ridge=0)
    wide = [np.insert(factor, 20, factor[:, 7], axis=1) for factor in factors]
    wide[0][:, 20] = 0.4 * factors[0][:, 7] + rng.standard_normal(30)
    wide[0][:, 7] -= wide[0][:, 20]
    found = rig.gather(pruned(rig.objective, rig.unknowns(wide), rank))
    assert np.linalg.norm(np.einsum("ir,jr,kr->ijk", *found) - x) < 1e-6 * np.linalg.norm(x)
