"""Adds chosen rows of one array to chosen rows of another, in one pass and with no copy between."""

from hpctensor.backends.cpu.code import Function


def write_add_rows(dtype: str, lanes: int) -> Function:
    sizes, indices = dict.fromkeys(("count", "width"), "int64"), dict.fromkeys(("positions", "picks"), "int64[]")
    code = Function(sizes | indices | dict.fromkeys(("target", "rows"), f"{dtype}[]"))
    target, rows = code["target"], code["rows"]
    with code.loop(0, code["count"]) as n:
        position, pick = code["positions"][n] * code["width"], code["picks"][n] * code["width"]
        for at, step in code.vector_loops(code["width"], lanes):
            target[position + at] = target.load(position + at, step) + rows.load(pick + at, step)
    return code.finish()
