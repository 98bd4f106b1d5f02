"""How many cycles a call takes on the overlay, by arithmetic alone.

A job's rows pass three stages that overlap: in over the stream, through the array, and out. The job lasts as
long as the slowest of them, or as the DRAM that both streams share, plus the time to fill and drain the rest.
Its timing is the RTL's and the link's own. It is least exact where the DRAM could feed either stream
but not both.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.backends.fpga.registers import RESULT_FOLDS, SETUP_CYCLES, latency_cycles
from tierbench_kernels.backends.fpga.tiling import Tile, Tiling, fits, pieces, tile
from tierbench_kernels.backends.fpga.timing import TRANSFER_ACCESSES, Timing
from tierbench_kernels.precision import ELEMENTS
from tierbench_kernels.problem import Problem

_SAVED_BEATS = 2  # of bandwidth, after a pause
_ROUNDING = 1e-9  # a bandwidth in round figures gives whole cycles, which floats may miss by a hair
_SETTINGS = 4  # registers written before START, and one more with thresholds


@dataclass(frozen=True)
class Estimate:
    cycles: int  # from a call's first register write to its last beat in DRAM
    busy_cycles: int  # in which the array multiplies
    sent_bytes: int  # over the input stream: activations, and weights unless they are resident
    received_bytes: int
    weight_words: int  # that each PE must hold to keep all of the problem's weights
    resident: bool  # the weights stayed on chip, as was asked and as they fit
    # The rest of `cycles` is these three.
    load_cycles: int = 0  # of weights and thresholds
    stream_cycles: int = 0  # in which the array waits for rows to come or results to leave
    overhead_cycles: int = 0  # register accesses and the DRAM's latency


def estimate(problem: Problem, design: Design, platform: Platform, resident: bool = False) -> Estimate:
    """One call of a GEMM or convolution. With `resident`, weights that fit are on chip already."""
    tiling, timing = tile(problem, design), Timing.of(design, platform)
    stays = problem.weights is not None and fits(design, tiling.weight_words, tiling.threshold_words)
    resident = resident and stays
    jobs = Counter(map(len, tiling.row_ranges))
    load = overhead = streaming = 0.0
    for part in tiling.tiles:
        load += 0 if resident else _load_cycles(part, timing, tiling.most_transfer_bytes)
        for rows, count in jobs.items():
            overhead += count * _overhead_cycles(tiling, design, timing)
            streaming += count * _streaming_cycles(_row(tiling, part, design), rows, timing)
    rows = tiling.matrices * tiling.rows
    busy = tiling.rows * tiling.weight_words
    load, overhead, streaming = (round(tiling.matrices * each) for each in (load, overhead, streaming))
    return Estimate(
        cycles=load + overhead + streaming,
        busy_cycles=busy,
        sent_bytes=rows * sum(part.row_bytes for part in tiling.tiles) + (not resident) * tiling.load_bytes,
        received_bytes=rows * sum(part.result_bytes for part in tiling.tiles),
        weight_words=tiling.weight_words,
        resident=resident,
        load_cycles=load,
        stream_cycles=streaming - busy,
        overhead_cycles=overhead,
    )


def estimate_network(problems: Sequence[Problem], design: Design, platform: Platform) -> list[Estimate]:
    """Problems that run in turn, over and over. Their weights stay on chip if all of them fit together."""
    tilings = [tile(problem, design) for problem in problems]
    words, thresholds = sum(t.weight_words for t in tilings), sum(t.threshold_words for t in tilings)
    return [estimate(problem, design, platform, fits(design, words, thresholds)) for problem in problems]


def job_cycles(tiling: Tiling, part: Tile, rows: int, loads: bool, design: Design, timing: Timing) -> float:
    """Of one `Engine.run`."""
    load = _load_cycles(part, timing, tiling.most_transfer_bytes) if loads else 0
    return (
        load
        + _overhead_cycles(tiling, design, timing)
        + _streaming_cycles(_row(tiling, part, design), rows, timing)
    )


def _transfer_cycles(timing: Timing) -> int:
    """From the call that starts a send to its first beat."""
    return TRANSFER_ACCESSES * timing.register_cycles + timing.latency_cycles


def _moving_cycles(beats: float, timing: Timing) -> float:
    """Of one stream that has the DRAM to itself, after a pause."""
    return max(beats, _dram_cycles(beats, timing))


def _dram_cycles(beats: float, timing: Timing) -> float:
    return math.ceil((beats - _SAVED_BEATS) / _beats_per_cycle(timing))


def _beats_per_cycle(timing: Timing) -> float:
    return timing.dram_bytes_per_cycle / timing.beat_bytes


def _overhead_cycles(tiling: Tiling, design: Design, timing: Timing) -> float:
    before_start = (_SETTINGS + tiling.compares + TRANSFER_ACCESSES) * timing.register_cycles
    to_first_beat = max(timing.register_cycles + _transfer_cycles(timing), SETUP_CYCLES)
    return before_start + to_first_beat + timing.latency_cycles


def _load_cycles(part: Tile, timing: Timing, most_transfer_bytes: int) -> float:
    transfers = pieces(part.load_bytes, most_transfer_bytes)
    return sum(
        _transfer_cycles(timing) + _moving_cycles(len(each) // timing.beat_bytes, timing)
        for each in transfers
    )


class _Row(NamedTuple):
    """What one row asks of each stage."""

    beats_in: int
    words: int
    folds: int
    fold_beats: int  # of a whole fold; narrow ones take a cycle each, and are gathered into beats
    last_beats: int
    beats_out: int
    first_result_cycles: int  # from its first busy cycle to its first beat
    latency_cycles: int  # from its last busy cycle to that fold's first beat

    @property
    def busy_cycles(self) -> int:
        return self.words * self.folds


def _row(tiling: Tiling, part: Tile, design: Design) -> _Row:
    bits, last_columns = ELEMENTS[tiling.output].bits, len(part.columns) - (part.folds - 1) * design.pe
    fold_beats, last_beats = (
        -(-columns * bits // design.stream_bits) for columns in (design.pe, last_columns)
    )
    beats_in, beats_out = (8 * nbytes // design.stream_bits for nbytes in (part.row_bytes, part.result_bytes))
    gathered = min(part.folds, max(design.stream_bits // (design.pe * bits), 1))
    latency = latency_cycles(design) - 1
    first = gathered * part.words + latency
    return _Row(beats_in, part.words, part.folds, fold_beats, last_beats, beats_out, first, latency)


def _streaming_cycles(row: _Row, rows: int, timing: Timing) -> float:
    """From the first beat of the first row to the last beat of results: the longest of four paths."""
    moving = partial(_moving_cycles, timing=timing)
    first_in = moving(row.beats_in)
    # Once the last row is in. Its last fold leaves when it is done, and when those before it have left.
    last_two = moving(row.fold_beats + row.last_beats) - row.words if row.folds > 1 else 0
    drain = max(
        row.busy_cycles + row.latency_cycles + max(moving(row.last_beats), last_two),
        row.first_result_cycles + moving(row.beats_out),
    )
    # The streams share the DRAM from the first result to the last row. Two banks hold rows for the array.
    rate = _beats_per_cycle(timing)
    ahead = min(
        row.first_result_cycles * min(rate, 1),
        (1 + row.first_result_cycles // row.busy_cycles) * row.beats_in,
    )
    late_beats = max((rows - 1) * row.beats_in - ahead, 0)
    # The rows whose results leave meanwhile. Served in turn, they get at most a beat for each that comes in.
    period = max(row.beats_in, row.busy_cycles, (row.beats_in + row.beats_out) / rate)
    early = min(max(rows - max(drain / period, 1), 0), late_beats / row.beats_out)
    all_in = max(
        rows * row.beats_in + early * _rows_held_back_cycles(row, timing),
        _dram_cycles(rows * row.beats_in + early * row.beats_out, timing),
    )
    queued = _queued_beats(row, rows, late_beats, rate)
    all_out = max(
        rows * row.beats_out + _results_held_back_cycles(row, late_beats, timing),
        _dram_cycles(rows * row.beats_out + late_beats - queued, timing) + queued,
    )
    return max(
        all_in + drain,
        first_in + (rows - 1) * row.busy_cycles + drain,
        first_in + row.first_result_cycles + all_out,
        _dram_cycles(rows * (row.beats_in + row.beats_out), timing),
    )


def _queued_beats(row: _Row, rows: int, late_beats: float, rate: float) -> float:
    """Results that still wait after the last row. They leave at a beat a cycle, however fast the DRAM."""
    if not 1 < rate < 2:
        return 0
    period = max(row.busy_cycles, 2 * row.beats_in / rate)
    gone = late_beats / row.beats_in * min(period, rate * period - row.beats_in)
    return min(max(rows * row.beats_out - gone, 0), (RESULT_FOLDS / row.folds + 2) * row.beats_out)


def _rows_held_back_cycles(row: _Row, timing: Timing) -> float:
    """What the input loses to one row's results. Folds that leave far enough apart are a burst each."""
    between_folds = max(row.words - row.fold_beats, 0) * (_beats_per_cycle(timing) - 1)
    if between_folds < _SAVED_BEATS:
        return _held_back_cycles(row.beats_out, _SAVED_BEATS + (row.folds - 1) * between_folds, timing)
    held_back = partial(_held_back_cycles, saved_beats=_SAVED_BEATS, timing=timing)
    return (row.folds - 1) * held_back(row.fold_beats) + held_back(row.last_beats)


def _results_held_back_cycles(row: _Row, late_beats: float, timing: Timing) -> float:
    """Rows that outrun their results come without a pause until the queue is full, and then one by one."""
    unbroken = 0.0
    if row.busy_cycles <= row.beats_in < row.beats_out:
        room_rows = max(RESULT_FOLDS / row.folds + 2 - row.first_result_cycles / row.beats_in, 0)
        unbroken = min(room_rows / (1 / row.beats_in - 1 / row.beats_out), late_beats)
    held_back = partial(_held_back_cycles, saved_beats=_SAVED_BEATS, timing=timing)
    return held_back(unbroken) + (late_beats - unbroken) / row.beats_in * held_back(row.beats_in)


def _held_back_cycles(beats: float, saved_beats: float, timing: Timing) -> float:
    """What a stream that never pauses loses to a burst of the other, as the DRAM serves them in turn."""
    rate = _beats_per_cycle(timing)
    if rate <= 1:  # either could fill the DRAM alone, so its bandwidth is the whole story
        return 0
    return math.ceil(max(beats * (2 - rate) - saved_beats, 0) / rate - _ROUNDING)
