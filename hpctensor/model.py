"""A fitted model, as Python users meet it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpctensor.cp.ktensor import Ktensors, Rows
from hpctensor.errors import InputError
from hpctensor.io.models import write_model
from hpctensor.parallel.communicator import Communicator, world

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

    from hpctensor.analysis.projection import Projection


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
        return self._content.rank

    def save(self, path: str | os.PathLike, overwrite: bool = True) -> None:
        """Writes a result file, or CSV or `ktensor` text if the name ends in .csv or .ktensor. Collective."""
        with self._job() as comm:
            write_model(Path(path), self._content, comm, overwrite)

    def predict(self, cells: Any, tensor: str | None = None, **settings: Any) -> np.ndarray:
        """The model's value at each of process 0's cells. Collective.

        Args:
            cells: a table, as a file, a data frame or a dict of lists, with a column of labels for each mode or the
                columns that the fit read; or an array with a row of 0-based indices for each cell.
            tensor: the one that is meant, in a coupled model.
            settings: keys that change how the table is read, such as `encoding`.
        """
        from hpctensor.analysis.prediction import predictions

        with self._job() as comm:
            table = predictions(self._content, cells, tensor, settings, comm)
            return comm.broadcast(table.to_series(-1).to_numpy(writable=True) if comm.is_root else np.zeros(0))

    def worst_cells(
        self, data: Any = None, count: int = 20, tensor: str | None = None, **settings: Any
    ) -> "pl.DataFrame":
        """The observed cells with the highest loss, in `data` or else in the files that were fitted. Collective."""
        from hpctensor.analysis.misfits import worst_cells

        with self._job() as comm:
            return worst_cells(self._content, data, count, tensor, settings, comm)

    def project(
        self, data: Any = None, mode: str | None = None, tensor: str | None = None, **settings: Any
    ) -> "Projection":
        """The `labels` and factor `rows` of `mode` for new data, with the other modes held fixed. Collective.

        `data` is a file, an array or a table like the one that was fitted, a dict of those by tensor, or a
        configuration's path.
        """
        from hpctensor.analysis.projection import project

        with self._job() as comm:
            return project(self._content, data, mode, tensor, settings, comm, lambda _: None)

    def plot(self, components: Iterable[int] | None = None, modes: Sequence[str] | None = None) -> "Figure":
        """The report's plots, for the components numbered from 1, or else for the 50 largest. Collective."""
        from hpctensor.report.formats import plot

        with self._job():
            return plot(self._content, components, modes)

    def to_polars(self, mode: str) -> "pl.DataFrame":
        """A mode's labels, and a column for each component."""
        from hpctensor.io.models.labelled_csv import labelled_frame

        if mode not in self.factors:
            raise InputError(f'The model has no mode "{mode}". Choose from {", ".join(self.factors)}.')
        return labelled_frame(mode, self.labels[mode], self.factors[mode])

    def to_pandas(self, mode: str) -> Any:
        """A mode's factor as a pandas data frame, with its labels as the index."""
        import pandas as pd

        names = self.to_polars(mode).columns[1:]
        return pd.DataFrame(self.factors[mode], pd.Index(self.labels[mode], name=mode), names, copy=True)

    def to_pyttb(self, tensor: str | None = None) -> Any:
        """A `pyttb.ktensor`. In a coupled model, say of which tensor."""
        import pyttb

        weights, factors = self._parts_of(tensor)
        return pyttb.ktensor(factors, weights)

    def to_tensorly(self, tensor: str | None = None) -> Any:
        """A TensorLy `CPTensor`, on TensorLy's current back end. In a coupled model, say of which tensor."""
        import tensorly as tl

        weights, factors = self._parts_of(tensor)
        return tl.cp_tensor.CPTensor((tl.tensor(weights), [tl.tensor(factor) for factor in factors]))

    def _parts_of(self, tensor: str | None) -> tuple[np.ndarray, list[np.ndarray]]:
        from hpctensor.analysis.recorded import one_tensor

        name = one_tensor(self._content, tensor)
        return self.weights[name].astype(float), [self.factors[mode].astype(float) for mode in self.modes[name]]

    @contextmanager
    def _job(self) -> Iterator[Communicator]:
        comm = self._comm or world()
        with comm.abort_on_fault():
            yield comm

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
