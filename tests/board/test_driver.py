"""The real driver, through PYNQ's real classes, on the RTL."""

import itertools
from collections import Counter

import numpy as np
import pytest

from simulated_board import SimulatedBoard, write_overlay
from tierbench_kernels import Gemm
from tierbench_kernels.backends.fpga import probes
from tierbench_kernels.backends.fpga.board_dma import BoardBuffer
from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.backends.fpga.harness import RECEIVE
from tierbench_kernels.problem import Epilogue, GemmProblem
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.checks import check
from tierbench_kernels.testing.problems import conv

PROBLEM = GemmProblem(m=9, n=37, k=200, precision="binary")


@pytest.fixture
def board():
    return SimulatedBoard(Design()).activate()


@pytest.fixture
def backend(board, tmp_path):
    return open_backend(f"fpga:{write_overlay(tmp_path)}")


@pytest.mark.parametrize("precision", ["binary", "ternary", "int8"])
def test_results_are_exact(backend, precision):
    thresholds = Epilogue(thresholds=True, output="ternary")
    check(backend, GemmProblem(m=9, n=37, k=200, precision=precision))
    check(backend, GemmProblem(m=33, n=70, k=65, precision=precision, epilogue=thresholds))
    check(backend, conv(precision, 6, 20, 18))


def test_a_board_is_measured_and_has_rails(backend):
    assert (backend.design, backend.basis, backend.accelerator.on_rails) == (Design(), "measured", True)


@pytest.mark.parametrize("length_bits", [26, 14])
def test_each_roof_probe_does_the_work_that_it_claims(board, tmp_path, monkeypatch, length_bits):
    monkeypatch.setitem(probes._PROBE_CYCLES, "measured", 20_000)
    backend = open_backend(f"fpga:{write_overlay(tmp_path, c_sg_length_width=length_bits)}")
    design, (*computing, dram) = backend.design, backend.probes()
    assert sorted(probe.name for probe in computing) == sorted(design.runs)
    for probe in computing:
        before = backend.activity().busy_cycles
        assert backend.time([probe.call]) > 0
        lanes = design.pe * design.lanes(design.arithmetic(probe.name))
        assert 2 * lanes * (backend.activity().busy_cycles - before) == probe.work > 0
    moved, start = Counter(), board.harness.start

    def counted(channel, memory):
        moved[channel] += memory.nbytes
        start(channel, memory)

    monkeypatch.setattr(board.harness, "start", counted)
    dram.call()
    assert max(moved.values()) == dram.work > 0
    check(backend, PROBLEM)


def test_a_short_length_register_splits_the_transfers(board, tmp_path):
    backend = open_backend(f"fpga:{write_overlay(tmp_path, c_sg_length_width=10)}")
    check(backend, GemmProblem(m=40, n=50, k=300, precision="int8"))


def test_layers_share_the_fabric(board, tmp_path):
    spec, rng = f"fpga:{write_overlay(tmp_path)}", np.random.default_rng(0)
    x, *weights = rng.integers(-128, 128, (3, 24, 24))
    layers = [Gemm(w, "int8", spec) for w in weights]
    for layer, w in 2 * list(zip(layers, weights, strict=True)):
        np.testing.assert_array_equal(layer(x), x @ w)
    assert board.downloads == 1


@pytest.mark.parametrize(
    ("method", "missed"), [("flush", 0), ("flush", 1), ("invalidate", 0)], ids=["weights", "rows", "results"]
)
def test_one_missed_flush_or_invalidate_gives_wrong_results(board, tmp_path, monkeypatch, method, missed):
    spec, (x, w) = f"fpga:{write_overlay(tmp_path)}", np.random.default_rng(0).choice([-1, 1], (2, 24, 24))
    real, calls = getattr(BoardBuffer, method), itertools.count()
    monkeypatch.setattr(BoardBuffer, method, lambda buffer: next(calls) == missed or real(buffer))
    assert not np.array_equal(Gemm(w, "binary", spec)(x), x @ w)
    np.testing.assert_array_equal(Gemm(w, "binary", spec)(x), x @ w)


def test_a_stuck_dma_is_an_error_and_the_next_call_works(board, backend):
    board.harness.stick(RECEIVE, after_beats=3)
    with pytest.raises(TimeoutError, match="DMA"):
        check(backend, PROBLEM)
    check(backend, PROBLEM)


def test_a_clock_left_at_100_megahertz_is_reported(board, tmp_path):
    board.clock_is_locked = True
    with pytest.warns(UserWarning, match="runs at 100 MHz but was built for 200 MHz"):
        backend = open_backend(f"fpga:{write_overlay(tmp_path, megahertz=200)}")
    assert backend.activity().clock_hertz == pytest.approx(100e6, rel=1e-4)


def test_an_interrupt_in_the_middle_of_a_job_leaves_the_board_usable(board, backend, monkeypatch):
    def interrupt(deadline_seconds):
        board.harness.run(next(delays))
        raise KeyboardInterrupt

    delays = itertools.count(1)
    for _ in range(12):  # so that some find a beat on its way out
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(backend.engine.link.receive, "wait", interrupt)
            check(backend, GemmProblem(m=50, n=200, k=64, precision="binary"))
        check(backend, PROBLEM)
