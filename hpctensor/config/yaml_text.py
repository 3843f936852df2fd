"""YAML in and out."""

import io
from typing import Any

from ruamel.yaml import YAML, YAMLError

from hpctensor.errors import InputError


def read_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).split(" with value")[0]
        raise InputError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}. Correct the YAML.") from None


def as_yaml(content: Any) -> str:
    """With the keys in their own order."""
    yaml, text = YAML(typ="safe"), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(content, text)
    return text.getvalue()
