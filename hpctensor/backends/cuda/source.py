"""Specialises the CUDA sources. It needs neither CuPy nor a GPU, so that they can be compiled anywhere."""

from dataclasses import dataclass
from importlib.resources import files

from hpctensor.backends import hashing

OPTIONS = ("--std=c++17",)
THREADS = 128
BATCH = 4

_C_TYPES = {"uint16": "unsigned short", "uint32": "unsigned", "float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Variant:
    """Everything that the MTTKRP kernel is specialised for."""

    order: int
    outer_modes: int
    rank: int
    index_type: str
    data_type: str
    dtype: str
    value: str | None
    slope: str
    linear: bool
    weight_type: str | None = None

    @property
    def lanes(self) -> int:
        return min(max(1 << (self.rank - 1).bit_length(), BATCH), 32)


def mttkrp_source(variant: Variant) -> str:
    return f"""
using Real = {_C_TYPES[variant.dtype]};
using Index = {_C_TYPES[variant.index_type]};
using Datum = {_C_TYPES[variant.data_type]};
using Weight = {_C_TYPES[variant.weight_type or variant.data_type]};
constexpr int ORDER = {variant.order}, OUTER = {variant.outer_modes}, RANK = {variant.rank};
constexpr int LANES = {variant.lanes}, BATCH = {BATCH}, THREADS = {THREADS};
constexpr bool LINEAR = {int(variant.linear)}, WEIGHTED = {int(variant.weight_type is not None)};
#define inf __longlong_as_double(0x7FF0000000000000LL)
#define nan (inf - inf)
__device__ double where(bool condition, double yes, double no) {{ return condition ? yes : no; }}
__device__ double value(double x, double m, double w) {{ return {variant.value or 0}; }}
__device__ double slope(double x, double m, double w) {{ return {variant.slope}; }}
{_read("mttkrp.cu")}"""


def sampling_source() -> str:
    first, second = hashing.MULTIPLIERS
    return f"""
constexpr unsigned long long STRIDE = {hashing.STRIDE}ULL;
constexpr unsigned long long FIRST_MULTIPLIER = {first}ULL, SECOND_MULTIPLIER = {second}ULL;
{_read("sampling.cu")}"""


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text()
