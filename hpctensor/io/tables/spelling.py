"""What reading has settled about how each column is written, so that later files are read in the same way.

`read_dataset` returns a `Spelling` with its tensors, and takes one. A caller that reads files one at a time hands
each result's on to the next reading, and gets what one reading of all the files, in natural order, would give:

    spelling = Spelling()                       # or Spelling.model_validate(stored)
    for path in paths:
        try:
            dataset = read_dataset({name: source_of(path)}, comm, threads, spelling=spelling)
        except AmbiguousSpelling:
            waiting.append(path)                # try it again whenever `spelling` has changed
            continue
        spelling = dataset.spelling             # the one given is never changed, so a refused file settles nothing
    stored = spelling.model_dump(mode="json")

A file that contradicts the record raises a plain `InputError`, as it would among the others.

A label is its text, so `find_rows` joins the labels of one file to those of another, whether they are numbers or text
in each. Labels that were stored with no record were read when "1.50" became 1.5: `match_rows` finds those.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from hpctensor.errors import InputError
from hpctensor.times import DayOrder


class AmbiguousSpelling(InputError):
    """These rows can be read in two ways, as 01/02/2023 or 1,234 can, and rows of another file could settle which.

    It is raised on every process of a job.
    """


class ColumnSpelling(BaseModel):
    """What the rows read so far show of one column. None stands for no evidence yet."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    day_orders: tuple[DayOrder, ...] | None = None
    """The orders of month, day and year that no row has ruled out."""
    decimal_marks: tuple[Literal[".", ","], ...] | None = None
    """The marks that no row has ruled out."""
    labels: Literal["text", "number"] | None = None
    """Whether a label such as 7.0 or 2,5 stays as it is written, or is the number 7 or 2.5."""
    has_clock: bool | None = None
    """True once a time other than midnight has been seen."""


class Spelling(BaseModel):
    """The spelling of each tensor's columns, by the names that the configuration gives them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tensors: dict[str, dict[str, ColumnSpelling]] = {}
