"""Turns the data that were read into blocks, factors and an objective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpctensor.backends.base import Backend
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.fitting.domain import check_data
from hpctensor.fitting.placement import WEIGHTS_PREFIX, for_each_mode, placement_of
from hpctensor.fitting.saved import SavedStart, match_start, read_start
from hpctensor.objective.coupled import Objective, Work
from hpctensor.objective.data import PackedTensor, pack_tensor
from hpctensor.objective.layout import Factor, Layout
from hpctensor.objective.loss import Loss
from hpctensor.objective.sampling import Sampler
from hpctensor.objective.sums import Summation, exact_parts
from hpctensor.objective.term import Term, measure
from hpctensor.parallel.blocks import distribute
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import RowExchange
from hpctensor.tensor import Dataset, SparseTensor


@dataclass(frozen=True)
class Problem:
    config: Config
    tensors: list[PackedTensor]
    layout: Layout
    exchange: RowExchange
    backend: Backend
    comm: Communicator
    work: Work
    saved: SavedStart | None

    @property
    def losses(self) -> list[Loss]:
        return [self.config.tensors[tensor.name].loss for tensor in self.tensors]

    @cached_property
    def samplers(self) -> list[Sampler]:
        return [Sampler(tensor, self.backend, self.comm) for tensor in self.tensors]

    def objective(self, losses: Sequence[Loss], paths: Sequence[Summation], zero_samples: int = 0) -> Objective:
        terms = []
        for tensor, loss, path in zip(self.tensors, losses, paths, strict=True):
            loss = loss.for_models_of_size(tensor.totals.typical_model)
            scales = measure(tensor, loss, self.comm)
            weight = self.config.tensors[tensor.name].weight
            if weight == "auto":
                weight = 1.0 if len(self.tensors) == 1 else 1 / scales.spread
            parts = [] if path == "fixed sample" else exact_parts(tensor, loss, path, self.backend)
            terms.append(Term(tensor, loss, weight, scales, path, parts))
        objective = Objective(terms, self.layout, self.exchange, self.backend, self.comm, self.work)
        return self.resampled(objective, zero_samples, key=0)

    def resampled(self, objective: Objective, zero_samples: int, key: int) -> Objective:
        """The objective with new draws for its fixed samples."""
        terms = list(objective.terms)
        for t, term in enumerate(terms):
            if term.path == "fixed sample":
                sample = self.samplers[t].fixed_sample(term.loss, zero_samples, derive_key(self.config.seed, key, t))
                terms[t] = replace(term, parts=sample)
        return replace(objective, terms=terms)


def build_problem(config: Config, dataset: Dataset, backend: Backend, comm: Communicator) -> Problem:
    """Uses up the dataset's chunks. Collective."""
    path = config.init
    saved = match_start(path, read_start(path, config.rank, comm), dataset) if isinstance(path, Path) else None
    placement = placement_of(config, dataset)
    settings = _factor_settings(config, placement.tensors, list(dataset.labels))
    blocks, ownership = distribute(placement, comm)
    packed = []
    for tensor, block in zip(placement.tensors, blocks, strict=True):
        factors, loss = [ownership[mode] for mode in tensor.modes], config.tensors[tensor.name].loss
        packed.append(pack_tensor(tensor, block, factors, loss, placement.visit_zeros, backend, comm))
        check_data(packed[-1], loss, dataset.labels, backend.dtype)
    layout = Layout([Factor(mode, rows, **settings[mode]) for mode, rows in ownership.items()], packed)
    exchange = RowExchange(list(ownership.values()), backend, comm)
    return Problem(config, packed, layout, exchange, backend, comm, Work(), saved)


def _factor_settings(config: Config, tensors: Sequence[SparseTensor], modes: list[str]) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {mode: {} for tensor in tensors for mode in tensor.modes}
    for key in ("nonnegative", "ridge", "l1"):
        for mode, value in for_each_mode(key, getattr(config, key), modes).items():
            settings[mode][key] = value
    for tensor in tensors:
        *named, last = tensor.modes
        # Signed weights could turn a nonnegative model negative.
        if last.startswith(WEIGHTS_PREFIX):
            settings[last]["nonnegative"] = all(settings[mode].get("nonnegative") for mode in named)
    for mode in (mode for tensor in tensors if config.tensors[tensor.name].loss.nonnegative for mode in tensor.modes):
        settings[mode] |= {"nonnegative": True, "rooted": True}
    return settings
