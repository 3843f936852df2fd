"""Where a tensor comes from: the keys of a `tensors` entry that concern reading."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from hpctensor.io.modes import Mode
from hpctensor.tensor import MAX_ORDER, Absent


def _check_name(name: str) -> str:
    if not name.strip() or name == "." or "/" in name or "\0" in name:
        raise ValueError(f'"{name}" cannot be a name: a name is not empty or ".", and holds no "/"')
    return name


Name = Annotated[str, AfterValidator(_check_name)]
"""The name of a mode or a tensor, which has to serve in an HDF5 file."""


class _NamedMode(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name


_TABLE_MODES = TypeAdapter(dict[str, Mode])
_LISTED_MODES = TypeAdapter(list[_NamedMode])


class Source(BaseModel):
    """One tensor's input. It is a table of events if `modes` is a mapping, and else a tensor as it stands.

    With neither `path` nor `data`, the process leaves it to process 0 to bring the data.
    """

    model_config = ConfigDict(extra="forbid")

    # Each validator sees only the fields above its own.
    path: list[Path] | None = None
    """Absolute paths or patterns."""
    data: Any = Field(None, exclude=True, repr=False)
    modes: dict[str, Mode] | list[str] | None = None
    absent: Absent | None = None
    value: str | dict[str, str] | None = None
    timezone: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    shape: list[PositiveInt] | None = None
    index_base: Literal[0, 1] | None = None

    @property
    def statistic(self) -> tuple[str, str | None]:
        """What a table's cells hold, and the column that it is taken of."""
        if isinstance(self.value, dict):
            return next(iter(self.value.items()))
        return self.value or "count", None

    @field_validator("path", mode="before")
    @classmethod
    def _make_absolute(cls, given: Any, info: ValidationInfo) -> list[Path] | None:
        if given is None:
            return None
        paths = given if isinstance(given, list | tuple) else [given]
        if not paths or not all(isinstance(path, str | os.PathLike) and path for path in paths):
            raise ValueError("give a file, a pattern such as trips-*.csv, or a list of them")
        folder = Path((info.context or {}).get("folder", ".")).resolve()
        return [Path(os.path.normpath(folder / os.path.expanduser(path))) for path in paths]  # noqa: PTH111

    @field_validator("data")
    @classmethod
    def _refuse_beside_path(cls, data: Any, info: ValidationInfo) -> Any:
        if data is not None and info.data.get("path"):
            raise ValueError("give `path` or `data`, not both")
        return data

    @field_validator("modes", mode="before")
    @classmethod
    def _read_modes(cls, given: Any, info: ValidationInfo) -> dict[str, Mode] | list[str] | None:
        if given is None:
            return None
        modes: dict[str, Mode] | list[str]
        if isinstance(given, dict) and info.data.get("data") is None:
            modes = {_check_name(name): mode for name, mode in _TABLE_MODES.validate_python(given).items()}
        elif isinstance(given, list | tuple):
            spelt_out = [mode if isinstance(mode, dict) else {"name": mode} for mode in given]
            modes = [mode.name for mode in _LISTED_MODES.validate_python(spelt_out)]
        else:
            raise ValueError("give a list of names, or for a table's file a mapping from names to columns")
        if not 2 <= len(modes) <= MAX_ORDER:
            raise ValueError(f"a tensor has 2 to {MAX_ORDER} modes, not {len(modes)}")
        if len(set(modes)) < len(modes):
            raise ValueError(f'"{max(modes, key=list(modes).count)}" is named twice. Give each mode its own name')
        return modes

    @field_validator("value", mode="before")
    @classmethod
    def _read_value(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) == 1:
            [(statistic, column)] = given.items()
            if statistic in ("sum", "mean", "max") and isinstance(column, str | int) and str(column).strip():
                return {statistic: str(column).strip()}
        elif given in (None, "count", "any"):
            return given
        raise ValueError("give count, any, {sum: column}, {mean: column} or {max: column}")

    @field_validator("value", "timezone", "decimal", "encoding", "shape", "index_base")
    @classmethod
    def _refuse_if_ignored(cls, given: Any, info: ValidationInfo) -> Any:
        if given is None or "modes" not in info.data:
            return given
        key, modes = info.field_name, info.data["modes"]
        if info.data.get("data") is not None:
            raise ValueError("has no effect on a tensor in memory. Remove it")
        if isinstance(modes, dict):
            if key in ("shape", "index_base"):
                raise ValueError("is for .tns files, and has no effect on a table. Remove it")
            if key == "timezone" and not any(mode.is_time for mode in modes.values()):
                raise ValueError("has no effect, since no mode bins a time. Remove it")
        elif key in ("value", "timezone", "decimal"):
            raise ValueError("is for tables, whose `modes` map names to columns. Remove it")
        elif key == "shape" and modes and len(given) != len(modes):
            raise ValueError(f"has {len(given)} lengths for {len(modes)} modes")
        return given

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str | None) -> str | None:
        try:
            return name if name is None else ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f'"{name}" is not a time zone such as America/New_York or UTC') from None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode("utf-8" if name is None else name)
        except LookupError:
            raise ValueError(f'"{name}" is not an encoding such as utf-8, utf-16 or cp1252') from None
        return name
