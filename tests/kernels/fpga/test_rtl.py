"""The engine by its registers and streams alone, against the protocol as registers.py words it."""

import math
import os

import numpy as np
import pytest

from fpga_support import needs_verilator
from tierbench_kernels.backends.fpga import registers
from tierbench_kernels.backends.fpga.design import LANE_BITS, Design, Platform
from tierbench_kernels.backends.fpga.harness import RECEIVE, SEND, Harness
from tierbench_kernels.backends.fpga.registers import PRECISION_CODES, Control, Register, Start, Status

pytestmark = needs_verilator

DEFAULT = Design()
# Each is a build, so they are left to `make test-rtl`.
CORNERS = [
    Design(1, 32, weight_words=300, row_words=5, stream_bits=128),
    Design(2, 1024, ("int8",), weight_words=64, row_words=4, stream_bits=32),
    Design(4, 256, ("binary", "int8"), weight_words=64, row_words=8, thresholds=False, stream_bits=128),
    Design(8, 128, ("ternary",), weight_words=33, row_words=3),
    Design(64, 32, ("ternary", "int8"), weight_words=16, row_words=2, stream_bits=128),
    Design(128, 32, ("binary",), weight_words=32, row_words=8, stream_bits=32),
    Design(2, 512, ("binary", "ternary"), weight_words=2, row_words=2),
]
DESIGNS = [DEFAULT, *(CORNERS if os.environ.get("TIERBENCH_RTL_CORNERS") else [])]
VALUES = {"binary": [-1, 1], "ternary": [-1, 0, 1], "int8": range(-128, 128)}
OUTPUTS = {"binary": Start.BINARY_OUTPUT, "ternary": Start.TERNARY_OUTPUT, None: 0}
COUNTERS = ("TOTAL", "BUSY", "INPUT_STALLED", "OUTPUT_STALLED", "LOAD")


def as_bits(values, bits):
    codes = (values > 0).astype(np.int64) if bits == 1 else values.astype(np.int64)
    return (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(values), -1)


def filled(bits, multiple, rng=None):
    """Bits that the protocol ignores are noise."""
    shape = (*bits.shape[:-1], -bits.shape[-1] % multiple)
    return np.concatenate([bits, rng.integers(2, size=shape) if rng else np.zeros(shape, int)], -1)


class Job:
    def __init__(self, design, precision, m, n, k, output=None, masked=False, seed=0, bases=(0, 0)):
        self.design, self.precision, self.output, self.masked = design, precision, output, masked
        self.rng = rng = np.random.default_rng(seed)
        self.rows = rng.choice([-1, 0, 1] if masked else VALUES[precision], (m, k))
        self.weights = rng.choice(VALUES[precision], (n, k))
        # Sums that really occur, so that equality is met.
        self.thresholds = np.sort(self.sums()[rng.integers(m, size=2)].T)
        self.settings = {
            "ROWS": m,
            "DEPTH": k,
            "COLUMNS": n,
            "WEIGHT_BASE": bases[0],
            "THRESHOLD_BASE": bases[1],
        }
        self.busy_cycles = m * math.ceil(n / design.pe) * math.ceil(k / design.lanes(precision))

    def sums(self):
        return self.rows @ self.weights.T

    def words(self, values):
        bits = filled(as_bits(values, LANE_BITS[self.precision]), self.design.simd, self.rng)
        return filled(bits.reshape(-1, self.design.simd), self.design.stream_bits, self.rng)

    def stream(self, load=True, rows=True):
        parts = [self.words(self.weights)] if load else []
        if load and self.output:
            parts.append(filled(as_bits(self.thresholds, 32), self.design.stream_bits, self.rng))
        if rows and self.masked:
            signs = np.where(self.rows == 0, self.rng.choice([-1, 1], self.rows.shape), self.rows)
            parts.append(np.hstack([self.words(signs), self.words(abs(self.rows))]))
        elif rows:
            parts.append(self.words(self.rows))
        return np.packbits(np.concatenate([part.ravel() for part in parts]), bitorder="little")

    def expected(self):
        values, (low, high) = self.sums(), self.thresholds.T
        if self.output:
            values = np.where(values < low, -1, (values >= high) | (self.output == "binary"))
        bits = as_bits(values, LANE_BITS.get(self.output, 32))
        return np.packbits(filled(bits, self.design.stream_bits), bitorder="little")

    def start(self, engine, load=True, **changes):
        for name, value in (self.settings | changes).items():
            engine.write(Register[name], value)
        mode = PRECISION_CODES[self.precision] | OUTPUTS[self.output] | Start.MASKED * self.masked
        if load:
            mode |= Start.LOAD_WEIGHTS | Start.LOAD_THRESHOLDS * bool(self.output)
        engine.write(Register.START, int(mode))

    def finish(self, engine, load=True, status=Status.DONE):
        expected = self.expected()
        received = np.full_like(expected, 0xA5)
        engine.start(RECEIVE, received)
        engine.start(SEND, self.stream(load))
        assert engine.wait(RECEIVE, 10**7)
        assert not engine.busy(SEND)
        np.testing.assert_array_equal(received, expected)
        assert engine.read(Register.STATUS) == status

    def check(self, engine, load=True):
        self.start(engine, load)
        self.finish(engine, load)


