"""The manual gives the layout of a stream's checkpoint, so no field can change unnoticed."""

import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

from hpctensor.parallel.ownership import SpreadRows
from hpctensor.streaming.checkpoint import StreamRecord
from hpctensor.tensor import Entries


def declared(kind):
    """The names of the fields of each record that a type holds."""
    is_record = (is_dataclass(kind) or hasattr(kind, "_fields")) and kind not in (Entries, SpreadRows)
    if not is_record:
        return {name: own for inner in get_args(kind) for name, own in declared(inner).items()}
    names = [field.name for field in fields(kind)] if is_dataclass(kind) else list(kind._fields)
    hints = get_type_hints(kind)
    return {kind.__name__: names} | {name: own for field in names for name, own in declared(hints[field]).items()}


def test_the_manual_lists_every_field_of_every_record():
    page = (Path(__file__).parents[2] / "docs/reference/stored.md").read_text().partition("## A stream's checkpoint")[2]
    rows = re.findall(r"^\| ([A-Z]\w+) \| (.*) \|$", page, flags=re.M)
    assert {name: re.findall(r"`(\w+)`", text) for name, text in rows} == declared(StreamRecord)
