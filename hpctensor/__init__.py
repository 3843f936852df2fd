"""Coupled and generalized CP decompositions of very large sparse tensors, over MPI, on CPUs and GPUs.

`fit` finds a `Model`, `select_rank` says which rank to ask for, and `stream` and `Stream` keep a model current. The
examples in their help take `import numpy as np` and `import hpctensor as ht` as given.
"""

import atexit
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hpctensor.parallel.launcher import limit_blas_threads
from hpctensor.parallel.rendezvous import mark_exit

if TYPE_CHECKING:
    from hpctensor.api import compare, fit, load, select_rank
    from hpctensor.cp.constraints import Constraint
    from hpctensor.errors import InputError, Interrupted
    from hpctensor.model import Model
    from hpctensor.objective.losses import Loss
    from hpctensor.online import Stream, stream
    from hpctensor.tensor import Share

__all__ = [
    "Constraint",
    "InputError",
    "Interrupted",
    "Loss",
    "Model",
    "Share",
    "Stream",
    "compare",
    "fit",
    "load",
    "select_rank",
    "stream",
]

_HOMES = {
    "compare": "api",
    "fit": "api",
    "load": "api",
    "select_rank": "api",
    "stream": "online",
    "Stream": "online",
    "InputError": "errors",
    "Interrupted": "errors",
    "Model": "model",
    "Loss": "objective.losses",
    "Constraint": "cp.constraints",
    "Share": "tensor",
}


# Also in a process that never makes a call, since another may be waiting for it in one.
atexit.register(mark_exit)
limit_blas_threads()


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `hpctensor --help` does not wait for the numerical libraries.
    if name not in _HOMES:
        raise AttributeError(f"module 'hpctensor' has no attribute {name!r}")
    return getattr(import_module(f"hpctensor.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
