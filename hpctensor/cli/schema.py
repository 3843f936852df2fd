"""hpctensor schema"""

import json


def schema() -> None:
    """Print the JSON Schema of a configuration, for an editor."""
    from hpctensor.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
