"""Picks a back end. Each is imported only when it is wanted: LLVM and CuPy take a while to load."""

from importlib.util import find_spec
from typing import Any, Literal, TypeAlias

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.errors import InputError

BackendName: TypeAlias = Literal["cpu", "gpu", "numpy"]

INSTALL_ADVICE = "Install the extra hpctensor[cuda13], or hpctensor[cuda12] for a V100 or a driver of CUDA 12."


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
        return f"CuPy is not installed. {INSTALL_ADVICE}"
    try:
        import cupy

        reason = "" if cupy.cuda.runtime.getDeviceCount() else "no device is visible"
    except (ImportError, RuntimeError) as error:
        reason = _one_line(error)
    if reason:
        return (
            f"CuPy finds no usable GPU ({reason}). Ask the scheduler for one, check CUDA_VISIBLE_DEVICES, and install "
            f"the NVIDIA driver. {INSTALL_ADVICE}"
        )
    return _compiler_obstacle(cupy.cuda)


def _compiler_obstacle(cuda: Any) -> str | None:
    """A V100 runs under the driver of CUDA 13, but that version's NVRTC compiles nothing for it."""
    try:
        oldest = min(cuda.nvrtc.getSupportedArchs())
    except RuntimeError as error:
        return f"CuPy cannot load NVRTC ({_one_line(error)}). {INSTALL_ADVICE}"
    for device in map(cuda.runtime.getDeviceProperties, range(cuda.runtime.getDeviceCount())):
        if 10 * device["major"] + device["minor"] < oldest:
            return (
                f"the {device['name'].decode()} has compute capability {device['major']}.{device['minor']}, and the "
                f"installed NVRTC needs {oldest / 10}. For a V100 or P100, uninstall CuPy and install the extra "
                "hpctensor[cuda12], whatever the driver's version."
            )
    return None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
