"""Compiles the CUDA kernels with NVRTC, which needs no GPU."""

import ctypes
import itertools
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from hpctensor.backends.cuda.source import OPTIONS, Variant, mttkrp_source, sampling_source
from hpctensor.backends.formulas import spell
from hpctensor.objective.losses import LOSSES


@pytest.fixture(scope="module")
def compile_errors():
    spec = find_spec("nvidia")
    libraries = (
        [path for root in spec.submodule_search_locations for path in Path(root).rglob("libnvrtc*.so.*")]
        if spec
        else []
    )
    if not libraries:
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")
    for builtins in (path for path in libraries if "builtins.so" in path.name):
        ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    nvrtc = ctypes.CDLL(str(next(path for path in libraries if path.name.startswith("libnvrtc.so"))))

    def compile_errors(source):
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
        options = [option.encode() for option in (*OPTIONS, "--gpu-architecture=sm_90")]
        failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        return log.value.decode() if failed else None

    return compile_errors


@pytest.mark.slow
@pytest.mark.parametrize(("order", "outer", "rank"), [(2, 1, 1), (3, 2, 10), (3, 1, 16), (3, 0, 5), (5, 4, 50)])
def test_every_layout_and_type_compiles(compile_errors, order, outer, rank):
    kinds = [("x * m", "x", True), ("log(m)", "x / m", False), (None, "x / m", False), ("m * m", "2.0 * m", False)]
    types = itertools.product(["uint16", "uint32"], ["float32", "float64"], ["float32", "float64"])
    for names, kind in zip(types, kinds + kinds[::-1], strict=True):
        assert compile_errors(mttkrp_source(Variant(order, outer, rank, *names, *kind))) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_compiles(compile_errors, name):
    loss = LOSSES[name]().settled()
    for integrand in (loss.whole, loss.excess, loss.weighted_zero):
        formulas = spell(integrand.value), spell(integrand.slope)
        assert (
            compile_errors(mttkrp_source(Variant(3, 2, 10, "uint16", "float32", "float64", *formulas, False))) is None
        )


def test_a_formula_may_hold_infinity_and_nan(compile_errors):
    formula = spell(lambda x, m: np.where(m > 0, np.inf, np.where(m < x, -np.inf, np.nan)))
    variant = Variant(2, 1, 3, "uint16", "float32", "float64", formula, formula, False)
    assert compile_errors(mttkrp_source(variant)) is None


def test_the_samplers_compile_and_a_mistake_does_not(compile_errors):
    assert compile_errors(sampling_source()) is None
    assert "undefined" in compile_errors(sampling_source() + "__global__ void broken() { nothing(); }")
