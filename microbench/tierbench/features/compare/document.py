"""The document that `compare` returns. A `source` is an index into `sources`, whose first is the baseline."""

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
    """One file, or one datasheet."""

    label: str  # short, and unique in its comparison
    path: str | None = None
    kind: Literal["results", "profile", "imported", "datasheet"]
    devices: list[str] = []  # the hardware that it holds figures for
    bases: list[Basis] = []
    started: str | None = None
    records: Count = 0
    roofs: list[Roof] = []  # those that have a rate, without their samples
    # Like for like, against the baseline.
    verdicts: dict[Verdict, Count] = {}
    speedup: Positive | None = None  # the geometric mean over the cases that have one


class Cell(Model):
    """One source's time for a case, and how it compares with the baseline's."""

    source: Count
    status: Status
    basis: Basis
    seconds: Positive | None = None  # recomputed from its samples
    verdict: Verdict | None = None  # the baseline's own cell has none
    speedup: Positive | None = None  # the baseline's time over this one: above 1 is faster
    interval: Interval | None = None  # of the speed-up
    reason: str | None = None  # why it is inconclusive or not comparable

    @property
    def importance(self) -> tuple[int, float]:
        """A sort key that puts the clearest and largest changes last."""
        return _IMPORTANCE.get(self.verdict or "", 0), abs(math.log(self.speedup or 1))


class Case(Model):
    """The same work in the same configuration, in the baseline and at least one other source."""

    key: str  # of the baseline's record
    tier: int
    scope: Scope
    name: str  # the baseline's; names play no part in matching
    shape: str
    precision: str
    batch: int
    configuration: str  # such as "native, 2 threads"
    cache: Cache
    ops: Count
    ops_per_byte: float | None = None
    cells: list[Cell]  # the baseline's first; a source that lacks the case has none


class Unmatched(Model):
    """A case of the baseline that other sources lack, or one of theirs that the baseline lacks."""

    tier: int
    name: str
    shape: str
    precision: str
    batch: int
    configuration: str
    sources: list[Count]  # that have it
    missing_from: list[Count]


class Condition(Model):
    """Something that differs between the runs, such as the CPU or a library's version."""

    name: str
    values: list[str | None]  # one for each source; None where it does not say


class Flag(Model):
    """What the audit of a file found."""

    source: Count
    kind: str
    key: str | None = None  # of the record
    name: str  # of the record or roof
    message: str


class Point(Model):
    """One configuration of one device, on one workload."""

    source: Count
    device: str  # unique in its comparison: the hardware, with its source's label where several have it
    key: str
    configuration: str  # backend and threads
    precision: str
    retyped: bool = False  # timed in a precision that its weights were never made for
    batch: int
    basis: Basis
    seconds: Positive  # the latency of one call
    per_second: Positive  # inputs; for a kernel, calls
    ops_per_second: float | None = None
    ops_per_byte: float | None = None
    top1: Share | None = None
    joules_per_input: Positive | None = None
    per_second_per_dollar: Positive | None = None
    excluded: str | None = None  # the limit that it misses, or why it is not trusted
    on_front: bool = False  # of latency against throughput, among the measured points of all devices
    on_accuracy_front: bool = False  # of accuracy against throughput, likewise

    @property
    def setting(self) -> str:
        precision = self.precision + " retyped" * self.retyped
        return f"{self.configuration}, {precision}" + f", batch {self.batch}" * (self.batch > 1)


class RankedDevice(Model):
    """One device's best configuration, against the fastest device's."""

    source: Count
    device: str
    best: Point | None = None  # None where no configuration meets the limits
    nearest: Point | None = None  # then, the configuration that ran and comes closest to them
    rank: int | None = None  # from 1; only what tierbench measured has one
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
    per_second: Positive | None = None  # inputs, by the estimate, or else at most so many by the bound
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
    # By the estimate; or else by the bound, which is the most tokens and the least time.
    tokens_per_second: Positive | None = None  # of decode, for the whole batch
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
    slower_percent: float
    passed: bool
    compared: Count  # the cases that have a verdict
    failures: list[str] = []
    undecided: list[str] = []  # what may be too slow, though the samples cannot show it; it does not pass
    cautions: list[str] = []  # what the gate could not check, but lets pass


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
    contests: list[Ranking] = []  # each device's best, on each model or problem
    forecasts: list[PredictedNetwork] = []  # for --model
    generations: list[PredictedGeneration] = []
    warnings: list[str] = []
