"""Reads a scorecard's TOML files: the user's criteria, and the built-in hardware classes and frameworks."""

# ruff: noqa: RUF012 - pydantic copies a default for each instance

import datetime
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, InstanceOf, TypeAdapter, field_validator, model_validator

from tierbench.errors import InputError
from tierbench.features.scorecard.document import (
    CRITERIA,
    MAX_SCORE,
    MIN_SCORE,
    TITLES,
    Candidate,
    Cell,
    Requirement,
    Subject,
)
from tierbench.results.catalogue import plain_name
from tierbench.results.toml_tables import Table, Text, read_toml, standard_keys

_MAX_CANDIDATES = 200
TEMPLATE = Path(__file__).with_name("criteria.toml")
_SYNONYMS = {title: key for key, title in TITLES.items()} | {"license": "licence"}
_SECTION_SYNONYMS = {
    "weight": "weights",
    "requirement": "require",
    "override": "overrides",
    "framework": "frameworks",
}


def _words(given: object) -> list[str]:
    listed = given.split(",") if isinstance(given, str) else given
    if not isinstance(listed, list) or not all(isinstance(each, str) and each.strip() for each in listed):
        raise ValueError('write words in quotes, as in ["Linux", "Windows"]')
    return [each.strip() for each in listed]


def _lower_case(given: object) -> str:
    return str(given).strip().lower()


_Words = Annotated[list[str], BeforeValidator(_words)]
_Score = Annotated[float, Field(ge=MIN_SCORE, le=MAX_SCORE, strict=True)]
_Dollars = Annotated[float, Field(ge=1e-6, le=1e12)]
_HardwareClass = Annotated[Literal["cpu", "gpu", "fpga", "asic"], BeforeValidator(_lower_case)]


class _CellTable(Table):
    """One criterion of a candidate. The file may give just a score, or just words, in place of a table."""

    score: _Score | None = None
    values: _Words = []
    partial: bool = False
    note: Text | None = None
    source: Text | None = None
    date: InstanceOf[datetime.date] | None = None
    basis: Annotated[Literal["user", "model-labelled"], BeforeValidator(_lower_case)] = "user"

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: object) -> dict[str, Any]:
        if not isinstance(given, dict):
            is_words = isinstance(given, str | list) and _lower_case(given) != "unknown"
            given = {"values" if is_words else "score": given}
        table = standard_keys(given, cls.model_fields)
        if "score" not in table:
            table.pop("basis", None)  # a basis applies only to a score
        elif _lower_case(table["score"]) == "unknown":
            table["score"] = None
        return table

    def cell(self) -> Cell:
        """Returns a cell with only the fields that the file gives, so that an override keeps the others."""
        fields = {key: getattr(self, key) for key in self.model_fields_set}
        if "date" in fields:
            fields["date"] = str(self.date)
        if "values" in fields:
            fields = {"source": None, "date": None, "note": None, "partial": False} | fields
        if "score" in fields:
            fields |= {"anchored": False, "basis": None if self.score is None else self.basis}
        return Cell(**fields)


class _CandidateTable(Table, extra="allow"):
    """A hardware or framework candidate, as under [overrides]. Its extra keys are criteria."""

    allowed_keys: ClassVar[tuple[str, ...]] = ("title", "aliases", "class", *TITLES)
    __pydantic_extra__: dict[str, _CellTable]

    title: Text | None = None
    aliases: _Words = []
    kind: _HardwareClass | None = Field(None, alias="class")

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, given: object) -> dict[str, Any]:
        return standard_keys(given, cls.allowed_keys, _SYNONYMS)

    @model_validator(mode="after")
    def _hardware_has_no_words(self) -> "_CandidateTable":
        for key, cell in self.__pydantic_extra__.items():
            if key in CRITERIA["hardware"] and "values" in cell.model_fields_set:
                raise ValueError(f'{key} takes a score from 1 to 5, without quotes, or "unknown"')
        return self

    def candidate(self, name: str) -> Candidate:
        cells = self.__pydantic_extra__
        return Candidate(
            name=name,
            title=name if self.title is None else self.title,
            aliases=self.aliases,
            kind=self.kind,
            cells={key: cells[key].cell() for key in TITLES if key in cells},
        )


