"""The data and keys behind the files in stored/0.3.0, which that release wrote. They are never made again."""

import numpy as np
import polars as pl

USER, FILM, DAY = np.indices((14, 12, 10))
NOISE = (7 * USER + 13 * FILM + 29 * DAY) ** 2 % 101 / 101
TASTES = np.sin(0.7 * USER) * np.cos(1.9 * FILM) * (1 + DAY / 10)
STARS = 3 + USER / 7 + TASTES + NOISE / 10
IS_RATED = (USER + 5 * FILM + 3 * DAY) ** 3 % 11 < 7
RATINGS = pl.DataFrame(
    {
        "user": [f"u{user}" for user in USER[IS_RATED]],
        "film": FILM[IS_RATED],
        "day": np.datetime64("2023-01-02") + DAY[IS_RATED],
        "stars": STARS[IS_RATED],
        "votes": 1 + USER[IS_RATED] % 3,
    }
)
COUNTS = np.floor(4 * (1 + TASTES / 2) + NOISE)

MODES = {"user": "user", "film": "film", "day": {"column": "day", "every": "1d"}}
OF_RATINGS = {"rank": 1, "modes": MODES, "value": {"mean": "stars"}, "cell_weights": "votes"}
OF_COUNTS = {"rank": 2, "loss": "poisson", "prior": 1}
STREAM = {"rank": 2, "loss": "poisson", "warmup": 4}
# For each checkpoint of a fit: the data, the keys, and the stage in whose second iteration it was stopped.
STOPPED = {
    "tuning": (RATINGS, OF_RATINGS, "tuning, trial"),
    "replacement": (COUNTS, OF_COUNTS, "replacement 1"),
}
