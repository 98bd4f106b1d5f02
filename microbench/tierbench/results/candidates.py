"""A scorecard's candidates in TOML: the hardware classes and frameworks that ship, and a user's alike."""

import datetime
import math
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tierbench.results.catalogue import plain_name
from tierbench.results.scorecards import CRITERIA, HIGHEST, LOWEST, TITLES, Candidate, Cell, Subject
from tierbench.results.toml_tables import known, read_toml, suggestion, typed

CLASSES = ("cpu", "gpu", "fpga", "asic")
SYNONYMS = {title: key for key, title in TITLES.items()} | {"license": "licence"}
_FOLDERS = {"hardware": "classes", "frameworks": "frameworks"}
_CELL_KEYS = ("score", "values", "partial", "note", "source", "date", "basis")


@cache
def shipped(subject: Subject) -> tuple[Candidate, ...]:
    def read(path: Path) -> Candidate:
        name = path.stem
        return read_toml(path, "a candidate", lambda top: read_candidate(name, top, CRITERIA[subject], name))

    return tuple(map(read, sorted(Path(__file__).with_name(_FOLDERS[subject]).glob("*.toml"))))


def is_called(candidate: Candidate, name: str) -> bool:
    spellings = (candidate.name, candidate.title, *candidate.aliases)
    return name in spellings or plain_name(name) in filter(None, map(plain_name, spellings))


def read_candidate(name: str, given: object, criteria: Collection[str], place: str) -> Candidate:
    keys = ("title", "aliases", *["class"] * ("price" in criteria), *criteria)
    top = known(table(given, place), keys, f" under [{place}]", synonyms=SYNONYMS)
    kind = str(top["class"]).strip().lower() if "class" in top else None
    if kind is not None and kind not in CLASSES:
        raise ValueError(f"{place}.class is {kind[:40]!r}; {suggestion(kind, CLASSES)}")
    return Candidate(
        name=name,
        title=str(top.get("title", name)),
        aliases=words(top.get("aliases", []), f"{place}.aliases"),
        kind=kind,
        cells={key: _cell(top[key], f"{place}.{key}") for key in criteria if key in top},
    )


def _cell(given: object, place: str) -> Cell:
    """It has only the fields that were given, so that an override keeps the others."""
    if isinstance(given, list) or (isinstance(given, str) and given.strip().lower() != "unknown"):
        given = {"values": given}
    parts = known(given if isinstance(given, dict) else {"score": given}, _CELL_KEYS, f" in {place}")
    fields: dict[str, Any] = {}
    if "values" in parts:
        if place.rpartition(".")[2] in CRITERIA["hardware"]:
            raise ValueError(f'{place} takes a score from 1 to 5, without quotes, or "unknown"')
        fields |= {"values": words(parts["values"], place), "source": None, "date": None, "note": None}
        fields["partial"] = False
    if "score" in parts:
        unknown = str(parts["score"]).strip().lower() == "unknown"
        basis = str(parts.get("basis", "user")).lower()
        if basis not in ("user", "model-labelled"):
            raise ValueError(f'{place}.basis is {basis[:40]!r}; leave it out, or write "model-labelled"')
        fields |= {"score": None if unknown else score(parts["score"], place), "anchored": False}
        fields["basis"] = None if unknown else basis
    try:
        typed(parts, "partial", bool, False, "true or false, without quotes")
        typed(parts, "date", datetime.date, None, "a date without quotes, such as 2026-01-31")
    except ValueError as error:
        raise ValueError(f"{place}.{error}") from None
    fields |= {key: str(parts[key]) for key in ("note", "source", "date") if key in parts}
    return Cell(**fields | {key: parts[key] for key in ("partial",) if key in parts})


def table(given: object, place: str) -> Mapping[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"{place} must be a table, headed [{place}]")
    return given


def words(given: object, place: str) -> list[str]:
    listed = given.split(",") if isinstance(given, str) else given
    if not isinstance(listed, list) or not all(isinstance(each, str) and each.strip() for each in listed):
        raise ValueError(f'{place} must be words in quotes, as in ["Linux", "Windows"]')
    return [each.strip() for each in listed]


def number(given: object, place: str, least: float, most: float, wanted: str) -> float:
    value = given if isinstance(given, int | float) and not isinstance(given, bool) else math.nan
    if not least <= value <= most:
        raise ValueError(f"{place} is {repr(given)[:40]}; give {wanted}, without quotes")
    return float(value)


def score(given: object, place: str) -> float:
    return number(given, place, LOWEST, HIGHEST, "a score from 1 (worst) to 5 (best)")
