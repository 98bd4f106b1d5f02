"""Every tile and split of the product kernels, whichever the search would choose, on the emulator."""

import dataclasses
import itertools
import os

import numpy as np
import pytest

from cuda_emulator import SM_75, SM_80, SM_90, EmulatedGpu, KernelFault
from tierbench_kernels.backend import PACKED, Constants, Format, Options, Request
from tierbench_kernels.backends.cuda import products
from tierbench_kernels.backends.cuda.backend import CudaBackend
from tierbench_kernels.backends.cuda.gpu import SOURCES
from tierbench_kernels.backends.cuda.product_geometry import Geometry
from tierbench_kernels.backends.cuda.product_operands import ARITHMETIC, FP32, INT2_WEIGHTS, INT8
from tierbench_kernels.backends.cuda.product_schedule import AUTO, ON_BITS, ON_INT8, schedules, split
from tierbench_kernels.backends.cuda.product_tiles import tiles
from tierbench_kernels.precision import PRECISIONS
from tierbench_kernels.problem import Epilogue, GemmProblem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.testing.checks import check, run
from tierbench_kernels.testing.problems import conv

WIDE = dataclasses.replace(SM_90, multiprocessors=108)
FUSED = Epilogue(scale=True, bias=True, residual=True, low=0.0)
COMPARED = Epilogue(thresholds=True, output="ternary")


class Scheduled(CudaBackend):
    """Runs every product on one tile."""

    def __init__(self, gpu, arithmetic, tile, parts):
        super().__init__(Options(), gpu)
        self.schedule = lambda problem: split(Geometry.of(problem, arithmetic), tile, parts)

    def _prepare(self, request):
        return products.prepare(self.gpu, request, self.schedule(request.problem))


def each_tile():
    """A quick run takes every tile in a few arithmetics, and a large and a small one in the others."""
    in_full = {(90, "fp32"), (90, "int8"), (90, "ternary-int8"), (90, "ternary"), (75, "int8")}
    for card, precision in itertools.product((SM_75, SM_90), ARITHMETIC):
        for index, tile in enumerate(tiles(ARITHMETIC[precision], card.architecture)):
            wanted = os.environ.get("TIERBENCH_EVERY_CARD") or (card.architecture, precision) in in_full
            if wanted or index in (3, 5):
                yield pytest.param(card, precision, tile, id=f"sm_{card.architecture}-{precision}-{index}")


def problems_for(precision, tile):
    """Rows, taps and single words. The first goes right round the ring of stages."""
    depth = 5 * tile.stage_words * 32 // PRECISIONS[precision].activations.bits + 5
    pad_value = -1 if PRECISIONS[precision].result.limits else 0
    found = [
        GemmProblem(m=tile.rows + 3, n=tile.columns + 32, k=depth, precision=precision, epilogue=FUSED),
        GemmProblem(m=min(tile.rows, 9), n=36, k=128, batch=2, constant=False, precision=precision),
        conv(precision, (7, 5), 128, 32, (2, 3), padding=(1, 2, 0, 1), epilogue=FUSED, pad_value=pad_value),
        conv(precision, 9, 6, 22, 5, stride=(2, 1), padding=(2,) * 4, groups=2, pad_value=pad_value),
    ]
    if tile.rows == 1:
        found[0] = dataclasses.replace(found[0], m=1, k=8301)
    return [problem for problem in found if tile.suits(Geometry.of(problem, ARITHMETIC[precision]))]


@pytest.mark.parametrize(("card", "precision", "tile"), list(each_tile()))
def test_each_tile(card, precision, tile):
    """The same runs show that no access of the main loops, or of the way out, has a bank conflict."""
    problems = problems_for(precision, tile)
    assert problems
    for number, problem in enumerate(problems):
        gpu = EmulatedGpu(card, refuses_bank_conflicts=True)
        backend = Scheduled(gpu, ARITHMETIC[precision], tile, 3 if tile.can_split and number < 2 else 1)
        check(backend, problem)
        if problem.output.shape[-1] == 32 and PRECISIONS[precision].result.limits:
            compared = dataclasses.replace(problem, epilogue=COMPARED)
            check(backend, compared, formats=(None, Format("ternary", PACKED)))


def test_a_main_loop_without_its_swizzle_is_found_to_conflict(tmp_path):
    for path in SOURCES.glob("*.cu*"):
        text = path.read_text().replace("(kRowVectors == 4 ? row / 2 % 4 : row % 8)", "0")
        (tmp_path / path.name).write_text(text)
    backend = Scheduled(
        EmulatedGpu(SM_90, tmp_path, refuses_bank_conflicts=True), INT8, tiles(INT8, 90)[-1], 1
    )
    with pytest.raises(KernelFault, match="a bank conflict"):
        check(backend, GemmProblem(m=16, n=32, k=256, precision="int8"))


@pytest.mark.parametrize("card", [SM_80, SM_90], ids=["xor", "and"])
@pytest.mark.parametrize("precision", ["binary", "ternary"])
@pytest.mark.parametrize("algorithm", [ON_BITS, ON_INT8])
@pytest.mark.parametrize("channels", [96, 544])  # read word by word, and filled up to whole vectors
def test_bits_run_on_either_kind_of_tensor_core_from_either_layout(card, precision, algorithm, channels):
    backend = CudaBackend(Options(), EmulatedGpu(card))
    problem = conv(precision, 4, channels, 32, padding=(1, 0, 0, 1))
    for layout in ("plain", PACKED):
        check(backend, problem, algorithm=algorithm, formats=([Format(precision, layout)], None))
    step = backend.prepare(problem, random_operands(problem, 0)[1], algorithm=algorithm)
    assert ("b1 mma" if algorithm == ON_BITS else "int8 mma") in step.variant


