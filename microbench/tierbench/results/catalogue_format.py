"""Reads a device's TOML file. The catalogue's own files and a user's are alike."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args

from tierbench.results.datasheets import ARITHMETICS, Datasheet, DeviceKind, Fact
from tierbench.results.toml_tables import SpellingError, known, read_toml, suggestion, typed

_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_BYTES = {f"{prefix}b": size for prefix, size in _PREFIXES.items()} | {
    f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)
}
_SIZES = _BYTES | {f"{unit}it": size / 8 for unit, size in _BYTES.items()}
_RATES = {unit + per: size for unit, size in _SIZES.items() for per in ("/s", "/sec", "ps")}
_PEAKS = {
    prefix + work + per: size * operations
    for prefix, size in _PREFIXES.items()
    for work, operations in (("op", 1), ("flop", 1), ("mac", 2))
    for per in ("s", "/s", "s/s", "/sec")
}
# By key, its units and an example.
_QUANTITIES = {
    "bandwidth": (_RATES, "25.6 GB/s"),
    "memory": (_SIZES, "8 GiB"),
    "on_chip": (_SIZES, "4 MiB"),
    "power": ({"mw": 1e-3, "w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3}, "15 W"),
}
_KEYS = ("name", "title", "aliases", "kind", "dataflow", "source", "sources", "peak", *_QUANTITIES)
_QUANTITY = re.compile(r"((?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d{1,2})?) *([A-Za-z/ ]+)", re.ASCII)


def read_datasheet(path: Path) -> Datasheet:
    return read_toml(path, "a device's TOML file", lambda document: _datasheet(document, path))


def _datasheet(document: Mapping[str, Any], path: Path) -> Datasheet:
    top = known(document, _KEYS, "", _hint)
    sources = typed(top, "sources", dict, {}, "a table of short names for sources")
    usual = typed(top, "source", str, path.name)

    def fact(place: str, given: object, units: Mapping[str, float], example: str) -> Fact:
        parts = given if isinstance(given, dict) else {"value": given}
        parts = known(parts, ("value", "source", "note"), f" in {place}", _hint)
        if "value" not in parts:
            raise ValueError(f'{place} has no value; add one, as in value = "{example}"')
        source = typed(parts, "source", str, usual)
        return Fact(
            value=_quantity(place, parts["value"], units, example),
            source="; ".join(str(sources.get(each, each)) for each in source.split(" + ")),
            note=typed(parts, "note", str, None),
        )

    peaks = known(typed(top, "peak", dict, {}, "a table, headed [peak]"), ARITHMETICS, " under [peak]", _hint)
    if not peaks:
        raise ValueError('it gives no peak; add a line [peak], and under it one such as int8 = "4 TOP/s"')
    kind = typed(top, "kind", str, "").lower() or None
    if kind not in (None, *get_args(DeviceKind)):
        raise ValueError(f"kind is {kind!r}; choose from {', '.join(get_args(DeviceKind))}")
    return Datasheet.model_validate(
        {
            "name": typed(top, "name", str, "").strip() or path.stem,
            "title": typed(top, "title", str, None),
            "aliases": list(map(str, typed(top, "aliases", list, [], "a list of names"))),
            "kind": kind,
            "dataflow": typed(top, "dataflow", bool, False, "true or false, without quotes"),
            "peaks": {key: fact(key, peaks[key], _PEAKS, "4 TOP/s") for key in ARITHMETICS if key in peaks},
            **{key: fact(key, top[key], *form) for key, form in _QUANTITIES.items() if key in top},
        }
    )


def _hint(given: str, keys: Collection[str]) -> str:
    if given in _KEYS:
        return "move it above the first [heading]"
    if given in ARITHMETICS and "peak" in keys:
        return "move it under a line [peak]"
    return suggestion(given, keys)


def _quantity(place: str, given: object, units: Mapping[str, float], example: str) -> float:
    def fault(cause: str) -> SpellingError:
        return SpellingError(f"{place} is {str(given)[:40]!r}{cause}", str(given))

    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", str(given)[:200]).strip())
    digits, unit = (match[1], match[2].replace(" ", "")) if match else ("", "")
    if unit.lower() not in units:
        raise fault(f'; give a number with no commas and its unit, as in "{example}"')
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise fault(
            f", which may be {digits.replace(',', '.')} or {digits.replace(',', '')}; write it with no commas"
        )
    if re.fullmatch(r"[KMGTP]i?b(/s|/sec|ps)?|[kmgtp]bps", unit):
        raise fault(f", and {unit} may be bits or bytes; write B for bytes, or bit")
    value = float(digits.replace(",", ".")) * units[unit.lower()]
    if not 1e-6 <= value <= 1e24:
        raise fault(", which no device has; leave out what is unknown")
    return value
