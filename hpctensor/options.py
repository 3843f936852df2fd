"""The kinds of number and word that options take. Solvers and constraints declare theirs with these."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Keys(BaseModel):
    """A set of options, which refuses a key that it does not know."""

    # Validators are built on first use, so that importing stays quick.
    model_config = ConfigDict(extra="forbid", defer_build=True)


def _not_a_truth_value(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError(f"give a number, not {str(given).lower()}")
    return given


Word = BeforeValidator(lambda given: given.strip().lower() if isinstance(given, str) else given)
"""For a choice among words, in any letter case."""
Number = BeforeValidator(_not_a_truth_value)
Count = Annotated[int, Field(gt=0, lt=2**63), Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
Strength = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
