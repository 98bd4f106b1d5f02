"""What is particular to the Cython backend. test_contract.py holds it to the rest."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tierbench_kernels as tk
from tierbench_kernels.backend import Constants
from tierbench_kernels.backends.cython import _driver
from tierbench_kernels.backends.cython.sets import nearest_set
from tierbench_kernels.backends.native import _native
from tierbench_kernels.problem import MAX_WINDOW_STEP, ConvProblem, GemmProblem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.checks import check, run

PRECISIONS = ["fp32", "int8", "ternary", "binary"]
threaded = pytest.mark.skipif(not _driver.THREADED, reason="built without OpenMP")


def prepare(problem, spec="cython"):
    return open_backend(spec).prepare(problem, random_operands(problem, seed=1)[1])


def python(program):
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_the_selector_comes_before_the_variable(monkeypatch):
    best = _native.instruction_sets()[-1]
    monkeypatch.delenv("TIERBENCH_ISA", raising=False)
    assert open_backend("cython").isa == nearest_set(best)
    monkeypatch.setenv("TIERBENCH_ISA", "portable")
    assert open_backend("cython").isa == "portable"
    assert open_backend(f"cython:{best}").isa == nearest_set(best)


def test_a_bad_selector_is_named():
    with pytest.raises(ValueError, match="cython:mmx: no such instruction set"):
        open_backend("cython:mmx")
    absent = "avx2" if "neon" in _native.instruction_sets() else "neon"
    with pytest.raises(tk.UnavailableError, match=f"cython:{absent}"):
        open_backend(f"cython:{absent}")


def test_threads_are_refused_without_openmp(monkeypatch):
    monkeypatch.setattr(_driver, "THREADED", False)
    open_backend("cython", 1)
    with pytest.raises(tk.UnavailableError, match="without OpenMP"):
        open_backend("cython", 2)


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("precision", PRECISIONS)
def test_weight_bytes_are_those_stored(isa, precision):
    problem = GemmProblem(m=1, n=256, k=256, precision=precision)
    step = prepare(problem, f"cython:{isa}")
    offsets = 0 if precision == "fp32" else 4 * problem.n
    assert step.variant.startswith(f"{nearest_set(isa)} ")
    assert step.weight_bytes == problem.weight_bytes * (2 if "vpshufb" in step.variant else 1) + offsets


def test_weights_are_packed_once_for_every_m():
    constants = Constants(np.ones((70, 40), np.int8))
    for m, threads in [(1, 1), (500, 1 + _driver.THREADED)]:
        open_backend("cython", threads).prepare(GemmProblem(m=m, n=40, k=70, precision="int8"), constants)
    assert len(constants._packed) == 1


def test_narrow_layers_get_their_own_methods():
    shape = {"height": 9, "width": 9, "kernel": (7, 7), "filters": 32, "precision": "binary"}
    assert prepare(ConvProblem(channels=3, **shape)).variant.endswith("folded")
    assert prepare(ConvProblem(channels=32, groups=32, **shape)).variant.endswith("lanewise")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_padding_that_no_tap_meets_is_never_staged(precision):
    far = MAX_WINDOW_STEP
    shape = {"height": 3, "width": 4, "channels": 5, "filters": 6, "kernel": (3, 3), "padding": (far,) * 4}
    problem = ConvProblem(dilation=(far, far), precision=precision, **shape)
    (image,), constants = random_operands(problem, seed=1)
    result = run(open_backend("cython"), problem, [image], constants)
    np.testing.assert_allclose(result, image.astype(float) @ constants.weights[1, 1], atol=1e-5)


def test_an_array_of_the_wrong_size_is_refused():
    step = prepare(GemmProblem(m=4, n=4, k=4))
    right, wrong = np.zeros((4, 4), np.float32), np.zeros((3, 4), np.float32)
    for x, out in [(wrong, right), (right, wrong)]:
        with pytest.raises(ValueError, match="64 bytes, not 48"):
            step.bind([x], out)()


@threaded
def test_more_threads_than_processors():
    backend = open_backend("cython", 4 * os.cpu_count() + 1)
    check(backend, GemmProblem(m=200, n=150, k=900, batch=2, constant=False, precision="int8"))


@threaded
def test_one_layer_serves_several_python_threads():
    rng = np.random.default_rng(0)
    weights, *inputs = rng.integers(-128, 128, (13, 300, 300), np.int8)
    layer = tk.Gemm(weights, "int8", "cython", threads=2)
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(layer, inputs), strict=True):
            np.testing.assert_array_equal(y, x.astype(float) @ weights)


@threaded
def test_a_threaded_layer_works_on_both_sides_of_a_fork():
    python("""
import os, signal
import numpy as np
import tierbench_kernels as tk

x = np.ones((256, 256), np.float32)
layer = tk.Gemm(x, backend="cython", threads=2)
layer(x)
child = os.fork()
signal.alarm(60)
assert (layer(x) == 256).all()
assert not child or os.waitpid(child, 0)[1] == 0
""")


@pytest.mark.skipif(sys.platform != "linux", reason="hardware: maps a guard page through libc")
def test_no_array_is_read_or_written_past_its_end():
    python("""
import ctypes, mmap
import numpy as np
from tierbench_kernels.backends.native import _native
from tierbench_kernels.problem import ConvProblem, GemmProblem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.registry import open_backend

def guarded(values):
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy

for isa in _native.instruction_sets():
    for precision in ("fp32", "int8", "ternary", "binary"):
        image = dict(height=9, width=9, channels=6, filters=6, kernel=(3, 3), precision=precision)
        problems = [GemmProblem(m=7, n=5, k=k, constant=False, precision=precision) for k in (1, 33, 65)]
        for problem in problems + [ConvProblem(groups=groups, **image) for groups in (1, 2, 6)]:
            inputs, constants = random_operands(problem, seed=1)
            output = guarded(np.zeros(problem.output.shape, problem.output.element.dtype))
            open_backend(f"cython:{isa}").prepare(problem, constants).bind([*map(guarded, inputs)], output)()
""")
