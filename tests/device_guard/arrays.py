"""An array that holds its numbers in NumPy, and refuses and counts as CuPy's does."""

import weakref
from functools import partial
from numbers import Number
from operator import attrgetter
from types import SimpleNamespace

import numpy as np

from device_guard import offered
from device_guard.counts import record

ADDRESSED = {}
"""For each address that was asked for: a weak reference to its allocation, and the array's type, size and layout."""


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("_host",)
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None
    device = SimpleNamespace(id=0)

    def __init__(self, host):
        if host.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host = host

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags", "T", "mT"):
            return _wrapped(getattr(self._host, name))
        if name in offered.METHODS:
            return partial(_call, name, getattr(np.ndarray, name), offered.METHODS[name], self)
        raise AttributeError(f"a CuPy array has no attribute {name!r}")

    @property
    def data(self):
        host = self._host
        ADDRESSED[host.ctypes.data] = weakref.ref(allocation(host)), host.dtype, host.size, host.flags.c_contiguous
        return SimpleNamespace(ptr=host.ctypes.data)

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__

    def get(self, stream=None, order="C", out=None, blocking=True):
        record("reads", self.nbytes)
        if out is None:
            return self._host.copy(order)
        _require(isinstance(out, np.ndarray) and out.flags.forc, "get needs a contiguous NumPy array as `out`")
        _require((out.shape, out.dtype) == (self.shape, self.dtype), "`out` must have the array's shape and dtype")
        out[...] = self._host
        return out

    def set(self, arr, stream=None):
        _require(isinstance(arr, np.ndarray) and self.flags.forc, "set copies a NumPy array to a contiguous array")
        _require((arr.shape, arr.dtype) == (self.shape, self.dtype), "set needs the array's shape and dtype")
        record("uploads", arr.nbytes)
        self._host[...] = arr

    def fill(self, value):
        _require(np.ndim(value) == 0, "an array cannot be used for fill")
        self[...] = value

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __repr__(self):
        return f"<device {self._host!r}>"

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def __deepcopy__(self, memo=None):
        return self.copy()

    __copy__ = __deepcopy__

    def _stay_on_the_device(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    # Stricter than CuPy in the last three, which are mpi4py's ways to an array: rows have to be staged.
    __array__ = __reduce__ = __dlpack__ = __dlpack_device__ = _stay_on_the_device

    def __getitem__(self, key):
        key, is_advanced = _index(self, key)
        if is_advanced:
            record("launches")
        return _wrapped(self._host[key])

    def __setitem__(self, key, value):
        key, is_advanced = _index(self, key)
        if not isinstance(value, ndarray) and np.ndim(value):
            _require(is_advanced, "a host array cannot be assigned to a slice of a device array")
            value = asarray(value)
        record("launches")
        if isinstance(value, ndarray) and not is_advanced:
            _require(not _overlap_in_a_copy(self._host[key], value._host), "CuPy copies overlapping arrays by memcpy")
        with np.errstate(all="ignore"):
            self._host[key] = _unwrapped(value)
        if isinstance(value, ndarray) and is_advanced and not np.may_share_memory(self._host, value._host):
            wanted = np.broadcast_to(value._host.astype(self.dtype), self._host[key].shape)
            _require(np.array_equal(self._host[key], wanted, True), "of several values for one place, any may win")

    def __imatmul__(self, other):
        return NotImplemented

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if not all(isinstance(each, ndarray | np.ndarray | np.generic | Number) for each in inputs):
            return NotImplemented
        if ufunc.__name__ in offered.COMPARISONS:
            inputs = [each.item() if isinstance(each, np.ndarray) and not each.ndim else each for each in inputs]
        return apply_ufunc(ufunc, method, *inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return call(name, *arguments, **options) if name in offered.KEYWORDS else NotImplemented


def array(obj, dtype=None, copy=True, order="K", *, ndmin=0, blocking=False):
    leaves = list(_leaves(obj))
    if any(isinstance(leaf, ndarray) for leaf in leaves):
        _require(all(isinstance(leaf, ndarray) for leaf in leaves), "a list mixes device arrays with host values")
        host = np.array(_unwrapped(obj), dtype, copy=copy, order=order, ndmin=ndmin)
        if isinstance(obj, ndarray) and host is obj._host:
            return obj
        record("launches")
    else:
        host = np.array(obj, dtype, order=order, ndmin=ndmin)
        # A single number travels as a kernel's argument.
        record("uploads" if host.ndim else "launches", host.nbytes)
    if blocking:
        record("waits")
    return ndarray(host)


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order or "K", blocking=blocking)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(order=order, out=out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def call(name, *arguments, **options):
    """Does what `cupy.<name>` does."""
    return _call(name, attrgetter(name)(np), offered.KEYWORDS[name], *arguments, **options)


def apply_ufunc(ufunc, method, *inputs, **options):
    name = ufunc.__name__
    _require(name not in offered.MISSING_UFUNCS, f"CuPy has no {name}")
    _require(name in offered.UFUNCS_WITH.get(method, [name]), f"CuPy has no {name}.{method}")
    _require_keywords(name, options, offered.UFUNC_KEYWORDS[method])
    if method == "at":
        target, key, values = inputs
        _require(isinstance(target, ndarray), f"{name}.at cannot write to a host array")
        _require(target.dtype.name in offered.AT_TYPES.get(name, "").split(), f"CuPy has no {name}.at for this dtype")
        values = asarray(values, target.dtype) if np.ndim(values) else values
        return _run(ufunc.at, (target, _index(target, key)[0], values), {})
    out = options.get("out")
    for operand in (*inputs, *(out if isinstance(out, tuple) else [out])):
        _require(isinstance(operand, ndarray | np.generic | Number | None), f"{name}: unsupported {type(operand)}")
    result = _run(getattr(ufunc, method), inputs, options)
    for each in result if isinstance(result, tuple) else [result]:
        _flush_subnormals(each._host)
    return result if out is None else out[0] if isinstance(out, tuple) else out


def _flush_subnormals(host):
    """CuPy compiles every kernel with -ftz=true, which concerns single precision only."""
    if host.dtype == np.float32:
        host[abs(host) < np.finfo(np.float32).tiny] *= 0


def allocation(host):
    return host.base if isinstance(host.base, np.ndarray) else host


def _call(name, function, keywords, *arguments, **options):
    _require_keywords(name, options, keywords)
    if name in offered.UPLOADS_HOST_ARRAYS:
        arguments = [asarray(each) if isinstance(each, np.ndarray | list) else each for each in arguments]
        options = {key: asarray(each) if isinstance(each, np.ndarray | list) else each for key, each in options.items()}
    if name in ("split", "array_split"):
        arguments = arguments[0], np.asarray(_read_numbers(arguments[1])).tolist(), *arguments[2:]
    operands = arguments[0] if name in offered.JOINS else arguments[: offered.DEVICE_OPERANDS.get(name, 1)]
    _require(all(isinstance(each, ndarray) for each in operands), f"{name} takes device arrays only")
    for leaf in _leaves([*arguments, *options.values()] if name != "result_type" else []):
        _require(not isinstance(leaf, np.ndarray), f"{name} cannot mix host and device arrays")
    for _ in range(offered.HIDDEN_READS.get(name, 0) + _more_reads(name, arguments, options)):
        record("reads", 8)
    _check_special_cases(name, arguments, options)
    if name.endswith("_like") and not options.get("shape"):
        options.pop("shape", None)  # CuPy takes 0 and () for no shape at all.
    if name == "take":
        options["mode"] = "wrap"
        arguments = arguments[0], np.asarray(_unwrapped(arguments[1])).astype(np.intp), *arguments[2:]
    try:
        result = _run(function, arguments, options)
    except np.linalg.LinAlgError:
        if name not in ("linalg.solve", "linalg.inv", "linalg.cholesky") or len(set(arguments[0].shape[-2:])) > 1:
            raise
        return arguments[-1] * np.nan  # CuPy does not wait to learn of a singular matrix.
    if name in ("empty", "empty_like"):
        result._host[...] = np.nan if result.dtype.kind == "f" else 113
    if name in ("count_nonzero", "allclose", "array_equal", "array_equiv") and not isinstance(result, ndarray):
        return ndarray(np.array(result))
    return result


def _more_reads(name, arguments, options):
    if name == "unique":
        return 2 * bool(options.get("return_counts")) + bool(options.get("return_index"))
    if name == "repeat":
        return not isinstance(arguments[1] if arguments[1:] else options["repeats"], Number)
    return name == "where" and len(arguments) == 1


def _check_special_cases(name, arguments, options):
    first, second = [*arguments, None][:2]
    _require(options.get("kind") in (None, "stable"), "kind can only be None or 'stable'")
    if name == "searchsorted":
        _require(isinstance(second, ndarray | int | float), "searchsorted looks for a device array or a Python number")
    elif name in ("where", "clip", "copyto"):
        _require(not any(isinstance(each, list | tuple) for each in arguments), f"{name} takes no lists")
    elif name == "linalg.solve":
        _require(second.ndim == 1 or first.shape[:-1] == second.shape[:-1], "solve does not broadcast its operands")


def _run(function, arguments, options):
    # A device raises no floating-point warnings.
    with np.errstate(all="ignore"):
        result = function(*_unwrapped(arguments), **{key: _unwrapped(each) for key, each in options.items()})
    source = arguments[0] if arguments and isinstance(arguments[0], ndarray) else None
    if isinstance(result, np.ndarray) and source is not None and "out" not in options:
        if result is source._host:
            return source
        if allocation(result) is allocation(source._host):
            return ndarray(result)
    if function in (np.ndarray.sort, np.ndarray.partition):
        _require(source.flags.c_contiguous, "CuPy sorts only contiguous arrays in place")
    if function not in (np.shape, np.ndim, np.size, np.result_type, np.split, np.array_split):
        record("launches")
    return _wrapped(result)


def _index(target, key):
    """NumPy's key for it, and whether that has arrays. Those wrap around, where NumPy would raise an IndexError."""
    parts = [_index_part(part) for part in (key if isinstance(key, tuple) else [key])]
    if not any(part is ... for part in parts):
        parts.append(...)  # so that one element is a view too
    widths = [part.ndim if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    axis = 0
    for n, (part, width) in enumerate(zip(parts, widths, strict=True)):
        if _is_mask(part):
            record("reads", 8)
        elif isinstance(part, np.ndarray) and axis < target.ndim and target.shape[axis]:
            parts[n] = np.asarray(part.astype(np.intp, casting="same_kind") % target.shape[axis])
        axis += target.ndim - sum(widths) if part is ... else width
    return tuple(parts), any(isinstance(part, np.ndarray) for part in parts)


def _index_part(part):
    if isinstance(part, slice):
        return slice(*map(_read_numbers, (part.start, part.stop, part.step)))
    if isinstance(part, list | tuple | range):
        return asarray(part, None if len(part) else np.intp)._host
    return asarray(part)._host if isinstance(part, np.ndarray | ndarray) else part


def _overlap_in_a_copy(target, source):
    are_alike = (target.shape, target.strides, target.dtype) == (source.shape, source.strides, source.dtype)
    is_shifted = target.ctypes.data != source.ctypes.data
    return are_alike and target.flags.c_contiguous and is_shifted and np.may_share_memory(target, source)


def _is_mask(part):
    return isinstance(part, np.ndarray) and part.dtype == bool


def _read_numbers(item):
    return item.tolist() if isinstance(item, ndarray) else item


def _leaves(item):
    if isinstance(item, list | tuple):
        for each in item:
            yield from _leaves(each)
    else:
        yield item


def _unwrapped(item):
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map(_unwrapped, item))
    return item._host if isinstance(item, ndarray) else item


def _wrapped(item):
    """A reduction gives an array with no axes, where NumPy gives a scalar."""
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(map(_wrapped, item))
    return ndarray(np.asarray(item)) if isinstance(item, np.ndarray | np.generic) else item


def _require_keywords(name, options, keywords):
    for key in options:
        _require(key in keywords.split(), f"CuPy's {name} has no keyword {key!r}")


def _require(condition, complaint):
    if not condition:
        raise TypeError(complaint)
