"""The stability of planted and of surplus components: three are planted, and five are fitted with the defaults.

python benchmarks/stability.py --seeds 600 608
"""

import argparse

import numpy as np
from scipy.optimize import linear_sum_assignment

import hpctensor as ht

PLANTED, FITTED, SHAPE = 3, 5, (30, 25, 20)
KINDS = "real", "real, 80% missing", "dense counts", "sparse counts"


def sample(kind: str, rng: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
    if kind == "sparse counts":
        factors = [20 * rng.dirichlet(np.full(4 * rows, 0.2), PLANTED).T for rows in SHAPE]
    else:
        draw = rng.exponential if kind == "dense counts" else rng.normal
        factors = [draw(size=(rows, PLANTED)) for rows in SHAPE]
    mean = np.einsum("ir,jr,kr->ijk", *factors)
    x = rng.poisson(mean) if "counts" in kind else rng.normal(mean, 0.3 * mean.std())
    return np.where(rng.random(x.shape) < 0.8 * ("missing" in kind), np.nan, x), factors


def stabilities(kind: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of the components that match the planted ones best, and those of the others."""
    x, factors = sample(kind, np.random.default_rng(seed))
    model = ht.fit(x, FITTED, loss="poisson" if "counts" in kind else "gaussian")
    pairs = zip(model.factors.values(), factors, strict=True)
    cosines = np.prod([abs(ours.T @ true) / np.linalg.norm(true, axis=0) for ours, true in pairs], axis=0)
    planted, found = linear_sum_assignment(cosines, maximize=True)[0], model.stability()["stability"].to_numpy()
    return found[planted], np.delete(found, planted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs=2, default=(600, 608), help="the first, and the one after the last")
    seeds = range(*parser.parse_args().seeds)
    print("| data | planted: least | median | surplus: median | most |")
    for kind in KINDS:
        planted, surplus = map(np.concatenate, zip(*(stabilities(kind, seed) for seed in seeds), strict=True))
        figures = planted.min(), np.median(planted), np.median(surplus), surplus.max()
        print(f"| {kind} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
