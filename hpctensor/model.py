"""A fitted model, as Python users meet it."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpctensor.analysis.arguments import as_list, checked_mode, checked_path, one_tensor
from hpctensor.config.given_data import as_fitted, is_share
from hpctensor.config.request import messages_for_python
from hpctensor.cp.ktensor import LocalRows, Rows
from hpctensor.io.models import in_memory, model_paths, write_model
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.outputs import claimed_outputs
from hpctensor.parallel.communicator import Communicator, world

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

    from hpctensor.analysis.prediction import Unknown
    from hpctensor.analysis.projection import Projection
    from hpctensor.search.driver import Observer

# Larger data are not kept alive by their model.
_MOST_NONZEROS_KEPT = 10**7
# Up to 32 MB of factors are given to every process when a fit ends, so that any one of them may read them alone.
_MOST_NUMBERS_GATHERED = 2**22


class Model:
    """A tensor's value at a cell is the sum, over components, of its weight times its modes' factor entries.

    `fit`, `stream` and `load` make models. Under MPI, every process must call the methods that read data, predict or
    write a file. Any one process may read, convert, plot and total a model that was loaded, or whose factors have
    up to four million entries.

    A method's `data` are a file, an array or a table like those that were fitted; a dict of those by tensor; or a
    configuration. By default they are the fitted data themselves, which are refused if they have changed since.

    The model knows those by a fingerprint of their cells. There is no check under a key that changes how they are read,
    after a stream that followed files, or for a result file of format version 1. It keeps hold of an array or a frame
    of up to ten million nonzeros, but never stores one: pass larger data again, and any after `load`. The same goes for
    a `Loss` or a `Constraint` of your own.

    Unless `absent` is "missing", a cell that is not listed counts as a zero, in every row that the tensor covered in
    the fit. But other data cover only the time from their first bin to their last, and a DataArray or a Series only its
    own labels. Where zeros have no closed form and are over two million, and over ten for each nonzero, their sum is
    estimated from a sample; `zeros="all"` visits them all.

    A model can be pickled. The pickle holds a result file, so later releases read it.

    Attributes:
        factors: for each mode, rows x rank, with columns of unit norm. Under MPI a larger model's factor is
            gathered when it is first asked for, so every process must ask.
        labels: for each mode, a label for each row.
        weights: for each tensor, a weight for each component. Components are sorted largest first.
        scales: for each mode, what its columns were multiplied by in the fit. Constraints hold at that scale.
        modes: for each tensor, the names of its modes.
        history: `objective`, `seconds` and `passes`, for each iteration.
        offsets: for each tensor, and each mode in which it has offsets, what each row adds to the components' sum.
            The `to_` methods and saved files carry them as further components.
        stream: after a stream, `local_loss`, `anomaly` and other series, for each row of the streamed mode.
        status: `converged`, `max_iterations`, `stalled`, `interrupted`, `streamed`, `forecast`, `projected` or
            `imported`.
        config: the YAML of the run, with every `auto` resolved.
        summary: what `hpctensor fit --json` prints.

    Examples:
        >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
        >>> model.modes, model.factors
        ({'x': ('shop', 'item')}, {'shop': (2, 1), 'item': (3, 1)})
        >>> ((model.factors["shop"] * model.weights["x"]) @ model.factors["item"].T).round(2).tolist()
        [[3.0, 6.0, 6.0], [4.0, 8.0, 8.0]]
    """

    def __init__(
        self, content: FittedModel, comm: Communicator | None = None, sources: Mapping[str, Any] | None = None
    ) -> None:
        """It is collective if a fit's `comm` is given. `sources` are those of the fit, with any data in memory."""
        if comm and sum(math.prod(factor.shape) for factor in content.factors.values()) <= _MOST_NUMBERS_GATHERED:
            content = content.gathered()
        if comm and sources:
            given = comm.broadcast([name for name, source in sources.items() if source.data is not None])
            kept = [name for name in given if content.fitted_to(name).nonzeros <= _MOST_NONZEROS_KEPT]
            content = replace(content, data={name: as_fitted(sources[name]) for name in kept})
        self._comm = comm
        self._keep(content)
        self.factors: Mapping[str, np.ndarray] = _GatheredOnDemand(content.factors)
        self.labels = {mode: labels.gather() for mode, labels in content.labels.items()}
        self.weights = content.weights
        self.offsets = {name: content.offsets.get(name, {}) for name in content.modes}
        self.scales = content.scales
        self.modes = content.modes
        self.history = content.history
        self.stream = content.stream
        self.status = content.status
        self.config = content.config

    def _keep(self, content: FittedModel) -> None:
        self._content = content
        self.summary = content.summary

    @property
    def rank(self) -> int:
        """The number of components."""
        return self._content.rank

    def save(self, path: str | os.PathLike, overwrite: bool = True) -> None:
        """Writes the model to a file, which appears whole or not at all.

        The CSV table has a line for each tensor's weights, and then one for each row of each factor. Text that a
        spreadsheet would run gets an apostrophe before it. It cannot be read back. `ktensor` text is a file for each
        tensor of a coupled model, and a negative weight's sign goes to the last factor, since GenTen refuses one. Add
        .gz, .xz, .bz2 or .zst to compress either form.

        Args:
            path: a name that ends in .csv gets a labelled table; in .ktensor, .tns or .txt, the text that pyttb and
                GenTen read; and any other, a result file in HDF5.
            overwrite: whether a file may be replaced. One that the model was fitted to never is.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.save("m.h5")
            >>> ht.load("m.h5")
            <Model of x(shop x item), rank 1, converged>
        """
        with self._job() as comm:
            paths = model_paths(checked_path(path), self.modes)
            with claimed_outputs(paths, self._content.inputs, overwrite, comm):
                write_model(Path(path), self._content, comm, overwrite=True)

    def predict(
        self,
        cells: Any,
        tensor: str | None = None,
        *,
        units: str = "model",
        unknown: "Unknown" = "refuse",
        **settings: Any,
    ) -> Any:
        """Computes the model at given cells. Under MPI they are those of process 0.

        A table's row is found as in the fit, so a time finds its bin and an id its name, but `where` is not applied. A
        column that is named after a mode holds labels, or any value within a bin. A .tns file goes by index, as in the
        tensor file that was fitted; failing one, from 1, or from 0 if there is a 0.

        Args:
            cells: a table, as a file, a data frame or a dict of lists, with a column of labels for each mode or the
                columns that the fit read; an array with a row of 0-based indices for each cell; a pandas Series, for
                its index; or an xarray DataArray, for all its cells.
            tensor: the one that is meant, in a coupled model.
            units: "model" for the sum over components, or "data" for the expected datum: a probability or a mean,
                with any standardization undone.
            unknown: "refuse" a cell with a label that the model lacks, or give "nan" for it.
            settings: keys that change how the table is read, such as `encoding`.

        Returns:
            An array with a value for each cell, in their order. For a DataArray, one with the same coordinates.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.predict([[0, 0], [1, 2]]).round(2)
            array([3., 8.])
        """
        from hpctensor.analysis.prediction import predicted

        with self._job() as comm:
            return predicted(self._content, cells, tensor, settings, comm, units, unknown)

    def score(self, data: Any = None, tensor: str | None = None, **settings: Any) -> dict[str, Any]:
        """Measures how well the model predicts data, such as some that were held out of the fit.

        The `deviance` is how far the loss lies above that of a perfect prediction. The share left `unexplained` is that
        over the deviance of the best constant, which for least squares and Huber is zero. So 0 is perfect, and above 1
        is worse than the constant. Cells with a label that the model lacks are left out, and counted.

        Args:
            data: by default, what was fitted.
            tensor: the one that is meant, in a coupled model.
            settings: keys that change how the data are read. With `absent="missing"` only listed cells count.

        Returns:
            A dict with the share left `unexplained`, the `rmse`, the `deviance` and the `loss_value`; the number of
            `cells`, and of unlisted `zeros` among them; whether the sums are `exact`; and what was `left_out`.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> found = model.score(np.array([[np.nan, 7.0, np.nan], [3.0, np.nan, np.nan]]))
            >>> found["cells"], round(found["rmse"], 2)
            (2, 1.0)
        """
        from hpctensor.analysis.scoring import score

        with self._job() as comm:
            return score(self._content, data, tensor, settings, comm)

    def totals(
        self, modes: str | Sequence[str] = (), tensor: str | None = None, *, units: str = "data", **settings: Any
    ) -> "pl.DataFrame":
        """Adds the model's values up over all modes but some. Cells that were missing count too.

        Under "poisson_log", "bernoulli" and "bernoulli_logit" it has to visit every cell, and refuses more than 10^10
        for each process. Above 10^8 the processes share that work, so all have to call it. An answer has at most 50
        million rows.

        Args:
            modes: the modes to keep. By default none, which gives the grand total.
            tensor: the one that is meant, if several have those modes.
            units: as for `predict`, but by default "data".
            settings: `loss`, if the fit had one from Python.

        Returns:
            A Polars frame with the labels and the `total`, for each combination of those modes' rows.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.totals(["shop"])["total"].round(2).to_list()
            [15.0, 20.0]
        """
        from hpctensor.analysis.totals import is_quick_to_total, totals

        is_local = self._is_whole and is_quick_to_total(self._content, modes, tensor, units)
        with self._job(Communicator() if is_local else None) as comm:
            return totals(self._content, modes, tensor, units, settings, comm)

    def top(
        self,
        mode: str,
        given: Any = None,
        count: int = 10,
        *,
        exclude: Any = None,
        tensor: str | None = None,
        units: str = "model",
        **settings: Any,
    ) -> "pl.DataFrame":
        """Finds the rows of a mode in which the model is largest, such as the items to offer to each of some users.

        Ties go to the earlier row. Under `diagonal="missing"` a row is not offered to itself. An answer has at most 50
        million rows.

        Args:
            mode: the mode whose rows are ranked.
            given: a table or a dict of lists, with labels of other modes. Each of its rows gets its own answer. A
                mode that it lacks is added up over.
            count: how many rows to give for each.
            exclude: cells to pass over, as `predict` takes them; or a tensor, for the cells that it lists; or True,
                for those that were fitted.
            tensor: the one that is meant, if several have the mode.
            units: as for `predict`.
            settings: keys that change how tables are read.

        Returns:
            A Polars frame with the columns of `given`, the labels of `mode` and `prediction`, the largest first.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 3.0, 2.0]), 1, modes=["shop", "item"])
            >>> best = model.top("item", {"shop": [0, 1]}, count=1, exclude={"shop": [1], "item": [1]})
            >>> best.select("shop", "item").rows()
            [(0, 1), (1, 2)]
        """
        from hpctensor.analysis.totals import top

        with self._job() as comm:
            return top(self._content, mode, given, count, exclude, tensor, units, settings, comm)

    def worst_cells(
        self, data: Any = None, count: int = 20, tensor: str | None = None, **settings: Any
    ) -> "pl.DataFrame":
        """Finds the observed cells that the model explains worst.

        Unlisted zeros count too. They are found by a search of the model's largest values, which is exact unless very
        many cells of a very large tensor are asked for.

        Args:
            data: by default, what was fitted.
            count: how many cells to give.
            tensor: the one that is meant, in a coupled model.
            settings: keys that change how the data are read.

        Returns:
            A Polars frame with each cell's labels, `observed`, `prediction` and `loss`, the highest loss first.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> worst = model.worst_cells(np.array([[3.0, 6.0, 6.0], [4.0, 1.0, 8.0]]), count=1)
            >>> worst.select("shop", "item", "observed").rows()
            [(1, 1, 1.0)]
        """
        from hpctensor.analysis.scoring import worst_cells

        with self._job() as comm:
            return worst_cells(self._content, data, count, tensor, settings, comm)

    def project(
        self,
        data: Any = None,
        mode: str | None = None,
        tensor: str | None = None,
        *,
        progress: "Observer | None" = None,
        **settings: Any,
    ) -> "Projection":
        """Fits one mode's rows to new data, with the other modes held fixed.

        The rows are fitted under the model's loss, and those of its constraints that act row by row, to all the tensors
        that are given data. New data are read with no `until` on the mode's column, and are standardized as the fitted
        ones were. Unless `absent` is "missing", a new row is zero wherever it lists nothing, over all that the tensor
        covered in the fit. Cells with a label that a fixed mode lacks are left out. A mode that a tensor uses twice is
        refused.

        Args:
            data: by default, what was fitted.
            mode: the mode that has new rows. After a stream it is the streamed one by default.
            tensor: the one that the data belong to, if several use the mode.
            progress: as for `fit`.
            settings: keys that replace those of the fit.

        Returns:
            The new `labels`, and their `rows` on the scale of the model's own factor; the solver's `status`; and
            `left_out`, which counts the data that were not used.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.project(np.array([[6.0, 12.0, 12.0]]), "shop").rows.round(2)
            array([[1.2]])
        """
        from hpctensor.analysis.projection import project

        with self._job() as comm:
            return project(self._content, data, mode, tensor, settings, comm, progress or _ignore)

    def with_rows(self, projection: "Projection") -> "Model":
        """Makes a model of projected rows, to ask it `predict`, `top`, `totals` or `score`.

        Args:
            projection: what `project` returned.

        Returns:
            A model of the tensors that have the projection's mode, with the new rows in place of that mode's own.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> new = model.with_rows(model.project(np.array([[6.0, 12.0, np.nan]]), "shop"))
            >>> new.predict([[0, 2]]).round(2)
            array([12.])
        """
        from hpctensor.analysis.projection import with_rows

        return self._derived(with_rows(self._content, projection))

    def forecast(self, steps: int, mode: str | None = None, coverage: float = 0.9) -> "Model":
        """Forecasts the next bins of time, from the level, the trend and the seasons of each component.

        A bin's forecast does not depend on `steps`, which is at most 100,000. Totals are forecast from the observed
        totals where the model stores them, so they need not be the sum of the forecast's cells. Offsets become further
        components.

        The backtest makes the same forecast from up to 200 earlier bins, for up to 400 steps, beside the mean of the
        last four cycles. It compares with the model's cells and not the data's, so it cannot show what the rank leaves
        out. An interval is the conformal quantile of its errors at that step. It widens as a random walk's beyond the
        steps that were tried, and is null with fewer than six errors.

        Args:
            steps: how many bins to forecast.
            mode: the mode that is time. By default the streamed one, or the one that is binned with `every`.
            coverage: the share of totals that their intervals are to cover.

        Returns:
            A model of the new bins. Its `summary["forecast"]` has their totals with intervals, and a backtest.

        Examples:
            >>> sales = np.outer([3.0, 4.0], np.tile([1.0, 1.0, 4.0], 8))
            >>> future = ht.fit(sales, 1, modes=["shop", "day"]).forecast(3, "day")
            >>> future.labels["day"].tolist(), future.predict([[0, 0], [0, 2]]).round().tolist()
            ([24, 25, 26], [3.0, 12.0])
        """
        from hpctensor.analysis.forecast import forecast

        with self._job() as comm:
            return self._derived(forecast(self._content, steps, mode, coverage, comm))

    def anomalies(
        self,
        mode: str | Sequence[str] | None = None,
        data: Any = None,
        fdr: float | None = None,
        *,
        tensor: str | None = None,
        **settings: Any,
    ) -> "pl.DataFrame":
        """Scores each row of a mode, or each combination of rows in several, against what was to be expected of it.

        The score is the standard normal quantile of the p-value, so an ordinary row exceeds 2.33 at most about once in
        a hundred times. A row that cannot be judged has the score 0 and the p-value 1. The q-value is the least false
        discovery rate at which the row is listed (Benjamini and Hochberg, 1995). A score above 2 has a cause, and
        `observed` and `expected` are the row's totals in the `tensor` that the cause is about.

        A mode of numbers counts as time if its rows are alike or a season predicts them, and it has at most 8,064. A
        `part` of the calendar never does. If the fitted data are gone, bins of time are judged by their weights and
        totals alone, and combinations, or rows that differ in size, are refused.

        Args:
            mode: the mode whose rows are scored, or a list such as `["host", "hour"]`. By default, time.
            data: by default, what was fitted.
            fdr: give only the rows that are discoveries at this false discovery rate.
            tensor: the one that the data belong to, in a coupled model.
            settings: keys that change how the data are read.

        Returns:
            A Polars frame of `label`, `score`, `p_value`, `observed`, `expected`, `q_value`, `cause` and `tensor`,
            highest first. Several modes have a column each in place of `label`, and their 10,000 highest scores.

        Examples:
            >>> rates = np.full((5, 30), 100.0)
            >>> rates[:, 12] = 20
            >>> model = ht.fit(np.random.default_rng(0).poisson(rates), 1, loss="poisson", modes=["shop", "day"])
            >>> model.anomalies("day", fdr=0.01)["label"].to_list()
            [12]
        """
        from hpctensor.analysis.anomalies import anomalies

        with self._job() as comm:
            return anomalies(self._content, mode, self._by_tensor(data, tensor, comm), fdr, settings, comm)

    def events(
        self,
        component: int | None = None,
        count: int = 20,
        *,
        at: Mapping[str, Any] | None = None,
        rows: int = 0,
        columns: Sequence[str] = (),
        data: Any = None,
        tensor: str | None = None,
        **settings: Any,
    ) -> "pl.DataFrame":
        """Finds the cells that a component accounts for most, or that lie behind an anomaly, and their source rows.

        For a component of a positive model, the score is the part of the observed value that falls to it, and for any
        other component how much the cell's loss would rise without it. For an anomaly, it is the deviance of
        `expected`, which uses the factor row that the other rows lead one to expect. A Parquet file's rows count from
        1, and a data frame's from 0. An answer has at most a million lines.

        Args:
            component: its number, from 1.
            count: how many cells to give.
            at: a label for some modes, such as `{"day": "2023-02-23"}`, to look there alone. With no component,
                the cells are those that differ most from what was to be expected there.
            rows: give up to so many of the table's own rows for each cell, in place of one line for the cell.
            columns: more columns of the table to show with its rows, beside those that the fit read.
            data: by default, what was fitted.
            tensor: the one that is meant, in a coupled model. By default, the first that has the modes of `at`.
            settings: keys that change how the data are read.

        Returns:
            A Polars frame, highest `score` first. It has each cell's labels and `observed`; for a component,
            `prediction` and `contribution`, and else `expected`; and for a table, its `rows` and their `source`.

        Examples:
            >>> sales = {"shop": ["north", "north", "south", "north"], "item": ["tea", "jam", "tea", "tea"]}
            >>> import polars as pl
            >>> model = ht.fit(pl.DataFrame(sales), 1, loss="poisson", modes={"shop": "shop", "item": "item"})
            >>> model.events(component=1, count=1, rows=5).select("shop", "item", "line").rows()
            [('north', 'tea', 0), ('north', 'tea', 3)]
        """
        from hpctensor.analysis.explanation import Question, explain

        with self._job() as comm:
            question = Question(component, count, {} if at is None else at, rows, as_list(columns), tensor)
            return explain(self._content, question, data, settings, comm)

    def stability(
        self,
        data: Any = None,
        refits: int = 6,
        *,
        tensor: str | None = None,
        progress: "Observer | None" = None,
        **settings: Any,
    ) -> "pl.DataFrame":
        """Measures how well each component comes back in fresh fits to random halves of the data.

        In a half, the other half's cells are missing. Where the zeros are too many to list, counts are shared out event
        by event instead. Each refit has new starts, at most 200 iterations and a tolerance of 1e-5.

        A refit scores a component by the lesser of two cosines over the cells. One is with the refit's nearest
        component, which may be in two pieces. The other is between the span of the refit's components and what this one
        adds to the larger ones. The stability is the mean score, without the best and the worst fifth. It is 0 for a
        component that is empty, or has fewer events than the rows that it spreads over in each mode.

        Args:
            data: by default, what was fitted.
            refits: how many halves to fit.
            tensor: the one that the data belong to, in a coupled model.
            progress: as for `fit`.
            settings: keys that replace those of the refits, such as `seed` and `starts`.

        Returns:
            A Polars frame of `component`, `share` and `stability`: above 0.9 for a firm one, and below 0.6 for noise.
            It is also kept as `summary["components"][r]["stability"]`, which `save` stores.

        Examples:
            >>> rng = np.random.default_rng(0)
            >>> x = rng.normal(np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 15, 2))), 0.1)
            >>> (ht.fit(x, 3).stability()["stability"] > 0.9).to_list()
            [True, True, False]
        """
        import polars as pl

        from hpctensor.analysis.stability import stability

        with self._job() as comm:
            found = stability(
                self._content, self._by_tensor(data, tensor, comm), refits, settings, comm, progress or _ignore
            )
        self._keep(replace(self._content, stability=found))
        return pl.DataFrame({"component": np.arange(self.rank) + 1, "share": self._content.shares, "stability": found})

    def row_fit(self, mode: str, data: Any = None, tensor: str | None = None, **settings: Any) -> "pl.DataFrame":
        """Says how well the model explains each row of a mode, and how much each row weighs in it.

        The `loss` is the row's deviance, zeros included. The `relative_loss` is that over its sum of squares, or for a
        positive model over its total. With a `leverage` near 1 the row has a component to itself, and a small loss
        proves nothing.

        Args:
            mode: the mode's name.
            data: by default, what was fitted.
            tensor: the one that is meant. By default, all that have the mode.
            settings: keys that change how the data are read.

        Returns:
            A Polars frame of `tensor`, `label`, `cells`, `loss`, `relative_loss` and `leverage`, in the rows' order.

        Examples:
            >>> x = np.outer([3.0, 4.0, 5.0, 6.0], [1.0, 2.0, 2.0])
            >>> x[0] = [6.0, 3.0, 0.0]
            >>> ht.fit(x, 1, modes=["shop", "item"]).row_fit("shop")["relative_loss"].arg_max()
            0
        """
        from hpctensor.analysis.adequacy import row_fit

        with self._job() as comm:
            return row_fit(self._content, mode, data, tensor, settings, comm)

    def core_consistency(self, data: Any = None, **settings: Any) -> float | None:
        """Says how little the components of a least-squares model of one complete tensor interact.

        It is the diagnostic of Bro and Kiers (2003). It needs three or more modes, none shorter than the rank, a core
        of at most 65,536 entries, and no offsets or cell weights.

        Args:
            data: by default, what was fitted.
            settings: keys that change how the data are read.

        Returns:
            Near 100 if the components stand alone, and near 0 or below for too many. None where it does not apply.

        Examples:
            >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 10, 2)))
            >>> round(ht.fit(x, 2).core_consistency())
            100
        """
        from hpctensor.analysis.adequacy import core_consistency

        with self._job() as comm:
            return core_consistency(self._content, data, settings, comm)

    def plot(
        self,
        components: Iterable[int] | None = None,
        modes: Sequence[str] | None = None,
        attributes: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> "Figure":
        """Draws the report's plots.

        Args:
            components: their numbers, from 1. By default, the 50 largest.
            modes: the modes to show. By default, all.
            attributes: tables that describe the rows of modes, as for `report`.

        Returns:
            A Matplotlib figure, with a row for each component.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.plot(components=[1], modes=["item"]).savefig("items.png")
        """
        from hpctensor.report.formats import plot
        from hpctensor.report.subject import subject_of

        with self._job(Communicator() if self._is_whole else None) as comm:
            content = self._content.gathered()
            with comm.agreement():
                return plot(subject_of(content, components, modes, attributes))

    def report(
        self,
        path: str | os.PathLike,
        components: Iterable[int] | None = None,
        modes: Sequence[str] | None = None,
        attributes: Mapping[str, Mapping[str, Any]] | None = None,
        forecast: int | None = None,
        read_data: bool | None = None,
        overwrite: bool = True,
        configuration: bool = False,
    ) -> None:
        """Writes the report, as `hpctensor report` does.

        A picture has the warnings and the plots, without the tables. By default a page has cards for 100 components,
        and a picture for 50. A picture uses Matplotlib's font, which has no Chinese, Japanese or Korean: name one that
        does as `font.family` in your matplotlibrc.

        The data count as small up to 200 MB and five million nonzeros. In a table of attributes, a row at latitude and
        longitude 0 is left off the map, a label that the table lacks is grouped as "(none)", and one with two rows that
        differ is refused.

        Args:
            path: a name that ends in .html, .png or .pdf.
            components: the numbers of those that get a card, from 1. By default, the largest.
            modes: the modes to show. By default, all. The labels of the others are nowhere in the file.
            attributes: for a mode, a `table` (a file or a frame) and which of its columns to `group` by, to draw a
                `map` from (latitude and longitude) or to `show` as labels. `key` is the column with the mode's labels.
            forecast: how many bins of time to forecast, or 0 for none. By default, two seasons.
            read_data: whether to read the fitted data again, to compare. By default, if their files are small.
            overwrite: whether a file may be replaced.
            configuration: whether a page shows the configuration.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> import polars
            >>> items = polars.DataFrame({"item": [0, 1, 2], "aisle": ["fruit", "fruit", "bread"]})
            >>> model.report("shops.html", attributes={"item": {"table": items, "group": "aisle"}})
        """
        from hpctensor.report.formats import write_report
        from hpctensor.report.subject import subject_of

        with self._job() as comm:
            content = self._content.gathered()
            if comm.size > 1:
                # One process draws, and it has only its own part of a Share.
                data = {name: own for name, own in content.data.items() if not is_share(own)}
                content = replace(content, data=data)
            with comm.agreement():
                if comm.is_root:
                    subject = subject_of(content, components, modes, attributes, configuration)
                    write_report(checked_path(path), subject, Path(path).stem, forecast, read_data, [], overwrite)

    @property
    def component_names(self) -> dict[int, str]:
        """The names that components were given, by their numbers."""
        return dict(self._content.component_names)

    def name_components(self, names: Mapping[int, str | None]) -> None:
        """Names components. Reports show the names, and `save` keeps them in a result file.

        Args:
            names: by the components' numbers, from 1. An empty name removes one.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.name_components({1: "Staples"})
            >>> model.component_names
            {1: 'Staples'}
        """
        from hpctensor.io.models.names import with_names

        self._keep(replace(self._content, component_names=with_names(self.component_names, names, self.rank)))

    def to_polars(self, mode: str) -> "pl.DataFrame":
        """Gives one mode's factor as a table.

        Args:
            mode: the mode's name.

        Returns:
            A Polars frame with the labels, and a column for each component.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.to_polars("shop").columns
            ['shop', 'component_1']
        """
        from hpctensor.io.models.labelled_csv import labelled_frame

        checked_mode(self._content, mode)
        return labelled_frame(mode, self.labels[mode], self._exported.factors[mode])

    def to_pandas(self, mode: str) -> Any:
        """Gives one mode's factor as a table. It needs pandas.

        Args:
            mode: the mode's name.

        Returns:
            A pandas frame with the labels as its index, dates as dates, and a column for each component.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.to_pandas("shop")["component_1"].round(2).to_dict()
            {0: 0.6, 1: 0.8}
        """
        import pandas as pd

        names = self.to_polars(mode).columns[1:]
        return pd.DataFrame(
            self._exported.factors[mode], in_memory.pandas_index(mode, self.labels[mode]), names, copy=True
        )

    def to_xarray(self, mode: str | None = None) -> Any:
        """Gives the factors with their names and labels. It needs xarray.

        Args:
            mode: the one whose factor is wanted. By default, all.

        Returns:
            For one mode, a DataArray over it and `component`. Else a Dataset of each `<mode>_factor` and the `weights`.

        Examples:
            >>> parts = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"]).to_xarray()
            >>> (parts.weights * parts.shop_factor * parts.item_factor).sum("component").round(2).values.tolist()
            [[3.0, 6.0, 6.0], [4.0, 8.0, 8.0]]
        """
        exported = self._exported
        if mode is None:
            return in_memory.xarray_dataset(exported._content, exported.factors)
        checked_mode(self._content, mode)
        return in_memory.xarray_factor(exported._content, mode, exported.factors[mode])

    def to_pyttb(self, tensor: str | None = None) -> Any:
        """Gives one tensor's model to pyttb, which has to be installed.

        Args:
            tensor: the one that is meant, in a coupled model.

        Returns:
            A `pyttb.ktensor`.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> round(model.to_pyttb().norm(), 2)
            15.0
        """
        import pyttb

        weights, factors = self._parts_of(tensor)
        return pyttb.ktensor(factors, weights)

    def to_tensorly(self, tensor: str | None = None) -> Any:
        """Gives one tensor's model to TensorLy, which has to be installed.

        Args:
            tensor: the one that is meant, in a coupled model.

        Returns:
            A `CPTensor`, on TensorLy's current back end.

        Examples:
            >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, modes=["shop", "item"])
            >>> model.to_tensorly().shape
            (2, 3)
        """
        import tensorly as tl

        weights, factors = self._parts_of(tensor)
        return tl.cp_tensor.CPTensor((tl.tensor(weights), [tl.tensor(factor) for factor in factors]))

    def _parts_of(self, tensor: str | None) -> tuple[np.ndarray, list[np.ndarray]]:
        name = one_tensor(self._content, tensor)
        exported = self._exported
        return exported.weights[name].astype(float), [exported.factors[mode].astype(float) for mode in self.modes[name]]

    @property
    def _exported(self) -> "Model":
        """The model with its offsets as further components."""
        return Model(self._content.expanded()) if self._content.offsets else self

    @property
    def _is_whole(self) -> bool:
        """Whether this process has all the factors, so that it needs no other to read them."""
        return all(isinstance(factor, LocalRows) for factor in self._content.factors.values())

    def _derived(self, content: FittedModel) -> "Model":
        model = Model(content)
        model._comm = self._comm
        return model

    def _by_tensor(self, data: Any, tensor: str | None, comm: Communicator) -> Any:
        from hpctensor.analysis.sources import data_by_tensor

        among = None if tensor is None else [one_tensor(self._content, tensor)]
        return (data_by_tensor(self._content, data, among, comm) or None) if among else data

    @contextmanager
    def _job(self, comm: Communicator | None = None) -> Iterator[Communicator]:
        comm = comm or self._comm or world()
        with comm.abort_on_fault(), messages_for_python(None, (), "data"):
            yield comm

    def __getstate__(self) -> bytes:
        """Like a result file, a pickle leaves the fitted data out. Under MPI it gathers a large model's factors."""
        whole = {mode: LocalRows(factor) for mode, factor in self.factors.items()}
        return in_memory.result_bytes(replace(self._content, factors=whole))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(vars(Model(in_memory.from_result_bytes(state))))

    def _repr_html_(self) -> str:
        from hpctensor.report.overview import notebook_html

        return notebook_html(self._content)

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}({' x '.join(modes)})" for name, modes in self.modes.items())
        return f"<Model of {tensors}, rank {self.rank}, {self.status}>"


def _ignore(_: object) -> None:
    pass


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
