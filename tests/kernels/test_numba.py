"""What the contract leaves open: other processors' arithmetic, threads, and the cache of compiled code."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tierbench_kernels as tk
from tierbench_kernels.backend import Constants, Options
from tierbench_kernels.backends.numba import compiler
from tierbench_kernels.backends.numba.backend import NumbaBackend
from tierbench_kernels.backends.numba.processor import Processor, target_processor
from tierbench_kernels.problem import ConvProblem, GemmProblem
from tierbench_kernels.reference import answer, random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.checks import check, run

AVX2 = Processor("x86_64", "haswell", frozenset({"avx2"}))
NEON = Processor("aarch64", "cortex-a53", frozenset())  # its methods are plain LLVM, and run anywhere


def conv(precision, size, channels, filters, **more):
    more = {"kernel": (3, 3), "padding": (1, 2, 1, 0), **more}
    return ConvProblem(
        height=size, width=size, channels=channels, filters=filters, precision=precision, **more
    )


@pytest.mark.parametrize(
    ("processor", "precision", "variant"),
    [
        (AVX2, "int8", "avx2 pmaddwd"),
        (AVX2, "ternary", "avx2 ternary byte popcount"),
        (NEON, "int8", "neon int16 pairs"),
        (NEON, "binary", "neon binary byte popcount"),
    ],
)
def test_a_lesser_processor_is_exact_even_at_the_extremes(processor, precision, variant):
    if not processor.features <= target_processor().features:
        pytest.skip("hardware: this processor lacks AVX2")
    backend = NumbaBackend(Options(), processor)
    check(backend, conv(precision, 9, 3, 21, stride=(2, 1), batch=2))
    check(backend, conv(precision, 5, 150, 38, groups=2))
    deep = GemmProblem(m=7, n=19, k=20011, precision=precision)
    check(backend, deep)
    low, high = deep.types.weights.limits
    for weight in (low, high):
        constants = Constants(np.full(deep.weights.shape, weight, np.int8))
        result = run(backend, deep, [np.full((deep.m, deep.k), low, np.int8)], constants)
        assert np.unique(result).tolist() == [deep.k * low * weight]
    assert backend.prepare(deep, constants).variant == variant


@pytest.mark.parametrize("threads", [2, 3, 40])
@pytest.mark.parametrize(
    "problem",
    [
        GemmProblem(m=1, n=2100, k=1500),
        GemmProblem(m=301, n=130, k=520, batch=3, constant=False),
        GemmProblem(m=700, n=330, k=2100, precision="binary"),
        conv("int8", 19, 96, 140, groups=2, batch=5),
        conv("binary", 7, 250, 300, batch=31),
        conv("fp32", 70, 200, 200, groups=200),
    ],
    ids=str,
)
def test_work_that_is_shared_between_threads(problem, threads):
    before = set(threading.enumerate())
    backend = open_backend("numba", threads)
    check(backend, problem)
    assert 1 <= len(set(threading.enumerate()) - before) < threads


def test_one_layer_serves_several_callers_at_once():
    problem = GemmProblem(m=200, n=256, k=700, precision="int8")
    constants = random_operands(problem, 0)[1]
    dense = tk.Gemm(constants.weights, "int8", "numba", threads=3)
    inputs = [random_operands(problem, seed)[0][0] for seed in range(24)]
    with ThreadPoolExecutor(4) as callers:
        for x, y in zip(inputs, callers.map(dense, inputs), strict=True):
            assert answer(problem, [x], constants).mismatch(y) is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="hardware: there is no fork here")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_helpers_of_its_own():
    ones = np.ones((600, 600), np.float32)
    dense = tk.Gemm(ones, backend="numba", threads=2)
    dense(ones)
    child = os.fork()
    if child == 0:
        try:
            os._exit(0 if (dense(ones) == 600).all() and threading.active_count() == 2 else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="hardware: threads cannot be pinned here")
def test_a_helper_is_pinned_and_the_caller_is_not():
    allowed, before = os.sched_getaffinity(0), set(threading.enumerate())
    backend = open_backend("numba", 2, cpus=[min(allowed), max(allowed)])
    check(backend, GemmProblem(m=600, n=600, k=600))
    (helper,) = set(threading.enumerate()) - before
    backend._pool._executor().submit(int).result()  # it has started by now
    assert os.sched_getaffinity(helper.native_id) == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize(("precision", "bits"), [("fp32", 32), ("ternary", 2), ("binary", 1)])
def test_weights_are_packed_once_at_their_own_width(precision, bits):
    backend = open_backend("numba")
    one, many = (GemmProblem(m=m, n=64, k=256, precision=precision) for m in (1, 50))
    inputs, constants = random_operands(many, 0)
    right = answer(many, inputs, constants)
    assert backend.prepare(one, constants).weight_bytes == 64 * (256 * bits // 8 + 4)
    constants.weights[...] = 1
    assert right.mismatch(run(backend, many, inputs, constants)) is None


def test_only_the_pixels_that_a_huge_stride_meets_are_padded():
    far = 1 << 20
    image, weights = np.full((1, 1, 1, 1), 3, np.float32), np.full((1, 1, 1, 1), 2, np.float32)
    result = tk.Conv2d(weights, stride=far, padding=far, backend="numba")(image)
    assert result[0, :, :, 0].tolist() == [[0, 0, 0], [0, 6, 0], [0, 0, 0]]
    sparse = conv("fp32", 2, 1, 1, dilation=(far, far), padding=(far,) * 4)
    with pytest.raises(NotImplementedError, match="1 GiB"):
        open_backend("numba").prepare(sparse, random_operands(sparse, 0)[1])


def test_arrays_that_do_not_fit_never_reach_a_kernel():
    problem = GemmProblem(m=4, n=4, k=4)
    (x,), constants = random_operands(problem, 0)
    step = open_backend("numba").prepare(problem, constants)
    for output in (
        np.empty((3, 4), np.float32),
        np.empty((4, 4), np.int8),
        np.empty((4, 8), np.float32)[:, ::2],
    ):
        with pytest.raises(ValueError, match=r"expected an array|contiguous"):
            step.bind([x], output)


def test_a_selector_is_refused():
    with pytest.raises(ValueError, match="no selector"):
        open_backend("numba:avx2")


def test_a_disabled_compiler_is_named(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with pytest.raises(tk.UnavailableError, match="NUMBA_DISABLE_JIT"):
        open_backend("numba")


_COUNT_COMPILES = """
import json, numba, numpy as np, tierbench_kernels as tk
from numba.core import event

