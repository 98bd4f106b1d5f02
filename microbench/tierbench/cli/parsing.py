"""Turns the text of options into values. Typer adds the option's name to each error.

The functions that take a list are Typer callbacks for options that may be repeated, and get None if the
option is absent. The functions that take one string parse a single value.
"""

import os
import re
from collections.abc import Callable
from typing import Literal

from typer import BadParameter

_SECONDS_PER_UNIT = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ns": 1e-9}


def words(values: list[str] | None) -> list[str]:
    """Splits each value at its commas, and drops repeated entries."""
    return _distinct_entries([word.strip() for value in values or () for word in value.split(",")])


def backends(values: list[str] | None) -> list[str]:
    """Splits a list of backends, keeping any comma in a selector's path, as in fpga:a,b.toml."""
    return _split_around_files(values, _has_file_selector)


def devices(values: list[str] | None) -> list[str]:
    """Splits a list of devices, keeping any comma in the path of a device's file or of a selector's."""
    return _split_around_files(values, lambda entry: _is_file(entry) or _has_file_selector(entry))


def cpus(values: list[str] | None) -> str:
    return ",".join(values or ())


def integers(values: list[str] | None) -> list[int]:
    return [_integer(word) for word in words(values)]


def numbers(values: list[str] | None) -> list[float]:
    """Parses comma-separated numbers. Unlike the other lists, this one keeps repeated entries."""
    return [_number(word, value, "10,1,0.5") for value in values or () for word in value.split(",")]


def thread_counts(values: list[str] | None) -> list[int | Literal["all"]]:
    return ["all" if word == "all" else _integer(word) for word in words(values)]


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(size, text.lower().split("x")))


def size(text: str) -> int:
    return _integer(text, minimum=0)


def tensor(text: str) -> list[float]:
    """Reads the elements of an input. Whole numbers stay exact, and true and false are 1 and 0."""
    words = [{"true": "1", "false": "0"}.get(word, word) for word in map(str.strip, text.lower().split(","))]
    return [
        int(word) if re.fullmatch(r"[-+]?\d{1,20}", word) else _number(word, text, "2000, or 0.667,1,0.8")
        for word in words
    ]


def dollars(text: str) -> float:
    return _number(re.sub(r"^\$|,(?=\d{3}\b)", "", text.strip()), text, "2500")


def seconds(text: str) -> float:
    unit = max((each for each in _SECONDS_PER_UNIT if text.lower().endswith(each)), key=len)
    return _SECONDS_PER_UNIT[unit] * _number(text[: len(text) - len(unit)], text, "10ms, or 0.01")


def share(text: str) -> float:
    """Parses a fraction such as 0.76 or 76%. A bare number above 1 is taken as a percentage."""
    value = _number(text.removesuffix("%"), text, "76%, or 0.76")
    return round(value / 100, 12) if (text.endswith("%") or value > 1) and value <= 100 else value


def percent(text: str) -> float:
    return _number(text.removesuffix("%"), text, "5, or 5%")


def _split_around_files(values: list[str] | None, is_existing_file: Callable[[str], bool]) -> list[str]:
    """Splits at every comma except those in the path of a file that exists."""
    entries = []
    for pieces in (value.split(",") for value in values or ()):
        while pieces:
            joined = [",".join(pieces[:count]).strip() for count in range(1, len(pieces) + 1)]
            last_piece = max((at for at, entry in enumerate(joined) if is_existing_file(entry)), default=0)
            entries.append(joined[last_piece])
            del pieces[: last_piece + 1]
    return _distinct_entries(entries)


def _has_file_selector(entry: str) -> bool:
    """Returns whether the entry is NAME:FILE. `native,fpga:x.toml` is not, as it has two names."""
    name, _, selector = entry.partition(":")
    return "," not in name and _is_file(selector.strip())


def _is_file(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))  # noqa: PTH111, PTH113 - unlike Path's, they never raise


def _distinct_entries(entries: list[str]) -> list[str]:
    if not all(entries):
        raise BadParameter(f"{','.join(entries)!r} has an empty entry")
    return list(dict.fromkeys(entries))


def named_values(values: list[str] | None, example: str, parse: Callable[[str], object]) -> dict[str, object]:
    """Parses NAME=VALUE entries into a dict. Raises BadParameter if a name has two different values."""
    named: dict[str, object] = {}
    for given in values or ():
        name, _, text = given.rpartition("=")
        if not name:
            raise BadParameter(f"{given[:60]!r}; write it as {example}")
        try:
            value = parse(text)
        except BadParameter as error:
            raise BadParameter(f"{name}: {error.message}") from None
        if name in named and named[name] != value:
            raise BadParameter(f"{name} is given as both {named[name]} and {value}; keep one")
        named[name] = value
    return named


def _integer(word: str, minimum: int = 1) -> int:
    if not (word.isdecimal() and len(word) <= 18 and int(word) >= minimum):
        raise BadParameter(f"{word!r} is not a whole number of {minimum} or more")
    return int(word)


def _number(digits: str, whole_text: str, example: str) -> float:
    try:
        return float(digits)
    except ValueError:
        raise BadParameter(f"{whole_text[:60]!r}; write it as {example}") from None
