"""The document that `scorecard` returns. A score runs from 1 to 5, and None means unknown."""

from typing import Literal, TypeAlias

from tierbench.results.base import BaseDocument, Model, Positive, Share

MIN_SCORE, MAX_SCORE = 1.0, 5.0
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
    """A quantity behind a score, such as a device's throughput or price."""

    value: Positive
    unit: str
    basis: FigureBasis
    over: str  # describes the cases that it is the mean of


class Cell(Model):
    """One candidate's score on one criterion, and the evidence for it."""

    score: float | None = None
    basis: FigureBasis | Literal["model-labelled"] | None = None  # where the score comes from
    anchored: bool = False  # the best device's score is model-labelled, and figures give the gaps to it
    figure: Figure | None = None
    values: list[str] = []  # the facts, as words that a requirement can ask for
    partial: bool = False  # `values` may be incomplete, so a missing word counts as unknown
    note: str | None = None
    source: str | None = None
    date: str | None = None

    @property
    def judged(self) -> bool:
        return self.basis == "model-labelled" or self.anchored

    @property
    def may_be_low(self) -> bool:
        return self.partial and self.judged and self.score != MAX_SCORE


class Candidate(Model):
    name: str
    title: str
    aliases: list[str] = []
    kind: str | None = None  # the hardware class whose model-labelled scores are used where it has no figure
    cells: dict[str, Cell] = {}  # by criterion


class Requirement(Model):
    criterion: str
    least_score: float | None = None
    values: list[str] = []  # a candidate must have all of them
    most_dollars: Positive | None = None


class RankedCandidate(Model):
    candidate: Candidate
    low: float  # the weighted mean, with each unknown score at its lowest
    high: float  # the weighted mean, with each unknown score at its highest
    coverage: Share  # the share of the weight that has a score
    judged: Share  # the share of the weight whose score is model-labelled
    outcome: Outcome  # the worst of `checks`
    checks: dict[str, Outcome]  # the outcome of each requirement, by criterion

    @property
    def total_text(self) -> str:
        return f"{self.low:.2f}" + f" to {self.high:.2f}" * (self.coverage < 1)


class WeightChange(Model):
    """The smallest change to one weight that makes another candidate tie with the leader."""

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
    leaders: list[str]  # several if they tie; none if all candidates fail a requirement
    contenders: list[str]  # the candidates that could lead, depending on the unknown scores
    upset: WeightChange | None
    weights: dict[str, float]
    requirements: list[Requirement]
    standings: list[RankedCandidate]  # sorted by outcome, and then by `low`


class Scorecard(BaseDocument):
    format: int
    version: str
    scorecards: list[Card]
    warnings: list[str] = []
