"""From the records of a run to each row's ratios and verdict. No shape is ever dropped from a mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from rows import Rival, Row
from tierbench.models.shapes import NamedProblem
from tierbench.results import Record, Results
from tierbench_kernels.problem import Problem


class UnmeasuredError(Exception):
    """A figure that a row needs is unknown. The message says why."""


@dataclass(frozen=True)
class Score:
    """One shape of a row."""

    name: str
    subject: Record
    peers: Sequence[Record]  # all that were timed, the inexact too, fastest first
    ratio: float
    roof_share: float  # of the compute roof, in operations executed; with cold weights, of the DRAM roof
    bits_per_weight: float


@dataclass(frozen=True)
class Judgement:
    row: Row
    scores: Sequence[Score]
    gaps: Sequence[str]  # why shapes have no score

    @property
    def ratio(self) -> float:
        return geometric_mean(score.ratio for score in self.scores)

    @property
    def roof_share(self) -> float:
        return geometric_mean(score.roof_share for score in self.scores)

    @property
    def worst(self) -> Score:
        return min(self.scores, key=lambda score: score.ratio)

    @property
    def bits_per_weight(self) -> float:
        return max(score.bits_per_weight for score in self.scores)

    @property
    def least(self) -> float:
        """The target for the mean, on the instruction set that was measured."""
        has_avx512 = any((score.subject.isa or "").startswith(("avx512", "amx")) for score in self.scores)
        return (self.row.least_with_avx512 if has_avx512 else None) or self.row.least

    @property
    def met(self) -> bool:
        row = self.row
        dense = row.most_bits_per_weight is None or self.bits_per_weight <= row.most_bits_per_weight
        return self.ratio >= self.least and self.worst.ratio >= row.least_for_any_shape and dense


def judge(row: Row, shapes: Sequence[NamedProblem], results: Results) -> Judgement:
    scores, gaps = [], []
    yardsticks = [problem for shape in shapes for problem in row.yardsticks(shape.problem)]
    for shape in shapes:
        for ours, theirs in row.problems(shape.problem):
            name = shape.name if len(row.precisions) == 1 else ours.precision
            try:
                scores.append(_score(row, name, ours, theirs, yardsticks, results))
            except UnmeasuredError as error:
                gaps.append(f"{name}: {error}")
    return Judgement(row, scores, gaps)


def _score(
    row: Row, name: str, ours: Problem, theirs: Problem, yardsticks: Sequence[Problem], results: Results
) -> Score:
    own_records = _records(results, ours, (row.backend,))
    subject = _fastest_correct([record for record in own_records if row.isa in (None, record.isa)])
    peers: list[Record] = []
    if isinstance(row.against, Rival):
        peers = _records(results, theirs, row.against.backends)
        ratio = _seconds(_fastest_correct(peers)) / _seconds(subject)
    elif row.against == "its own GEMM rate":
        gemms = [_fastest_correct(_records(results, gemm, (row.backend,))) for gemm in yardsticks]
        ratio = subject.ops / _seconds(subject) / geometric_mean(gemm.ops / _seconds(gemm) for gemm in gemms)
    elif row.against in ("the DRAM roof", "its own roof"):
        ratio = _roof_share(subject, results)
    else:
        assert results.host
        if results.host.threads == 1:
            raise UnmeasuredError("this process has one core")
        alone, subject = subject, _fastest_correct(_records(results, ours, ("native",), results.host.threads))
        ratio = _roof_share(subject, results) / _roof_share(alone, results)
    assert ours.weights is not None
    bits = 8 * (subject.weight_bytes or 0) / ours.weights.size
    timed = sorted((peer for peer in peers if peer.seconds), key=_seconds)
    return Score(name, subject, timed, ratio, _roof_share(subject, results), bits)


def _records(results: Results, problem: Problem, backends: Sequence[str], threads: int = 1) -> list[Record]:
    fields = problem.to_dict()
    return [
        record
        for record in results.records
        if record.backend in backends and record.threads == threads and record.problem == fields
    ]


def _fastest_correct(records: Sequence[Record]) -> Record:
    correct = [record for record in records if record.status == "ok"]
    if not correct:
        reasons = (f"{record.backend} is {record.status}: {record.reason}" for record in records)
        raise UnmeasuredError("; ".join(dict.fromkeys(reasons)) or "its peers were left out")
    return min(correct, key=_seconds)


def _seconds(record: Record) -> float:
    assert record.seconds is not None
    return record.seconds


def _roof_share(record: Record, results: Results) -> float:
    cold = record.cache == "cold"
    name, work = ("DRAM", record.weight_bytes) if cold else (record.precision, record.executed_ops)
    wanted = (name, "native", record.threads)
    rates = [
        roof.work_per_second
        for roof in results.roofs
        if (roof.name, roof.backend, roof.threads) == wanted
        and roof.work_per_second
        and (record.backend != "native" or roof.isa == record.isa)
    ]
    if rates and work:
        return work / _seconds(record) / max(rates)
    raise UnmeasuredError(f"the {name} roof was not measured")
