"""Turns the data that were read into blocks, factors and an objective."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.fitting.domain import check_data
from hpctensor.objective.coupled import Objective, Work
from hpctensor.objective.data import PackedTensor, pack_tensor
from hpctensor.objective.layout import Factor, Layout
from hpctensor.objective.loss import Loss
from hpctensor.objective.sampling import Sampler
from hpctensor.objective.sums import Path, exact_parts
from hpctensor.objective.term import Term, measure
from hpctensor.parallel.blocks import distribute
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import RowExchange
from hpctensor.tensor import Dataset, Entries, SparseTensor

WEIGHTS_PREFIX = "weights/"
"""Begins the name of a tensor's private mode of length 1. No user's mode has a slash in its name."""


@dataclass(frozen=True)
class Problem:
    config: Config
    tensors: list[PackedTensor]
    layout: Layout
    exchange: RowExchange
    backend: Backend
    comm: Communicator
    work: Work

    @property
    def losses(self) -> list[Loss]:
        return [self.config.tensors[tensor.name].loss for tensor in self.tensors]

    @cached_property
    def samplers(self) -> list[Sampler]:
        return [Sampler(tensor, self.backend, self.comm) for tensor in self.tensors]

    def objective(self, losses: Sequence[Loss], paths: Sequence[Path], zero_samples: int = 0) -> Objective:
        terms = []
        for t, (tensor, loss, path) in enumerate(zip(self.tensors, losses, paths, strict=True)):
            scales = measure(tensor, loss, self.comm)
            weight = self.config.tensors[tensor.name].weight
            if weight == "auto":
                weight = 1.0 if len(self.tensors) == 1 else 1 / scales.spread
            if path == "fixed sample":
                parts = self.samplers[t].fixed_sample(loss, zero_samples, derive_key(self.config.seed, t))
            else:
                parts = exact_parts(tensor, loss, path, self.backend)
            terms.append(Term(tensor, loss, weight, scales, path, parts))
        return Objective(terms, self.layout, self.exchange, self.backend, self.comm, self.work)


def build_problem(config: Config, dataset: Dataset, backend: Backend, comm: Communicator) -> Problem:
    """Uses up the dataset's chunks. Collective."""
    modes = list(dataset.labels)
    nonnegative = (
        dict.fromkeys(config.nonnegative, True) if isinstance(config.nonnegative, list) else config.nonnegative
    )
    bounds, ridge, l1, routes = (
        _for_each_mode(key, given, modes)
        for key, given in (
            ("nonnegative", nonnegative),
            ("ridge", config.ridge),
            ("l1", config.l1),
            ("exchange", {} if config.exchange == "auto" else config.exchange),
        )
    )
    uses = Counter(mode for tensor in dataset.tensors for mode in tensor.modes)
    tensors = [t if any(uses[mode] == 1 for mode in t.modes) else _with_weights_mode(t) for t in dataset.tensors]
    lengths = {mode: len(dataset.labels.get(mode, [0])) for tensor in tensors for mode in tensor.modes}
    losses = {tensor.name: config.tensors[tensor.name].loss for tensor in tensors}
    with_zeros = [tensor.name for tensor in tensors if tensor.absent == "zero"]
    # If one tensor's zeros turn out to need sampling, every tensor is sampled.
    may_sample = config.solver.method in ("adam", "sgd") or not all(losses[name].zero_sum for name in with_zeros)
    visit_zeros = with_zeros if may_sample else []
    keep_empty_rows = [name for name in with_zeros if not losses[name].favours_zero]
    blocks, ownership = distribute(tensors, lengths, routes, visit_zeros, keep_empty_rows, comm)

    packed = []
    for tensor, block in zip(tensors, blocks, strict=True):
        factors, loss = [ownership[mode] for mode in tensor.modes], losses[tensor.name]
        packed.append(pack_tensor(tensor, block, factors, loss, may_sample, backend, comm))
        check_data(packed[-1], loss, dataset.labels, backend.dtype)

    rooted = {mode for tensor in tensors if losses[tensor.name].nonnegative for mode in tensor.modes}
    if config.nonnegative:
        # Else a tensor's weights could turn a nonnegative model negative.
        bounds |= {t.modes[-1]: all(map(bounds.get, t.modes[:-1])) for t in tensors if t.modes[-1] not in modes}
    layout = Layout(
        [
            Factor(
                mode,
                rows,
                bounds.get(mode, False) or mode in rooted,
                mode in rooted,
                ridge.get(mode, 0),
                l1.get(mode, 0),
            )
            for mode, rows in ownership.items()
        ],
        packed,
    )
    return Problem(config, packed, layout, RowExchange(list(ownership.values()), backend, comm), backend, comm, Work())


def _for_each_mode(key: str, given: Any, modes: Sequence[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(modes, given)
    for mode in given:
        if mode not in modes:
            raise InputError(f'{key}: there is no mode "{mode}". The modes are {", ".join(modes)}.')
    return dict(given)


def _with_weights_mode(tensor: SparseTensor) -> SparseTensor:
    """A tensor whose modes are all shared could not otherwise take its own scale."""
    for n, chunk in enumerate(tensor.chunks):
        tensor.chunks[n] = Entries((*chunk.coords, np.zeros(len(chunk), np.uint16)), chunk.values)
    return replace(tensor, modes=(*tensor.modes, WEIGHTS_PREFIX + tensor.name), spans=(*tensor.spans, range(1)))
