"""Turns the record of an older checkpoint into one of the current version. No other module knows the older layouts.

A fit of version 1 goes on exactly if it was in its last descent, though any `prior` is then today's. From earlier it
goes on from its best point, or starts again if that was on a sample of rows. If it was tuning, only its modes and
labels are checked against the data.

A stream of version 1 keeps its slices' scores, and learns its expectation again from the log. Its tests of the shape,
the worst cell and the rows resume after six slices. The earliest checkpoints of followed files know them by their
CRC-32 and do not record `column`, so a change to that key goes unnoticed in that one run.
"""

import math
from typing import Any

import numpy as np

from hpctensor.cp.constraints import Nonnegative
from hpctensor.cp.structure import Structure
from hpctensor.objective.losses import LOSSES

Record = dict[str, Any]

_LOGGED_BEFORE_TIME_ROW = 3
"""In version 1, a row of a stream's log began with the local loss, the anomaly score and the seconds."""


def migrated(record: Record) -> Record:
    """Returns the record of a fit or a stream in the current layout, whichever version `read_record` found."""
    if record["format_version"] == 1:
        record = _from_version_1(record)
    return record


def _from_version_1(record: Record) -> Record:
    record = record | {"format_version": 2, "settings": _settings_from_version_1(record["settings"])}
    return _stream_from_version_1(record) if "stream" in record else _fit_from_version_1(record)


def _settings_from_version_1(settings: Record) -> Record:
    """Before there was a `prior`, every fit was plain, and `auto` meant equal weights and starts from the marginals."""
    if any(key.partition(".")[0] == "prior" for key in settings):
        # `shrink` had no `auto` of its own, but followed that of `ridge`.
        return settings | (
            {"shrink": "auto"} if settings.get("ridge") == "auto" and settings.get("shrink") == 0 else {}
        )
    weights = {key: "equal" for key, value in settings.items() if key.endswith(".weight") and value == "auto"}
    init = {"init": "marginals"} if settings["init"] == "auto" else {}
    return settings | weights | init | {"prior": 0.0, "shrink": 0.0}


def _fit_from_version_1(record: Record) -> Record:
    """Version 1 knew a search's descents by their progress texts. Its last descent goes on as it was.

    A search that had not come so far goes on from its best point. It keeps the hyperparameters that it had settled.
    """
    descents = [each | {"group": str(number)} for number, each in enumerate(record["descents"])]
    is_tuning = descents[-1]["name"].startswith("validating: ")
    findings = record["findings"]
    data = {}
    for name, facts in record["data"].items():
        counts = {"nonzeros": facts["nonzeros"], "missing": facts["missing cells"], "values": facts["values"]}
        # While it tuned, they were those of training cells that are now chosen otherwise.
        data[name] = _picked(facts, "modes", "labels") | ({} if is_tuning else counts)
    # The unknowns of a sample of rows were scaled, and most rows had none.
    points = [each for each in descents if "x" in each["arrays"] and "few rows: " not in each["name"]]
    best = min(points, key=lambda each: each["values"][-1], default=None)
    last = descents[-1]
    is_solving = last["name"] == "solving"
    arrays = {name: f"{last['group']}/{name}" for name in last["arrays"]}
    solve = _picked(last, "values", "trace", "losses", "status", "solver") | {"stage": {"step": "solve"}}
    return _picked(record, "format_version", "settings", "seconds") | {
        "data": data,
        "descents": [solve | {"arrays": arrays}] * is_solving,
        "tuning": None if is_tuning else _tuning_from_version_1(findings.get("validated"), list(data)),
        "passes": {"solve" if is_solving else "multi-start": record["passes"]},
        "solver_options": {"rate": findings["rate"]} if "rate" in findings else {},
        "start": best and f"{best['group']}/x",
    }


def _tuning_from_version_1(found: Record | None, tensors: list[str]) -> Record:
    if found is None:
        return {"hyperparameters": {}}
    hyperparameters = {key: found.get(key, {}) for key in ("ridge", "shrink", "prior", "smooth")}
    hyperparameters["weights"] = dict(zip(tensors, found["weights"], strict=True))
    hyperparameters["loss_parameters"] = dict(zip(tensors, found["parameters"], strict=True))
    return {"hyperparameters": hyperparameters, "held_out": found["held_out"]}


