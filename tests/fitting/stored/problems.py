"""The fits whose checkpoints 87ff5d0 wrote into this folder. Those files must never be made again."""

import numpy as np
import polars as pl

NUMBERS = np.arange(14 * 12 * 6).reshape(14, 12, 6)
WAVES = sum(np.einsum("i,j,k", *(1 + np.sin(r * np.arange(n)) for n in NUMBERS.shape)) for r in (0.7, 1.9))
NOISE = NUMBERS**2 % 101 / 101
COUNTS = np.floor(WAVES / 8 + NOISE)
HOLED = np.where(NUMBERS**3 % 11 < 6, np.nan, WAVES + NOISE)
LOG = pl.DataFrame(np.repeat(np.argwhere(COUNTS), COUNTS[COUNTS > 0].astype(int), axis=0), list("abc"), orient="row")

# For each file: the data, the keys, and the stage in whose second iteration the fit was stopped.
STOPPED = {
    "solving_under_a_prior": (COUNTS, {"loss": "poisson"}, "solving"),
    "tuning": (HOLED, {}, "validating: trial 1"),
    "wide_start_of_a_table": (LOG, {"modes": list("abc")}, "start 1 of 8, at rank 4"),
    "solving_a_log_link": (COUNTS, {"loss": "poisson_log", "starts": 1}, "solving"),
}
