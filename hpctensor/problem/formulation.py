"""From keys to a structure, and from that and the data to an objective."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.config import Config
from hpctensor.cp.constraints import L1, Absent, Constraint, Nonnegative, Ridge
from hpctensor.cp.constraints.probing import with_degree
from hpctensor.cp.factors import Layout
from hpctensor.cp.priors import Perplexity, PseudoEvents, Shrinkage
from hpctensor.cp.structure import Factor, Offset, Structure
from hpctensor.errors import InputError
from hpctensor.objective.arrays import as_array, pack_array
from hpctensor.objective.data import PackedTensor, TensorStats, pack_tensor
from hpctensor.objective.domain import check_range, refuse_cell
from hpctensor.objective.losses import Loss
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import Summation, are_enumerated
from hpctensor.objective.term import Term
from hpctensor.parallel.blocks import Placement, distribute
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership, all_rows
from hpctensor.problem.refusals import check_constraints, check_nesting, check_offsets, check_rows
from hpctensor.solvers import SOLVERS
from hpctensor.tensor import Dataset, SparseTensor, mode_of

_Packed = tuple[list[PackedTensor], dict[str, Ownership]]


def structure_of(config: Config, modes: Mapping[str, Sequence[str]], also_positive: Collection[str] = ()) -> Structure:
    """What the keys ask to be fitted to tensors with these modes. A strength that is still `auto` counts as 0."""
    names = list(dict.fromkeys(mode for own in modes.values() for mode in own))
    constraints: dict[str, list[Constraint]] = {mode: [] for mode in names}
    for key, make in (("nonnegative", lambda _: Nonnegative()), ("ridge", Ridge), ("shrink", Shrinkage), ("l1", L1)):
        for mode, value in _for_each_mode(key, getattr(config, key), names).items():
            constraints[mode] += [make(value)] if value and value != "auto" else []
    for mode, given in _for_each_mode("constraints", config.constraints, names).items():
        constraints[mode] += [constraint for constraint in given if constraint not in constraints[mode]]
    positive = [name for name, tensor in config.tensors.items() if name in modes and tensor.loss.nonnegative]
    for mode, events in _for_each_mode("prior", 0 if config.prior == "auto" else config.prior, names).items():
        weights = [config.tensors[name].weight for name in positive if mode in modes[name]]
        if events and weights:
            # Made-up events weigh what the real ones do.
            weight = 1.0 if isinstance(weights[0], str) else weights[0]
            constraints[mode] += [PseudoEvents(weight * events), Perplexity(weight * min(events, 1) / 2)]
        elif events and not also_positive and (isinstance(config.prior, Mapping) or not positive):
            raise InputError(
                f"prior is for the modes of a loss such as poisson, and {mode} has none. Use ridge or shrink."
            )
    check_nesting(config, names)
    if config.private and len(modes) < 2:
        raise InputError("private is for coupled tensors, and there is only one. Remove it.")
    check_offsets(config, modes)
    offsets = [Offset(name, *own) for name in modes for own in config.tensors[name].given_offsets.items()]
    structure = Structure.of(
        modes, constraints, [*positive, *also_positive], config.finer_modes, [Absent()] * bool(config.private), offsets
    )
    check_constraints(structure)
    return structure


def visits_zeros(config: Config, tensors: Sequence[SparseTensor]) -> bool:
    """Returns whether zeros may be sampled or visited. If one tensor's need sampling, every tensor is sampled."""
    solver = SOLVERS.get(config.solver.method)
    losses = [config.tensors[tensor.name].loss for tensor in tensors if tensor.absent == "zero"]
    return bool(solver and solver.is_stochastic) or not all(loss.zero_sum for loss in losses)


def placement_of(config: Config, structure: Structure, dataset: Dataset) -> Placement:
    """What the losses and the solver ask of the way that tensors are distributed."""
    tensors = [_with_weights_mode(tensor, structure.modes_of(tensor.name)) for tensor in dataset.tensors]
    losses_at_zeros = {t.name: config.tensors[t.name].loss for t in tensors if t.absent == "zero"}
    names = structure.names
    shifted = {offset.tensor for offset in structure.offsets}
    lengths = {f.name: 1 if f.is_weights else len(dataset.labels[mode_of(f.name)]) for f in structure.factors}
    return Placement(
        tensors,
        lengths,
        routes=_for_each_mode("exchange", {} if config.exchange == "auto" else config.exchange, list(dataset.labels)),
        visit_zeros=visits_zeros(config, tensors),
        keep_empty_rows={name for name, loss in losses_at_zeros.items() if name in shifted or not loss.favours_zero},
        whole_modes={factor.name for factor in structure.factors if factor.keeps_empty_rows},
        undivided=[factor.name for factor in structure.factors if factor.is_undivided],
        groups=[
            (names[n], names[m], dataset.groups.get(names[n], np.arange(lengths[names[m]])))
            for n, m in structure.sources.items()
        ],
        filled_modes={factor.name for factor in structure.factors if factor.is_about_mean},
    )


def build_objective(
    config: Config, structure: Structure, dataset: Dataset, backend: Backend, comm: Communicator
) -> Objective:
    """Distributes and packs the dataset's chunks, which it uses up. Collective."""
    check_rows(config, structure, dataset.labels)
    structure = structure.with_constraints(
        partial(_probed, {mode: len(own) for mode, own in dataset.labels.items()}, config.rank)
    )
    placement = placement_of(config, structure, dataset)
    losses = [config.tensors[tensor.name].loss for tensor in placement.tensors]
    packed, ownership = _dense(config, placement, backend, comm) or _sparse(config, placement, backend, comm)
    for tensor, loss in zip(packed, losses, strict=True):
        _check_data(tensor, dataset, loss)
    groups = {mode: rows for mode, _, rows in placement.groups}
    layout = Layout(structure, ownership, backend, comm, [tensor.spans for tensor in placement.tensors], groups)
    paths = _paths([tensor.stats for tensor in packed], losses, config.solver.model_dump()["zeros"])
    terms = map(Term.measured, packed, losses, given_weights(config, structure), paths)
    return Objective(layout, list(terms)).resampled(None, config.seed, draw=0)


