"""The configuration of a run."""

from hpctensor.config.keys import Config, SolverConfig, TensorConfig
from hpctensor.config.parsing import read_yaml, validate

__all__ = ["Config", "SolverConfig", "TensorConfig", "read_yaml", "validate"]
