"""The configuration of a run."""

from hpctensor.config.keys import Config, TensorConfig
from hpctensor.config.schema import validate
from hpctensor.config.stream import StreamConfig
from hpctensor.config.yaml_text import as_yaml, read_yaml

__all__ = ["Config", "StreamConfig", "TensorConfig", "as_yaml", "read_yaml", "validate"]
