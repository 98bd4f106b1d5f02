"""The cycle model: computes how many cycles a call takes on the overlay, without simulating it.

A job's rows pass three stages that overlap: in over the stream, through the array, and out. The job lasts as
long as the slowest of them, or as the DRAM that both streams share, plus the time to fill and drain the rest.
The delays are those of the RTL and the link. The model is least exact where the DRAM could feed either stream
but not both.

A beat is one transfer on a stream, and a fold is a group of columns, one for each processing element (PE).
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

_DRAM_CREDIT_BEATS = 2  # the DRAM bandwidth that builds up while the streams are idle
_ROUNDING = 1e-9  # a round bandwidth gives whole cycles, which float error must not push up to the next
_JOB_REGISTER_WRITES = 4  # registers written before START, and one more with thresholds


@dataclass(frozen=True)
class Estimate:
    cycles: int  # from a call's first register write to its last beat in DRAM
    busy_cycles: int  # cycles in which the array multiplies
    sent_bytes: int  # over the input stream: activations, and weights unless they are resident
    received_bytes: int
    weight_words: int  # the words that each PE needs to hold all of the problem's weights
    resident: bool  # whether the weights stayed on chip, which needs them to fit
    # These three and `busy_cycles` add up to `cycles`.
    load_cycles: int = 0  # loading weights and thresholds
    stream_cycles: int = 0  # the array waiting for rows to arrive or for results to leave
    overhead_cycles: int = 0  # register accesses and the DRAM's latency


def estimate(problem: Problem, design: Design, platform: Platform, resident: bool = False) -> Estimate:
    """Estimates one call of a GEMM or convolution. With `resident`, weights that fit are already on chip."""
    tiling, timing = tile(problem, design), Timing.of(design, platform)
    weights_fit = problem.weights is not None and fits(design, tiling.weight_words, tiling.threshold_words)
    resident = resident and weights_fit
    jobs_by_rows = Counter(map(len, tiling.row_ranges))
    load = overhead = streaming = 0.0
    for part in tiling.tiles:
        load += 0 if resident else _load_cycles(part, timing, tiling.max_transfer_bytes)
        for rows, job_count in jobs_by_rows.items():
            overhead += job_count * _overhead_cycles(tiling, design, timing)
            streaming += job_count * _streaming_cycles(_row_costs(tiling, part, design), rows, timing)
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
    """Estimates problems that run repeatedly in turn. Weights stay on chip if all of them fit together."""
    tilings = [tile(problem, design) for problem in problems]
    words, thresholds = sum(t.weight_words for t in tilings), sum(t.threshold_words for t in tilings)
    return [estimate(problem, design, platform, fits(design, words, thresholds)) for problem in problems]


def job_cycles(tiling: Tiling, part: Tile, rows: int, loads: bool, design: Design, timing: Timing) -> float:
    """Returns the cycles that one `Engine.run` takes."""
    load = _load_cycles(part, timing, tiling.max_transfer_bytes) if loads else 0
    return (
        load
        + _overhead_cycles(tiling, design, timing)
        + _streaming_cycles(_row_costs(tiling, part, design), rows, timing)
    )


def _transfer_start_cycles(timing: Timing) -> int:
    """Returns the cycles from the call that starts a send to its first beat."""
    return TRANSFER_ACCESSES * timing.register_cycles + timing.latency_cycles


def _lone_stream_cycles(beats: float, timing: Timing) -> float:
    """Returns the cycles to move `beats` on a stream that has the DRAM to itself, after an idle period."""
    return max(beats, _dram_cycles(beats, timing))


def _dram_cycles(beats: float, timing: Timing) -> float:
    return math.ceil((beats - _DRAM_CREDIT_BEATS) / _beats_per_cycle(timing))


def _beats_per_cycle(timing: Timing) -> float:
    return timing.dram_bytes_per_cycle / timing.beat_bytes


def _overhead_cycles(tiling: Tiling, design: Design, timing: Timing) -> float:
    before_start = (_JOB_REGISTER_WRITES + tiling.compares + TRANSFER_ACCESSES) * timing.register_cycles
    to_first_beat = max(timing.register_cycles + _transfer_start_cycles(timing), SETUP_CYCLES)
    return before_start + to_first_beat + timing.latency_cycles


def _load_cycles(part: Tile, timing: Timing, max_transfer_bytes: int) -> float:
    transfers = pieces(part.load_bytes, max_transfer_bytes)
    return sum(
        _transfer_start_cycles(timing) + _lone_stream_cycles(len(each) // timing.beat_bytes, timing)
        for each in transfers
    )


class _RowCosts(NamedTuple):
    """The beats and cycles that one row takes in each stage."""

    beats_in: int
    words: int
    folds: int
    # The result beats of a whole fold; narrow folds take a cycle each, and are gathered into beats.
    fold_beats: int
    last_beats: int  # the result beats of the last fold
    beats_out: int
    first_result_cycles: int  # from its first busy cycle to its first beat
    latency_cycles: int  # from its last busy cycle to that fold's first beat

    @property
    def busy_cycles(self) -> int:
        return self.words * self.folds


def _row_costs(tiling: Tiling, part: Tile, design: Design) -> _RowCosts:
    bits, last_columns = ELEMENTS[tiling.output].bits, len(part.columns) - (part.folds - 1) * design.pe
    fold_beats, last_beats = (
        -(-columns * bits // design.stream_bits) for columns in (design.pe, last_columns)
    )
    beats_in, beats_out = (8 * nbytes // design.stream_bits for nbytes in (part.row_bytes, part.result_bytes))
    folds_per_beat = min(part.folds, max(design.stream_bits // (design.pe * bits), 1))
    latency = latency_cycles(design) - 1
    first = folds_per_beat * part.words + latency
    return _RowCosts(beats_in, part.words, part.folds, fold_beats, last_beats, beats_out, first, latency)


def _streaming_cycles(row: _RowCosts, rows: int, timing: Timing) -> float:
    """Returns the cycles from the first input beat to the last result beat: the longest of four paths."""
    cycles_for = partial(_lone_stream_cycles, timing=timing)
    first_in = cycles_for(row.beats_in)
    # `drain` is the time after the last row has arrived. Its last fold leaves once it is computed and the
    # earlier folds have left.
    last_two = cycles_for(row.fold_beats + row.last_beats) - row.words if row.folds > 1 else 0
    drain = max(
        row.busy_cycles + row.latency_cycles + max(cycles_for(row.last_beats), last_two),
        row.first_result_cycles + cycles_for(row.beats_out),
    )
    # The streams share the DRAM from the first result to the last row. Two banks hold rows for the array.
    rate = _beats_per_cycle(timing)
    beats_ahead = min(
        row.first_result_cycles * min(rate, 1),
        (1 + row.first_result_cycles // row.busy_cycles) * row.beats_in,
    )
    late_beats = max((rows - 1) * row.beats_in - beats_ahead, 0)
    # The early rows' results leave while rows still arrive. The streams take turns, so results get at most
    # one beat for each beat that comes in.
    period = max(row.beats_in, row.busy_cycles, (row.beats_in + row.beats_out) / rate)
    early_rows = min(max(rows - max(drain / period, 1), 0), late_beats / row.beats_out)
    all_in = max(
        rows * row.beats_in + early_rows * _input_stall_cycles(row, timing),
        _dram_cycles(rows * row.beats_in + early_rows * row.beats_out, timing),
    )
    queued_beats = _queued_beats(row, rows, late_beats, rate)
    all_out = max(
        rows * row.beats_out + _output_stall_cycles(row, late_beats, timing),
        _dram_cycles(rows * row.beats_out + late_beats - queued_beats, timing) + queued_beats,
    )
    return max(
        all_in + drain,
        first_in + (rows - 1) * row.busy_cycles + drain,
        first_in + row.first_result_cycles + all_out,
        _dram_cycles(rows * (row.beats_in + row.beats_out), timing),
    )


def _queued_beats(row: _RowCosts, rows: int, late_beats: float, rate: float) -> float:
    """Returns the result beats queued when the last row arrives, which can leave only one a cycle."""
    if not 1 < rate < 2:
        return 0
    period = max(row.busy_cycles, 2 * row.beats_in / rate)
    sent_beats = late_beats / row.beats_in * min(period, rate * period - row.beats_in)
    return min(max(rows * row.beats_out - sent_beats, 0), (RESULT_FOLDS / row.folds + 2) * row.beats_out)


def _input_stall_cycles(row: _RowCosts, timing: Timing) -> float:
    """Returns the cycles that the input stream loses to one row's results.

    Folds that leave far enough apart count as separate bursts.
    """
    between_folds = max(row.words - row.fold_beats, 0) * (_beats_per_cycle(timing) - 1)
    if between_folds < _DRAM_CREDIT_BEATS:
        return _contention_cycles(row.beats_out, _DRAM_CREDIT_BEATS + (row.folds - 1) * between_folds, timing)
    contention = partial(_contention_cycles, credit_beats=_DRAM_CREDIT_BEATS, timing=timing)
    return (row.folds - 1) * contention(row.fold_beats) + contention(row.last_beats)


def _output_stall_cycles(row: _RowCosts, late_beats: float, timing: Timing) -> float:
    """Returns the cycles that the output stream loses to arriving rows.

    Rows that outrun their results arrive without a pause until the result queue is full, and then one by one.
    """
    burst_beats = 0.0
    if row.busy_cycles <= row.beats_in < row.beats_out:
        room_rows = max(RESULT_FOLDS / row.folds + 2 - row.first_result_cycles / row.beats_in, 0)
        burst_beats = min(room_rows / (1 / row.beats_in - 1 / row.beats_out), late_beats)
    contention = partial(_contention_cycles, credit_beats=_DRAM_CREDIT_BEATS, timing=timing)
    return contention(burst_beats) + (late_beats - burst_beats) / row.beats_in * contention(row.beats_in)


def _contention_cycles(beats: float, credit_beats: float, timing: Timing) -> float:
    """Returns the cycles that a continuous stream loses to a burst of the other, as they share the DRAM."""
    rate = _beats_per_cycle(timing)
    if rate <= 1:  # either stream could saturate the DRAM alone, so the bandwidth bound already covers this
        return 0
    return math.ceil(max(beats * (2 - rate) - credit_beats, 0) / rate - _ROUNDING)