def _stream_from_version_1(record: Record) -> Record:
    """Version 1 stored the attributes of the stream's objects, and gained keys without a change of version."""
    state = record["stream"]
    tracker = state["tracker"]
    stream = {
        "tracker": {
            "tensors": tracker["outlines"],
            "labels": tracker["labels"],
            "waiting": tracker["waiting"],
            "filled": tracker["filled"],
            "model": tracker["start"] and _model_from_version_1(tracker, record["settings"]),
        }
    }
    if "followed" in state or "inbox" in state:
        stream["followed"] = _followed_from_version_1(state)
    elif data := state.get("data"):
        stream["replay"] = {"slices": data["slices"], "first_slice": data["first slice"], "checksums": data["cells"]}
    return record | {"stream": stream}


def _model_from_version_1(tracker: Record, settings: Record) -> Record:
    _fold_signs_into_factors(tracker, settings)
    start = tracker["start"]
    return {
        "settings": tracker["settings"],
        "warmup": _picked(start, "slices", "seconds", "history") | {"keys": start["config"]},
        "tensors": {
            name: _picked(own, "weight", "typical", "observed") | {"loss_parameters": own.get("parameters", {})}
            for name, own in tracker["members"].items()
        },
        "learner": {
            "factors": tracker["factors"],
            "mean_time_row": tracker["usual"],
            "time_sums": tracker.get("time_sums"),
            "method": _method_from_version_1(tracker["settings"]["method"], tracker["updater"]),
        },
        "log": _log_from_version_1(tracker["ledger"], len(tracker["members"])),
        "detector": None,
        "change_detector": _change_detector_from_version_1(tracker.get("vigil")),
        "takeovers": tracker.get("changes", []),
        "standardizations": tracker.get("standardizations", {}),
    }


def _fold_signs_into_factors(tracker: Record, settings: Record) -> None:
    """At first each tensor had a sign for each component. Columns of signed factors are negated in their place."""
    signs = [own.get("signs") for own in tracker["members"].values()]
    if signs[0] is None or np.min(signs) > 0:
        return
    modes = {name: own["modes"] for name, own in tracker["outlines"].items()}
    nonnegative = settings["nonnegative"]
    if isinstance(nonnegative, bool):
        nonnegative = [mode for own in modes.values() for mode in own] * nonnegative
    positive = []
    for name, own in modes.items():
        key = f"tensors.{name}.loss"
        loss = LOSSES.get(str(settings.get(f"{key}.name") or settings.get(key)))
        has_no_negative = all(tracker["factors"][mode].min() >= 0 for mode in own if mode in tracker["factors"])
        if loss.nonnegative if loss else has_no_negative:
            positive.append(name)
    structure = Structure.of(modes, {mode: [Nonnegative()] for mode in nonnegative}, positive)
    flips = dict(zip(structure.names, structure.signs(np.array(signs) < 0), strict=True))
    updater = tracker["updater"]
    time_rows = [tracker["usual"], tracker["ledger"]["table"][:, _LOGGED_BEFORE_TIME_ROW:]]
    for mode, factor in tracker["factors"].items():
        factor *= flips[mode]
        if tracker["settings"]["method"] == "running_sums":
            updater[mode]["linear"] *= flips[mode]
            updater[mode]["quadratic"] *= np.outer(flips[mode], flips[mode])
        else:
            updater["adam"][0][mode] *= flips[mode]
    if tracker["settings"]["method"] != "running_sums" and updater["history"]:
        time_rows += [row for _, row, _ in updater["history"]["kept"]]
    for rows in time_rows:
        rows *= flips[tracker["settings"]["mode"]]


def _method_from_version_1(method: str, updater: Record) -> Record:
    if method == "running_sums":
        return {mode: {"counts": None} | sums for mode, sums in updater.items()}
    moments = {mode: [each[mode] for each in updater["adam"]] for mode in updater["adam"][0]}
    history = updater["history"] or {"kept": [], "memory": 0.0}
    return {"moments": moments, "reservoir": history["kept"], "effective_slices": history["memory"]}


