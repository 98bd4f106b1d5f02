"""What the driver promises beyond the contract: residency, tiling past the DMA, roofs, and its failures."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

from fpga_support import needs_verilator
from tierbench_kernels.backend import Constants, Options, UnavailableError
from tierbench_kernels.backends.fpga import tiling
from tierbench_kernels.backends.fpga.backend import BoardBackend, SimulatedBackend
from tierbench_kernels.backends.fpga.cycles import estimate, estimate_network
from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.registers import Register
from tierbench_kernels.backends.fpga.selector import Overlay
from tierbench_kernels.backends.fpga.simulation import SimulatedLink
from tierbench_kernels.problem import Epilogue, GemmProblem
from tierbench_kernels.reference import answer, random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.checks import check, run
from tierbench_kernels.testing.problems import conv

pytestmark = needs_verilator

SMALL = Overlay(Design(pe=4, simd=32, weight_words=96, row_words=24), Platform())
SIGNS = Epilogue(thresholds=True, output="binary")


@pytest.fixture
def backend():
    return SimulatedBackend(Options(), SMALL)


def bound(backend, problem, seed=0):
    """A function that runs the problem, checks its output and gives its cycles."""
    inputs, constants = random_operands(problem, seed)
    output = np.empty(problem.output.shape, problem.output.element.dtype)
    call = backend.prepare(problem, constants).bind(inputs, output)

    def cycles():
        output.fill(77)
        seconds = backend.time([call])
        assert answer(problem, inputs, constants).mismatch(output) is None
        return round(seconds * backend.platform.clock_hz)

    return cycles


def test_it_says_what_it_simulates():
    backend = open_backend("fpga:32x128@300")
    assert (backend.device, backend.basis) == ("fpga:32x128@300", "simulated")
    assert backend.accelerator.name == "32x128 overlay at 300 MHz"
    assert backend.assumptions.startswith("300 MHz, DRAM at 3.2 GB/s")
    assert open_backend(open_backend("fpga").device).isa == "16x64 at 200 MHz"


def test_weights_stay_until_they_are_evicted(backend):
    problem = GemmProblem(m=2, n=16, k=640, precision="binary", epilogue=SIGNS)
    call = bound(backend, problem)
    cold, warm = (estimate(problem, *SMALL, resident).cycles for resident in (False, True))
    assert cold > warm + 320
    assert [call(), call(), call()] == pytest.approx([cold, warm, warm], abs=2)
    backend.evictor()()
    assert [call(), bound(backend, problem)()] == pytest.approx([cold, cold], abs=2)


@pytest.mark.parametrize(("layers", "resident"), [(3, True), (4, False)])
def test_a_network_is_resident_only_if_all_of_it_fits(backend, layers, resident):
    problem = GemmProblem(m=3, n=12, k=320, precision="binary", epilogue=SIGNS)
    calls = [bound(backend, problem, seed) for seed in range(layers)]
    modelled = estimate_network([problem] * layers, *SMALL)
    assert [each.resident for each in modelled] == [resident] * layers
    passes = [[call() for call in calls] for _ in range(3)]
    assert passes[1] == passes[2] == pytest.approx([each.cycles for each in modelled], abs=2)


def test_a_right_operand_that_changes_is_loaded_each_time(backend):
    problem = GemmProblem(m=2, n=3, k=5, constant=False, precision="int8")
    left, right, output = np.ones((2, 5), np.int8), np.ones((5, 3), np.int8), np.empty((2, 3), np.int32)
    call = backend.prepare(problem, Constants()).bind([left, right], output)
    for value in (1, -7):
        right.fill(value)
        call()
        assert (output == 5 * value).all()


def test_backends_on_one_link_know_of_each_others_weights():
    link = SimulatedLink(*SMALL)
    problem = GemmProblem(m=2, n=16, k=640, precision="binary")
    calls = [bound(BoardBackend(Options(), link), problem, seed) for seed in (1, 2)]
    assert len({call() for call in calls * 2}) == 1


@pytest.mark.parametrize("precision", ["binary", "ternary", "int8"])
def test_no_transfer_is_longer_than_the_dma_takes(precision):
    link, lengths = SimulatedLink(*SMALL, stalls=0.2), []
    link.max_transfer_bytes = 255
    for channel in (link.send, link.receive):
        channel.transfer = lambda *args, real=channel.transfer: (lengths.append(args[2]), real(*args))
    backend = BoardBackend(Options(), link)
    check(backend, GemmProblem(m=21, n=150, k=30, precision=precision))
    check(backend, conv(precision, 7, 9, 21, padding=(1,) * 4, epilogue=SIGNS))
    assert max(lengths) == 248


def test_a_convolution_is_never_unrolled_whole(backend, monkeypatch):
    problem = conv("binary", 150, 32, 1, kernel=5, padding=(2,) * 4)
    inputs, constants = random_operands(problem, 0)
    monkeypatch.setattr(tiling, "BUFFER_BYTES", 1 << 18)
    monkeypatch.setattr(backend.engine, "run", lambda *_: None)
    tracemalloc.start()
    run(backend, problem, inputs, constants)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < problem.macs / 3


@pytest.mark.parametrize(
    ("problem", "variant"),
    [
        (conv("binary", 5, 32, 8, padding=(1,) * 4, epilogue=SIGNS), "binary, masked, thresholds on chip"),
        (GemmProblem(m=2, n=4, k=800, precision="binary", epilogue=SIGNS), "2 tiles, epilogue on host"),
        (conv("int4-int8", 5, 8, 8, groups=8), "int8, 4 groups joined"),
    ],
)
def test_the_variant_says_where_the_work_is_done(backend, problem, variant):
    assert backend.prepare(problem, random_operands(problem, 0)[1]).variant.endswith(variant)
    check(backend, problem)


def test_the_counters_tell_work_from_stalls():
    problem, found = GemmProblem(m=200, n=4, k=640, precision="binary"), []
    for stalls in (0.0, 0.5):
        backend = SimulatedBackend(Options(), SMALL, stalls=stalls)
        cycles, activity = bound(backend, problem)(), backend.activity()
        assert activity.busy_cycles == 200 * 20 < cycles - activity.stalled_cycles
        found.append(activity.stalled_cycles)
    assert found[0] < 300 and found[1] > 2000  # the first row waits for its transfer to start


def test_the_probes_reach_the_array_and_the_stream(backend):
    rates = {probe.name: probe.work / backend.time([probe.call]) for probe in backend.probes()}
    lanes = {"binary": 32, "ternary": 16, "int8": 4, "int4-int8": 4, "ternary-int8": 4}
    peaks = {name: 2 * 4 * count * 200e6 for name, count in lanes.items()} | {"DRAM": 8 * 200e6}
    assert rates.keys() == peaks.keys()
    assert all(0.99 < rates[name] / peak < 1 for name, peak in peaks.items())


@pytest.mark.parametrize(
    ("channel", "beats", "message"),
    [
        ("send", 3, "sending 1280 bytes of weights.*running, waiting for weights"),
        ("send", 200, "sending 8000 bytes of rows.*running, waiting for rows"),
        ("receive", 0, "sending 8000 bytes of rows.*unable to give its results"),
        ("receive", 198, "receiving 1600 bytes of results.*unable to give its results"),
    ],
)
def test_a_stuck_dma_is_a_clear_error_and_the_next_call_runs(backend, channel, beats, message):
    call = bound(backend, GemmProblem(m=50, n=8, k=640, precision="binary"))
    getattr(backend.engine.link, channel).stick(beats)
    with pytest.raises(TimeoutError, match=f"^fpga: the DMA was still {message}"):
        call()
    assert backend.engine.link.cycles < 100_000
    assert call() > call()


def test_a_job_that_the_engine_refuses_is_named_by_its_status(backend):
    backend.engine.design = dataclasses.replace(SMALL.design, weight_words=4096)
    with pytest.raises(TimeoutError, match="weights overflow"):
        check(backend, GemmProblem(m=1, n=64, k=640, precision="binary"))


@pytest.mark.parametrize(
    ("register", "value", "message"),
    [
        (Register.MAGIC, 0xDEADBEEF, "does not hold tierbench's engine.*0xdeadbeef"),
        (Register.VERSION, 99, "version 99 of the engine.*Build the overlay again"),
        (Register.PE, 0, "impossible design: pe must be"),
    ],
)
def test_a_wrong_bitstream_is_refused_before_anything_is_written(register, value, message):
    link = SimulatedLink(*SMALL)
    read = link.registers.read
    link.registers.read = lambda offset: value if offset == register else read(offset)
    link.registers.write = None
    with pytest.raises(UnavailableError, match=message):
        BoardBackend(Options(), link)


def test_an_interrupt_in_the_middle_of_a_job_leaves_the_next_call_right(backend, monkeypatch):
    call, link = bound(backend, GemmProblem(m=50, n=32, k=32, precision="binary")), backend.engine.link

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(link.receive, "wait", interrupt)
        call()
    assert call() > call()
