"""Stand-ins for `cupy` and `cupyx`, on which the CUDA back end runs with no device.

They catch code that needs NumPy's arrays, count transfers, and run the CUDA kernels under an emulation of warps.
They say nothing of races, or of speed.
"""

import sys
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from device_guard import arrays, offered
from device_guard.counts import counting, record
from device_guard.kernels import RawModule

__all__ = ["counting", "installed"]


@contextmanager
def installed():
    """Gives the stand-in `cupy`, which is what the block imports under that name. A real CuPy is back after it."""
    outer = _set_aside()
    sys.modules.update(_MODULES)
    try:
        yield _MODULES["cupy"]
    finally:
        _set_aside()
        sys.modules.update(outer)
        arrays.ADDRESSED.clear()


def _set_aside():
    """Takes out CuPy's modules, and those of the package that have imported it."""
    return {
        name: sys.modules.pop(name)
        for name, module in list(sys.modules.items())
        if name in _MODULES or (name.startswith("hpctensor.") and {"cupy", "cupyx"} & vars(module).keys())
    }


class _Ufunc:
    def __init__(self, ufunc):
        self._ufunc = ufunc
        for method in offered.UFUNC_KEYWORDS.keys() - {"__call__"}:
            setattr(self, method, partial(arrays.apply_ufunc, ufunc, method))

    def __call__(self, *inputs, **options):
        return arrays.apply_ufunc(self._ufunc, "__call__", *inputs, **options)


class _Device:
    pci_bus_id = "0000:00:00.0"
    mem_info = 2**32, 2**32

    def __init__(self, device=0):
        self.id = device

    def use(self):
        return self

    def synchronize(self):
        record("waits")


class _Sparse:
    """A matrix of cupyx.scipy.sparse, made from one of SciPy's."""

    ndim = 2

    def __init__(self, format, matrix, place=arrays.asarray):
        matrix = matrix.asformat(format)
        assert matrix.dtype.kind in "bfc", "CuPy's sparse matrices hold no integers"
        self.format, self.shape, self.dtype, self.nnz = format, matrix.shape, matrix.dtype, matrix.nnz
        for name in ("data", "row", "col") if format == "coo" else ("data", "indices", "indptr"):
            setattr(self, name, place(getattr(matrix, name)))
        self._matrix = matrix.copy()

    def tocoo(self, copy=False):
        record("launches")
        return _Sparse("coo", self._matrix, lambda host: arrays.ndarray(host.copy()))

    def get(self, stream=None):
        for array in vars(self).values():
            if isinstance(array, arrays.ndarray):
                array.get()
        return self._matrix.copy()


def _module(name, **members):
    module = _MODULES[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None), __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(_MODULES[parent], child, module)


_MODULES = {}
_FUNCTIONS = {name: partial(arrays.call, name) for name in offered.KEYWORDS}
_module(
    "cupy",
    **{name: function for name, function in _FUNCTIONS.items() if "." not in name},
    **{name: _Ufunc(each) for name, each in vars(np).items() if isinstance(each, np.ufunc)},
    **{name: each for name, each in vars(np).items() if isinstance(each, type) and issubclass(each, np.generic)},
    **{name: getattr(np, name) for name in ("dtype", "finfo", "iinfo", "inf", "nan", "newaxis", "pi")},
    **{name: getattr(arrays, name) for name in ("ndarray", "array", "asarray", "asnumpy")},
    RawModule=RawModule,
    get_array_module=lambda *given: _MODULES["cupy"] if any(isinstance(a, arrays.ndarray) for a in given) else np,
    get_default_memory_pool=lambda: SimpleNamespace(free_bytes=lambda: 0),
)
_module("cupy.linalg", **{name[7:]: function for name, function in _FUNCTIONS.items() if name.startswith("linalg.")})
_module("cupy.cuda", Device=_Device, get_current_stream=_Device)
_module(
    "cupy.cuda.runtime",
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda device: {
        "name": b"no device: the tests' guard",
        "multiProcessorCount": 2,
        "major": 9,
        "minor": 0,
    },
)
_module("cupy.cuda.nvrtc", getSupportedArchs=lambda: (75, 80, 90))
_module("cupyx", empty_pinned=lambda shape, dtype=float: np.full(shape, np.nan, dtype))
_module("cupyx.scipy")
_module(
    "cupyx.scipy.sparse",
    coo_matrix=partial(_Sparse, "coo"),
    csr_matrix=partial(_Sparse, "csr"),
    issparse=lambda given: isinstance(given, _Sparse),
)
