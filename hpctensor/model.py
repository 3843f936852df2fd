"""A fitted model, as Python users meet it."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from hpctensor.io.models import write_model
from hpctensor.ktensor import Ktensors, Rows
from hpctensor.parallel.communicator import Communicator, world


class Model:
    """A tensor's value at a cell is the sum, over components, of its weight times its modes' factor entries.

    Attributes:
        factors: for each mode, rows x rank, with columns of unit norm. Under MPI a factor is gathered when
            it is first asked for, so every process must ask.
        labels: for each mode, a label for each row.
        weights: for each tensor, a weight for each component. Components are sorted largest first.
        modes: for each tensor, the names of its modes.
        history: `objective`, `seconds` and `passes`, for each iteration.
        stream: after a stream, `local_loss`, `anomaly` and other series, for each row of the streamed mode.
        status: `converged`, `max_iterations`, `stalled`, `interrupted`, `streamed` or `imported`.
        config: the YAML of the run, with every `auto` resolved.
        summary: what `hpctensor fit --json` prints.
    """

    def __init__(self, content: Ktensors, comm: Communicator | None = None) -> None:
        self._content, self._comm = content, comm
        self.factors: Mapping[str, np.ndarray] = _GatheredOnDemand(content.factors)
        self.labels, self.weights, self.modes = content.labels, content.weights, content.modes
        self.history, self.stream, self.status = content.history, content.stream, content.status
        self.config, self.summary = content.config, content.summary

    @property
    def rank(self) -> int:
        return len(next(iter(self.weights.values())))

    def save(self, path: str | os.PathLike, overwrite: bool = True) -> None:
        """Writes a result file, or CSV or `ktensor` text if the name ends in .csv or .ktensor. Collective."""
        write_model(Path(path), self._content, self._comm or world(), overwrite)

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}({' x '.join(modes)})" for name, modes in self.modes.items())
        return f"<Model of {tensors}, rank {self.rank}, {self.status}>"


class _GatheredOnDemand(Mapping[str, np.ndarray]):
    def __init__(self, factors: Mapping[str, Rows]) -> None:
        self._factors = factors
        self._gathered: dict[str, np.ndarray] = {}

    def __getitem__(self, mode: str) -> np.ndarray:
        if mode not in self._gathered:
            self._gathered[mode] = self._factors[mode].whole()
        return self._gathered[mode]

    def __contains__(self, mode: object) -> bool:
        return mode in self._factors

    def __iter__(self) -> Iterator[str]:
        return iter(self._factors)

    def __len__(self) -> int:
        return len(self._factors)

    def __repr__(self) -> str:
        return repr({mode: factor.shape for mode, factor in self._factors.items()})
