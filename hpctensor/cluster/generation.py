"""Settles which planted tensors to draw, and writes them with their model and a configuration that fits them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctensor.backends.memory import free_host_bytes
from hpctensor.cluster.planted import (
    PlantedFactor,
    PlantedTensor,
    cut_boxes,
    draw_box,
    generator,
    plant_factors,
    plant_tensor,
)
from hpctensor.config import Config, as_yaml
from hpctensor.errors import InputError
from hpctensor.io.cells import describe
from hpctensor.io.dataset import read_dataset
from hpctensor.io.files import format_of, stem_of, tensor_paths
from hpctensor.io.outputs import ShieldedFile, claimed_outputs, whole_file
from hpctensor.io.tensors.write import check_tensor_name, write_rounds
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import CHUNK_ENTRIES, MAX_ORDER, MAX_ROWS, Absent, Entries, SparseTensor

# The keys that belong to one job or to its data. A configuration of planted tensors keeps all the others.
_OWN_KEYS = {"rank", "seed", "output", "checkpoint", "time_limit", "tensors", "stream"}
# A model to start from is of other rows, and so are the factors that it fixes.
_KEYS_OF_A_START = {"init", "constraints"}

# Half of what float32 counts to exactly, which leaves room for any Poisson noise.
_LARGEST_SINGLE_MEAN = 2**23


@dataclass(frozen=True)
class TensorRecipe:
    modes: tuple[str, ...]
    nonzeros: int
    absent: Absent = "zero"
    binary: bool = False
    """Whether to write 1 in place of each count."""
    settings: dict[str, Any] = field(default_factory=lambda: {"loss": "poisson"})


@dataclass(frozen=True)
class Recipe:
    lengths: dict[str, int]
    tensors: dict[str, TensorRecipe]
    rank: int
    seed: int
    settings: dict[str, Any] = field(default_factory=dict)

    def shape(self, name: str) -> list[int]:
        return [self.lengths[mode] for mode in self.tensors[name].modes]

    def check(self, comm: Communicator) -> None:
        """Refuses sizes that cannot be drawn. Each process judges for itself, since nodes may differ in memory."""
        for mode, rows in self.lengths.items():
            if not 1 <= rows <= MAX_ROWS:
                raise InputError(f"{mode} would have {rows:,} rows. Give a mode 1 to {MAX_ROWS:,}.")
        for name, tensor in self.tensors.items():
            if not 2 <= len(tensor.modes) <= MAX_ORDER:
                raise InputError(f"A tensor has 2 to {MAX_ORDER} modes, not {len(tensor.modes)}. Correct --shape.")
            if not 1 <= tensor.nonzeros <= (cells := math.prod(self.shape(name))):
                raise InputError(
                    f"Tensor {name} cannot have {tensor.nonzeros:,} nonzeros. Ask for 1 to {cells:,}, "
                    "the number of its cells, or change its shape."
                )
        # The factors, the labels, and a few working vectors as long as a mode.
        needed = 8 * (sum(self.lengths.values()) * (self.rank + 1) + 3 * max(self.lengths.values()))
        if needed > (share := free_host_bytes(comm.size_on_node)):
            raise InputError(
                f"The planted factors need {needed / 1e9:,.1f} GB on each process, which has {share / 1e9:,.1f} GB. "
                "Lower the rank, shorten the modes, or use fewer processes on a node."
            )


def recipe_of_shape(shape: Sequence[int], nonzeros: int, tensors: int, rank: int, seed: int) -> Recipe:
    """Tensors of one shape, which share their first mode."""
    lengths: dict[str, int] = {}
    recipes = {}
    for name in ["x"] if tensors == 1 else [f"x{number}" for number in range(tensors)]:
        modes = tuple(f"{name}_mode{n}" if n and tensors > 1 else f"mode{n}" for n in range(len(shape)))
        lengths |= dict(zip(modes, shape, strict=True))
        recipes[name] = TensorRecipe(modes, nonzeros)
    return Recipe(lengths, recipes, rank, seed)


def recipe_like(config: Config, longer: float, denser: float, seed: int, comm: Communicator) -> Recipe:
    """The same modes, coupling, losses and settings. Reads the tensors to learn their sizes. Collective.

    Each tensor gets `longer * denser` times its nonzeros, and one of its modes `longer` times the rows.
    """
    facts = describe(read_dataset(config.tensors, comm, threads_per_process(comm)), comm)["tensors"]
    lengths = {mode: rows for each in facts.values() for mode, rows in zip(each["modes"], each["shape"], strict=True)}
    for mode in _modes_to_lengthen([each["modes"] for each in facts.values()], lengths):
        lengths[mode] = round(lengths[mode] * longer)
    tensors = {
        name: TensorRecipe(
            tuple(each["modes"]),
            round((each["nonzeros"] + each["listed_zeros"]) * longer * denser),
            # Even the fullest planted tensor has a few empty cells.
            each["absent"] if _admits(config, name, 0) else "missing",
            binary=not _admits(config, name, 2),
            settings=config.tensors[name].model_dump(mode="json", include={"loss", "weight", "offsets"}),
        )
        for name, each in facts.items()
    }
    left_out = _OWN_KEYS if isinstance(config.init, str) else _OWN_KEYS | _KEYS_OF_A_START
    settings = config.model_dump(mode="json", exclude=left_out, exclude_none=True)
    return Recipe(lengths, tensors, config.rank, seed, settings)


def _admits(config: Config, tensor: str, value: float) -> bool:
    return bool(np.all(config.tensors[tensor].loss.admits(np.array([value], float))))


def _modes_to_lengthen(tensors: list[list[str]], lengths: dict[str, int]) -> list[str]:
    """The longest modes that give each tensor one. Where the coupling forbids that, some get more."""
    chosen: list[str] = []
    for modes in sorted(tensors, key=lambda modes: -max(lengths[mode] for mode in modes)):
        if not set(modes) & set(chosen):
            taken = {mode for other in tensors if set(other) & set(chosen) for mode in other}
            chosen.append(max(modes, key=lambda mode: (mode not in taken, lengths[mode])))
    return chosen


def generate_files(
    recipe: Recipe,
    output: Path,
    inputs: list[Path],
    overwrite: bool,
    comm: Communicator,
    report: Callable[[str, int], None],
) -> dict[str, Any]:
    """Draws and writes the tensors, on all the processes together.

    `report` hears of a tensor's name and the number of its nonzeros drawn so far.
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
    labels = {mode: Labels(np.arange(1, recipe.lengths[mode] + 1)) for mode in wanted.modes if comm.is_root}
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
