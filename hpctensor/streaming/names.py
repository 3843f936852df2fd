"""Carries the names that people gave to a stream's components over to its next result."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.models import describe_model, is_model, read_model
from hpctensor.io.models.fitted import FittedModel
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.tracker import Tracker

_SIMILAR = 0.85
"""The congruence from which two factors' columns count as similar (Lorenzo-Seva and ten Berge, 2006)."""


class Names:
    """The names in the result that a run will replace, or else in the model that it starts from.

    A result sorts its components by size, so names follow them by congruence. While the model changes by updates
    alone, every name is kept. After a challenger or a new start, a name needs a similar component.
    """

    def __init__(self, tracker: Tracker, is_resumed: bool, notify: Callable[[str], None]) -> None:
        """Collective. Nobody can change the result's names while the run has its claim on the file."""
        config = tracker.config
        self._tracker = tracker
        self._notify = notify
        self._named: Any = _named_model(config.output, tracker.comm)
        self._takeovers = len(tracker.takeovers) if is_resumed else None
        """How many challengers had won when the named model was current, or None if it is another run's."""
        if self._named is None and not is_resumed and config.starts_from_model:
            is_file = isinstance(config.init, Path)
            self._named = _named_model(config.init, tracker.comm) if is_file else config.init

    def carried_to(self, model: FittedModel) -> FittedModel:
        """Returns the stream's latest result with the names. Collective."""
        from scipy.optimize import linear_sum_assignment

        if not (isinstance(self._named, FittedModel) and self._named.component_names):
            return model
        congruence = _congruence(self._named, model)
        least = 0.0 if self._takeovers == len(self._tracker.takeovers) else _SIMILAR
        pairs = zip(*linear_sum_assignment(congruence, maximize=True), strict=True)
        numbers = {int(old) + 1: int(new) + 1 for old, new in pairs if congruence[old, new] >= least}
        numbers = self._tracker.comm.broadcast(numbers)
        names = {}
        for number, name in self._named.component_names.items():
            if number in numbers:
                names[numbers[number]] = name
            else:
                self._notify(f'No component is like the one that was named "{name}" any more, so the name is dropped.')
        model = replace(model, component_names=dict(sorted(names.items())))
        self._named = model.gathered()
        self._takeovers = len(self._tracker.takeovers)
        return model


def _named_model(path: Any, comm: Communicator) -> FittedModel | None:
    """Returns the model in a file, if there is one and any of its components has a name. Collective."""
    model = None
    # A damaged result is about to be replaced, and must not stop the stream.
    with suppress(InputError):
        if comm.is_root and path and is_model(path):
            has_names = any("name" in component for component in describe_model(path).get("components", ()))
            model = read_model(path) if has_names else None
    return comm.broadcast(model)


def _congruence(earlier: FittedModel, model: FittedModel) -> np.ndarray:
    """Returns the geometric mean, over the shared modes but time, of the absolute cosines on the earlier labels."""
    assert model.time is not None
    modes = [mode for mode in model.factors if mode in earlier.factors and mode != model.time.mode]
    product = np.full((earlier.rank, model.rank), float(bool(modes)))
    for mode in modes:
        old = earlier.factors[mode].whole()
        new = model.factors[mode].whole()
        rows = model.labels[mode].find(earlier.labels[mode].gather())
        new = new[rows] * (rows >= 0)[:, None]
        norms = np.outer(np.linalg.norm(old, axis=0), np.linalg.norm(new, axis=0))
        product *= abs(old.T @ new) / np.where(norms > 0, norms, np.inf)
    return product ** (1 / max(len(modes), 1))
