"""What to generate: the tensors' modes and sizes, and the settings that fit them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hpctensor.backends.memory import free_host_bytes
from hpctensor.errors import InputError
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import MAX_ORDER, MAX_ROWS, Absent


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
        """Local: nodes may differ in memory."""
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
