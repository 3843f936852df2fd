"""The configuration of a run."""

from hpctensor.config.keys import Config, SolverConfig, TensorConfig
from hpctensor.config.parsing import read_yaml, validate
from hpctensor.config.stream import StreamConfig

__all__ = ["Config", "SolverConfig", "StreamConfig", "TensorConfig", "read_yaml", "validate"]
