"""Writes a function for LLVM with Python's own operators. Running the Python records what the function will do."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial, partialmethod, reduce
from typing import Any

from llvmlite import ir

INTEGER, DOUBLE, _BIT, _INT32 = ir.IntType(64), ir.DoubleType(), ir.IntType(1), ir.IntType(32)
TYPES = {
    "uint16": ir.IntType(16),
    "uint32": _INT32,
    "int64": INTEGER,
    "float32": ir.FloatType(),
    "float64": DOUBLE,
}
_BITS_OF_ROOT_HALF, _BITS_OF_ONE = 0x3FE6A09E667F3BCD, 0x3FF0000000000000
_MANTISSA_BITS = 52
_SERIES_TERMS = 10
# With |r| <= log(2) / 2, the next term is below 2^-57. Beyond the bound, the result is 0 or infinite.
_EXP_TERMS, _EXP_BOUND = 14, 750.0
# Cody and Waite's split: the first part has 32 bits, so its product with k is exact.
_LOG_2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LOG_2_LOW = float(Decimal(2).ln() - Decimal(_LOG_2_HIGH))


class Value:
    """A number, or a SIMD vector of them. Integers have 64 bits, and no sign."""

    __array_ufunc__ = None

    def __init__(self, builder: ir.IRBuilder, node: Any) -> None:
        self.builder, self.node = builder, node
        self.lanes: int = getattr(node.type, "count", 0)
        self.scalar: Any = getattr(node.type, "element", node.type)

    def emit(self, instruction: str, *operands: Any, **options: Any) -> "Value":
        nodes = (operand.node if isinstance(operand, Value) else operand for operand in operands)
        return Value(self.builder, getattr(self.builder, instruction)(*nodes, **options))

    def like(self, other: Any) -> "Value":
        """The other as a value, with this one's type if it is a Python number."""
        if isinstance(other, Value):
            return other
        number = self.scalar(int(other) if isinstance(self.scalar, ir.IntType) else float(other))
        return Value(self.builder, self.node.type([number] * self.lanes) if self.lanes else number)

    def cast(self, instruction: str, scalar: Any) -> "Value":
        return self.emit(instruction, self, ir.VectorType(scalar, self.lanes) if self.lanes else scalar)

    def to(self, scalar: Any) -> "Value":
        """As a floating-point number."""
        if isinstance(self.scalar, ir.IntType):
            return self.cast("uitofp", scalar)
        return self.cast("fpext" if scalar == DOUBLE else "fptrunc", scalar)

    def choose(self, yes: "Value", no: Any) -> "Value":
        return self.emit("select", self, yes, yes.like(no))

    def spread(self, lanes: int) -> "Value":
        first = self.emit("insert_element", ir.VectorType(self.scalar, lanes)(ir.Undefined), self, _INT32(0))
        return first._shuffled([0] * lanes)

    def lane(self, number: int) -> "Value":
        return self.emit("extract_element", self, _INT32(number))

    def with_lane(self, number: int, value: "Value") -> "Value":
        return self.emit("insert_element", self, value, _INT32(number))

    def total(self) -> "Value":
        """The sum of its lanes."""
        if (half := self.lanes // 2) == 0:
            return self.lane(0)
        return (self._shuffled(range(half)) + self._shuffled(range(half, 2 * half))).total()

    def _shuffled(self, lanes: Any) -> "Value":
        return self.emit("shuffle_vector", self, self, ir.VectorType(_INT32, len(lanes))(list(lanes)))

    def _numbers(self, other: Any) -> tuple["Value", "Value"]:
        """A comparison's result counts as 0 or 1."""
        left = self.to(DOUBLE) if self.scalar == _BIT else self
        right = left.like(other)
        return left, right.to(DOUBLE) if right.scalar == _BIT else right

    def _arithmetic(self, instruction: str, other: Any, reflected: bool = False) -> Any:
        left, right = self._numbers(other)[:: -1 if reflected else 1]
        if isinstance(left.scalar, ir.IntType):
            return self.emit(instruction, left, right)
        return self.emit(f"f{instruction}", left, right, flags=("contract",))

    def _comparison(self, sign: str, other: Any) -> Any:
        left, right = self._numbers(other)
        for_floats = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        return self.emit("icmp_unsigned" if isinstance(left.scalar, ir.IntType) else for_floats, sign, left, right)

    def __neg__(self) -> "Value":
        return self * -1

    __add__ = __radd__ = partialmethod(_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "mul")
    __sub__, __rsub__ = partialmethod(_arithmetic, "sub"), partialmethod(_arithmetic, "sub", reflected=True)
    __truediv__, __rtruediv__ = partialmethod(_arithmetic, "div"), partialmethod(_arithmetic, "div", reflected=True)
    __and__, __xor__ = partialmethod(_arithmetic, "and_"), partialmethod(_arithmetic, "xor")
    __rshift__ = partialmethod(_arithmetic, "lshr")
    __lt__, __le__ = partialmethod(_comparison, "<"), partialmethod(_comparison, "<=")
    __gt__, __ge__ = partialmethod(_comparison, ">"), partialmethod(_comparison, ">=")
    __eq__, __ne__ = partialmethod(_comparison, "=="), partialmethod(_comparison, "!=")


class Memory:
    """An array, whose bounds nothing checks. A number that is read from it is widened to 64 bits."""

    def __init__(self, builder: ir.IRBuilder, start: Any, scalar: Any) -> None:
        self._builder, self._start, self.scalar = builder, start, scalar

    def __getitem__(self, index: Any) -> Value:
        value = self.load(index, 0)
        return value.cast("zext", INTEGER) if isinstance(self.scalar, ir.IntType) else value.to(DOUBLE)

    def __setitem__(self, index: Any, value: Value) -> None:
        narrowed = value.cast("trunc", self.scalar) if isinstance(self.scalar, ir.IntType) else value
        self._builder.store(narrowed.node, self._address(index), align=1)

    def load(self, index: Any, lanes: int) -> Value:
        kind = ir.VectorType(self.scalar, lanes) if lanes else self.scalar
        return Value(self._builder, self._builder.load(self._address(index), typ=kind, align=1))

    def prefetch(self, index: Any) -> None:
        read, keep_close, data = _INT32(0), _INT32(3), _INT32(1)
        call(self._builder, "llvm.prefetch.p0", ir.VoidType(), self._address(index), read, keep_close, data)

    def _address(self, index: Any) -> Any:
        offset = index.node if isinstance(index, Value) else INTEGER(index)
        return self._builder.gep(self._start, [offset], inbounds=True, source_etype=self.scalar)


class Variable:
    """A value that a loop changes."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(first.node.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.node, self._slot)


class Function:
    """It returns a float64. A parameter's type is a key of `TYPES`, with `[]` after it for an array."""

    def __init__(self, parameters: dict[str, str]) -> None:
        self.module, self.parameters = ir.Module(), parameters
        kinds = [ir.PointerType() if kind.endswith("[]") else TYPES[kind] for kind in parameters.values()]
        function = ir.Function(self.module, ir.FunctionType(DOUBLE, kinds), "kernel")
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        self._arguments = {
            name: Memory(builder, node, TYPES[kind[:-2]]) if kind.endswith("[]") else Value(builder, node)
            for (name, kind), node in zip(parameters.items(), function.args, strict=True)
        }

    def __getitem__(self, parameter: str) -> Any:
        return self._arguments[parameter]

    def constant(self, number: float) -> Value:
        return Value(self._builder, INTEGER(number) if isinstance(number, int) else DOUBLE(number))

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        builder = self._builder
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(condition().node, body, after)
        builder.position_at_end(body)
        yield
        builder.cbranch(condition().node, body, after)
        builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Any, stop: Value, step: int = 1) -> Iterator[Value]:
        counter = Variable(stop.like(start))
        with self.repeat(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def vector_loops(self, length: Value, lanes: int) -> Iterator[tuple[Value, int]]:
        """Yields the position and the lanes of a loop over whole vectors, and then of one over what is left."""
        whole = length & -lanes
        for start, stop, step in ((0, whole, lanes), (whole, length, 1)):
            with self.loop(start, stop, step) as at:
                yield at, step

    def finish(self, result: Value | None = None) -> "Function":
        self._builder.ret(DOUBLE(0) if result is None else result.node)
        return self


def call(builder: ir.IRBuilder, name: str, returns: Any, *arguments: Any) -> Any:
    """A function of LLVM's, or of the C library's."""
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


def product(factors: Any) -> Any:
    return reduce(operator.mul, factors)


def evaluate(formula: str, x: Value, m: Value, w: Value | None = None) -> Value:
    """Computes a formula that `formulas.spell` wrote, for numbers or for vectors."""

    def with_values(function: Callable[..., Value]) -> Callable[..., Value]:
        return lambda *arguments: function(*(m.like(argument).to(DOUBLE) for argument in arguments))

    names: dict[str, Any] = {name: with_values(function) for name, function in _FUNCTIONS.items()}
    return m.like(eval(formula, names | {"x": x, "m": m, "w": w, "inf": math.inf, "nan": math.nan})).to(DOUBLE)


def _log(x: Value) -> Value:
    """In line, since the C library's takes one number at a time, and costs as much as the rest of a Poisson pass."""
    is_subnormal = x < 2.0**-1022
    # x = 2^exponent * mantissa, with the mantissa between the square roots of 1/2 and 2.
    bits = is_subnormal.choose(x * 2.0**_MANTISSA_BITS, x).cast("bitcast", INTEGER) + (
        _BITS_OF_ONE - _BITS_OF_ROOT_HALF
    )
    mantissa = ((bits & (2**_MANTISSA_BITS - 1)) + _BITS_OF_ROOT_HALF).cast("bitcast", DOUBLE)
    exponent = (bits >> _MANTISSA_BITS).to(DOUBLE) - is_subnormal.choose(x.like(1023 + _MANTISSA_BITS), 1023)
    # log(mantissa) = 2 artanh(s) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
    s = (mantissa - 1) / (mantissa + 1)
    series, square = x.like(0), s * s
    for term in reversed(range(_SERIES_TERMS)):
        series = series * square + 2 / (2 * term + 1)
    ordinary = (x < math.inf).choose(exponent * math.log(2) + s * series, x)
    return (x > 0).choose(ordinary, (x == 0).choose(x.like(-math.inf), math.nan))


def _log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _log(rounded) + (_intrinsic("fabs", x) < 1).choose(lost, 0)


def _exp(x: Value) -> Value:
    """In line, as `_log` is: exp(x) = 2^k exp(r), for the whole k nearest to x / log 2, and Taylor's series in r."""
    bounded = (x > _EXP_BOUND).choose(x.like(_EXP_BOUND), (x < -_EXP_BOUND).choose(x.like(-_EXP_BOUND), x))
    k = _intrinsic("rint", bounded * (1 / math.log(2)))
    r = _intrinsic("fmuladd", k, x.like(-_LOG_2_LOW), _intrinsic("fmuladd", k, x.like(-_LOG_2_HIGH), bounded))
    # The even and the odd terms apart, which halves the chain of dependent operations.
    even, odd, square = x.like(0), x.like(0), r * r
    for term in reversed(range(0, _EXP_TERMS, 2)):
        even = even * square + 1 / math.factorial(term)
        odd = odd * square + 1 / math.factorial(term + 1)
    # In two factors, since 2^k alone may overflow or be subnormal where the result is not.
    half = _intrinsic("floor", k * 0.5)
    return (even + odd * r) * _power_of_two(half) * _power_of_two(k - half)


def _power_of_two(k: Value) -> Value:
    """For a whole k from -1022 to 1023. Beside 2^52, a whole number stands in the low bits of the mantissa."""
    biased = (k + (2.0**_MANTISSA_BITS + 1023)).cast("bitcast", INTEGER)
    return (biased * 2**_MANTISSA_BITS).cast("bitcast", DOUBLE)


def _intrinsic(name: str, *arguments: Value) -> Value:
    first = arguments[0]
    full_name = f"llvm.{name}.{f'v{first.lanes}' if first.lanes else ''}f64"
    return Value(first.builder, call(first.builder, full_name, first.node.type, *(each.node for each in arguments)))


def _from_library(name: str, x: Value) -> Value:
    if not x.lanes:
        return Value(x.builder, call(x.builder, name, DOUBLE, x.node))
    result = x
    for lane in range(x.lanes):
        result = result.with_lane(lane, _from_library(name, x.lane(lane)))
    return result


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "where": lambda condition, yes, no: (condition != 0).choose(yes, no),
    "fmax": lambda a, b: (a < b).choose(b, a),
    "fmin": lambda a, b: (b < a).choose(b, a),
    **{name: partial(_intrinsic, name) for name in ("fabs", "sqrt", "pow")},
    **{name: partial(_from_library, name) for name in ("expm1", "tanh")},
}
