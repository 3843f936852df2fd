"""The numbers that stand in for a configuration's `auto` penalties, weights and loss parameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hpctensor.config import Config
from hpctensor.cp.constraints import Constraint, Smooth

AUTOMATIC_PENALTIES = "ridge", "shrink", "prior"


@dataclass(frozen=True)
class Hyperparameters:
    """Strengths by mode, and weights and loss parameters by tensor. One that is left out is that of the plain fit."""

    ridge: dict[str, float] = field(default_factory=dict)
    shrink: dict[str, float] = field(default_factory=dict)
    prior: dict[str, float] = field(default_factory=dict)
    smooth: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    loss_parameters: dict[str, dict[str, float]] = field(default_factory=dict)
    offsets: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each tensor, the modes that have offsets, with the strengths of their penalties."""

    def applied_to(self, config: Config, modes: Collection[str]) -> Config:
        """Returns the configuration with these numbers wherever it has none. Those that the user gave stay."""
        modes = [mode for mode in modes if mode not in config.finer_modes]
        update: dict[str, Any] = {
            key: _completed(getattr(config, key), getattr(self, key), modes) for key in AUTOMATIC_PENALTIES
        }
        update["constraints"] = {
            mode: [self._with_strength(each, mode) for each in own] for mode, own in config.constraints.items()
        }
        update["tensors"] = {}
        for name, keys in config.tensors.items():
            weight = self.weights.get(name, "equal") if keys.weight == "auto" else keys.weight
            loss = keys.loss.settled(**self.loss_parameters.get(name, {}))
            chosen = self.offsets.get(name, {})
            if keys.offsets != "auto":
                chosen = keys.given_offsets | (chosen if isinstance(keys.offsets, list) else {})
            update["tensors"][name] = keys.model_copy(update={"weight": weight, "loss": loss, "offsets": chosen or []})
        return config.model_copy(update=update)

    def _with_strength(self, constraint: Constraint, mode: str) -> Constraint:
        if isinstance(constraint, Smooth) and constraint.is_open and mode in self.smooth:
            return replace(constraint, strength=self.smooth[mode])
        return constraint


def given_strength(config: Config, key: str, mode: str) -> float | None:
    """Returns the strength that the user gave to a penalty on a mode, or None if it is left to the fit."""
    given = getattr(config, key)
    if isinstance(given, Mapping):
        return given.get(mode)
    return None if given == "auto" else given


def _completed(given: Any, chosen: Mapping[str, float], modes: Collection[str]) -> Any:
    """Returns a key's value with a strength for every mode, so that none is left open."""
    if given == "auto":
        given = {}
    if not isinstance(given, Mapping):
        return given
    if not (given or chosen):
        return 0.0
    return dict.fromkeys(modes, 0.0) | dict(chosen) | dict(given)
