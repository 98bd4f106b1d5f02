"""The search takes the schedule that the card's clock finds fastest, and asks only once."""

import dataclasses

import numpy as np
import pytest

from cuda_emulator import SM_90, EmulatedGpu
from tierbench_kernels.backend import Constants, Options, Request
from tierbench_kernels.backends.cuda import products, tile_search
from tierbench_kernels.backends.cuda.backend import CudaBackend
from tierbench_kernels.backends.cuda.product_schedule import ON_BITS
from tierbench_kernels.problem import GemmProblem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.testing.checks import check
from tierbench_kernels.testing.problems import conv

PROBLEM = GemmProblem(m=40, n=64, k=1024, precision="int8")


class Clocked(EmulatedGpu):
    """Runs the calls, and says that a launch with the favoured grid is the fastest."""

    has_clock = True

    def __init__(self, card, favoured):
        super().__init__(card)
        self.favoured, self.timed = favoured, 0

    def bind(self, launches):
        call = super().bind(launches)
        return lambda: call() or [launch.grid for launch in launches][-1:]

    def time(self, calls):
        self.timed += 1
        return len(calls) * (1e-4 if calls[0]() == [self.favoured] else 2e-4)


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setattr(tile_search, "_folder", lambda *facts: tmp_path)
    return dataclasses.replace(SM_90, multiprocessors=8)


def runner_up(card, problem=PROBLEM):
    schedule = products.schedules(card, Request(problem, Constants(), None, None, None))[1]
    return schedule, (schedule.tile.count(schedule.geometry), schedule.splits, 1)


def prepared(gpu, problem=PROBLEM):
    return CudaBackend(Options(), gpu).prepare(problem, random_operands(problem, 0)[1])


def test_the_clock_overrules_the_estimate_and_the_choice_is_kept(card):
    schedule, grid = runner_up(card)
    first, later = Clocked(card, grid), Clocked(card, None)
    step = prepared(first)
    assert step.variant.endswith(str(schedule)) and step.tune_seconds > 0
    assert prepared(later).variant == step.variant and later.timed == 0
    prepared(later, dataclasses.replace(PROBLEM, m=41))
    assert later.timed > 0


@pytest.mark.parametrize("contents", [b"", b"tile 3x3", b"\xff\xfe"])
def test_a_damaged_choice_is_searched_for_again(card, tmp_path, contents):
    schedule, grid = runner_up(card)
    prepared(Clocked(card, None))
    for path in tmp_path.iterdir():
        path.write_bytes(contents)
    assert prepared(Clocked(card, grid)).variant.endswith(str(schedule))


@pytest.mark.parametrize("precision", ["fp32", "binary"])
@pytest.mark.parametrize("constant", [True, False])
def test_trials_stay_in_bounds_and_leave_the_result_right(card, precision, constant):
    gpu = Clocked(card, None)
    check(CudaBackend(Options(), gpu), GemmProblem(m=20, n=36, k=700, precision=precision, constant=constant))
    assert gpu.timed > 0


def test_a_trial_is_given_every_buffer_that_its_step_is(card):
    """Without its border sums, a padded binary convolution would skip work and seem faster."""

    class Recording(Clocked):
        def bind(self, launches):
            given.update(
                tuple(np.frombuffer(launch.arguments[0].tobytes(), np.uint64)[:5] > 0)
                for launch in launches
                if launch.kernel.source == "mma.cu"
            )
            return super().bind(launches)

    given, problem = set(), conv("binary", 6, 256, 40, padding=(1,) * 4)
    gpu = Recording(card, None)
    check(CudaBackend(Options(), gpu), problem, algorithm=ON_BITS)
    assert gpu.timed > 0 and len(given) == 1


def test_a_cold_copy_runs_as_its_step_does_though_the_disk_is_full(card, monkeypatch):
    monkeypatch.setattr(tile_search, "keep", lambda path, contents: None)
    gpu = Clocked(card, runner_up(card)[1])
    step = prepared(gpu)
    gpu.favoured = None
    assert prepared(gpu).variant == step.variant


def test_a_card_that_is_speeding_up_does_not_favour_the_last_trial(card):
    class Waking(Clocked):
        def time(self, calls):
            seconds = super().time(calls)
            return seconds * (5 if self.timed <= 2 * tile_search.MAX_TRIALS else 1)

    problem = GemmProblem(m=130, n=130, k=1024, precision="int8")
    schedule, grid = runner_up(card, problem)
    assert prepared(Waking(card, grid), problem).variant.endswith(str(schedule))


def test_a_product_runs_where_memory_is_too_short_for_the_search(card, tmp_path):
    problem = dataclasses.replace(PROBLEM, k=1023)  # so that each trial has its own packed activations
    gpu = Clocked(dataclasses.replace(card, memory_bytes=300_000), None)
    check(CudaBackend(Options(), gpu), problem)
    assert gpu.timed == 0 and not any(tmp_path.iterdir())


def test_a_slow_compiler_cuts_the_search_short_and_a_later_one_finishes_it(card, tmp_path):
    class Slow(Clocked):
        def load(self, kernel):
            self.load_seconds += 12 * (kernel.source == "mma.cu" and kernel not in self.loaded)
            super().load(kernel)

    assert prepared(Slow(card, None)).compile_seconds == 12 and not any(tmp_path.iterdir())
    assert prepared(Clocked(card, None)) and any(tmp_path.iterdir())


def test_each_kind_of_card_has_its_own_choices():
    assert tile_search._folder("NVIDIA L4", 58) != tile_search._folder("NVIDIA L4", 30)
