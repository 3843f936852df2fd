"""Recipes for planted tensors that stand in for a configuration's own, at other sizes."""

import numpy as np

from hpctensor.cluster.recipe import Recipe, TensorRecipe
from hpctensor.config import Config
from hpctensor.io.dataset import read_dataset
from hpctensor.io.describe import describe
from hpctensor.parallel.communicator import Communicator, threads_per_process

_MODEL_KEYS = {"backend", "dtype", "nonnegative", "ridge", "l1", "starts", "exchange", "solver"}


def recipe_like(config: Config, longer: float, denser: float, seed: int, comm: Communicator) -> Recipe:
    """The same modes, coupling, losses and solver. Reads the tensors to learn their sizes. Collective.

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
            settings=config.tensors[name].model_dump(mode="json", include={"loss", "weight"}),
        )
        for name, each in facts.items()
    }
    settings = config.model_dump(mode="json", include=_MODEL_KEYS, exclude_none=True)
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