def _log_from_version_1(ledger: Record, tensors: int) -> Record:
    """The series were the columns of two tables with spare rows. At first there was no second one."""
    labels = ledger["labels"]
    table = ledger["table"][: len(labels)]
    time_rows = table[:, _LOGGED_BEFORE_TIME_ROW:]
    unknown = np.full((len(labels), 2 + 5 * tensors + time_rows.shape[1]), np.nan)
    findings = ledger.get("findings", unknown)[: len(labels)]
    observed, expected, statistics = np.split(findings[:, 2:], [tensors, 2 * tensors], axis=1)
    series = {
        "time_rows": time_rows,
        "local_loss": table[:, 0],
        "anomaly": table[:, 1],
        "seconds": table[:, 2],
        "cause": findings[:, 0],
        "ratio": findings[:, 1],
        "observed": observed,
        "expected": expected,
        "statistics": np.pad(statistics, ((0, 0), (0, 2 * tensors)), constant_values=np.nan),
        "exposures": np.ones((len(labels), time_rows.shape[1] + tensors)),
        "listed": np.full((len(labels), tensors), np.nan),
        "row": np.full((len(labels), 2), -1),
    }
    alarms = [
        {"number": labels.index(each["slice"]), "rows": [], "cells": each["cells"]} for each in ledger["anomalies"]
    ]
    return {"labels": labels, "series": series, "totals": ledger["totals"], "alarms": alarms}


def _change_detector_from_version_1(vigil: Record | None) -> Record:
    if vigil is None:
        return {"fitted_size": math.inf}
    names = {
        "usual_size": "fitted_size",
        "evidence": "cusum",
        "suspects": "cusum_slices",
        "alarm": "threshold",
        "due": "due_at",
        "largest": "largest_size",
        "pause": "interval",
    }
    return _renamed(vigil, names) | {"run": [_renamed(each, {"trust": "weight"}) for each in vigil["run"]]}


def _followed_from_version_1(state: Record) -> Record:
    if "inbox" in state:
        followed = _followed_from_inbox(state["inbox"], state["reading"], state["tracker"]["labels"])
    else:
        files = state["followed"]
        tensors = {name: _renamed(own, {"old_labels": "numeric_labels"}) for name, own in files["tensors"].items()}
        followed = {"files": files | {"tensors": tensors}, "keys": state["keys"]}
    for buffer in followed["files"]["buffer"]["tensors"].values():
        buffer["pieces"] = dict(buffer["pieces"])
    return followed | {"rejected_slices": state.get("rejected_slices", [])}


def _followed_from_inbox(inbox: Record, reading: Record, labels: dict[str, np.ndarray]) -> Record:
    """At first a file was known by its name, its size and its CRC-32, and only some of the keys were kept."""
    numeric_labels = {mode: own for mode, own in labels.items() if own.dtype != object and len(own)}
    tensors = {}
    buffers = {}
    for name, feed in inbox["feeds"].items():
        files = {file: facts for file, facts in feed["files"].items() if "checksum" in facts}
        numbers = {file: number for number, file in enumerate(files)}
        last = max([feed["frontier"] or -math.inf, *(position for position, _ in feed["pieces"])])
        taken = []
        for file, facts in files.items():
            size, crc = facts["checksum"]
            counts = _picked(facts, "rows", "late", "stray", "left_out")
            taken.append({"name": file, "content": [size, f"{crc:x}", ""], "last": last} | counts)
        # With no stamps, every file is examined again, and gets its digest.
        log = {"taken": taken, "numbers": numbers, "rejected": feed["rejected"]}
        tensors[name] = {"log": log, "numeric_labels": numeric_labels}
        for _, pieces in feed["pieces"]:
            for piece in pieces:
                piece["file"] = numbers[piece["file"]]
        buffers[name] = _picked(feed, "pieces", "first", "claimed", "sizes") | {"watermark": feed["frontier"]}
    stored: Record = {}
    for key, value in reading.items():
        stored |= _leaves(key, value)
    return {
        "files": {"tensors": tensors, "buffer": _picked(inbox, "closed", "lengths") | {"tensors": buffers}},
        "keys": {name: {key: stored[key] for key in stored if key.startswith(f"tensors.{name}.")} for name in tensors},
        "compared_keys": list(reading),
    }


def _leaves(key: str, value: Any) -> Record:
    """Returns the values other than None in a tree of mappings, under their dotted keys."""
    if not isinstance(value, dict):
        return {} if value is None else {key: value}
    return {path: leaf for name, own in value.items() for path, leaf in _leaves(f"{key}.{name}", own).items()}


def _picked(record: Record, *keys: str) -> Record:
    return {key: record[key] for key in keys if key in record}


def _renamed(record: Record, names: dict[str, str]) -> Record:
    return {names.get(key, key): value for key, value in record.items()}
