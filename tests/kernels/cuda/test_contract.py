"""The contract, held against the `cuda` backend's real kernels and launches on the emulator."""

import dataclasses
import os
from functools import cache

import pytest

from cuda_emulator import SM_75, SM_90, EmulatedGpu
from tierbench_kernels.backend import PACKED, Format, Options
from tierbench_kernels.backends.cuda import cupy_gpu, probes
from tierbench_kernels.backends.cuda.backend import KERNELS, CudaBackend
from tierbench_kernels.backends.cuda.product_schedule import ON_BITS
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

# Turing copies through registers and multiplies bits by XOR, and Hopper does neither. The others mix the two.
ARCHITECTURES = (80, 89, 120) if os.environ.get("TIERBENCH_EVERY_CARD") else (75, 90)
NARROW = dataclasses.replace(SM_90, multiprocessors=1)
# test_products.py runs each tile of the products.
SOLVERS = {kernel for kernel in KERNELS if kernel.source not in ("mma.cu", "tiles.cu", "gemv.cu")} - {
    *probes.KERNELS,
    *cupy_gpu.KERNELS,
}
OPENED = []


@cache
def backend_on(card):
    backend = CudaBackend(Options(), EmulatedGpu(card))
    OPENED.append(backend.gpu)
    return backend


class TestEmulatedCuda(Contract):
    backends = tuple(f"sm_{architecture}" for architecture in ARCHITECTURES)
    # These are of kernels that only `native` has.
    test_activations = test_tables = test_a_product_that_quantizes_its_input = test_other_passes = None
    test_attention = test_attention_that_spans_several_blocks = test_a_nan_stays_with_its_own_query = None

    def open(self, spec, threads):
        """A card ignores threads, so they pick one that any problem fills, or one that splits sums."""
        card = SM_75 if spec == "sm_75" else dataclasses.replace(SM_90, architecture=int(spec[3:]))
        return backend_on(dataclasses.replace(card, multiprocessors=1 if threads == 1 else 14))

    def examples(self, spec):
        return 20


# What follows reaches the kernels that the contract's sizes and layouts do not. Its drawn problems
# change with the source, so no kernel may depend on them.


def test_weights_whose_bits_are_counted():
    check(backend_on(NARROW), GemmProblem(m=20, n=40, k=300, precision="binary"), algorithm=ON_BITS)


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
    launched = set().union(*(gpu.launched for gpu in OPENED))
    missed = SOLVERS - launched
    if missed and (request.config.option.keyword or len({item.originalname for item in ran}) < len(TESTS)):
        pytest.skip("needs the rest of this file to have run")
    assert not missed, "\n".join(map(str, missed))
    assert launched <= set(KERNELS), "a kernel that is not listed is not compiled by test_compiling.py"


OFFERED = [name for name in dir(Contract) if getattr(TestEmulatedCuda, name) is not None]
TESTS = [name for name in (*OFFERED, *dir()) if name.startswith("test_")]
