"""The JSON Schema of a configuration. To renew the packaged copy: hpctensor schema > hpctensor/schema.json"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from hpctensor.config.hints import HINTS
from hpctensor.config.keys import Config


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
        for key, form in model.get("properties", {}).items():
            form |= {"description": HINTS[key]} if key in HINTS else {}
    return {"$schema": _Generator.schema_dialect, **schema, "title": "hpctensor configuration"}


def keys_under(path: Sequence[str | int]) -> list[str]:
    """The keys that the mapping at `path` may have."""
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
    return [key for node in nodes for key in node.get("properties", {})]
