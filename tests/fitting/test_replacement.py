"""Adding components where the residual has a pattern, and pruning those that can be spared."""

import numpy as np
import pytest
from oracles import dense, match_score
from rigs import Rig

import hpctensor as ht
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_groups_that_are_fainter_than_the_noise_of_a_busy_one_are_found(seed):
    rng = np.random.default_rng(seed)
    members = [np.eye(4)[rng.permutation(rows) % 4] for rows in (48, 36, 24)]
    counts = rng.poisson(dense(members, np.array([25, 8, 4, 3])))
    model = ht.fit(counts.astype(float), 4, loss="gaussian")
    assert match_score(list(model.factors.values()), members) > 0.9
