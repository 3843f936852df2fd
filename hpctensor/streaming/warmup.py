"""The model that a stream starts from: a fit of its first slices, or a saved one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import entr

from hpctensor.config import Config
from hpctensor.config.keys import CheckpointConfig
from hpctensor.config.values import Matrices
from hpctensor.cp.ktensor import IMPORTED, Ktensors, Rows
from hpctensor.cp.structure import Structure
from hpctensor.errors import InputError
from hpctensor.io.labels import sort_order
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.problem.hyperparameters import AUTOMATIC_PENALTIES
from hpctensor.search.given_start import name_of
from hpctensor.streaming.rows import cyclic_share
from hpctensor.streaming.slices import Slice, TensorSchema
from hpctensor.tensor import Dataset, Entries, SparseTensor


def warmup_config(config: Config) -> Config:
    """Returns the keys of the warm-up's fit. It has a checkpoint of its own and, like the stream, adds no penalty."""
    config = config.model_copy(update={key: 0.0 for key in AUTOMATIC_PENALTIES if getattr(config, key) == "auto"})
    tensors = {name: keys.model_copy(update={"offsets": []}) for name, keys in config.tensors.items()}
    config = config.model_copy(update={"tensors": tensors})
    if not (config.checkpoint and (path := config.checkpoint_path)):
        return config
    own = CheckpointConfig(path=path.with_name(f"{path.name}.warmup")).model_copy(
        update={"every": config.checkpoint.every}
    )
    return config.model_copy(update={"checkpoint": own})


def matrices_for_warmup(given: Matrices | Ktensors, config: Config, dataset: Dataset, streamed: str) -> Matrices:
    """Returns a start that has no labels, without its streamed mode, whose rows are not the warm-up's slices."""
    if isinstance(given, Ktensors):
        given = Matrices([factor.whole() for factor in given.factors.values()])
    matrices = given.by_name(list(dict.fromkeys(mode for modes in dataset.modes.values() for mode in modes)))
    matrices.pop(streamed, None)
    _check_positions(matrices, config, dataset.labels)
    return Matrices(matrices)


def with_names(
    model: Ktensors, config: Config, schemas: Mapping[str, TensorSchema], labels: Mapping[str, Labels]
) -> Ktensors:
    """Returns an imported model under the names of the stream's one tensor. Its modes and rows go by position."""
    [(name, schema), *others] = schemas.items()
    if model.status != IMPORTED or others or len(schema.modes) != len(model.factors):
        return model
    factors = dict(zip(schema.modes, model.factors.values(), strict=True))
    _check_positions({mode: factors[mode] for mode in labels}, config, labels)
    return replace(
        model,
        factors=factors,
        labels=dict(zip(schema.modes, model.labels.values(), strict=True)),
        weights={name: next(iter(model.weights.values()))},
        modes={name: schema.modes},
    )


def _check_positions(factors: Mapping[str, np.ndarray | Rows], config: Config, labels: Mapping[str, Labels]) -> None:
    """Refuses factors without labels unless the stream's rows, in their order of arrival, are those of a fit."""
    advice = "Start from a model that hpctensor fitted, which has labels."
    for mode, factor in factors.items():
        if (rows := factor.shape[0]) != (known := len(labels[mode])):
            raise InputError(
                f"init: it has {rows:,} rows for mode {mode}, and the stream starts with {known:,}. {advice}"
            )
        is_from_table = any(mode in tensor.table_modes for tensor in config.tensors.values())
        if is_from_table and (sort_order(labels[mode].gather()) != np.arange(rows)).any():
            raise InputError(f"init: its rows go by position, but the labels of mode {mode} came in no order. {advice}")


def dataset_of(
    slices: Sequence[Slice], streamed: str, schemas: Mapping[str, TensorSchema], labels: Mapping[str, Labels]
) -> Dataset:
    """Returns the slices stacked into whole tensors."""
    labels = {mode: Labels(labels[mode].gather()[:rows]) for mode, rows in slices[-1].lengths.items()}
    labels[streamed] = Labels(label_array([piece.label for piece in slices]))
    tensors = []
    for name, schema in schemas.items():
        present = [n for n, piece in enumerate(slices) if name in piece.entries]
        if not present:
            raise InputError(f"Tensor {name} has no slice to warm up on. Check its input.")
        at = schema.modes.index(streamed)
        chunks = [_with_time(slices[n].entries[name], at, n) for n in present if len(slices[n].entries[name])]
        spans = [range(len(labels[mode])) for mode in schema.modes]
        spans[at] = range(present[0], present[-1] + 1)
        tensors.append(SparseTensor(name, schema.modes, chunks, schema.absent, tuple(spans)))
    return Dataset(tensors, labels)


def check_saved(config: Config, model: Ktensors, schemas: Mapping[str, TensorSchema]) -> None:
    """Refuses a saved model that lacks one of the stream's tensors, or has other modes for it."""
    for name, schema in schemas.items():
        if set(model.modes.get(name, ())) != set(schema.modes):
            has = "; ".join(f"{tensor} ({', '.join(modes)})" for tensor, modes in model.modes.items())
            raise InputError(
                f"init: {name_of(config.init)} has no tensor {name} with the modes {', '.join(schema.modes)}, "
                f"but {has}. Start from a model of the same configuration."
            )


def cyclic_factors(
    model: Ktensors, structure: Structure, streamed: str, comm: Communicator
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns this process's rows of each factor as it was fitted, and all of the streamed mode's. Collective."""
    factors = {}
    for factor, scale in zip(structure.factors, model.scales_for(structure), strict=True):
        units = np.ones((1, model.rank)) if factor.is_weights else model.factors[factor.name]
        own = cyclic_share(units, Communicator() if factor.name == streamed else comm) @ scale
        factors[factor.name] = np.abs(own, out=own) if factor.nonnegative else own
    return factors, comm.broadcast(factors.pop(streamed))


def typical_value(factors: Sequence[np.ndarray], time_rows: np.ndarray, comm: Communicator) -> float:
    """Estimates the model's value at a listed cell, from each process's rows of the factors. Collective.

    It is the model's total over its effective number of cells, exp(H), where H is the sum of the marginals' entropies.
    """
    factors = [*factors, time_rows[comm.index :: comm.size]]
    sums = comm.sum([abs(rows).sum(axis=0) for rows in factors]) + 1e-300
    masses = sums.prod(axis=0)
    # The mass is shared among as many cells as equally busy rows of the same entropy would have.
    entropy = sum(
        entr(abs(rows) @ (masses / own / masses.sum())).sum() for rows, own in zip(factors, sums, strict=True)
    )
    return comm.broadcast(max(float(masses.sum() / np.exp(comm.sum([entropy])[0])), 1e-300))


def label_array(labels: Sequence) -> np.ndarray:
    """Returns slices' labels as an array of numbers, or of `str` objects."""
    return np.array(labels, object if isinstance(labels[0], str) else None)


def _with_time(entries: Entries, at: int, row: int) -> Entries:
    coords = list(entries.coords)
    coords.insert(at, np.full(len(entries), row, np.uint32))
    return Entries(tuple(coords), entries.values)
