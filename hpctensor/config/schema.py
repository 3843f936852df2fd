"""The JSON Schema of a configuration, and the check that gives one clear message for its first mistake.

To renew the packaged copy: hpctensor schema > hpctensor/schema.json
"""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema

from hpctensor.config.keys import Config
from hpctensor.errors import InputError


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """A default is shown only where a user could write it as it is held, which a duration's is not."""
        form, default = self.generate_inner(schema["schema"]), schema.get("default")
        is_plain = isinstance(default, str) or (isinstance(default, int | float) and form.get("type") != "string")
        return form | {"default": default} if is_plain else form

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        form = super().generate_inner(schema)
        # Pydantic leaves a bound untranslated if it follows a validator.
        return {"maximum" if key == "le" else key: value for key, value in form.items()}


@cache
def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_Generator)
    models = schema["$defs"]
    del models["TensorConfig"]["properties"]["data"]
    # The forms that are rewritten before a model sees them.
    schema["properties"]["checkpoint"]["anyOf"].append({"type": "boolean"})
    for form in (*models["SolverConfig"]["properties"].values(), *models["StreamConfig"]["properties"].values()):
        form.get("anyOf", []).append({"const": "auto"})
    for model in (schema, *models.values()):
        model.pop("description", None)
    return {"$schema": _Generator.schema_dialect, **schema, "title": "hpctensor configuration"}


def _forms_at(path: Sequence[str | int]) -> list[dict[str, Any]]:
    """Every form that the schema allows for the value at `path`."""
    schema = json_schema()

    def forms(node: Any) -> Iterator[dict[str, Any]]:
        if isinstance(node, dict):
            yield node
            for other in (
                [schema["$defs"][node["$ref"].rpartition("/")[2]]] if "$ref" in node else node.get("anyOf", [])
            ):
                yield from forms(other)

    nodes = [schema]
    for step in path:
        inner = "items" if isinstance(step, int) else "additionalProperties"
        nodes = [form for node in nodes for form in forms(node.get("properties", {}).get(step) or node.get(inner))]
    return nodes


def _keys_under(path: Sequence[str | int]) -> list[str]:
    return [key for form in _forms_at(path) for key in form.get("properties", {})]


def _purpose(path: Sequence[str | int]) -> str:
    """What the key at `path` is for, as a sentence to add to a message. Items of a list have their list's."""
    for length in range(len(path), 0, -1):
        forms = _forms_at(path[:length])
        if description := next((form["description"] for form in forms if "description" in form), None):
            return f" ({path[length - 1]}: {description})"
        if _keys_under(path[:length]):
            break
    return ""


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
        # A message about how several keys go together needs no word on the mapping that holds them.
        is_one_value = first["type"] == "missing" or (
            first["type"] != "extra_forbidden" and not isinstance(first["input"], Mapping)
        )
        purpose = _purpose(first["loc"]) if is_one_value and "[key]" not in first["loc"] else ""
        raise InputError(f"{origin}: {key}: {message.rstrip('.')}.{purpose}") from None
    config.output = config.output and folder / config.output.expanduser()
    if config.checkpoint and config.checkpoint.path:
        config.checkpoint.path = folder / config.checkpoint.path.expanduser()
    return config


def _advice(path: Sequence[str | int]) -> str:
    *above, key = path
    keys = _keys_under(above)
    others = {"at the top level": [], "under solver": ["solver"], "under a tensor": ["tensors", "x"]}
    others["under a table's mode"] = ["tensors", "x", "modes", "m"]
    if place := next((place for place, other in others.items() if key in _keys_under(other)), None):
        return f"It belongs {place}"
    word = str(key).strip().lower().replace("-", "_").replace(" ", "_")
    # tol for tolerance is too short to be close.
    if nearest := difflib.get_close_matches(word, keys, n=1) or [known for known in keys if word in known]:
        return f"The nearest is `{nearest[0]}`"
    return f"The keys here are {', '.join(keys)}"