@pytest.mark.parametrize(("architecture", "count"), [(75, 2), (90, 2), (100, 1), (120, 1)])
def test_one_bit_tensor_cores_are_tried_where_they_exist(architecture, count):
    request = Request(GemmProblem(m=512, n=512, k=4096, precision="binary"), Constants(), None, None, AUTO)
    found = schedules(dataclasses.replace(WIDE, architecture=architecture), request)
    arithmetics = {schedule.geometry.arithmetic for schedule in found}
    assert INT2_WEIGHTS in arithmetics and len(arithmetics) == count


def test_the_variant_says_where_the_one_bit_instruction_is_emulated():
    problem = GemmProblem(m=9, n=9, k=9, precision="binary")
    cards = (dataclasses.replace(SM_90, architecture=each) for each in (90, 120))
    backends = (CudaBackend(Options(), EmulatedGpu(card)) for card in cards)
    steps = (each.prepare(problem, random_operands(problem, 0)[1], algorithm=ON_BITS) for each in backends)
    assert ["emulated" in step.variant for step in steps] == [False, True]


@pytest.mark.parametrize(("precision", "weight"), [("int4-int8", -8), ("ternary-int8", -1)])
def test_narrow_weights_do_not_overflow_at_a_depth_that_int8_could_not_take(precision, weight):
    problem = GemmProblem(m=1, n=1, k=1_100_000, precision=precision)
    backend = CudaBackend(Options(), EmulatedGpu(dataclasses.replace(SM_80, multiprocessors=1)))
    weights = Constants(np.full((problem.k, 1), weight, np.int8))
    result = run(backend, problem, [np.full((1, problem.k), -128, np.int8)], weights)
    assert result.item() == -128 * weight * problem.k


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8"])
def test_a_nan_stays_in_its_own_row(precision):
    dtype = PRECISIONS[precision].activations.dtype
    x = np.ones((9, 48), dtype)
    x[4, 0] = np.nan
    problem = GemmProblem(m=9, n=5, k=48, precision=precision)
    result = run(CudaBackend(Options(), EmulatedGpu(SM_90)), problem, [x], Constants(np.ones((48, 5), dtype)))
    assert np.isnan(result).sum(axis=1).tolist() == [0, 0, 0, 0, 5, 0, 0, 0, 0]


def test_bands_of_tiles_cover_a_ragged_matrix():
    small = next(tile for tile in tiles(FP32, 75) if tile.rows == 64)
    check(Scheduled(EmulatedGpu(SM_75), FP32, small, 1), GemmProblem(m=64 * 10 + 1, n=130, k=5, batch=2))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "fp8", "int8"])
@pytest.mark.parametrize(("channels", "filters", "groups"), [(8, 8, 8), (7, 7, 7), (6, 8, 2), (4, 8, 4)])
def test_narrow_groups(precision, channels, filters, groups):
    window = {"stride": (2, 1), "dilation": (1, 2), "padding": (1, 2, 0, 1), "batch": 2}
    problem = conv(precision, (7, 5), channels, filters, groups=groups, epilogue=FUSED, **window)
    check(CudaBackend(Options(), EmulatedGpu(SM_90)), problem)


@pytest.mark.parametrize("precision", ARITHMETIC)
def test_weights_are_stored_at_their_own_width(precision):
    backend, problem = (
        CudaBackend(Options(), EmulatedGpu(SM_90)),
        GemmProblem(m=1, n=64, k=256, precision=precision),
    )
    step = backend.prepare(
        problem, random_operands(problem, 0)[1], algorithm=ON_BITS if ARITHMETIC[precision].levels else None
    )
    assert step.weight_bytes == problem.weight_bytes


@pytest.mark.parametrize(
    ("architecture", "lacking"),
    [(70, 8), (75, 2), (80, 1), (89, 0)],
    ids=["volta", "turing", "ampere", "ada"],
)
def test_a_card_offers_the_products_that_its_tensor_cores_have(architecture, lacking):
    backend = CudaBackend(Options(), EmulatedGpu(dataclasses.replace(SM_75, architecture=architecture)))
    assert len(set(ARITHMETIC) - set(backend.capabilities.precisions["conv"])) == lacking


def likeliest(problem):
    return schedules(WIDE, Request(problem, Constants(), None, None, None))[0]


@pytest.mark.parametrize("precision", ARITHMETIC)
def test_a_large_gemm_is_expected_to_take_a_large_tile(precision):
    chosen = likeliest(GemmProblem(m=4096, n=4096, k=4096, precision=precision))
    assert min(chosen.tile.rows, chosen.tile.columns) >= 128 and chosen.splits == 1


@pytest.mark.parametrize(
    "problem",
    [
        *(conv("fp32", 56 >> i, 64 << i, 64 << i, padding=(1,) * 4) for i in range(4)),
        GemmProblem(m=1, n=1000, k=2048),
        GemmProblem(m=1, n=2560, k=13824, precision="ternary-int8"),
    ],
    ids=str,
)
def test_a_small_layer_still_fills_the_card(problem):
    chosen = likeliest(problem)
    assert chosen.tile.count(chosen.geometry) * chosen.splits >= 0.7 * WIDE.multiprocessors


def test_what_cannot_be_counted_in_32_bits_is_declined():
    backend = CudaBackend(Options(), EmulatedGpu(SM_75))
    with pytest.raises(NotImplementedError, match="too large"):
        backend.prepare(conv("fp32", 50000, 1, 1), random_operands(conv("fp32", 3, 1, 1), 0)[1])
