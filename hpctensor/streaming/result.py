"""A stream's model in the standard form of any other."""

from typing import Any

import numpy as np

from hpctensor.config import SolverConfig
from hpctensor.fitting.components import Components
from hpctensor.fitting.summary import describe_components
from hpctensor.io.labels import sort_order
from hpctensor.ktensor import Ktensors
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.streaming.tracker import Tracker


def stream_result(
    tracker: Tracker,
    left_out: dict[str, dict[str, int]] | None = None,
    facts: dict[str, Any] | None = None,
    global_losses: tuple[np.ndarray, dict[str, float]] | None = None,
    seconds_reading: float = 0.0,
) -> Ktensors:
    """`global_losses` are each slice's, normalised, and each tensor's in all. Collective."""
    assert tracker.start is not None
    ledger, (components, labels) = tracker.ledger, _components(tracker)
    series = ledger.series | ({"global_loss": global_losses[0]} if global_losses else {})
    tensors: dict[str, dict[str, Any]] = {}
    for name, member in tracker.basis.members.items():
        totals, modes = ledger.totals.get(name, {}), tracker.outlines[name].modes
        shape = [len(labels[mode]) for mode in modes]
        loss, size = global_losses[1][name] if global_losses else totals.get("loss", 0.0), totals.get("size") or 1.0
        nonzeros = int(totals.get("nonzeros", 0))
        quality = {"squares": "fit", "total": "loss_per_event", None: "loss_per_nonzero"}[member.loss.zero_sum]
        tensors[name] = {
            "modes": list(modes),
            "shape": shape,
            "nonzeros": nonzeros,
            "missing": int(
                totals.get("missing", 0) if member.absent == "zero" else np.prod(shape, dtype=object) - nonzeros
            ),
            "sum": totals.get("sum", 0.0),
            "left_out": (left_out or {}).get(name, {}),
            "loss": member.loss.name,
            "weight": member.weight,
            "exact": member.absent == "missing" or bool(member.zero_sum),
            "loss_value": loss,
            quality: 1 - (max(loss, 0) / size) ** 0.5 if quality == "fit" else loss / size,
        }
    summary = {
        "status": "streamed",
        "rank": tracker.config.rank,
        "stream": {
            **tracker.settings.model_dump(exclude_none=True),
            "slices": len(ledger),
            "warmup_slices": tracker.start["slices"],
            "losses": "global" if global_losses else "local",
            "anomalies": ledger.anomalies,
            **(facts or {}),
        },
        "tensors": tensors,
        "overlaps": {},
        "components": describe_components(components, labels),
        "backend": tracker.backend.name,
        "hardware": tracker.backend.description,
        "processes": tracker.comm.size,
        "seconds": {
            "reading": seconds_reading,
            "warming up": tracker.start["seconds"],
            "streaming": float(series["seconds"].sum()),
        },
    }
    return Ktensors(
        factors=components.factors,
        labels=labels,
        weights=components.weights,
        modes={name: tracker.outlines[name].modes for name in tensors},
        losses={name: tensor["loss"] for name, tensor in tensors.items()},
        history=tracker.start["history"],
        status="streamed",
        config=_resolved_config(tracker, tracker.start["config"]),
        summary=tracker.comm.broadcast(summary),
        stream=series,
    )


def _components(tracker: Tracker) -> tuple[Components, dict[str, np.ndarray]]:
    basis, streamed, comm = tracker.basis, tracker.settings.mode, tracker.comm
    factors = {mode: basis.backend.to_host(factor) for mode, factor in basis.factors.items()}
    factors[streamed] = tracker.ledger.time_rows.astype(basis.backend.dtype)
    scales = {
        mode: np.linalg.norm(factor.astype(float), axis=0) * np.where(factor.sum(axis=0) < 0, -1, 1)
        for mode, factor in factors.items()
    }
    weights = {}
    for name, member in basis.members.items():
        weights[name] = member.signs * np.prod([scales[mode] for mode in (streamed, *member.modes)], axis=0)
        shared = {mode for other in basis.members.values() if other is not member for mode in other.modes}
        if own := [m for m in member.modes if m in tracker.book.labels and m not in shared | basis.nonnegative]:
            scales[own[-1]], weights[name] = scales[own[-1]] * np.where(weights[name] < 0, -1, 1), abs(weights[name])
    squares = np.array(list(weights.values())) ** 2
    shares = (squares / np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)).mean(axis=0)
    order, labels, unit = np.argsort(-shares, kind="stable"), {}, {}
    for mode in dict.fromkeys(mode for name in basis.members for mode in tracker.outlines[name].modes):
        factor = factors[mode]
        if mode == streamed:
            is_text = isinstance(tracker.ledger.labels[0], str)
            labels[mode], rows = np.array(tracker.ledger.labels, object if is_text else None), np.arange(len(factor))
        else:
            rows = sort_order(tracker.book.labels[mode][: len(factor)])
            labels[mode] = tracker.book.labels[mode][rows]
        ids = np.arange(comm.index, len(factor), comm.size)
        own_rows = factor[rows[ids]] / np.where(scales[mode] == 0, 1, scales[mode]).astype(factor.dtype)
        unit[mode] = SpreadRows(own_rows[:, order], ids, len(factor), comm)
    return Components(unit, {name: own[order] for name, own in weights.items()}, shares[order], False), labels


def _resolved_config(tracker: Tracker, of_warmup: dict[str, Any]) -> str:
    config = tracker.config
    tensors = {
        name: config.tensors[name].model_copy(update={"weight": member.weight})
        for name, member in tracker.basis.members.items()
    }
    update = {"backend": tracker.backend.name, "stream": tracker.settings, "tensors": tensors}
    if of_warmup:
        update |= {"starts": of_warmup["starts"], "solver": SolverConfig.model_validate(of_warmup["solver"])}
        update |= {"init": "marginals"} if config.init == "auto" else {}
    return config.model_copy(update=update).to_yaml()
