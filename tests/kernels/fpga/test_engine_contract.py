"""The contract, on the RTL with random stalls on both streams. `make test-full` adds designs and examples."""

import os
from functools import cache

from fpga_support import needs_verilator
from tierbench_kernels.backend import Options
from tierbench_kernels.backends.fpga.backend import SimulatedBackend
from tierbench_kernels.backends.fpga.cycles import estimate
from tierbench_kernels.backends.fpga.design import LANE_BITS, Design, Platform
from tierbench_kernels.backends.fpga.selector import Overlay
from tierbench_kernels.testing.checks import check
from tierbench_kernels.testing.contract import Case, Contract

pytestmark = needs_verilator

FULL = bool(os.environ.get("TIERBENCH_RTL_CORNERS"))
QUICK_CYCLES = {"small": 250_000, "default": 60_000}
DESIGNS = {
    "small": Design(pe=4, simd=32, weight_words=96, row_words=24),
    "default": Design(),
    "wide": Design(pe=32, simd=128, weight_words=1024, row_words=128, stream_bits=128),
    "narrow": Design(8, 256, ("binary", "int8"), weight_words=512, thresholds=False, stream_bits=32),
    "one-pe": Design(pe=1, simd=64, precisions=("ternary",), weight_words=2048, row_words=64),
}


@cache
def stalling(name):
    return SimulatedBackend(Options(), Overlay(DESIGNS[name], Platform()), stalls=0.25, seed=len(name))


def is_quick(test, case):
    """The mixed precisions run as int8 does, and sums of 131,071 products need no small design."""
    if test == "test_extreme_integers_never_saturate":
        return case.spec == "default" and case.precision in LANE_BITS
    return case.spec == "small" or (case.spec == "default" and case.precision in LANE_BITS)


@cache
def check_once(name, problem):
    """The contract repeats problems on several threads, which change nothing here."""
    if FULL or estimate(problem, DESIGNS[name], Platform()).cycles <= QUICK_CYCLES[name]:
        check(stalling(name), problem)


class TestTheRtl(Contract):
    # These are of operations that the engine does not offer.
    test_pooling = test_elementwise = test_conversion = test_norms = test_transposition = None
    test_concatenation = test_packed_activations = test_a_nan_stays_in_its_own_row = None
    test_what_an_earlier_call_left_in_scratch_changes_nothing = None
    test_quantizing_hides_no_nan_or_infinity = None
    test_each_block_of_activations_has_its_own_scale = test_extreme_blocks_never_saturate = None
    test_activations = test_tables = test_a_product_that_quantizes_its_input = test_other_passes = None
    test_attention = test_attention_that_spans_several_blocks = test_a_nan_stays_with_its_own_query = None

    def pytest_generate_tests(self, metafunc):
        """Opens no backend, so that without Verilator the tests are still collected."""
        cases = [Case(name, precision) for name, design in DESIGNS.items() for precision in design.runs]
        chosen = [case for case in cases if FULL or is_quick(metafunc.function.__name__, case)]
        metafunc.parametrize("case", chosen, ids="-".join)

    def open(self, spec, threads):
        return stalling(spec)

    def examples(self, spec):
        return 20 if FULL else 8

    def _check(self, case, problem, threads):
        check_once(case.spec, problem)
