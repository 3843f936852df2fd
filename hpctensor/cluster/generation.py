"""Writes planted tensors, the model that they were drawn from, and a configuration that fits them."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctensor.cluster.boxes import cut_boxes, draw_box
from hpctensor.cluster.planted import PlantedFactor, PlantedTensor, generator, plant_factors, plant_tensor
from hpctensor.cluster.recipe import Recipe
from hpctensor.config import as_yaml
from hpctensor.io.files import format_of, stem_of, tensor_paths
from hpctensor.io.outputs import ShieldedFile, claimed_outputs, whole_file
from hpctensor.io.write import check_tensor_name, write_rounds
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries, SparseTensor

# Half of what float32 counts to exactly, which leaves room for any Poisson noise.
_LARGEST_SINGLE_MEAN = 2**23


def generate_files(
    recipe: Recipe,
    output: Path,
    inputs: list[Path],
    overwrite: bool,
    comm: Communicator,
    report: Callable[[str, int], None],
) -> dict[str, Any]:
    """Collective. `report` hears of a tensor's name and the number of its nonzeros drawn so far.

    No file among `inputs` is ever replaced.
    """
    check_tensor_name(output)
    stem, paths = stem_of(output), tensor_paths(output, recipe.tensors)
    truth = output.with_name(f"{stem}.planted.hdf5" if "planted" in paths else f"{stem}.planted.h5")
    configuration = output.with_name(f"{stem}.yaml") if len(paths) > 1 or recipe.settings else None
    with comm.agreement():
        recipe.check(comm)
    with claimed_outputs(filter(None, [*paths.values(), truth, configuration]), inputs, overwrite, comm):
        factors = plant_factors(recipe.lengths, recipe.rank, recipe.seed)
        planted, written = {}, {}
        for number, (name, wanted) in enumerate(recipe.tensors.items(), 1):
            own_factors = [factors[mode] for mode in wanted.modes]
            planted[name] = plant_tensor(own_factors, wanted.nonzeros, generator(recipe.seed, number))
            count = _write_counts(paths[name], name, recipe, planted[name], (recipe.seed, number), comm, report)
            written[name] = {
                "path": str(paths[name]),
                "modes": wanted.modes,
                "shape": recipe.shape(name),
                "nonzeros": count,
            }
        with comm.agreement():
            if comm.is_root:
                _write_truth(truth, recipe, factors, planted)
                if configuration:
                    _write_configuration(configuration, recipe, paths)
    return {"tensors": written, "planted": str(truth), "configuration": configuration and str(configuration)}


def _write_counts(
    path: Path,
    name: str,
    recipe: Recipe,
    planted: PlantedTensor,
    key: tuple[int, int],
    comm: Communicator,
    report: Callable[[str, int], None],
) -> int:
    wanted, drawn = recipe.tensors[name], 0
    value_type = np.dtype(np.float32 if planted.largest_mean < _LARGEST_SINGLE_MEAN else np.float64)

    def rounds() -> Iterator[Entries | None]:
        nonlocal drawn
        boxes = enumerate(cut_boxes(planted))
        while dealt := list(islice(boxes, comm.size)):
            own = None
            if comm.index < len(dealt):
                # Keyed by the box, not the process, so the tensor is the same on any number of them.
                number, box = dealt[comm.index]
                own = draw_box(planted, box, generator(*key, number))
                own = Entries(own.coords, (own.values > 0 if wanted.binary else own.values).astype(value_type))
            drawn += int(comm.sum([len(own or ())])[0])
            report(name, drawn)
            yield own

    header = SparseTensor(name, wanted.modes, [], wanted.absent, tuple(map(range, recipe.shape(name))))
    # From 1, as a .tns file numbers them, so that both formats hold the same tensor.
    labels = {mode: np.arange(1, recipe.lengths[mode] + 1) for mode in wanted.modes if comm.is_root}
    write_rounds(path, header, labels, rounds(), comm)
    return drawn


def _write_truth(
    path: Path, recipe: Recipe, factors: Mapping[str, PlantedFactor], planted: Mapping[str, PlantedTensor]
) -> None:
    """Factors and weights as a result file has them, so that the two compare directly."""
    with whole_file(path) as temporary, ShieldedFile(temporary) as stream, h5py.File(stream, "w") as file:
        file.attrs.update(kind="planted", seed=str(recipe.seed))
        norms = {}
        for mode, factor in factors.items():
            norms[mode] = np.array([np.linalg.norm(np.diff(running)) for running in factor.cumulative])
            stored = file.create_dataset(f"factors/{mode}", (factor.rows, recipe.rank), np.float64)
            step = max(CHUNK_ENTRIES // recipe.rank, 1)
            for start in range(0, factor.rows, step):
                stored[start : start + step] = np.diff(factor.cumulative[:, start : start + step + 1]).T / norms[mode]
                stream.check()
        for name, tensor in recipe.tensors.items():
            file[f"weights/{name}"] = planted[name].events * np.prod([norms[mode] for mode in tensor.modes], axis=0)
            file[f"weights/{name}"].attrs["modes"] = list(tensor.modes)


def _write_configuration(path: Path, recipe: Recipe, paths: Mapping[str, Path]) -> None:
    tensors = {}
    for name, tensor in recipe.tensors.items():
        tensors[name] = {"path": paths[name].name, "modes": list(tensor.modes), **tensor.settings}
        if format_of(paths[name]) == "tns":
            tensors[name] |= {"shape": recipe.shape(name), "index_base": 1, "absent": tensor.absent}
    with whole_file(path) as temporary:
        temporary.write_text(as_yaml({"rank": recipe.rank, **recipe.settings, "tensors": tensors}), "utf-8")
