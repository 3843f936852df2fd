"""The model that a stream starts from: a fit of its first slices, or a saved one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from hpctensor.backends.tiling import effective_length
from hpctensor.config import Config
from hpctensor.config.keys import CheckpointConfig
from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.fitting.starts import name_of
from hpctensor.streaming.slices import Outline, Slice
from hpctensor.tensor import Dataset, Entries, SparseTensor


def warmup_config(config: Config) -> Config:
    """A long warm-up has a checkpoint of its own, beside the stream's."""
    if not (config.checkpoint and (path := config.checkpoint_path)):
        return config
    own = CheckpointConfig(path=path.with_name(f"{path.name}.warmup")).model_copy(
        update={"every": config.checkpoint.every}
    )
    return config.model_copy(update={"checkpoint": own})


def dataset_of(
    slices: Sequence[Slice], streamed: str, outlines: Mapping[str, Outline], labels: Mapping[str, np.ndarray]
) -> Dataset:
    """The slices as whole tensors."""
    labels = {mode: labels[mode][:rows] for mode, rows in slices[-1].lengths.items()}
    labels[streamed] = label_array([piece.label for piece in slices])
    tensors = []
    for name, outline in outlines.items():
        present = [n for n, piece in enumerate(slices) if name in piece.entries]
        if not present:
            raise InputError(f"Tensor {name} has no slice to warm up on. Check its input.")
        at = outline.modes.index(streamed)
        chunks = [_with_time(slices[n].entries[name], at, n) for n in present if len(slices[n].entries[name])]
        spans = [range(len(labels[mode])) for mode in outline.modes]
        spans[at] = range(present[0], present[-1] + 1)
        tensors.append(SparseTensor(name, outline.modes, chunks, outline.absent, tuple(spans)))
    return Dataset(tensors, labels)


def check_saved(config: Config, model: Ktensors, outlines: Mapping[str, Outline]) -> None:
    for name, outline in outlines.items():
        if set(model.modes.get(name, ())) != set(outline.modes):
            has = "; ".join(f"{tensor} ({', '.join(modes)})" for tensor, modes in model.modes.items())
            raise InputError(
                f"init: {name_of(config.init)} has no tensor {name} with the modes {', '.join(outline.modes)}, "
                f"but {has}. Start from a model of the same configuration."
            )


def tensor_facts(model: Ktensors, config: Config, name: str) -> dict[str, float]:
    """The fields of a `StreamedTensor` that follow from the model that it starts from."""
    fitted, weight = model.fitted_to(name), config.tensors[name].weight
    sizes = abs(model.weights[name]) + 1e-300
    columns = [abs(model.factors[mode].whole()) for mode in model.modes[name]]
    mass = sizes @ np.prod([column.sum(axis=0) for column in columns], axis=0)
    return {
        "weight": fitted.weight if weight == "auto" else weight,
        "typical": float(mass / math.prod(effective_length(column @ sizes) for column in columns)),
        "observed": fitted.observed,
    }


def label_array(labels: Sequence) -> np.ndarray:
    return np.array(labels, object if isinstance(labels[0], str) else None)


def _with_time(entries: Entries, at: int, row: int) -> Entries:
    coords = list(entries.coords)
    coords.insert(at, np.full(len(entries), row, np.uint32))
    return Entries(tuple(coords), entries.values)