class _HardwareTable(_CandidateTable):
    allowed_keys = ("title", "aliases", "class", *CRITERIA["hardware"])


class _FrameworkTable(_CandidateTable):
    allowed_keys = ("title", "aliases", *CRITERIA["frameworks"])


class _PriceLimit(Table):
    at_most: _Dollars

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, given: object) -> dict[str, Any]:
        if not isinstance(given, dict):  # a bare 5 could be a score or dollars
            raise ValueError("write a limit in dollars, as in price = { at_most = 500 }")
        return standard_keys(given, cls.model_fields)


def _requirement(key: str, given: object) -> Requirement:
    """Validates `given` under its key, so that an error names the key."""
    if key == "price":
        limit = TypeAdapter(dict[str, _PriceLimit]).validate_python({key: given})[key]
        return Requirement(criterion=key, most_dollars=limit.at_most)
    if key in CRITERIA["frameworks"] and isinstance(given, str | list) and given:
        words = TypeAdapter(dict[str, _Words]).validate_python({key: given})[key]
        return Requirement(criterion=key, values=words)
    score = TypeAdapter(dict[str, _Score]).validate_python({key: given})[key]
    return Requirement(criterion=key, least_score=score)


class Criteria(Table):
    """The file that `--criteria` names. Prices and candidates are keyed by the names that the user gave."""

    weights: dict[str, Annotated[float, Field(ge=0, le=1e6)]] = {}
    require: list[Requirement] = []
    prices: dict[str, _Dollars] = {}
    overrides: dict[str, _CandidateTable] = {}
    hardware: dict[str, _HardwareTable] = {}
    frameworks: dict[str, _FrameworkTable] = {}

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, given: object) -> dict[str, Any]:
        misplaced = dict.fromkeys(TITLES, "move it under a line [weights] or [require]")
        return standard_keys(given, cls.model_fields, _SECTION_SYNONYMS, misplaced)

    @field_validator("weights", mode="before")
    @classmethod
    def _normalize_weight_keys(cls, given: object) -> dict[str, Any]:
        return standard_keys(given, [*TITLES, "default"], _SYNONYMS)

    @field_validator("require", mode="before")
    @classmethod
    def _list_requirements(cls, given: object) -> list[Requirement]:
        return [_requirement(key, value) for key, value in standard_keys(given, TITLES, _SYNONYMS).items()]

    @model_validator(mode="after")
    def _within_limit(self) -> "Criteria":
        if len(self.hardware) + len(self.frameworks) > _MAX_CANDIDATES:
            raise ValueError(f"the limit is {_MAX_CANDIDATES} candidates; split the file")
        return self

    def weight(self, criterion: str) -> float:
        return self.weights.get(criterion, self.weights.get("default", 1.0))

    def candidates(self, section: Subject | Literal["overrides"]) -> list[Candidate]:
        return [table.candidate(name) for name, table in getattr(self, section).items()]


def read_criteria(path: Path) -> Criteria:
    criteria = read_toml(path, "a TOML file such as `tierbench scorecard --template` prints", Criteria)
    if not criteria.model_fields_set:
        raise InputError(f"{path}: it sets nothing; `tierbench scorecard --template` prints a file to edit")
    return criteria


@cache
def built_ins(subject: Subject) -> tuple[Candidate, ...]:
    """Returns the hardware classes or the frameworks that come with tierbench, each read from a TOML file."""
    folder, model = ("classes", _HardwareTable) if subject == "hardware" else ("frameworks", _FrameworkTable)
    paths = sorted(Path(__file__).with_name(folder).glob("*.toml"))
    return tuple(read_toml(path, "a candidate", model).candidate(path.stem) for path in paths)


def candidates_named(name: str, candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns the candidates that have this name, title or alias, ignoring letter case and punctuation."""

    def matches(spelling: str) -> bool:
        return name == spelling or plain_name(name) == plain_name(spelling) != ""

    return [each for each in candidates if any(map(matches, (each.name, each.title, *each.aliases)))]
