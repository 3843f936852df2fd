"""Compiles CUDA sources for the host and launches them under `warps.cpp`. It checks what a device would not."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache, partial
from pathlib import Path

import numpy as np

from device_guard.arrays import ADDRESSED, allocation, ndarray
from device_guard.counts import record

COMPILER = "g++"
_FOLDER = Path(__file__).parent
_BUILT = _FOLDER.parents[1] / ".pytest_cache" / "kernels"
_SANITIZERS = (
    "-fsanitize=kernel-address,alignment",
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0"),
)
# Without -fno-gnu-unique, all libraries would share the first one's shared memory.
_KERNEL_OPTIONS = ("-Og", "-fno-gnu-unique", "-nostdlib", "-x", "none")
_C_TYPES = {
    "unsigned short": np.uint16,
    "unsigned": np.uint32,
    "long long": np.int64,
    "unsigned long long": np.uint64,
    "float": np.float32,
    "double": np.float64,
}


class RawModule:
    """Takes the kernels' parameters and types from their source."""

    def __init__(self, *, code, options=()):
        self._types = _C_TYPES | {name: _C_TYPES[kind] for name, kind in re.findall(r"using (\w+) = ([a-z ]+);", code)}
        self._parameters = {
            name: [re.sub(r"const |__restrict__ ", "", each).strip().rsplit(" ", 1) for each in declared.split(",")]
            for name, declared in re.findall(r"__global__ void (?:__launch_bounds__\(\w+\) )?(\w+)\(([^)]*)\)", code)
        }
        entries = "".join(_entry(name, [kind for kind, _ in own]) for name, own in self._parameters.items())
        source = f"{_read('cuda.h')}\n{code}\n{entries}\nchar* shared_memory[] = {{__start_shared, __stop_shared}};"
        self._library = _compiled(source, *options, *_SANITIZERS, *_KERNEL_OPTIONS, _warps()._name)

    def get_function(self, name):
        return partial(self._launch, name, getattr(self._library, f"enter_{name}"))

    def _launch(self, name, entry, grid, block, arguments):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31, f"a grid of {blocks} blocks is refused by the driver"
        assert 0 < threads <= 1024
        regions = [(*(ctypes.c_size_t * 2).in_dll(self._library, "shared_memory"), True)]
        pairs = zip(self._parameters[name], arguments, strict=True)
        values = [self._passed(kind, parameter, argument, regions) for (kind, parameter), argument in pairs]
        sizes = (ctypes.c_size_t * len(values)).in_dll(self._library, f"sizes_{name}")
        assert [value.nbytes for value in values] == list(sizes), "an argument has another size than its parameter"
        record("launches", kernel=name)
        pointers, table = np.array([value.ctypes.data for value in values]), np.array(regions, np.uintp)
        fault = _warps().launch(entry, pointers.ctypes, blocks, threads, table.ctypes, len(table))
        assert fault is None, f"{name}: {fault.decode()}"

    def _passed(self, kind, name, argument, regions):
        """Returns the argument's bytes as an array, and adds the memory that it points to to the `regions`."""
        if kind.rstrip("*") not in self._types:
            assert isinstance(argument, np.ndarray) and argument.size == 1, "a struct is a host array of one element"
            regions += map(self._rows_at, ADDRESSED.keys() & np.frombuffer(argument.tobytes(), np.uint64).tolist())
            return argument
        expected = np.dtype(self._types[kind.rstrip("*")])
        if not kind.endswith("*"):
            assert isinstance(argument, np.generic) and argument.dtype == expected, f"{name} must be a {expected}"
            return np.array(argument)
        assert isinstance(argument, ndarray), f"{name} is not on the device"
        # Integers of either sign have the same bits.
        has_type = argument.dtype == expected or {argument.dtype.name, expected.name} == {"int64", "uint64"}
        assert has_type and argument.flags.c_contiguous, f"{name} must be a contiguous array of {expected}"
        start, whole = argument._host.ctypes.data, allocation(argument._host)
        # The padding behind a view may be read.
        regions += [(start, start + argument.nbytes, True), (start, whole.ctypes.data + whole.nbytes, False)]
        return np.array(start, np.uintp)

    def _rows_at(self, address):
        owner, dtype, size, is_contiguous = ADDRESSED[address]
        assert owner() is not None, "the array was freed before the launch"
        assert dtype == self._types["Real"] and is_contiguous, "rows must be contiguous, and of the kernel's type"
        return address, address + size * dtype.itemsize, True


def _entry(name, kinds):
    """Returns the source of a function that calls a kernel with a list of pointers to its arguments."""
    arguments = ", ".join(f"*({kind}*)given[{n}]" for n, kind in enumerate(kinds))
    return f"""
extern "C" __attribute__((no_sanitize_address)) void enter_{name}(void** given) {{ {name}({arguments}); }}
size_t sizes_{name}[] = {{{", ".join(f"sizeof({kind})" for kind in kinds)}}};
"""


@cache
def _warps():
    # The checked `longjmp` of some distributions refuses to change stacks.
    source = _read("warps.cpp").replace('#include "cuda.h"', _read("cuda.h"))
    library = _compiled(source, "-O2", "-U_FORTIFY_SOURCE", "-fvisibility-inlines-hidden", "-Wl,--no-as-needed", "-lm")
    library.launch.restype = ctypes.c_char_p
    return library


@cache
def _compiled(source, *options):
    """The library is kept on disk, for the other processes of a test run."""
    path = _BUILT / f"{hashlib.sha256(repr((source, options)).encode()).hexdigest()}.so"
    if not path.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_suffix(f".{os.getpid()}")
        command = [COMPILER, "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-Wl,-Bsymbolic", "-x", "c++", "-"]
        done = subprocess.run([*command, *options, "-o", partial_path], input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        partial_path.replace(path)
    # PyDLL keeps the interpreter's lock, so there is one launch at a time.
    return ctypes.PyDLL(str(path))


def _read(name):
    return (_FOLDER / name).read_text()
