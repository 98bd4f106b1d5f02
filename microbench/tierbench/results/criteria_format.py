"""Reads the file in which a user sets a scorecard's weights, requirements, prices and candidates."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tierbench.results.candidates import SYNONYMS, number, read_candidate, score, table, words
from tierbench.results.scorecards import CRITERIA, TITLES, Candidate, Requirement, Subject
from tierbench.results.toml_tables import known, read_toml, suggestion

MAX_CANDIDATES = 200
TEMPLATE = Path(__file__).with_name("criteria.toml")
_SECTIONS = ("weights", "require", "prices", "overrides", *CRITERIA)
_SECTION_SYNONYMS = {
    "weight": "weights",
    "requirement": "require",
    "override": "overrides",
    "framework": "frameworks",
}


@dataclass(frozen=True)
class Criteria:
    weights: Mapping[str, float] = field(default_factory=dict)  # 1 for those left out
    requirements: Collection[Requirement] = ()
    dollars: Mapping[str, float] = field(default_factory=dict)  # by the name that the user gave
    overrides: Collection[Candidate] = ()
    added: Mapping[Subject, Collection[Candidate]] = field(default_factory=dict)


def read_criteria(path: Path) -> Criteria:
    return read_toml(path, "a TOML file such as `tierbench scorecard --template` prints", _criteria)


def _criteria(document: Mapping[str, Any]) -> Criteria:
    if not document:
        raise ValueError("it sets nothing; `tierbench scorecard --template` prints a file to edit")
    top = known(document, _SECTIONS, "", _hint, _SECTION_SYNONYMS)
    sections = {name: table(top.get(name, {}), name) for name in _SECTIONS}
    if sum(len(sections[subject]) for subject in CRITERIA) > MAX_CANDIDATES:
        raise ValueError(f"the limit is {MAX_CANDIDATES} candidates; split the file")
    weighed = known(sections["weights"], [*TITLES, "default"], " under [weights]", synonyms=SYNONYMS)
    weights = {key: number(weighed[key], f"weights.{key}", 0, 1e6, "0 to 1000000") for key in weighed}
    required = known(sections["require"], TITLES, " under [require]", synonyms=SYNONYMS)

    def candidates(section: str, criteria: Collection[str]) -> list[Candidate]:
        return [
            read_candidate(name, given, criteria, f"{section}.{name}")
            for name, given in sections[section].items()
        ]

    return Criteria(
        weights={key: weights.get(key, weights.get("default", 1.0)) for key in TITLES},
        requirements=[_requirement(key, given) for key, given in required.items()],
        dollars={name: _dollars(given, f"prices.{name}") for name, given in sections["prices"].items()},
        overrides=candidates("overrides", TITLES),
        added={subject: candidates(subject, criteria) for subject, criteria in CRITERIA.items()},
    )


def _hint(given: str, keys: Collection[str]) -> str:
    return "move it under a line [weights] or [require]" if given in TITLES else suggestion(given, keys)


def _requirement(key: str, given: object) -> Requirement:
    place = f"require.{key}"
    if key == "price":
        if not isinstance(given, dict) or not given:  # a bare 5 may be a score or dollars
            raise ValueError(f"{place} must be a limit in dollars, as in price = {{ at_most = 500 }}")
        limit = known(given, ["at_most"], f" in {place}")["at_most"]
        return Requirement(criterion=key, most_dollars=_dollars(limit, f"{place}.at_most"))
    if key in CRITERIA["frameworks"] and isinstance(given, str | list) and given:
        return Requirement(criterion=key, values=words(given, place))
    return Requirement(criterion=key, least_score=score(given, place))


def _dollars(given: object, place: str) -> float:
    return number(given, place, 1e-6, 1e12, "dollars as a number above 0")