with event.install_recorder("numba:compile") as preparing:
    dense = tk.Gemm(np.ones((40, 3), np.int8), "binary", "numba")
with event.install_recorder("numba:compile") as calling:
    assert (dense(np.ones((9, 40), np.int8)) == 40).all()
assert not calling.buffer and not numba.config.CACHE_DIR
print(json.dumps(sorted({e.data["dispatcher"].py_func.__name__ for _, e in preparing.buffer})))
"""


def compiled_by_a_new_process(cache):
    environment = {**os.environ, "TIERBENCH_CACHE": str(cache), "NUMBA_CACHE_DIR": ""}
    return json.loads(subprocess.check_output([sys.executable, "-c", _COUNT_COMPILES], env=environment))


def test_a_new_process_loads_what_is_sound_and_compiles_what_is_damaged(tmp_path):
    check(open_backend("numba"), GemmProblem(m=1, n=1, k=1, precision="binary"))
    folder = Path(shutil.copytree(compiler._folder(), tmp_path / compiler._folder().name))
    assert compiled_by_a_new_process(tmp_path) == []

    damaged = folder / "pack_words_int8.bin"
    code = bytearray(damaged.read_bytes())
    code[len(code) // 2] ^= 1
    damaged.write_bytes(code)
    compiled = compiled_by_a_new_process(tmp_path)
    assert "pack_words" in compiled
    assert "run_tasks" not in compiled
    assert compiled_by_a_new_process(tmp_path) == []
