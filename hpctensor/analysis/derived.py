"""Makes a model in which one mode has new rows, as a projection or a forecast gives them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpctensor.analysis.sources import open_ended, without
from hpctensor.cp.ktensor import Ktensors, LocalRows
from hpctensor.io.models.fitted import FittedModel, outline_of
from hpctensor.io.models.settings import plain_keys, settings_from
from hpctensor.labels import Labels


def with_new_rows(
    model: FittedModel,
    mode: str,
    labels: np.ndarray,
    rows: np.ndarray,
    status: str,
    until: Any = None,
    offsets: Mapping[str, np.ndarray] | None = None,
) -> FittedModel:
    """Returns the model of the tensors that have `mode`, with these `labels` and `rows` in place of that mode's own.

    `rows` are on the scale of the model's own factor. For new bins, `until` is where the last one ends: the model then
    reads those bins from the files that were fitted, which may have grown. Otherwise it has no data of its own.
    `offsets` are those of the new rows, by tensor. Where they are not given, the rows get the mean offset.
    """
    modes = {name: own for name, own in model.modes.items() if mode in own}
    kept = list(dict.fromkeys(each for own in modes.values() for each in own))
    norms = np.linalg.norm(rows, axis=0)
    records = {}
    for name, own in modes.items():
        fitted = model.fitted_to(name)
        spans = (range(len(labels)) if each == mode else span for each, span in zip(own, fitted.spans, strict=True))
        records[name] = replace(fitted, spans=tuple(spans), totals=None, uncovered=(0.0, 0.0))
    kept_offsets = {name: dict(own) for name, own in model.offsets.items() if name in modes}
    for name, own_offsets in kept_offsets.items():
        if mode in own_offsets:
            own_offsets[mode] = (offsets or {}).get(name, np.full(len(labels), own_offsets[mode].mean()))
    content = Ktensors(
        offsets=kept_offsets,
        factors={each: model.factors[each] for each in kept} | {mode: LocalRows(rows / np.where(norms > 0, norms, 1))},
        labels={each: model.labels[each] for each in kept} | {mode: Labels(labels)},
        weights={name: model.weights[name] * norms ** own.count(mode) for name, own in modes.items()},
        modes=modes,
        losses={name: model.losses[name] for name in modes},
        history={name: own[:0] for name, own in model.history.items()},
        status=status,
        tensors=records,
        time=model.time if model.time and model.time.mode in kept else None,
    )
    keys = plain_keys(model.settings)
    limits = None if until is None else {"from": labels.item(0), "until": until}
    keys["tensors"] = {name: _keys_for_new_rows(keys["tensors"][name], mode, limits) for name in modes}
    settings = settings_from(keys, modes)
    return FittedModel(
        **vars(content),
        settings=settings,
        config=settings.to_yaml() if model.config else "",
        facts=outline_of(content),
        component_names=dict(model.component_names),
        labels_as_written=model.labels_as_written,
        other_inputs=tuple(model.inputs),
    )


def _keys_for_new_rows(keys: dict[str, Any], mode: str, limits: dict[str, Any] | None) -> dict[str, Any]:
    modes = keys["modes"]
    if not isinstance(modes, dict):
        names = [each["name"] if isinstance(each, dict) else each for each in modes]
        listed = [name if name == mode else each for name, each in zip(names, modes, strict=True)]
        return without(keys, "path", "shape") | {"modes": listed}
    modes = open_ended(modes, mode)
    bins = [name for name, own in modes.items() if own.get("factor", name) == mode and "every" in own]
    if limits and bins:
        return keys | {"modes": modes | {name: modes[name] | limits for name in bins}}
    return without(keys, "path") | {"modes": modes}
