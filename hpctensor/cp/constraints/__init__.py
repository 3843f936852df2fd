"""Constraints and penalties on a factor. A new one is a class in this package, and its name in `CONSTRAINTS`."""

from typing import Any

from hpctensor.cp.constraints.base import Constraint, Constraints, Piece, Scaled, column_sums, value_of
from hpctensor.cp.constraints.entrywise import L1, Absent, Between, Fixed, Nonnegative, Ridge
from hpctensor.cp.constraints.joint import GroupL1, Orthogonal, Simplex
from hpctensor.cp.constraints.ordered import Smooth, TotalVariation, Unimodal

__all__ = [
    "CONSTRAINTS",
    "L1",
    "Absent",
    "Between",
    "Constraint",
    "Constraints",
    "Fixed",
    "Nonnegative",
    "Piece",
    "Ridge",
    "Scaled",
    "Smooth",
    "column_sums",
    "value_of",
]

CONSTRAINTS: dict[str, Any] = {
    each.name: each
    for each in (Nonnegative, Ridge, L1, Fixed, Smooth, TotalVariation, Unimodal, Simplex, Between, GroupL1, Orthogonal)
}
