"""What a checkpoint has to share with the run that resumes it: the settings, and the data."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hpctensor.backends.base import INNER_PRODUCT
from hpctensor.backends.formulas import spell
from hpctensor.config import Config
from hpctensor.fitting.initial import random_factors
from hpctensor.objective.coupled import Objective
from hpctensor.objective.losses import LOSSES
from hpctensor.objective.sums import OverEntries

# Where and on what a run takes place does not change its result. Nor does how its data were read.
_FREE_KEYS = {"output", "backend", "exchange", "checkpoint", "time_limit", "tensors"}


def settings_of(config: Config, streaming: bool = False) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude=_FREE_KEYS | (set() if streaming else {"stream"}))
    for name, tensor in config.tensors.items():
        own = tensor.model_dump(mode="json", include={"loss", "weight"})
        custom = {} if type(tensor.loss) in LOSSES.values() else {"loss": spell(tensor.loss.value)}
        settings[f"tensors.{name}"] = own | custom
    return dict(flattened(settings))


def fingerprints_of(objective: Objective, labels: Mapping[str, np.ndarray], rank: int) -> dict[str, dict[str, Any]]:
    """For each tensor, facts that do not depend on how it is distributed. Collective."""
    # The inner product with a fixed model of random signs changes with any cell's value or place.
    probe = 2 * random_factors(objective, rank, key=0) - 1
    parts = [
        [OverEntries(objective.backend, term.data.listed, INNER_PRODUCT, 1 / term.weight)] for term in objective.terms
    ]
    return {
        term.data.name: {
            "modes": list(term.data.modes),
            "labels": [_digest(labels[mode]) for mode in term.data.modes if mode in labels],
            "nonzeros": term.data.totals.listed,
            "missing cells": term.data.totals.missing,
            "values": product / math.sqrt(term.data.totals.sum_of_squares),
        }
        for term, product in zip(objective.terms, objective.sums(parts, probe).tolist(), strict=True)
    }


def settings_difference(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    for key in {**stored, **present}:
        if stored.get(key) != present.get(key):
            then, now = ("not set" if (value := side.get(key)) is None else value for side in (stored, present))
            return f"{key} was {then}, and is now {now}"
    return None


def data_difference(stored: Mapping[str, Any], present: Mapping[str, Any], dtype: str) -> str | None:
    if list(stored) != list(present):
        return f"its tensors were {', '.join(stored)}"
    for name, facts in present.items():
        for fact, now in facts.items():
            then = stored[name][fact]
            if fact in ("nonzeros", "missing cells") and then != now:
                return f"tensor {name} had {then:,} {fact}, and now has {now:,}"
            if abs(then - now) > np.finfo(dtype).eps ** 0.6 if fact == "values" else then != now:
                return f"tensor {name} had other {fact}"
    return None


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _digest(labels: np.ndarray) -> str:
    content = "\0".join(labels).encode() if labels.dtype == object else labels.astype("<f8").tobytes()
    return hashlib.sha256(content).hexdigest()
