"""The calls that Python users make."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from hpctensor.analysis.recommendation import RankSelection
from hpctensor.config import Config
from hpctensor.config.request import UNSET, given_keys, load_config, messages_for_python
from hpctensor.errors import InputError
from hpctensor.fitting.pipeline import run_fit
from hpctensor.io.models import read_model, write_model
from hpctensor.io.models.fitted import FittedModel
from hpctensor.model import Model
from hpctensor.objective.losses import Loss
from hpctensor.parallel.communicator import Communicator, job_of
from hpctensor.runtime.resources import claimed_files, discard_checkpoint
from hpctensor.runtime.supervision import BATCH_SIGNALS, StopRequests
from hpctensor.search.driver import Observer

if TYPE_CHECKING:
    import polars as pl

PerMode: TypeAlias = float | Mapping[str, float]
LossChoice: TypeAlias = str | Mapping[str, Any] | Loss
BackendChoice: TypeAlias = Literal["auto", "cpu", "gpu", "numpy"]


def fit(
    source: Any,
    rank: int | None = None,
    *,
    loss: LossChoice = UNSET,
    nonnegative: bool | Sequence[str] = UNSET,
    ridge: PerMode | Literal["auto"] = UNSET,
    prior: PerMode | Literal["auto"] = UNSET,
    l1: PerMode = UNSET,
    constraints: Mapping[str, Any] = UNSET,
    init: Any = UNSET,
    starts: int | Literal["auto"] = UNSET,
    seed: int = UNSET,
    modes: Sequence[Any] | Mapping[str, Any] = UNSET,
    value: str | Mapping[str, str] = UNSET,
    absent: Literal["zero", "missing"] = UNSET,
    cell_weights: Any = UNSET,
    offsets: Sequence[str] | Mapping[str, float] | Literal["auto"] = UNSET,
    method: str = UNSET,
    max_iterations: int = UNSET,
    tolerance: float = UNSET,
    backend: BackendChoice = UNSET,
    dtype: Literal["float64", "float32"] = UNSET,
    output: str | os.PathLike | None = UNSET,
    overwrite: bool = False,
    restart: bool = False,
    progress: Observer | None = None,
    comm: Any = None,
    **settings: Any,
) -> Model:
    """Fits a CP model to a tensor, or to several that share modes. Under MPI, every process must call it.

    A keyword that is passed overrides the configuration. One left UNSET keeps the configuration's value, or else the
    default that is given below.

    Args:
        source: a NumPy, CuPy, SciPy, pydata or pyttb array, in which NaN is a missing cell; a `Share`; a data frame;
            an xarray DataArray or Dataset, or a pandas Series with a MultiIndex, which bring their names and labels;
            the path of a tensor file or a table; or a configuration, as the path of a YAML file or as a dict.
        rank: the number of components. It is needed unless the configuration has it.
        loss: by default "poisson" for a table's counted rows, "bernoulli" for `value="any"`, and else "gaussian".
            Also "poisson_log", "bernoulli_logit", "beta", "gamma", "rayleigh", "negative_binomial" or "huber";
            with a parameter, `{"name": "huber", "d": 2}`; or a `Loss`.
        nonnegative: True, or a list of the modes to keep at 0 or above. By default, only where the loss needs it.
        ridge: the strength of the penalty on squares, for all modes or as `{mode: strength}`. By default it is
            chosen on held-out cells where the data say little of the unknowns. 0 is the plain fit.
        prior: the events added to each row of a nonnegative model. By default it is chosen on held-out cells where
            the data say little of the unknowns. 0 is plain maximum likelihood.
        l1: like `ridge`, for absolute values; by default 0. It makes factors sparse.
        constraints: for each mode, a constraint or a list of them: "nonnegative", "unimodal", "simplex",
            "orthogonal"; `{"smooth": "auto"}`; `{"l1": 0.1}`, and likewise "ridge", "group_l1" and "total_variation";
            `{"between": [0, 1]}`; a `Constraint`; or "fixed", which keeps the factor that `init` gives.
        init: "mixed" (the default), "marginals" or "random"; a `Model` or a saved one's path; a pyttb or TensorLy
            model; or matrices of rows x rank, in a dict by mode or in a list with None for the modes left out.
        starts: how many starts compete. By default 2 or 4, but 1 from a given model.
        seed: one seed gives the same starts on any number of processes. By default 0.
        modes: the modes' names, which are "mode0", "mode1", ... by default. For an array, also a mapping from names
            to lists of labels. For a table, a mapping from names to columns, such as
            `{"zone": "origin", "day": {"column": "pickup", "every": "1d"}}`, or for a frame, a list of columns.
        value: what a cell holds of a table's rows: "count" (the default), "any", or `{"sum": column}`, and likewise
            with "count", "distinct", "mean" or "max".
        absent: whether a cell that is not listed is "zero" or "missing". By default it is zero, except in a table of
            means or maxima, or one whose values lie `across` its columns.
        cell_weights: what each cell's loss is multiplied by: a table's column, an array like the data, or a value for
            each entry of a `Share`. An unlisted zero has the weight 1, and a weight of 0 is a missing cell.
        offsets: the modes that get a term for each row, beside the components; `[]` for none. By default a fit that
            holds out cells takes those that clearly gain. A mapping also gives the strengths of their penalties.
        method: "lbfgs", "gauss_newton", "als", "adam" or "sgd". By default it is chosen for the problem.
        max_iterations: the most iterations for each start. By default 500.
        tolerance: the relative progress at which to stop. By default 1e-6.
        backend: "cpu", "gpu", or "numpy", the slow reference. By default "cpu".
        dtype: "float64" (the default), or "float32", which halves the factors' memory.
        output: a file to save the model in. Checkpoints are written beside it. By default nothing is written.
        overwrite: whether the `output` may replace a file.
        restart: whether to discard a checkpoint, instead of resuming it.
        progress: called on every process at each stage and iteration, with an object that has `stage`, `iteration`,
            `most_iterations` and `objective`.
        comm: an mpi4py communicator. By default, all the processes of the job.
        settings: any other key of a configuration, of its solver or of its tensors, such as `where` or `time_limit`.
            A tensor's key applies to every tensor. `hpctensor schema` describes them all.

    Returns:
        The `Model`. Its `status` says whether it converged. A lone tensor is named "x".

    Raises:
        InputError: on every process, for bad input or settings.
        Interrupted: on every process, if the fit was stopped and a checkpoint written.

    Examples:
        >>> import numpy as np
        >>> import hpctensor as ht
        >>> x = np.einsum("i,j,k->ijk", [3.0, 4.0], [1.0, 2.0, 2.0], [0.6, 0.8])
        >>> model = ht.fit(x, rank=1, nonnegative=True, modes=["shop", "item", "day"])
        >>> model.weights["x"].round(2), model.factors["shop"].round(2).ravel()
        (array([15.]), array([0.6, 0.8]))

        Counts of a table's rows:

        >>> import polars as pl
        >>> sales = pl.DataFrame({"store": ["north", "north", "south"], "sku": ["tea", "jam", "tea"]})
        >>> ht.fit(sales, 1, loss="poisson", modes={"shop": "store", "item": "sku"}).labels["item"].tolist()
        ['jam', 'tea']

        Two tensors that share a mode:

        >>> tensors = {"sales": {"data": x, "modes": ["shop", "item", "day"]}}
        >>> tensors["staff"] = {"data": np.outer([3.0, 4.0], [2.0, 1.0]), "modes": ["shop", "role"]}
        >>> ht.fit({"tensors": tensors}, 1)
        <Model of sales(shop x item x day), staff(shop x role), rank 1, converged>

        Other data, with the shops' factor kept as it is:

        >>> ht.fit(2 * x, 1, init=model, constraints={"mode0": "fixed"}).weights["x"].round(2)
        array([30.])
    """
    keys = given_keys(locals())
    job = job_of(comm)
    with job.abort_on_fault(), messages_for_python(source, keys):
        config = load_config(source, keys, job)
        stops = StopRequests()
        # With nowhere to put the work, a signal to end the program should simply end it.
        with stops.listening(*(BATCH_SIGNALS if config.output or config.checkpoint_path else ())):
            content = fit_config(config, job, overwrite, restart, stops, progress or (lambda _: None))
        # A script may well look at the labels on one process alone.
        labels = {mode: own.gathered() for mode, own in content.labels.items()}
        return Model(replace(content, labels=labels), job, config.tensors)


def fit_config(
    config: Config, comm: Communicator, overwrite: bool, restart: bool, stops: StopRequests, observer: Observer
) -> FittedModel:
    with claimed_files(config, overwrite, restart, comm) as (config, record):
        model = run_fit(config, record, stops, comm, observer)
        if config.output:
            write_model(config.output, model, comm, overwrite=True)
        discard_checkpoint(config, comm)
    return model


def select_rank(
    source: Any,
    ranks: Iterable[int] = range(1, 11),
    *,
    loss: LossChoice = UNSET,
    nonnegative: bool | Sequence[str] = UNSET,
    starts: int | Literal["auto"] = UNSET,
    seed: int = UNSET,
    progress: Observer | None = None,
    comm: Any = None,
    **settings: Any,
) -> RankSelection:
    """Judges each rank on held-out cells and by agreement between fits. Under MPI, every process must call it.

    A tenth of the cells is held out, zeros and nonzeros alike. Each rank gets two fits, and up to four if they
    disagree, each with 200 iterations at most and a tolerance of 1e-5. A saved `init` and `method="als"` give way to
    "auto", and a fixed mode is refused.

    The recommendation is among the ranks whose two best fits have a match score of 0.9, and no component that is empty,
    duplicated or degenerate. It is the lowest that no higher one clearly beats. To do so, a rank must gain two standard
    errors of the difference in held-out loss, or one if the gain is above 5%. Each extra component must also take a
    third off the loss, or add 0.05% to what the model explains beyond the mean.

    Args:
        source: the data or a configuration, as for `fit`.
        ranks: the ranks to try.
        loss, nonnegative, progress, comm: as for `fit`.
        starts: how many starts compete in each fit. By default 2.
        seed: it chooses the cells that are held out, as well as the starts.
        settings: any other keyword of `fit`, except `rank` and those about its output.

    Returns:
        The `recommended` rank, the `reason` for it, and `trials`, which has each rank's `held_out_loss`,
        `training_loss` and `match_score`. Its `plot()` draws them.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 10, 2))) + rng.normal(0, 0.01, (10, 10, 10))
        >>> ht.select_rank(x, [1, 2, 3]).recommended
        2
    """
    keys = given_keys(locals())
    from hpctensor.analysis.selection import checked_ranks, try_ranks

    job = job_of(comm)
    with job.abort_on_fault(), messages_for_python(source, keys):
        for key in keys.keys() & {"rank", "output"}:
            raise InputError(f"select_rank would ignore `{key}`. Remove it.")
        tried = checked_ranks(ranks)
        return try_ranks(
            load_config(source, {**keys, "rank": tried[-1]}, job), tried, job, progress or (lambda _: None)
        )


def compare(model: Model | str | os.PathLike, other: Model | str | os.PathLike) -> "pl.DataFrame":
    """Pairs the components of two models, whose rows are matched by label. Under MPI, every process must call it.

    The pairing has the highest total similarity, which is the product of a pair's cosines. Only the labels that both
    models have count, so a mode with none in common, such as the days of two months, is passed over. Tensors and modes
    go by name, or by position where no name agrees. Coupled tensors count by a component's share of each, times the
    square root of that tensor's nonzeros.

    Args:
        model, other: each a `Model`, or a saved one's path. They may differ in rank, and share only some labels.

    Returns:
        A Polars frame with each `component`, the `other` one that it is paired with, their `similarity` from 0 to 1,
        their shares, and their absolute cosine in each mode. What has no partner, or no label in common, is null.

    Examples:
        >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 10, 2)))
        >>> ht.compare(ht.fit(x, 2), ht.fit(x, 2, seed=1))["similarity"].round(2).to_list()
        [1.0, 1.0]
    """
    from hpctensor.analysis.comparison import comparison

    first, second = (each if isinstance(each, Model) else load(each) for each in (model, other))
    return comparison(first._content.gathered(), second._content.gathered())


def load(path: str | os.PathLike) -> Model:
    """Reads a result file, or `ktensor` text. Each process that calls it gets the whole model.

    `ktensor` text holds no names, labels or loss. Its tensor is "x", its modes are "mode0", "mode1", ..., its rows
    count from 1 and are matched to data by position, and its loss is "gaussian" unless a question sets another.

    A factor of over 2^21 numbers is mapped from the file, so that a node holds it once. Do not change the file
    meanwhile, or on NFS replace it.

    Args:
        path: a file that `fit`, `stream` or `Model.save` wrote, or a `ktensor` of pyttb, the Tensor Toolbox or GenTen.

    Returns:
        The `Model`.

    Examples:
        >>> model = ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, output="m.h5")
        >>> ht.load("m.h5").weights["x"].round(2)
        array([15.])
    """
    return Model(read_model(Path(path)))