def _sparse(config: Config, placement: Placement, backend: Backend, comm: Communicator) -> _Packed:
    blocks, ownership = distribute(placement, comm)
    packed = []
    for tensor, block in zip(placement.tensors, blocks, strict=True):
        factors, loss = [ownership[mode] for mode in tensor.modes], config.tensors[tensor.name].loss
        packed.append(pack_tensor(tensor, block, factors, loss, placement.visit_zeros, backend, comm))
    return packed, ownership


def _dense(config: Config, placement: Placement, backend: Backend, comm: Communicator) -> _Packed | None:
    """For a lone tensor that is mostly full, unless the solver samples it."""
    tensor, *others = placement.tensors
    solver = SOLVERS.get(config.solver.method)
    if others or (solver and solver.is_stochastic) or len(set(tensor.modes)) < len(tensor.modes):
        return None
    if (array := as_array(tensor, config.tensors[tensor.name].loss, backend, comm)) is None:
        return None
    ownership = {mode: all_rows(rows, comm) for mode, rows in placement.lengths.items()}
    return [pack_array(tensor.name, array, tensor.absent, backend, comm)], ownership


def reconfigured(objective: Objective, config: Config) -> Objective:
    """The objective for the same data under other weights, penalties or losses. Collective."""
    old = objective.layout.structure
    losses = [config.tensors[name].loss for name in old.tensors]
    paths = _paths([term.data.stats for term in objective.terms], losses, config.solver.model_dump()["zeros"])
    terms = []
    for term, loss, weight, path in zip(objective.terms, losses, given_weights(config, old), paths, strict=True):
        is_same = weight and (term.loss.name, term.loss.parameters) == (loss.name, loss.parameters)
        terms.append(
            replace(term, weight=weight) if weight and is_same else Term.measured(term.data, loss, weight, path)
        )
    lengths = {mode: rows.length for mode, rows in zip(old.names, objective.layout.ownership, strict=True)}
    layout = objective.layout.with_constraints_of(
        structure_of(config, objective.modes).with_constraints(partial(_probed, lengths, config.rank))
    )
    return replace(objective, layout=layout, terms=terms).resampled(None, config.seed, draw=0)


def with_weights(config: Config, weights: Sequence[float]) -> Config:
    pairs = zip(config.tensors.items(), weights, strict=True)
    return config.model_copy(
        update={"tensors": {name: keys.model_copy(update={"weight": w}) for (name, keys), w in pairs}}
    )


def given_weights(config: Config, structure: Structure) -> list[float | None]:
    """Each tensor's weight, or None where it is to have an equal say."""
    weights = [config.tensors[name].weight for name in structure.tensors]
    return [weight if not isinstance(weight, str) else 1.0 if len(weights) == 1 else None for weight in weights]


def _probed(lengths: Mapping[str, int], rank: int, factor: Factor, constraint: Constraint) -> Constraint:
    if constraint.is_built_in or not constraint.is_penalty:
        return constraint
    return with_degree(constraint, lengths[factor.name], rank)


def _for_each_mode(key: str, given: Any, modes: Sequence[str]) -> dict[str, Any]:
    """A setting that is one value for all modes, a mapping, or a list of the modes for which it is true."""
    if not isinstance(given, Mapping | list):
        return dict.fromkeys(modes, given)
    for mode in given:
        if mode not in modes:
            raise InputError(f'{key}: there is no mode "{mode}". The modes are {", ".join(modes)}.')
    return dict.fromkeys(given, True) if isinstance(given, list) else dict(given)


def _with_weights_mode(tensor: SparseTensor, modes: tuple[str, ...]) -> SparseTensor:
    if len(modes) == len(tensor.modes):
        return replace(tensor, modes=modes)
    for n, chunk in enumerate(tensor.chunks):
        tensor.chunks[n] = chunk.with_coords((*chunk.coords, np.zeros_like(chunk.values, np.uint16)))
    return replace(tensor, modes=modes, spans=(*tensor.spans, range(1)))


def _check_data(tensor: PackedTensor, dataset: Dataset, loss: Loss) -> None:
    """It judges by statistics that every process has, so all of them raise alike."""
    subject = f"Tensor {tensor.name}"
    if cell := tensor.outside_domain:
        is_listed = bool(cell.value) or tensor.absent == "missing"
        refuse_cell(subject, cell, dataset.modes[tensor.name], dataset.labels, loss, is_listed)
    if not tensor.stats.largest:
        raise InputError(f"{subject} is empty: its values are all missing, or add up to zero. Check the input.")
    check_range(subject, tensor.stats.largest, tensor.backend.dtype)


def _paths(stats: Sequence[TensorStats], losses: Sequence[Loss], zeros: str | None) -> list[Summation]:
    """How each tensor's loss is summed."""
    open_ended = [each for each, loss in zip(stats, losses, strict=True) if each.zeros and not loss.zero_sum]
    are_few = [are_enumerated(each.zeros, each.listed, zeros) for each in open_ended]
    visited: Summation = "all cells" if all(are_few) else "fixed sample"
    return [
        "listed cells" if not each.zeros else "closed form" if loss.zero_sum else visited
        for each, loss in zip(stats, losses, strict=True)
    ]
