"""Refuses constraints that contradict each other, the loss or the labels. Every process comes to the same verdict."""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

from hpctensor.config import Config
from hpctensor.cp.constraints import Constraint, Nonnegative
from hpctensor.cp.structure import Factor, Structure
from hpctensor.errors import InputError
from hpctensor.labels import Labels


def check_constraints(structure: Structure) -> None:
    for factor in (factor for factor in structure.factors if not factor.is_fixed):
        key = f"constraints.{factor.name}"
        for constraint in factor.given:
            _check_methods(key, constraint)
        for one, other in permutations(factor.given, 2):
            if cause := one.conflict(other):
                raise InputError(f"{key}: {one.name} contradicts {other.name}, since {cause}. Remove one of them.")
        for constraint in factor.given if factor.positive else ():
            if cause := constraint.conflict(Nonnegative()):
                raise InputError(
                    f"{key}: {constraint.name} contradicts the loss, which needs nonnegative factors, since {cause}. "
                    "Remove it, or choose a loss such as gaussian or poisson_log."
                )


def check_nesting(config: Config, modes: Collection[str]) -> None:
    for mode, finer in config.finer_modes.items():
        if finer not in modes:
            raise InputError(f'Mode {mode} is made of "{finer}", but the modes are {", ".join(modes)}. Correct `of`.')
        for key in ("constraints", "nonnegative", "ridge", "l1"):
            if isinstance(given := getattr(config, key), Mapping | list) and mode in given:
                raise InputError(f"{key}: the factor of {mode} follows from that of {finer}. Name {finer} instead.")


def check_offsets(config: Config, modes: Mapping[str, Sequence[str]]) -> None:
    for name, own in modes.items():
        keys = config.tensors[name]
        for mode in keys.given_offsets:
            subject = f"tensors.{name}.offsets"
            if keys.loss.nonnegative:
                raise InputError(
                    f"{subject}: the {keys.loss.name} loss needs a nonnegative model, and offsets have either sign. "
                    "Remove them, or choose a loss such as gaussian, poisson_log or bernoulli_logit."
                )
            if mode not in own:
                raise InputError(f'{subject}: tensor {name} has no mode "{mode}". Its modes are {", ".join(own)}.')
            if list(own).count(mode) > 1:
                raise InputError(f"{subject}: tensor {name} uses {mode} twice, and such a mode takes none. Remove it.")


def check_rows(config: Config, structure: Structure, labels: Mapping[str, Labels]) -> None:
    for factor in (factor for factor in structure.factors if factor.name in labels):
        own = labels[factor.name]
        for constraint in factor.constraints:
            if cause := constraint.misfit(len(own), config.rank):
                raise InputError(f"constraints.{factor.name}: {cause}.")
            if constraint.needs_order and not _is_ordered(config, factor, own):
                raise InputError(
                    f"constraints.{factor.name}: {constraint.name} needs rows that lie in order, but labels such as "
                    f'"{own.item(0)}" and "{own.item(-1)}" have none. Use it on a mode of numbers, times or bins.'
                )


def _check_methods(key: str, constraint: Constraint) -> None:
    if constraint.has("gradient") and not constraint.is_penalty:
        raise InputError(f"{key}: {constraint.name} has a gradient, but no value. Define both.")
    if constraint.is_penalty and not constraint.has("gradient") and not constraint.has("prox"):
        raise InputError(f"{key}: {constraint.name} has a value, but no gradient or prox. Define one of them.")


def _is_ordered(config: Config, factor: Factor, labels: Labels) -> bool:
    uses = [tensor.table_modes[factor.name] for tensor in config.tensors.values() if factor.name in tensor.table_modes]
    return labels.kind() != "text" or any(use.is_binned and len(use.own_columns) < 2 for use in uses)
