"""`scorecard`: gathers the candidates, applies the user's criteria, and saves the result."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tierbench.errors import InputError
from tierbench.features.compare.runs import with_named_processor
from tierbench.features.saving import open_output, save_document
from tierbench.features.scorecard import scoring
from tierbench.features.scorecard.criteria import Criteria, built_ins, candidates_named, read_criteria
from tierbench.features.scorecard.document import CRITERIA, Candidate, Requirement, Scorecard, Subject
from tierbench.features.scorecard.scoring import DeviceFigures, normalize_word
from tierbench.features.scorecard.view import scorecard_view, tidy_rows
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import version
from tierbench.render.exports import csv_text
from tierbench.results import read_results
from tierbench.results.catalogue import catalogue, did_you_mean, find_device, listed_device, names_datasheet
from tierbench.results.datasheets import Datasheet
from tierbench.results.paths import without_paths
from tierbench.results.schema import FORMAT
from tierbench.wording import plural


def scorecard(
    *files: PathLike,
    criteria: PathLike | None = None,
    only: str | None = None,
    output: PathLike | None = None,
) -> Scorecard:
    """Score hardware and frameworks against weighted criteria and hard requirements.

    Each of `files` is a results file, a device's TOML file, or the name of a catalogue device, a hardware
    class or a framework. If no device, or no framework, is given, the built-in ones are scored. `only` is
    "hardware" or "frameworks". `output` ends in .html, .md, .csv or .json.
    """
    subjects = [subject for subject in CRITERIA if only is None or only.lower() == subject]
    if not subjects:
        raise InputError(f"--only is {only!r}; choose from {', '.join(CRITERIA)}")
    suffix = Path(output or "").suffix.lower()
    if output is not None and suffix not in (".html", ".htm", ".md", ".csv", ".json"):
        raise InputError(f"{output}: give -o a name that ends in .html, .md, .csv or .json")
    saved = open_output(output, [*files, criteria])
    settings = Criteria() if criteria is None else read_criteria(Path(criteria))
    devices, frameworks, warnings = _read_candidates(files)
    try:
        candidates = _apply_criteria(devices, frameworks, settings, warnings)
        cards = []
        for subject in subjects:
            weights = {key: settings.weight(key) for key in CRITERIA[subject]}
            if any(weights.values()):
                required = [each for each in settings.require if each.criterion in weights]
                warnings += _unknown_word_warnings(required, candidates[subject])
                cards.append(scoring.ranked_card(subject, candidates[subject], weights, required))
        if not cards:
            raise ValueError(f"every weight for {' and '.join(subjects)} is 0; raise one under [weights]")
    except ValueError as error:
        raise InputError(f"{criteria}: {error}") from None
    document = Scorecard(format=FORMAT, version=version(), scorecards=cards, warnings=warnings)
    if saved and suffix == ".csv":
        saved.write(csv_text(tidy_rows(without_paths(document))).encode())
    else:
        save_document(document, saved, scorecard_view)
    return document


def _read_candidates(files: Sequence[PathLike]) -> tuple[list[DeviceFigures], list[Candidate], list[str]]:
    """Returns the devices and frameworks that `files` name, or else the built-in ones, and any warnings."""
    devices: dict[str, DeviceFigures] = {}
    frameworks: dict[str, Candidate] = {}
    warnings = []
    choices = dict.fromkeys(os.fspath(each) for each in files)
    results_files = [each for each in choices if not names_datasheet(each)]
    hosts = cache(lambda: [host for each in results_files if (host := read_results(each).host)])
    for given in choices:
        if not names_datasheet(given):
            earlier = {name for name, device in devices.items() if device.has_results}
            results = with_named_processor(read_results(given), hosts)
            names, rejected = scoring.add_results(devices, results, Path(given).name)
            if not names:
                raise InputError(f"{given}: has no verified time or roof; measure it again")
            if rejected:
                warnings.append(f"{given}: left out {plural(rejected, 'record')}; `compare` says why")
            if repeated := ", ".join(sorted(names & earlier)):
                warnings.append(f"{given}: an earlier file has {repeated} too; the better result is used")
            if len(names) == 1:
                device = devices[names.pop()]
                aliases = [*device.candidate.aliases, Path(given).stem, Path(given).name]
                device.candidate = device.candidate.model_copy(update={"aliases": aliases})
        elif given.lower().endswith(".toml") or listed_device(given):
            scoring.add_datasheet(devices, _datasheet(given))
        elif matches := candidates_named(given, built_ins("hardware")):
            devices[matches[0].name] = DeviceFigures(matches[0])
        elif matches := candidates_named(given, built_ins("frameworks")):
            frameworks[matches[0].name] = matches[0]
        else:
            known = [sheet.name for sheet in catalogue()]
            known += [each.name for subject in CRITERIA for each in built_ins(subject)]
            hint = did_you_mean(given, known) or "`tierbench devices` lists the catalogue"
            raise InputError(f"{given[:60]!r} is not a file, device, hardware class or framework; {hint}")
    return (
        list(devices.values()) or list(map(DeviceFigures, built_ins("hardware"))),
        list(frameworks.values() or built_ins("frameworks")),
        warnings,
    )


def _datasheet(given: str) -> Datasheet:
    try:
        return find_device(given)
    except InputError as error:
        raise InputError(f"{error} (a file of weights and requirements goes after --criteria)") from None


def _apply_criteria(
    devices: list[DeviceFigures], frameworks: list[Candidate], settings: Criteria, warnings: list[str]
) -> dict[Subject, list[Candidate]]:
    """Adds the user's own candidates and prices, scores all candidates, and then applies the overrides.

    Raises a ValueError that names the key at fault.
    """
    found: dict[Subject, list[Candidate]] = {
        "hardware": [each.candidate for each in devices],
        "frameworks": frameworks,
    }
    for subject in CRITERIA:
        for each in settings.candidates(subject):
            if candidates_named(each.name, found[subject]):
                raise ValueError(f"[{subject}.{each.name}] is on the scorecard already; use [overrides.NAME]")
            found[subject].append(each)
    devices = devices + [
        DeviceFigures(each.model_copy(update={"cells": {}})) for each in found["hardware"][len(devices) :]
    ]
    for name, dollars in settings.prices.items():
        if (index := _index_of(name, found["hardware"], "prices", warnings)) is not None:
            series = scoring.Series("price", "user", "your price", "dollars")
            devices[index].add(series, "price", dollars, "[prices]")

    all_candidates = [*found["hardware"], *found["frameworks"]]
    changes = [(all_candidates.index(each), each) for each in settings.candidates("hardware")]
    for each in settings.candidates("overrides"):
        if (index := _index_of(each.name, all_candidates, "overrides", warnings)) is not None:
            changes.append((index, each))
            if each.kind and index < len(devices):
                devices[index].candidate = devices[index].candidate.model_copy(update={"kind": each.kind})
    all_candidates[: len(devices)] = scoring.scored_candidates(devices)
    for index, change in changes:
        subject = "hardware" if index < len(devices) else "frameworks"
        all_candidates[index] = _apply_override(all_candidates[index], change, subject)
    return {"hardware": all_candidates[: len(devices)], "frameworks": all_candidates[len(devices) :]}


def _apply_override(candidate: Candidate, change: Candidate, subject: Subject) -> Candidate:
    cells = dict(candidate.cells)
    for key, cell in change.cells.items():
        if key not in CRITERIA[subject]:
            raise ValueError(f"overrides.{change.name}.{key} is not a criterion for {subject}")
        given = cell.model_dump(exclude_unset=True)
        if subject == "hardware" and "score" in given:  # the class's note does not explain the user's score
            given = {"note": None, "source": None, "date": None} | given
        cells[key] = cells.get(key, cell).model_copy(update=given)
    title = candidate.title if change.title == change.name else change.title
    return candidate.model_copy(update={"cells": cells, "title": title})


def _index_of(name: str, candidates: Sequence[Candidate], section: str, warnings: list[str]) -> int | None:
    """Returns the index of the candidate with this name.

    A built-in name that is not among the candidates gives a warning and None, so that one criteria file can
    serve many scorecards.
    """
    matches = candidates_named(name, candidates)
    if len(matches) == 1:
        return candidates.index(matches[0])
    names = [each.name for each in matches or candidates]
    if matches:
        raise ValueError(f"{name!r} under [{section}] may be {' or '.join(names)}; name one")
    if listed_device(name) or candidates_named(name, [*built_ins("hardware"), *built_ins("frameworks")]):
        warnings.append(f"{name}, under [{section}], is not among these candidates, so it is ignored")
        return None
    hint = did_you_mean(name, names) or f"choose from {', '.join(names)}"
    raise ValueError(f"unknown name {name[:60]!r} under [{section}]; {hint}")


def _unknown_word_warnings(requirements: Sequence[Requirement], candidates: Sequence[Candidate]) -> list[str]:
    """Warns of required words that no framework lists, since a misspelt one would fail every candidate."""
    warnings = []
    all_candidates = [*candidates, *built_ins("frameworks")]
    for each in requirements:
        cells = [other.cells[each.criterion] for other in all_candidates if each.criterion in other.cells]
        listed = {normalize_word(word): word for cell in cells for word in cell.values}
        for word in each.values:
            if normalize_word(word) not in listed:
                hint = did_you_mean(word, listed.values()) or f"they list {', '.join(listed.values())}"
                warnings.append(f"require.{each.criterion}: no framework lists {word[:40]!r}; {hint}")
    return warnings
