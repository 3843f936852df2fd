"""What a report is about: a model, the components and modes that were chosen, and the tables that were attached."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hpctensor.analysis.arguments import as_list, checked_mode
from hpctensor.backends.base import slices
from hpctensor.config.modes import ListedMode, Mode
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.models.names import check_component
from hpctensor.report.attributes import Attributes, read_attributes
from hpctensor.report.overview import largest_first, leading_rows, warnings_of
from hpctensor.report.units import Units

MOST_LEADING = 100
_ROWS_AT_ONCE = 2**14


@dataclass(frozen=True)
class Subject:
    model: FittedModel
    """With whole factors."""
    chosen: list[int] | None
    """The numbers of the components that were asked for, from 1."""
    attributes: dict[str, Attributes]
    """For each mode that is shown, in order."""
    shows_configuration: bool = False

    @property
    def hidden(self) -> list[str]:
        """The modes whose labels may be nowhere in the report."""
        return [mode for mode in self.model.factors if mode not in self.attributes]

    @property
    def shows_time(self) -> bool:
        return self.model.time is not None and self.model.time.mode in self.attributes

    @property
    def warnings(self) -> list[str]:
        """The model's, in general terms where they would quote the configuration or a hidden mode."""
        general = {}
        if self.hidden or not self.shows_configuration:
            general["unmatched"] = "no row has a value that `where` lists. `hpctensor info` says which."
        if not self.shows_time:
            general["gap"] = "a long run of bins has no data, and counts as zeros. `hpctensor info` says which."
        return warnings_of(self.model, general)

    def numbers(self, most: int) -> list[int]:
        return largest_first(self.model)[:most] if self.chosen is None else self.chosen

    def keys_of(self, mode: str) -> Mode | ListedMode | None:
        return _keys_of(mode, self.model.settings.tensors)

    @cached_property
    def units(self) -> Units:
        return Units(self.model, self.model.settings.tensors)

    @cached_property
    def leading(self) -> dict[str, list[np.ndarray]]:
        """For each mode and each component, the rows of its largest entries, the largest first."""
        return {mode: _leading(self.model.factors[mode].whole()) for mode in self.attributes}


def subject_of(
    model: FittedModel,
    components: Iterable[int] | None = None,
    modes: Sequence[str] | None = None,
    tables: Mapping[str, Any] | None = None,
    shows_configuration: bool = False,
) -> Subject:
    """Checks what was asked for, and reads the tables. Local: the model's factors have to be whole."""
    chosen: dict[int, None] = {}
    # A range is checked as it goes, since it may be vast.
    for number in () if components is None else components if isinstance(components, Iterable) else [components]:
        check_component(number, model.rank)
        chosen[int(number)] = None
    if not isinstance(tables, Mapping | None):
        raise InputError('attributes: give them by mode, as in {"item": {"table": "items.csv", "group": "aisle"}}.')
    modes = None if modes is None else as_list(modes)
    tables = tables or {}
    for mode in (*(modes or ()), *tables):
        checked_mode(model, mode)
    if hidden := [mode for mode in tables if modes and mode not in modes]:
        raise InputError(f"Mode {hidden[0]} has attributes, but is not among the modes to show. Add it to them.")
    sources = model.settings.tensors
    attributes = {mode: Attributes(model.labels[mode].gather()) for mode in modes or model.factors}
    for mode, given in tables.items():
        keys = _keys_of(mode, sources)
        attributes[mode] = read_attributes(
            mode, model.labels[mode].gather(), given, keys if isinstance(keys, Mode) else None
        )
    return Subject(model, None if components is None else list(chosen), attributes, shows_configuration)


def _keys_of(mode: str, sources: Mapping[str, Source]) -> Mode | ListedMode | None:
    """How the mode was read, by a tensor that bins it if one does. A model read from text has no record."""
    uses = [source.mode_keys[mode] for source in sources.values() if mode in source.mode_keys]
    return max(uses, key=lambda keys: keys.is_binned, default=None)


def _leading(factor: np.ndarray) -> list[np.ndarray]:
    """One pass over the rows, since taking a tall factor's columns one by one reads all of it each time."""
    found = [np.zeros(0, np.intp)] * factor.shape[1]
    least = np.zeros(factor.shape[1], factor.dtype)
    for part in slices(len(factor), 1, _ROWS_AT_ONCE):
        is_larger = np.ascontiguousarray((abs(factor[part]) > least).T)
        for r, own in enumerate(is_larger):
            rows = np.append(found[r], part.start + np.flatnonzero(own))
            found[r] = rows[leading_rows(factor[rows, r], MOST_LEADING)]
            least[r] = abs(factor[found[r][-1], r]) if len(found[r]) == MOST_LEADING else 0
    return found
