"""What the losses and the solver ask of the way that tensors are distributed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.parallel.blocks import Placement
from hpctensor.tensor import Dataset, Entries, SparseTensor

WEIGHTS_PREFIX = "weights/"
"""Begins the name of a tensor's private mode of length 1. No user's mode has a slash in its name."""


def with_own_scales(modes: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """Each tensor's modes. One whose modes are all shared gets one more, or it could not take its own scale."""
    uses = Counter(mode for own in modes.values() for mode in own)
    return {
        name: own if any(uses[mode] == 1 for mode in own) else (*own, WEIGHTS_PREFIX + name)
        for name, own in modes.items()
    }


def placement_of(config: Config, dataset: Dataset) -> Placement:
    modes = with_own_scales({tensor.name: tensor.modes for tensor in dataset.tensors})
    tensors = [t if modes[t.name] == t.modes else _with_weights_mode(t, modes[t.name]) for t in dataset.tensors]
    losses_at_zeros = {t.name: config.tensors[t.name].loss for t in tensors if t.absent == "zero"}
    return Placement(
        tensors,
        lengths={mode: len(dataset.labels.get(mode, [0])) for tensor in tensors for mode in tensor.modes},
        routes=for_each_mode("exchange", {} if config.exchange == "auto" else config.exchange, list(dataset.labels)),
        # If one tensor's zeros turn out to need sampling, every tensor is sampled.
        visit_zeros=config.solver.method in ("adam", "sgd")
        or not all(loss.zero_sum for loss in losses_at_zeros.values()),
        keep_empty_rows={name for name, loss in losses_at_zeros.items() if not loss.favours_zero},
    )


def for_each_mode(key: str, given: Any, modes: Sequence[str]) -> dict[str, Any]:
    """A setting that is one value for all modes, a mapping, or a list of the modes for which it is true."""
    if not isinstance(given, Mapping | list):
        return dict.fromkeys(modes, given)
    for mode in given:
        if mode not in modes:
            raise InputError(f'{key}: there is no mode "{mode}". The modes are {", ".join(modes)}.')
    return dict.fromkeys(given, True) if isinstance(given, list) else dict(given)


def _with_weights_mode(tensor: SparseTensor, modes: tuple[str, ...]) -> SparseTensor:
    for n, chunk in enumerate(tensor.chunks):
        tensor.chunks[n] = Entries((*chunk.coords, np.zeros(len(chunk), np.uint16)), chunk.values)
    return replace(tensor, modes=modes, spans=(*tensor.spans, range(1)))
