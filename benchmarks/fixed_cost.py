"""What an iteration costs on a tensor too small to count, and its collective calls.

mpiexec -n 2 python benchmarks/fixed_cost.py
"""

import numpy as np

import hpctensor as ht
from hpctensor.parallel.communicator import world

SHAPE, ENTRIES, RANK, ROUNDS = (60, 50, 40), 3000, 16, 3
CASES = [
    {"loss": "gaussian", "method": "lbfgs"},
    {"loss": "gaussian", "method": "gauss_newton"},
    {"loss": "poisson", "prior": 0},
    {"loss": "poisson", "prior": 1},
]


def main():
    comm, rng = world(), np.random.default_rng(0)
    coords = np.column_stack([rng.integers(rows, size=ENTRIES) for rows in SHAPE])[comm.index :: comm.size]
    share = ht.Share(coords, np.ones(len(coords)), SHAPE)
    for keys in CASES:
        models = [ht.fit(share, RANK, starts=1, max_iterations=200, tolerance=0, **keys) for _ in range(ROUNDS)]
        seconds = np.median([np.median(np.diff(model.history["seconds"])) for model in models])
        calls = models[0].summary["per_iteration"]["collective_calls"]
        if comm.is_root:
            print(f"| {keys} | {1e3 * seconds:.2f} ms | {calls:.1f} calls in a step |", flush=True)


if __name__ == "__main__":
    main()
