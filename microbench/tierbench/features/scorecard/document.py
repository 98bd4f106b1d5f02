"""What a scorecard holds. A score runs from 1 to 5, and None is unknown."""

from typing import Literal, TypeAlias

from tierbench.results.base import BaseDocument, Model, Positive, Share

LOWEST, HIGHEST = 1.0, 5.0
Subject: TypeAlias = Literal["hardware", "frameworks"]
FigureBasis: TypeAlias = Literal["measured", "imported", "datasheet", "simulated", "user"]
Outcome: TypeAlias = Literal["pass", "unknown", "fail"]

# Each criterion's title, by its key. The subjects share no key, so one table of weights serves both.
CRITERIA: dict[Subject, dict[str, str]] = {
    "hardware": {
        "throughput": "throughput",
        "latency": "latency",
        "energy": "energy efficiency",
        "compatibility": "compatibility",
        "development_cost": "development cost",
        "development_risk": "development risk",
        "upgradability": "upgradability",
        "scalability": "scalability",
        "price": "price",
        "embedded": "fitness for embedded use",
        "time_to_market": "time to market",
        "size": "size",
    },
    "frameworks": {
        "licence": "licence",
        "languages": "interface languages",
        "hardware": "hardware supported",
        "systems": "operating systems",
        "maintenance": "maintenance",
        "formats": "networks and formats supported",
        "precisions": "precisions supported",
    },
}
TITLES = CRITERIA["hardware"] | CRITERIA["frameworks"]


class Figure(Model):
    value: Positive
    unit: str
    basis: FigureBasis
    over: str  # describes the cases that it is the mean of


class Cell(Model):
    """One candidate's score on one criterion, and the evidence for it."""

    score: float | None = None
    basis: FigureBasis | Literal["model-labelled"] | None = None  # of the score
    anchored: bool = False  # the best device's score is a judgement, and figures set the distance from it
    figure: Figure | None = None
    values: list[str] = []  # the fact, in words that a requirement can ask for
    partial: bool = False  # `values` may be incomplete, so a missing word counts as unknown
    note: str | None = None
    source: str | None = None
    date: str | None = None

    @property
    def judged(self) -> bool:
        return self.basis == "model-labelled" or self.anchored

    @property
    def may_be_low(self) -> bool:
        return self.partial and self.judged and self.score != HIGHEST


class Candidate(Model):
    name: str
    title: str
    aliases: list[str] = []
    kind: str | None = None  # the hardware class whose judgements fill its gaps
    cells: dict[str, Cell] = {}  # by criterion


class Requirement(Model):
    criterion: str
    least_score: float | None = None
    values: list[str] = []  # a candidate must have all of them
    most_dollars: Positive | None = None


class RankedCandidate(Model):
    candidate: Candidate
    low: float  # the weighted mean, with each unknown score at its lowest
    high: float  # and at its highest
    coverage: Share  # the share of the weight that has a score
    judged: Share  # the share of the weight whose score is model-labelled
    outcome: Outcome  # the worst of `checks`
    checks: dict[str, Outcome]  # by criterion that has a requirement

    @property
    def total_text(self) -> str:
        return f"{self.low:.2f}" + f" to {self.high:.2f}" * (self.coverage < 1)


class WeightChange(Model):
    """The least change of one weight that makes another candidate tie with the leader."""

    criterion: str
    change: float  # 0.2 is a fifth more weight
    rival: str

    def describe(self) -> str:
        change = f"{max(abs(self.change), 0.01):.0%} {'more' if self.change > 0 else 'less'}"
        return f"{self.rival} would tie with {change} weight on {TITLES[self.criterion]}"


class Card(Model):
    """The ranking of the hardware, or of the frameworks."""

    subject: Subject
    conclusion: str
    leaders: list[str]  # several in a tie; none if all fail a requirement
    contenders: list[str]  # that could lead once the unknowns are known
    upset: WeightChange | None
    weights: dict[str, float]
    requirements: list[Requirement]
    standings: list[RankedCandidate]  # by outcome, then by `low`


class Scorecard(BaseDocument):
    format: int
    version: str
    scorecards: list[Card]
    warnings: list[str] = []
