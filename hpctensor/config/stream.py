"""The keys under `stream`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from hpctensor.config.fields import Duration, expecting
from hpctensor.options import Count, Keys, Number, Positive, Strength, Word

STREAM_METHODS: dict[str, dict[str, Any]] = {
    "running_sums": {"decay": None},
    "rehearsal": {"decay": None, "window": 30, "steps": 20, "rate": 0.02},
    "online_gcp": {"decay": 1.0, "window": 30, "steps": 20, "rate": 0.002, "history_weight": 1.0},
    "online_sgd": {"steps": 20, "rate": 0.002},
}
"""Each method's keys and their defaults, in the order that `auto` prefers. None is chosen from the data."""


class StreamConfig(Keys):
    """A key left as None is chosen from the data, if the method uses it."""

    mode: str = Field(description="The mode along which slices arrive.")
    """Every tensor has it. To follow files, it has to be binned with `every`, or have numbers or ISO times as labels.
    """
    warmup: Annotated[int, Field(ge=0), Number] | None = Field(
        default=None, description="How many slices are fitted at once, before updates begin."
    )
    """By default it is the rank, and 10 at least, or 0 if `init` is a model. Empty slices do not count."""
    method: Annotated[Literal["auto", "running_sums", "rehearsal", "online_gcp", "online_sgd"], Word] = Field(
        default="auto", description="How a slice updates the model."
    )
    """`auto` is `running_sums`; or `rehearsal` for Huber, the losses of logarithms, and least squares with `absent:
    missing`; or the first method that uses the keys that are given."""
    decay: Annotated[Positive, Field(le=1)] | None = Field(
        default=None, description="What is left of the past's weight after one more slice."
    )
    """By default it is 0.99, or where slices are thin enough to remember 20 entries for each unknown, or 1 under
    `online_gcp`. With 1 the stream never forgets, and fits no challenger."""
    window: Annotated[Count, Field(le=10000)] | None = Field(default=None, description="How many past slices are kept.")
    """It is for `rehearsal` and `online_gcp`, and 30 by default."""
    history_weight: Strength | None = Field(default=None, description="The past's weight in online_gcp.")
    """It is 1 by default."""
    steps: Count | None = Field(default=None, description="Adam's steps on each slice.")
    """They are 20 by default."""
    rate: Positive | None = Field(
        default=None, description="The length of Adam's steps, as a share of the entries' size."
    )
    """By default it is 0.02 for `rehearsal`, and otherwise 0.002."""
    lateness: Annotated[Strength | Duration, expecting("a duration such as 2h, or a number of 0 or more")] = Field(
        default=0.0, description="How long a slice stays open, in the data's time."
    )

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
