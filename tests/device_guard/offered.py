"""What CuPy 14.0 to 14.2 offer, and how that differs from NumPy. Check CuPy's source before adding a name."""


def _by_name(table):
    return {name: value for value, names in table.items() for name in names.split()}


KEYWORDS = _by_name(
    {
        "": "argwhere array_equiv atleast_1d atleast_2d broadcast_arrays column_stack flatnonzero inner ix_ kron "
        "lexsort ndim nonzero result_type shape union1d vdot where may_share_memory shares_memory "
        "linalg.cholesky linalg.det linalg.inv linalg.slogdet linalg.solve",
        "axis": "append array_split count_nonzero expand_dims flip size split squeeze take_along_axis",
        "axis out": "compress take",
        "axis out keepdims": "all amax amin any max median min nanmax nanmin ptp",
        "axis dtype out": "cumprod cumsum",
        "axis dtype out keepdims": "argmax argmin mean nanmean nansum prod sum",
        "axis dtype out ddof keepdims": "std var",
        "axis kind": "argsort sort",
        "axis kth": "argpartition partition",
        "axis repeats": "repeat",
        "axis shift": "roll",
        "axis n prepend append": "diff",
        "axis out dtype casting": "concatenate stack",
        "dtype casting": "hstack vstack",
        "dtype order": "empty ones zeros",
        "dtype order fill_value": "full",
        "dtype order shape": "empty_like ones_like zeros_like",
        "dtype order shape fill_value": "full_like",
        "dtype": "ascontiguousarray asfortranarray identity",
        "dtype step": "arange",
        "dtype num endpoint": "linspace",
        "dtype M k": "eye",
        "dtype optimize": "einsum",
        "k": "diag tril triu",
        "offset axis1 axis2": "diagonal trace",
        "axes": "tensordot transpose",
        "axis1 axis2": "swapaxes",
        "source destination": "moveaxis",
        "order": "copy ravel reshape unravel_index",
        "mode order": "ravel_multi_index",
        "shape": "broadcast_to",
        "reps": "tile",
        "out": "dot outer",
        "out decimals": "round",
        "out a_min a_max": "clip",
        "casting where": "copyto",
        "wrap": "fill_diagonal",
        "copy nan posinf neginf": "nan_to_num",
        "rtol atol equal_nan": "allclose isclose",
        "equal_nan": "array_equal",
        "side sorter": "searchsorted",
        "assume_unique invert": "isin",
        "return_index return_inverse return_counts equal_nan": "unique",  # with an axis, it sorts in Python
        "ord axis keepdims": "linalg.norm",
        "UPLO": "linalg.eigh linalg.eigvalsh",
        "rcond": "linalg.lstsq linalg.pinv",
        "full_matrices compute_uv": "linalg.svd",
        "mode": "linalg.qr",
    }
)
"""The functions, and the keywords that each takes. `bincount` is left out: in 14.0 it overflows on long modes."""

_ALSO_METHODS = (
    "all any argmax argmin argpartition argsort copy cumprod cumsum diagonal dot max mean min nonzero partition prod "
    "ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var"
)
METHODS = {name: KEYWORDS[name] for name in _ALSO_METHODS.split()}
METHODS |= {"astype": "dtype order copy", "clip": "min max out", "flatten": "order", "view": "dtype"}

JOINS = {"column_stack", "concatenate", "hstack", "ravel_multi_index", "stack", "vstack"}
"""Their first argument is a sequence of device arrays."""

DEVICE_OPERANDS = _by_name(
    {
        0: "append arange einsum empty eye full identity ix_ linspace ones result_type zeros",
        2: "array_equal array_equiv compress dot inner isin kron linalg.lstsq linalg.solve outer take_along_axis "
        "tensordot union1d vdot",
    }
)
"""How many of the first arguments must be device arrays, where that is not one."""

UPLOADS_HOST_ARRAYS = {"allclose", "append", "diff", "einsum", "isclose", "ix_", "take"}

HIDDEN_READS = _by_name(
    {
        1: "argwhere compress flatnonzero linalg.eigh linalg.eigvalsh linalg.lstsq linalg.qr linalg.svd nanmax nanmin "
        "nonzero ravel_multi_index union1d unique",
        2: "linalg.pinv unravel_index",
    }
)
"""The reads that a function makes to size or check its result. cuSOLVER's iterations count as one."""

MISSING_UFUNCS = {"isnat", "matvec", "spacing", "vecdot", "vecmat"}
UFUNC_KEYWORDS = {
    "__call__": "out dtype casting",
    "outer": "out dtype casting",
    "at": "",
    "reduce": "axis dtype out keepdims",
    "accumulate": "axis dtype out",
    "reduceat": "",
}
UFUNCS_WITH = {"reduce": {"add", "multiply"}, "accumulate": {"add", "multiply"}, "reduceat": set()}
"""CuPy has add.reduceat, but it subtracts cumulative sums, and can be wrong in every digit."""
AT_TYPES = _by_name(
    {
        "int32 uint32 uint64 float16 float32 float64": "add",
        "int32 uint32 uint64 float32 float64": "maximum minimum",
        "int32 uint32 uint64": "bitwise_and bitwise_or bitwise_xor",
        "int32 uint32": "subtract",
    }
)
COMPARISONS = {"equal", "greater", "greater_equal", "less", "less_equal", "not_equal"}
