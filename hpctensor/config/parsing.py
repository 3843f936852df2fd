"""From text to a checked configuration, with one clear message for the first mistake."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpctensor.config.keys import Config
from hpctensor.config.schema import keys_under
from hpctensor.errors import InputError


def validate(content: Mapping[str, Any], folder: Path, origin: str) -> Config:
    """Paths start at `folder`. `origin` names the configuration in messages."""
    try:
        config = Config.model_validate(content, context={"folder": folder})
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the more useful to hear of.
        first = min(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        key = ".".join(str(part) for part in first["loc"] if part != "[key]")
        known = {
            "model_type": "give a mapping of keys to values",
            "dict_type": "give a mapping of keys to values",
            "missing": "this key is needed. Add it",
        }
        message = known.get(first["type"], first["msg"].removeprefix("Value error, "))
        if first["type"] == "extra_forbidden":
            message = f"there is no such key. {_advice(first['loc'])}"
        raise InputError(f"{origin}: {key}: {message.rstrip('.')}.") from None
    config.output = config.output and folder / config.output.expanduser()
    if config.checkpoint and config.checkpoint.path:
        config.checkpoint.path = folder / config.checkpoint.path.expanduser()
    return config


def _advice(path: Sequence[str | int]) -> str:
    *above, key = path
    keys = keys_under(above)
    others = {"at the top level": [], "under solver": ["solver"], "under a tensor": ["tensors", "x"]}
    others["under a table's mode"] = ["tensors", "x", "modes", "m"]
    if place := next((place for place, other in others.items() if key in keys_under(other)), None):
        return f"It belongs {place}"
    word = str(key).strip().lower().replace("-", "_").replace(" ", "_")
    # tol for tolerance is too short to be close.
    if nearest := difflib.get_close_matches(word, keys, n=1) or [known for known in keys if word in known]:
        return f"The nearest is `{nearest[0]}`"
    return f"The keys here are {', '.join(keys)}"
