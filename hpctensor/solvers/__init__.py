"""Solvers. Each is one class, and its name in `SOLVERS`. None knows where its arrays live."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from hpctensor.errors import InputError
from hpctensor.objective.objective import Objective
from hpctensor.options import Word
from hpctensor.solvers.als import ALS
from hpctensor.solvers.base import Options, Solver
from hpctensor.solvers.gauss_newton import GaussNewton
from hpctensor.solvers.lbfgs import LBFGS
from hpctensor.solvers.stochastic import SGD, Adam

SOLVERS: dict[str, type[Solver]] = {solver.name: solver for solver in (GaussNewton, Adam, LBFGS, ALS, SGD)}
"""In the order in which `method: auto` considers them."""


class _Choice(Options):
    method: Annotated[Literal[("auto", *SOLVERS)], Word] = Field(default="auto", description="The solver.")  # type: ignore[valid-type]
    """`als` is for least squares with no missing cells, and `gauss_newton` for least squares with few, and no
    `nonnegative` or `l1`. Neither takes a constraint that ties entries together, `of`, or one factor twice."""

    @model_validator(mode="before")
    @classmethod
    def _drop_auto(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if key not in _OWN_OPTIONS or value != "auto"}
        return given

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        if self.method != "auto" and (ignored := self.keys_ignored_by(SOLVERS[self.method])):
            raise ValueError(f"method {self.method} would ignore solver.{ignored[0]}. Remove it")
        return self

    def keys_ignored_by(self, solver: type[Solver]) -> list[str]:
        return sorted(
            key for key in _OWN_OPTIONS.keys() - solver.Options.model_fields if getattr(self, key) is not None
        )


_OWN_OPTIONS: dict[str, Any] = {
    key: (field.annotation, field)
    for solver in SOLVERS.values()
    for key, field in solver.Options.model_fields.items()
    if key not in Options.model_fields
}

if TYPE_CHECKING:
    SolverConfig = _Choice
else:
    SolverConfig = create_model("SolverConfig", __base__=_Choice, **_OWN_OPTIONS)
    """The keys under `solver`: the method, and the options of them all."""


def resolve(given: SolverConfig, objective: Objective, rank: int) -> SolverConfig:
    """The method and its options, with each `auto` settled but those that it will `tune`."""
    if given.method == "auto":
        usable = (s for s in SOLVERS.values() if s.supports(objective) and not given.keys_ignored_by(s))
        solver = next((s for s in usable if s.is_preferred(objective, rank)), LBFGS)
    else:
        solver = SOLVERS[given.method]
    if not solver.supports(objective):
        raise InputError(f"solver.method: {solver.name} is for {solver.scope}. Use auto or lbfgs.")
    defaults = solver.defaults(objective, rank)
    for key in given.model_dump(exclude_none=True, include=_OWN_OPTIONS.keys() - {*defaults, *solver.tuned}):
        raise InputError(
            f"solver.{key} would be ignored by {solver.name} on these data. Remove it, or name another method."
        )
    return SolverConfig.model_validate(defaults | given.model_dump(exclude_none=True) | {"method": solver.name})
