"""The keys under `stream`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hpctensor.config.values import Duration, expecting
from hpctensor.options import Count, Number, Positive, Strength, Word

STREAM_METHODS: dict[str, dict[str, Any]] = {
    "running_sums": {"decay": None},
    "rehearsal": {"decay": None, "window": 30, "steps": 20, "rate": 0.02},
    "online_gcp": {"decay": 1.0, "window": 30, "steps": 20, "rate": 0.002, "history_weight": 1.0},
    "online_sgd": {"steps": 20, "rate": 0.002},
}
"""Each method's keys and their defaults, in the order that `auto` prefers. None is chosen from the data."""


class StreamConfig(BaseModel):
    """A key left as None is chosen from the data, if the method uses it."""

    model_config = ConfigDict(extra="forbid")

    mode: str
    warmup: Annotated[int, Field(ge=0), Number] | None = None
    method: Annotated[Literal["auto", "running_sums", "rehearsal", "online_gcp", "online_sgd"], Word] = "auto"
    decay: Annotated[Positive, Field(le=1)] | None = None
    window: Annotated[Count, Field(le=10_000)] | None = None
    history_weight: Strength | None = None
    steps: Count | None = None
    rate: Positive | None = None
    lateness: Annotated[Strength | Duration, expecting("a duration such as 2h, or a number of 0 or more")] = 0.0

    @model_validator(mode="before")
    @classmethod
    def _drop_auto(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if value != "auto" or key == "mode"}
        return given

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> "StreamConfig":
        if self.method != "auto" and (ignored := self.keys_ignored_by(self.method)):
            raise ValueError(f"method {self.method} would ignore stream.{ignored[0]}. Remove it")
        return self

    def keys_ignored_by(self, method: str) -> list[str]:
        others = set().union(*STREAM_METHODS.values()) - STREAM_METHODS[method].keys()
        return sorted(key for key in others if getattr(self, key) is not None)
