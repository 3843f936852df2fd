"""The streams whose checkpoints are in streaming/stored/. They are of version 1, and are never remade."""

import numpy as np

QUICK = {"rank": 2, "backend": "numpy", "starts": 1, "max_iterations": 20, "warmup": 4}
STEPS = {"steps": 2, "window": 3}


def rates(slices=16, change=None):
    """Two components. At the slice `change`, two others take their place."""
    rng = np.random.default_rng(0)
    rows, columns = (rng.gamma(0.6, 3, (length, 4)) for length in (9, 7))
    weights = rng.gamma(30, 1 / 30, (slices, 4))
    weights[: change or slices, 2:] = 0
    weights[change or slices :, :2] = 0
    return np.einsum("ir,jr,tr->ijt", rows, columns, weights)


def counts(slices=16, change=None):
    return np.random.default_rng(1).poisson(rates(slices, change)).astype(float)


# For each name: the keys, the arguments of `counts`, and how many slices the checkpoint has taken.
IN_MEMORY = {
    "waiting": ({"loss": "poisson"}, (), 2),
    "running_sums": ({"loss": "poisson", "ridge": 0.01}, (), 10),
    "least_squares": ({}, (), 10),
    "rehearsal": ({"loss": "poisson", "method": "rehearsal", **STEPS}, (), 10),
    "online_gcp": ({"loss": "poisson", "method": "online_gcp", **STEPS}, (), 10),
    "online_sgd": ({"loss": "poisson", "method": "online_sgd", "steps": 2}, (), 10),
    "challenged": ({"loss": "poisson"}, (48, 20), 26),
    "adapted": ({"loss": "poisson"}, (48, 20), 36),
}
REPLAYED = {"replay_waiting": 2, "replay": 9}
FOLLOWED = {"followed_waiting": 3, "followed": 9}


def write_day(folder, day):
    """One file of events and one of readings. Each holds the first row of the next day too."""
    x = counts()[..., day].astype(int)
    date, following = (f"2023-01-{number:02}" for number in (day + 1, day + 2))
    events = "".join(f"{date},u{i},{j}\n" * x[i, j] for i, j in np.ndindex(x.shape))
    (folder / f"events{day:02}.csv").write_text(f"when,who,what\n{events}{following},u0,0\n")
    (folder / f"readings{day:02}.csv").write_text(f"when,warm,wet\n{date},{x[0].sum() / 8},{x[1].sum() / 4}\n")


def followed_config(folder, loss):
    day = {"column": "when", "every": "1d"}
    events = {"path": folder / "events*.csv", "modes": {"who": "who", "what": "what", "day": day}} | loss
    measure = {"across": ["warm", "wet"], "standardize": True}
    readings = {"path": folder / "readings*.csv", "modes": {"day": day, "measure": measure}}
    return {"tensors": {"events": events, "readings": readings}, "output": folder / "m.h5"}
