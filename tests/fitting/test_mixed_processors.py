"""The signs of singular vectors depend on the processor, so the processes of a job must not each find their own."""

import platform

import pytest
from rigs import launch

SCRIPT = """
import os
from mpi4py import MPI

os.environ["OPENBLAS_CORETYPE"] = ["Haswell", "Sandybridge"][MPI.COMM_WORLD.rank]
import numpy as np
import hpctensor as ht

rng = np.random.default_rng(3)
x = rng.random((300, 30)) @ rng.random((30, 200)) + 0.1 * rng.standard_normal((300, 200))
model = ht.fit(x, 20, seed=3, starts=1)
left = np.linalg.norm(x - model.factors["mode0"] * model.weights["x"] @ model.factors["mode1"].T)
best = np.linalg.norm(np.linalg.svd(x, compute_uv=False)[20:])
assert left < 1.01 * best and abs(1 - left / np.linalg.norm(x) - model.summary["tensors"]["x"]["fit"]) < 1e-8
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenBLAS has these kernels for x86 alone")
def test_a_matrix_fit_on_two_kinds_of_processor_is_as_good_as_it_says():
    done = launch("-c", SCRIPT, processes=2)
    assert done.returncode == 0, done.stderr
