"""Takes what result files of format version 1 hold to what today's hold."""

import math
from itertools import starmap
from typing import Any

from hpctensor.config.fields import number_in
from hpctensor.config.sources import MISSING_VALUES
from hpctensor.cp.ktensor import FittedTensor, TimeAxis
from hpctensor.labels import label_text


def stability_in(summary: dict[str, Any]) -> list[float] | None:
    """Returns the stabilities, which version 1 kept in its summary alone."""
    return [each["stability"] for each in summary.get("components", ()) if "stability" in each] or None


def fit_in(summary: dict[str, Any]) -> tuple[dict[str, FittedTensor], TimeAxis | None]:
    """Returns what the group `fit` would hold, for a file from before it. Scales and standardization are lost."""
    tensors = {}
    for name, facts in summary.get("tensors", {}).items():
        spans = starmap(range, facts["spans"]) if "spans" in facts else map(range, facts["shape"])
        observed = 1 - facts.get("missing", 0) / math.prod(facts["shape"])
        tensors[name] = FittedTensor(tuple(spans), facts.get("weight", 1.0), facts.get("nonzeros", 0), observed)
    return tensors, TimeAxis(summary["stream"]["mode"]) if "stream" in summary else None


def keys_before_written_labels(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns a table's keys from when NA was empty in typed columns too, and `where` recorded its numbers as text."""

    def restored(cell: str) -> str | float:
        number = number_in(cell)
        return number if number is not None and label_text(number) == cell else cell

    if not isinstance(keys.get("modes"), dict):
        return keys
    where = {
        column: condition | {word: list(map(restored, condition[word])) for word in ("in", "not") if word in condition}
        for column, condition in keys.get("where", {}).items()
    }
    return keys | {"missing_values": ["", *MISSING_VALUES], "where": where or None}