def open_engine(design=DEFAULT, **options):
    return Harness(design, Platform(dram_bytes_per_second=1e11), **options)


def counters(engine):
    offsets = {name: Register[f"{name}_CYCLES"] for name in COUNTERS}
    return {name: engine.read(offset) | engine.read(offset + 4) << 32 for name, offset in offsets.items()}


@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_the_design_reads_back(design):
    engine = open_engine(design)
    expected = {
        "MAGIC": registers.MAGIC,
        "VERSION": registers.VERSION,
        "STATUS": 0,
        **registers.parameters(design),
    }
    assert {name: engine.read(Register[name]) for name in expected} == expected


@pytest.mark.parametrize("stalls", [0, 0.6])
@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_random_jobs_are_exact_and_the_counters_add_up(design, stalls):
    engine, rng, busy_cycles = open_engine(design, stalls=stalls), np.random.default_rng(1), 0
    for seed in range(60):
        precision = str(rng.choice(design.precisions))
        words = int(rng.integers(1, min(design.row_words, 4) + 1))
        folds = int(rng.integers(1, min(design.weight_words // words, 160 // design.pe + 2) + 1))
        k = words * design.lanes(precision) - int(rng.choice([0, rng.integers(design.lanes(precision))]))
        n = folds * design.pe - int(rng.choice([0, rng.integers(design.pe)]))
        output = rng.choice(list(OUTPUTS)) if design.thresholds else None
        bases = design.weight_words - folds * words, max(registers.threshold_words(design) - folds, 0)
        masked = precision == "binary" and bool(seed % 2)
        job = Job(design, precision, int(rng.integers(1, 12)), n, k, output, masked, seed, bases)
        job.check(engine)
        busy_cycles += job.busy_cycles
    cycles = counters(engine)
    assert cycles["BUSY"] == busy_cycles
    assert cycles.pop("TOTAL") == sum(cycles.values())
    engine.write(Register.CONTROL, Control.CLEAR_COUNTERS)
    assert not any(counters(engine).values())


@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_the_largest_sums_and_thresholds_are_exact(design):
    engine = open_engine(design)
    for precision in design.precisions:
        k = design.lanes(precision) * min(design.row_words, design.weight_words // 2)
        for output in OUTPUTS if design.thresholds else [None]:
            job = Job(design, precision, 2, 2, k, output)
            job.rows[:] = job.weights[:] = [[min(VALUES[precision])], [max(VALUES[precision])]]
            for pair in ([-(2**31), 2**31 - 1], 2**31 - 1, -(2**31), job.sums().max()):
                job.thresholds[:] = pair
                job.check(engine)


@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_the_stated_latencies_are_the_real_ones(design):
    engine = open_engine(design)
    job = Job(design, design.precisions[0], 1, 1, 1)
    engine.start(SEND, job.stream())  # waiting already, so that no cycle is the DMA's
    engine.start(RECEIVE, job.expected())
    job.start(engine)
    assert engine.wait(RECEIVE, 1000)
    beats = max(design.simd // design.stream_bits, 1)
    cycles = counters(engine)
    assert [cycles[name] for name in COUNTERS[1:]] == [
        *(1, beats),
        registers.latency_cycles(design),
        registers.SETUP_CYCLES + beats,
    ]


def test_a_stall_is_counted_on_its_own_side():
    engine, job = open_engine(), Job(DEFAULT, "binary", 100, 16, 64)
    job.check(engine)
    for late, name in ((SEND, "INPUT_STALLED"), (RECEIVE, "OUTPUT_STALLED")):
        memory = {SEND: job.stream(load=False), RECEIVE: job.expected()}
        engine.write(Register.CONTROL, Control.CLEAR_COUNTERS)
        job.start(engine, load=False)
        engine.start(1 - late, memory[1 - late])
        engine.run(10_000)
        engine.start(late, memory[late])
        assert engine.wait(RECEIVE, 10_000)
        np.testing.assert_array_equal(memory[RECEIVE], job.expected())
        assert counters(engine)[name] > 9_800


def test_layers_stay_side_by_side():
    engine = open_engine(stalls=0.3)
    first = Job(DEFAULT, "ternary", 3, 20, 70, "ternary", bases=(6, 2))
    second = Job(DEFAULT, "binary", 3, 17, 130, "binary")  # its last word and threshold touch the first's
    for job in (first, second):
        job.start(engine, ROWS=0)
        engine.start(SEND, job.stream(rows=False))
        assert engine.wait(SEND, 10_000)
        assert engine.read(Register.STATUS) == Status.DONE
    for job in (first, second, first):
        job.check(engine, load=False)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"START": 3}, Status.BAD_MODE),
        ({"START": Start.BINARY_OUTPUT | Start.TERNARY_OUTPUT}, Status.BAD_MODE),
        ({"START": Start.MASKED | PRECISION_CODES["int8"]}, Status.BAD_MODE),
        ({"DEPTH": 0}, Status.BAD_SHAPE),
        ({"DEPTH": 512 * 64 + 1}, Status.BAD_SHAPE),
        ({"DEPTH": 2**29 + 1, "START": PRECISION_CODES["int8"]}, Status.BAD_SHAPE),
        ({"COLUMNS": 0}, Status.BAD_SHAPE),
        ({"COLUMNS": registers.MAX_COLUMNS + 1}, Status.BAD_SHAPE),
        ({"COLUMNS": registers.MAX_COLUMNS}, Status.WEIGHTS_OVERFLOW),
        ({"COLUMNS": 8 * 16 + 1, "DEPTH": 512 * 64}, Status.WEIGHTS_OVERFLOW),
        ({"WEIGHT_BASE": 4096 - 5}, Status.WEIGHTS_OVERFLOW),
        ({"WEIGHT_BASE": 2**32 - 1}, Status.WEIGHTS_OVERFLOW),
        ({"THRESHOLD_BASE": 511, "START": Start.LOAD_THRESHOLDS}, Status.THRESHOLDS_OVERFLOW),
        ({"THRESHOLD_BASE": 2**32 - 1, "START": Start.BINARY_OUTPUT}, Status.THRESHOLDS_OVERFLOW),
    ],
)
def test_a_bad_job_is_refused_and_harms_nothing(changes, error):
    engine, job = open_engine(), Job(DEFAULT, "binary", 2, 17, 130, "binary")
    job.check(engine)
    engine.start(SEND, job.stream())
    for name, value in (changes | {"START": changes.get("START", 0) | Start.LOAD_WEIGHTS}).items():
        engine.write(Register[name], int(value))
    engine.run(200)
    assert engine.read(Register.STATUS) == error
    assert engine.moved_bytes(SEND) == 0
    engine.reset_channel(SEND)
    job.check(engine, load=False)


@pytest.mark.parametrize("name", ["ROWS", "DEPTH", "COLUMNS", "WEIGHT_BASE", "THRESHOLD_BASE", "START"])
def test_a_running_job_cannot_be_changed(name):
    engine, job = open_engine(), Job(DEFAULT, "int8", 3, 20, 30, "ternary")
    job.start(engine)
    engine.write(Register[name], 1)
    assert engine.read(Register.STATUS) == Status.RUNNING | Status.WRITE_WHILE_RUNNING
    job.finish(engine, status=Status.DONE | Status.WRITE_WHILE_RUNNING)


@pytest.mark.parametrize("output", list(OUTPUTS))
def test_a_soft_reset_at_any_moment_leaves_a_working_engine(output):
    engine = open_engine(stalls=0.2)
    kept = Job(DEFAULT, "ternary", 2, 40, 40, output, bases=(100, 100))
    dropped = Job(DEFAULT, "binary", 30, 40, 100, output, masked=True)
    kept.check(engine)
    for cycles in range(0, 450, 11):
        dropped.start(engine)
        engine.start(SEND, dropped.stream())
        if cycles % 2:
            engine.start(RECEIVE, dropped.expected())
        engine.run(cycles)
        engine.reset_channel(SEND)
        engine.reset_channel(RECEIVE)
        engine.write(Register.CONTROL, Control.RESET)
        assert engine.read(Register.STATUS) == 0
        kept.check(engine, load=False)
