"""The contract, held against the `cuda` backend's real kernels and launches on the emulator."""

import dataclasses
import os
from functools import cache

import pytest

from cuda_emulator import SM_75, SM_80, EmulatedGpu
from tierbench_kernels.backend import PACKED, Format, Options
from tierbench_kernels.backends.cuda import bit_mma, cupy_gpu, probes
from tierbench_kernels.backends.cuda.backend import KERNELS, CudaBackend
from tierbench_kernels.problem import (
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    Epilogue,
    GemmProblem,
    NormProblem,
    PoolProblem,
    TransposeProblem,
)
from tierbench_kernels.testing import Contract
from tierbench_kernels.testing.checks import check
from tierbench_kernels.testing.problems import conv

# The contract opens a backend with 1 thread and with 3. A card ignores that, so here it picks the card: a
# narrow one with 1-bit tensor cores that any problem fills, or a wide one without, where sums are split.
NARROW, WIDE = dataclasses.replace(SM_80, multiprocessors=1), dataclasses.replace(SM_75, multiprocessors=14)
CARDS = (WIDE, NARROW) if os.environ.get("TIERBENCH_SWAP_CARDS") else (NARROW, WIDE)
SOLVERS = set(KERNELS) - {*probes.KERNELS, *cupy_gpu.KERNELS}


@cache
def backend_on(card):
    return CudaBackend(Options(), EmulatedGpu(card))


@pytest.fixture(autouse=True, scope="module")
def _compile_on_every_core(request):
    if not request.config.option.keyword:
        for card in CARDS:
            backend_on(card).gpu.load_all(SOLVERS)


class TestEmulatedCuda(Contract):
    backends = ("cuda",)

    def open(self, spec, threads):
        return backend_on(CARDS[threads > 1])


# What follows reaches the kernels that the contract's sizes and layouts do not. Its drawn problems
# change with the source, so no kernel may depend on them.


@pytest.mark.parametrize("precision", ["binary", "ternary"])
@pytest.mark.parametrize("layout", ["plain", PACKED])
def test_tensor_cores(precision, layout):
    problem = GemmProblem(m=130, n=70, k=1120, precision=precision)
    formats = [Format(precision, layout)], None
    check(backend_on(NARROW), problem, algorithm=bit_mma.TENSOR_CORE, formats=formats)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_products_that_fill_large_tiles(precision):
    check(backend_on(NARROW), GemmProblem(m=250, n=251, k=80, precision=precision))
    check(backend_on(NARROW), conv(precision, (15, 17), 16, 251, padding=(1, 1, 1, 1)))


@pytest.mark.parametrize("element", ["binary", "ternary"])
def test_passes_over_packed_tensors(element):
    plain, packed = Format(element), Format(element, PACKED)
    copy = ConversionProblem(shape=(9, 96), source=element, target=element, precision=element)
    pool = PoolProblem(operation="max", height=5, width=4, channels=128, kernel=(2, 2), precision=element)
    for problem, source, target in [(copy, plain, packed), (copy, packed, plain), (pool, packed, packed)]:
        check(backend_on(NARROW), problem, formats=([source], target))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("channels", [3, 4, 16])
def test_passes_at_every_vector_width(precision, channels):
    shape, stored = (4, 5, channels), None if precision == "fp32" else Epilogue(scale=True, output="int8")
    image = {"height": 5, "width": 4, "channels": channels, "kernel": (2, 2), "precision": precision}
    for problem in [
        ElementwiseProblem(
            operation="add", shape=shape, input_shapes=(shape, shape), precision=precision, epilogue=stored
        ),
        *(
            NormProblem(operation=operation, shape=shape, precision="fp32")
            for operation in ("softmax", "lrn")
        ),
        PoolProblem(operation="max", **image),
        PoolProblem(operation="average", epilogue=stored, **image),
        *(
            TransposeProblem(shape=shape, order=order, precision=precision)
            for order in [(1, 0, 2), (2, 1, 0)]
        ),
        ConcatProblem(rows=5, widths=(channels, channels), precision=precision),
    ]:
        check(backend_on(NARROW), problem)


def test_the_tests_above_launched_every_kernel(request):
    ran = [item for item in request.session.items if item.path == request.path]
    launched = set().union(*(backend_on(card).gpu.launched for card in CARDS))
    missed = SOLVERS - launched
    if missed and (request.config.option.keyword or len({item.originalname for item in ran}) < len(TESTS)):
        pytest.skip("needs the rest of this file to have run")
    assert not missed, "\n".join(map(str, missed))
    assert launched <= set(KERNELS), "a kernel that is not listed is not compiled by test_compiling.py"


TESTS = [name for name in (*dir(Contract), *dir()) if name.startswith("test_")]
