"""The samplers' kernels. They draw exactly what the reference back end draws."""

from hpctensor.backends.cpu.code import DOUBLE, INTEGER, Function, Value, Variable
from hpctensor.backends.hashing import scramble


def write_draw_positions() -> Function:
    code = Function({"bound": "int64", "key": "int64", "count": "int64", "positions": "int64[]"})
    with code.loop(0, code["count"]) as draw:
        code["positions"][draw] = _below(code["bound"], code["key"], draw)
    return code.finish()


def write_draw_cells() -> Function:
    arrays = {"rows": "uint32", "odds": "float64", "starts": "int64", "rejected": "int64", "coords": "uint32"}
    code = Function(
        {name: f"{kind}[]" for name, kind in arrays.items()}
        | {"weights": "float64[]", "rejections": "int64", "key": "int64", "order": "int64", "count": "int64"}
    )
    starts, rejected = code["starts"], code["rejected"]
    with code.loop(0, code["count"]) as draw:
        weight, cell = Variable(code.constant(1.0)), Variable(code.constant(0))
        with code.loop(0, code["order"]) as mode:
            counter = mode * code["count"] + draw
            slot = starts[mode] + _below(starts[mode + 1] - starts[mode], code["key"], counter)
            row = code["coords"][counter] = code["rows"][slot]
            weight.value *= code["odds"][slot]
            cell.value = scramble(cell.value, row)
        low, length = Variable(code.constant(0)), Variable(code["rejections"])
        with code.repeat(lambda: length.value > 1):
            half = length.value >> 1
            low.value += (rejected[low.value + half] <= cell.value).choose(half, 0)
            length.value -= half
        with code.loop(0, length.value):
            weight.value *= rejected[low.value] != cell.value
        code["weights"][draw] = weight.value
    return code.finish()


def _below(bound: Value, key: Value, counter: Value) -> Value:
    return ((scramble(key, counter) >> 11).to(DOUBLE) * 2.0**-53 * bound.to(DOUBLE)).cast("fptosi", INTEGER)
