"""Compiles functions for a processor, in a few hundredths of a second: so nothing is kept between runs."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
from llvmlite import binding

from hpctensor.backends.cpu.code import Function

_C_TYPES: dict[str, Any] = {"int64": ctypes.c_uint64, "float64": ctypes.c_double}


@dataclass(frozen=True)
class Machine:
    """In LLVM's words."""

    triple: str
    cpu: str
    features: str
    _kernels: dict[tuple, Callable[..., float]] = field(default_factory=dict, repr=False, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False, init=False)

    @cached_property
    def vector_bytes(self) -> int:
        enabled = self.features.split(",")
        return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16

    def kernel(self, write: Callable[..., Function], *arguments: Any) -> Callable[..., float]:
        """What `write(*arguments)` writes, compiled once. It takes arrays by address, and lets other threads run."""
        with self._lock:
            if (key := (write, arguments)) not in self._kernels:
                self._kernels[key] = self._compile(write(*arguments))
            return self._kernels[key]

    def _compile(self, function: Function) -> Callable[..., float]:
        module, target = self._prepare(function)
        engine = binding.create_mcjit_compiler(module, target)
        engine.finalize_object()
        kinds = (_C_TYPES.get(kind, ctypes.c_void_p) for kind in function.parameters.values())
        compiled: Any = ctypes.CFUNCTYPE(ctypes.c_double, *kinds)(engine.get_function_address("kernel"))
        # The machine code lives as long as its engine.
        compiled.engine = engine
        return compiled

    def assembly(self, function: Function) -> str:
        module, target = self._prepare(function)
        return target.emit_assembly(module)

    def _prepare(self, function: Function) -> tuple[Any, Any]:
        target = binding.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, jit=True)
        function.module.triple = self.triple
        module = binding.parse_assembly(str(function.module))
        # Only variables are put into registers. Unrolling would add branches that short runs mispredict.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, binding.create_pass_builder(target, binding.create_pipeline_tuning_options()))
        return module, target


def address(array: np.ndarray | None) -> int:
    if array is None:
        return 0
    try:
        # A third of the time of `array.ctypes`, for an array that is contiguous, writable and not empty.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


@cache
def host() -> Machine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return Machine(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
