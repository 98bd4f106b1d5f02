"""The document that `compare` returns. A `source` is an index into `sources`, where 0 is the baseline."""

import math
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share
from tierbench.results.predictions import Generation, Prediction
from tierbench.results.schema import FORMAT, Basis, Cache, Roof, Scope, Status

Verdict: TypeAlias = Literal["faster", "slower", "same", "inconclusive", "not comparable"]
Interval: TypeAlias = tuple[Positive, Positive]
_IMPORTANCE = {"slower": 3, "faster": 3, "inconclusive": 2, "not comparable": 1}


class Source(Model):
    """One side of a comparison: a file, a folder of repeats, or a datasheet."""

    label: str  # short, and unique in its comparison
    path: str | None = None
    kind: Literal["results", "profile", "imported", "datasheet"]
    devices: list[str] = []  # the hardware that it holds figures for
    bases: list[Basis] = []
    started: str | None = None
    records: Count = 0
    roofs: list[Roof] = []  # only roofs that have a rate, without their samples
    # The next two fields summarize the cases that it shares with the baseline.
    verdicts: dict[Verdict, Count] = {}
    speedup: Positive | None = None  # the geometric mean over the cases that have one


class Cell(Model):
    """One source's time for a case, and how it compares with the baseline's."""

    source: Count
    status: Status
    basis: Basis
    seconds: Positive | None = None  # recomputed from its samples
    verdict: Verdict | None = None  # the baseline's own cell has none
    speedup: Positive | None = None  # the baseline's time divided by this one, so above 1 is faster
    interval: Interval | None = None  # the interval of the speed-up
    reason: str | None = None  # why it is inconclusive or not comparable

    @property
    def importance(self) -> tuple[int, float]:
        """A sort key that puts the clearest and largest changes last."""
        return _IMPORTANCE.get(self.verdict or "", 0), abs(math.log(self.speedup or 1))


class Case(Model):
    """The same work in the same configuration, in the baseline and at least one other source."""

    key: str  # the key of the baseline's record
    tier: int
    scope: Scope
    name: str  # the name in the baseline; names play no part in matching
    shape: str
    precision: str
    batch: int
    configuration: str  # such as "native, 2 threads"
    cache: Cache
    ops: Count
    ops_per_byte: float | None = None
    cells: list[Cell]  # the baseline's cell comes first; a source that lacks the case has no cell


class Unmatched(Model):
    """A case of the baseline that other sources lack, or a case of theirs that the baseline lacks."""

    tier: int
    name: str
    shape: str
    precision: str
    batch: int
    configuration: str
    sources: list[Count]  # the sources that have the case
    missing_from: list[Count]


class Condition(Model):
    """Something that differs between the runs, such as the CPU or a library's version."""

    name: str
    values: list[str | None]  # each source's value, or None where it states none


class Flag(Model):
    """A problem that the audit found in a file."""

    source: Count
    kind: str
    key: str | None = None  # the record's key
    name: str  # the name of the record or roof
    message: str


class Point(Model):
    """One configuration of one device, on one workload."""

    source: Count
    device: str  # the hardware's name, plus the source's label if several sources have that hardware
    key: str
    configuration: str  # backend and threads
    precision: str
    retyped: bool = False  # whether it was timed in a precision that its weights were not made for
    batch: int
    basis: Basis
    seconds: Positive  # the latency of one call
    per_second: Positive  # inputs per second; for a kernel, calls per second
    ops_per_second: float | None = None
    ops_per_byte: float | None = None
    top1: Share | None = None
    joules_per_input: Positive | None = None
    per_second_per_dollar: Positive | None = None
    excluded: str | None = None  # the limit that it misses, or why it is not trusted
    on_front: bool = False  # on the Pareto front of latency and throughput, over all measured points
    on_accuracy_front: bool = False  # on the Pareto front of accuracy and throughput

    @property
    def setting(self) -> str:
        precision = self.precision + " retyped" * self.retyped
        return f"{self.configuration}, {precision}" + f", batch {self.batch}" * (self.batch > 1)


class RankedDevice(Model):
    """One device's best configuration, compared with the fastest device's."""

    source: Count
    device: str
    best: Point | None = None  # None where no configuration meets the limits
    nearest: Point | None = None  # if there is no `best`, the timed configuration closest to the limits
    rank: int | None = None  # starts at 1; only results that tierbench measured are ranked
    verdict: Verdict | None = None  # against the fastest device, which has none
    speedup: Positive | None = None  # its throughput over the fastest device's
    interval: Interval | None = None
    reason: str | None = None  # why it has no best, no rank or no verdict


class Ranking(Model):
    """The devices in order of speed on one model or problem, at any precision and batch size."""

    key: str
    tier: int  # 1 or 3
    name: str
    shape: str
    standings: list[RankedDevice]  # the fastest first, and the unranked last
    points: list[Point] = []  # every timed configuration; kept for networks and for small comparisons

    @property
    def ranked(self) -> list[RankedDevice]:
        return [each for each in self.standings if each.rank]

    @property
    def unit(self) -> str:
        return "inputs/s" if self.tier == 3 else "calls/s"


class PredictedNetwork(Model):
    """A prediction for `--model`, without its layers. It is never ranked with measurements."""

    source: Count
    prediction: Prediction
    per_second: Positive | None = None  # inputs per second, from the estimate or else from the bound
    per_second_per_dollar: Positive | None = None
    excluded: str | None = None  # the limit that it misses

    @property
    def subject(self) -> str:
        return self.prediction.model

    @property
    def device(self) -> str:
        case = self.prediction
        partly = ", without the host's layers" * bool(case.uncovered)
        return f"{case.device} ({case.arrangement}{partly})" if case.arrangement else case.device

    @property
    def is_bound(self) -> bool:
        return self.prediction.estimate_seconds is None


class PredictedGeneration(Model):
    """A prediction for a language model at one context, without its layers."""

    source: Count
    generation: Generation
    # These figures come from the estimate, or else from the bound (the most tokens and the least time).
    tokens_per_second: Positive | None = None  # the decode rate of the whole batch
    first_token_seconds: Positive | None = None
    tokens_per_second_per_dollar: Positive | None = None
    excluded: str | None = None  # the limit that it misses

    @property
    def subject(self) -> str:
        return f"{self.generation.model} at a context of {self.generation.context:,}"

    @property
    def device(self) -> str:
        return self.generation.device

    @property
    def is_bound(self) -> bool:
        return self.generation.decode.estimate_seconds is None

    @property
    def per_second(self) -> float | None:
        return self.tokens_per_second


class Gate(Model):
    """The result of the `--fail-slower` check."""

    slower_percent: float
    passed: bool
    compared: Count  # the cases that have a verdict
    failures: list[str] = []
    undecided: list[str] = []  # cases that may be too slow, though not provably; they fail the gate
    cautions: list[str] = []  # what the gate could not check; these do not fail it


class Comparison(BaseDocument):
    format: int = FORMAT
    conclusion: list[str]  # sentences, the most important first
    sources: Annotated[list[Source], Field(min_length=1)]
    max_latency_seconds: Positive | None = None
    min_accuracy: Share | None = None
    prices: dict[str, Positive] = {}  # dollars, by device
    gate: Gate | None = None
    cases: list[Case] = []
    unmatched: list[Unmatched] = []
    conditions: list[Condition] = []
    flags: list[Flag] = []
    contests: list[Ranking] = []  # a ranking of the devices for each model or problem
    forecasts: list[PredictedNetwork] = []  # the predictions for --model
    generations: list[PredictedGeneration] = []
    warnings: list[str] = []
