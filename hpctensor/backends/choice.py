"""Picks a back end. Each is imported only when it is wanted: LLVM and CuPy take a while to load."""

from importlib.util import find_spec
from typing import Literal, TypeAlias

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.errors import InputError

BackendName: TypeAlias = Literal["cpu", "gpu", "numpy"]


def make_backend(name: BackendName, dtype: str, threads: int = 1, index_on_node: int = 0) -> Backend:
    if name == "numpy":
        from hpctensor.backends.reference import NumpyBackend

        return NumpyBackend(np.dtype(dtype))
    if name == "cpu":
        from hpctensor.backends.cpu.backend import CpuBackend

        return CpuBackend(np.dtype(dtype), threads)
    if obstacle := gpu_obstacle():
        raise InputError(f"backend: gpu cannot run, because {obstacle}")
    from hpctensor.backends.cuda.backend import CudaBackend

    return CudaBackend(np.dtype(dtype), index_on_node)


def gpu_obstacle() -> str | None:
    """Why the GPU back end cannot run here, and what to do about it."""
    if find_spec("cupy") is None:
        return "CuPy is not installed. Install the extra hpctensor[cuda12] or hpctensor[cuda13], to suit the driver."
    try:
        import cupy

        reason = "" if cupy.cuda.runtime.getDeviceCount() else "no device is visible"
    except (ImportError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
    if reason:
        return (
            f"CuPy finds no usable GPU ({reason}). Ask the scheduler for one, check CUDA_VISIBLE_DEVICES, and install "
            "the NVIDIA driver and the extra that suits it: hpctensor[cuda12] or hpctensor[cuda13]."
        )
    return None
