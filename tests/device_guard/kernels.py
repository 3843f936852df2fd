"""Raw kernels, done by NumPy from the arguments of a launch. It checks what a device would silently get wrong."""

import ctypes
import math
import re
from functools import partial

import numpy as np

from device_guard.arrays import ADDRESSED, allocation, ndarray
from device_guard.counts import record
from hpctensor.backends.hashing import cell_keys, uniform

_C_TYPES = {
    "unsigned short": np.uint16,
    "unsigned": np.uint32,
    "long long": np.int64,
    "unsigned long long": np.uint64,
    "float": np.float32,
    "double": np.float64,
}


class RawModule:
    """Takes the kernels' parameters, types, constants and formulas from their source."""

    def __init__(self, *, code, options=()):
        self._code = code
        self._types = _C_TYPES | {name: _C_TYPES[kind] for name, kind in re.findall(r"using (\w+) = ([a-z ]+);", code)}
        self._constants = {name: int(number) for name, number in re.findall(r"\b([A-Z]+) = (\d+)[,;]", code)}
        formulas = re.findall(r"double (value|slope)\(double x, double m\) { return (.*); }", code)
        # NumPy has each of the C functions that a formula may call, under the same name.
        self._formulas = {name: eval(f"lambda x, m: {text}", dict(vars(np))) for name, text in formulas}

    def get_function(self, name):
        declared = re.search(rf"__global__ void (?:__launch_bounds__\(\w+\) )?{name}\(([^)]*)\)", self._code)[1]
        parameters = [re.sub(r"const |__restrict__ ", "", each).strip().rsplit(" ", 1) for each in declared.split(",")]
        return partial(self._launch, getattr(self, f"_{name}"), parameters)

    def _launch(self, kernel, parameters, grid, block, arguments):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31, f"a grid of {blocks} blocks is refused by the driver"
        assert 0 < threads <= 1024 and threads == self._constants.get("THREADS", threads)
        pairs = zip(parameters, arguments, strict=True)
        given = {name: self._checked(kind, name, argument) for (kind, name), argument in pairs}
        record("launches", kernel=kernel.__name__.lstrip("_"))
        with np.errstate(all="ignore"):
            kernel(blocks * threads, **given)

    def _checked(self, kind, name, argument):
        if kind == "Modes":
            assert isinstance(argument, np.ndarray) and argument.size == 1, "a struct is a host array of one element"
            return np.frombuffer(argument.tobytes(), np.int64).reshape(self._constants["ORDER"], 4).tolist()
        expected = np.dtype(self._types[kind.rstrip("*")])
        if not kind.endswith("*"):
            assert isinstance(argument, np.generic) and argument.dtype == expected, f"{name} must be a {expected}"
            return argument.item()
        assert isinstance(argument, ndarray), f"{name} is not on the device"
        # Integers of either sign have the same bits.
        has_type = argument.dtype == expected or {argument.dtype.name, expected.name} == {"int64", "uint64"}
        assert has_type and argument.flags.c_contiguous, f"{name} must be a contiguous array of {expected}"
        return argument._host.reshape(-1).view(expected)

    def _mttkrp(self, threads, modes, indices, data, count, padded, stretch, scale, result):
        rank, lanes, batch = (self._constants[name] for name in ("RANK", "LANES", "BATCH"))
        assert threads // lanes * stretch >= count, "the grid leaves entries out"
        assert stretch % batch == padded % batch == 0 and count <= padded == len(indices) / len(modes)
        assert count <= len(data)
        for batched in (indices, data):
            start = batched.ctypes.data - allocation(batched).ctypes.data
            assert start % 16 == 0 and start + padded * batched.itemsize <= allocation(batched).nbytes, "a batch's load"
        # The padding's rows are loaded too.
        coords = indices.reshape(len(modes), padded)
        rows = [self._at(mode[0]).reshape(-1, rank)[index][:count] for mode, index in zip(modes, coords, strict=True)]
        x, m = data[:count].astype(float), math.prod(rows).sum(axis=1, dtype=float)
        slopes = np.broadcast_to(scale * self._formulas["slope"](x, m), m.shape).astype(self._types["Real"])
        block_of_entry = np.arange(count) // (stretch * self._constants["THREADS"] // lanes)
        for n, (_, address, copies, copy_size) in enumerate(modes):
            assert copies > 0 and (address or not copy_size)
            if address:
                gradient = self._at(address).reshape(copies, copy_size // rank, rank)
                addends = math.prod(rows[:n] + rows[n + 1 :], start=slopes[:, None])
                np.add.at(gradient, (block_of_entry % copies, coords[n, :count]), addends)
        assert result.size == 1
        result += scale * np.broadcast_to(self._formulas["value"](x, m), m.shape).sum()

    def _at(self, address):
        assert address in ADDRESSED, "no device array has this address"
        owner, dtype, size, is_contiguous = ADDRESSED[address]
        assert owner() is not None, "the array was freed before the launch"
        assert dtype == self._types["Real"] and is_contiguous, "rows must be contiguous, and of the kernel's type"
        return np.frombuffer((ctypes.c_byte * (size * dtype.itemsize)).from_address(address), dtype)

    def _add_copies(self, threads, gradient, copies, count, size):
        assert threads >= size == len(gradient)
        gradient += copies.reshape(count, size).sum(axis=0, dtype=float)
        copies[:] = 0

    def _draw_positions(self, threads, bound, key, count, positions):
        assert threads >= count == len(positions)
        positions[:] = uniform(key, np.arange(count)) * bound

    def _draw_cells(self, threads, rows, odds, starts, rejected, rejected_count, key, order, count, coords, weights):
        assert threads >= count == len(weights) and len(starts) == order + 1 and len(rejected) == rejected_count
        assert (rejected[1:] >= rejected[:-1]).all(), "the rejected keys are searched by bisection"
        draws = uniform(key, np.arange(order * count)).reshape(order, count)
        slots = starts[:-1, None] + (draws * np.diff(starts)[:, None]).astype(np.int64)
        coords[:] = rows[slots].ravel()
        weights[:] = odds[slots].prod(axis=0) * ~np.isin(cell_keys(rows[slots]), rejected)
