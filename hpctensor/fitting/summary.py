"""What a run found and how it went, as plain data that JSON can hold."""

from typing import Any

import numpy as np

from hpctensor.fitting.components import Components
from hpctensor.fitting.driver import Descent
from hpctensor.objective.coupled import Objective
from hpctensor.objective.term import Term
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Dataset

_TOP_LABELS = 4


def describe_tensors(objective: Objective, run: Descent, dataset: Dataset) -> dict[str, Any]:
    described = {}
    for tensor, term, loss in zip(dataset.tensors, objective.terms, run.losses, strict=True):
        totals = term.data.totals
        described[tensor.name] = {
            "modes": list(tensor.modes),
            "shape": [len(dataset.labels[mode]) for mode in tensor.modes],
            "spans": [[span.start, span.stop] for span in tensor.spans],
            "nonzeros": totals.listed,
            "missing": totals.missing,
            "sum": totals.sum,
            "left_out": tensor.left_out,
            "loss": term.loss.name,
            "weight": term.weight,
            "summed_by": term.path,
            "exact": term.path != "fixed sample",
            "loss_value": loss,
            **_quality(term, loss),
            "grid": list(term.data.grid[: len(tensor.modes)]),
            "imbalance": totals.imbalance,
        }
    return described


def describe_components(components: Components, labels: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """Collective."""
    largest = {mode: factor.largest(_TOP_LABELS) for mode, factor in components.factors.items()}
    return [
        {
            "share": share,
            # Labels far below a component's leading one would only mislead.
            "top": {
                mode: labels[mode][ids[abs(values[:, r]) > 0.1 * abs(values[0, r]), r]].tolist()
                for mode, (ids, values) in largest.items()
            },
        }
        for r, share in enumerate(components.shares.tolist())
    ]


def count_vanished(objective: Objective, components: Components) -> int:
    """The components that are zero, or that a penalty has all but brought there."""
    penalised = any(factor.penalised for factor in objective.layout.factors)
    norms = np.array([[term.data.totals.sum_of_squares**0.5] for term in objective.terms])
    return int((abs(np.array(list(components.weights.values()))) <= 1e-4 * penalised * norms).all(axis=0).sum())


def describe_costs(costs: list[tuple[float, int, int]], comm: Communicator) -> dict[str, float]:
    """Means over the iterations; the bytes are those of factor rows, over all processes. Collective."""
    seconds, calls, sent = np.mean(costs or [(0, 0, 0)], axis=0).tolist()
    return {"seconds": seconds, "collective_calls": calls, "bytes_sent": float(comm.sum([sent])[0])}


def _quality(term: Term, loss: float) -> dict[str, float]:
    totals = term.data.totals
    if term.loss.zero_sum == "squares":
        return {"fit": 1 - (max(loss, 0) / totals.sum_of_squares) ** 0.5}
    quality = {
        "deviance_explained": 1 - (loss - term.scales.floor) / term.scales.spread,
        "loss_per_nonzero": loss / totals.listed,
    }
    return quality | ({"loss_per_event": loss / totals.sum} if term.loss.zero_sum == "total" else {})
