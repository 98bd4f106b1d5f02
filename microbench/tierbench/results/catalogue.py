"""Reads a device's TOML file, and finds a device by name in the catalogue: the files in devices/."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, field_validator, model_validator

from tierbench.errors import DeviceError
from tierbench.results.datasheets import Datasheet, DeviceKind, Fact
from tierbench.results.toml_tables import Table, Text, read_toml, standard_keys
from tierbench_kernels.precision import ARITHMETICS

_CATALOGUE_FOLDER = Path(__file__).with_name("devices")
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_BYTE_UNITS = {f"{prefix}b": size for prefix, size in _PREFIXES.items()} | {
    f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)
}
_SIZE_UNITS = _BYTE_UNITS | {f"{unit}it": size / 8 for unit, size in _BYTE_UNITS.items()}
_BANDWIDTH_UNITS = {unit + per: size for unit, size in _SIZE_UNITS.items() for per in ("/s", "/sec", "ps")}
_COMPUTE_UNITS = {
    prefix + work + per: size * operations
    for prefix, size in _PREFIXES.items()
    for work, operations in (("op", 1), ("flop", 1), ("mac", 2))
    for per in ("s", "/s", "s/s", "/sec")
}
_QUANTITY = re.compile(r"((?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d{1,2})?) *([A-Za-z/ ]+)", re.ASCII)


class _Figure(Table):
    """A number with its unit, as in "8 GiB", or a table that gives one with its source."""

    units: ClassVar[Mapping[str, float]]  # the size of each unit, by its name in lower case
    example: ClassVar[str]

    value: float
    source: str | None = None
    note: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_table(cls, given: object) -> dict[str, Any]:
        table = given if isinstance(given, dict) else {"value": given}
        return standard_keys(table, cls.model_fields, misplaced=_TOP_LEVEL_KEY_ADVICE)

    @field_validator("value", mode="before")
    @classmethod
    def _in_base_units(cls, given: object) -> float:
        match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", str(given)[:200]).strip())
        digits, unit = (match[1], match[2].replace(" ", "")) if match else ("", "")
        if unit.lower() not in cls.units:
            raise ValueError(f'give a number with no commas and its unit, as in "{cls.example}"')
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
            decimal, whole = digits.replace(",", "."), digits.replace(",", "")
            raise ValueError(f"it may be {decimal} or {whole}, so write it with no commas")
        if re.fullmatch(r"[KMGTP]i?b(/s|/sec|ps)?|[kmgtp]bps", unit):
            raise ValueError(f"{unit} may be bits or bytes, so write B for bytes, or bit")
        value = float(digits.replace(",", ".")) * cls.units[unit.lower()]
        if not 1e-6 <= value <= 1e24:
            raise ValueError("the value is out of range; leave the key out if it is unknown")
        return value


class _Peak(_Figure):
    units, example = _COMPUTE_UNITS, "4 TOP/s"


class _Bandwidth(_Figure):
    units, example = _BANDWIDTH_UNITS, "25.6 GB/s"


class _Size(_Figure):
    units, example = _SIZE_UNITS, "8 GiB"


class _Power(_Figure):
    units, example = {"mw": 1e-3, "w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3}, "15 W"


class _DeviceFile(Table):
    name: str = ""
    title: str | None = None
    aliases: list[Text] = []
    kind: Annotated[DeviceKind | None, BeforeValidator(lambda given: str(given).lower() or None)] = None
    dataflow: bool = False
    source: str | None = None  # the default for figures that give no source
    sources: dict[str, Text] = {}  # full citations, by the short name that a figure gives as its source
    peak: dict[str, _Peak]
    bandwidth: _Bandwidth | None = None
    memory: _Size | None = None
    on_chip: _Size | None = None
    power: _Power | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, given: object) -> dict[str, Any]:
        misplaced: dict[str, str] = dict.fromkeys(ARITHMETICS, "move it under a line [peak]")
        table = standard_keys(given, cls.model_fields, misplaced=misplaced)
        if not table.get("peak"):
            raise ValueError('it gives no peak; add a line [peak], and under it one such as int8 = "4 TOP/s"')
        return table

    @field_validator("peak", mode="before")
    @classmethod
    def _normalize_peak_keys(cls, given: object) -> dict[str, Any]:
        return standard_keys(given, ARITHMETICS, misplaced=_TOP_LEVEL_KEY_ADVICE)


_TOP_LEVEL_KEY_ADVICE = dict.fromkeys(_DeviceFile.model_fields, "move it above the first [heading]")


def read_datasheet(path: Path) -> Datasheet:
    file = read_toml(path, "a device's TOML file", _DeviceFile)
    default_source = path.name if file.source is None else file.source

    def fact(figure: _Figure) -> Fact:
        names = (default_source if figure.source is None else figure.source).split(" + ")
        source = "; ".join(file.sources.get(name, name) for name in names)
        return Fact(value=figure.value, source=source, note=figure.note)

    fields = {key: fact(value) if isinstance(value, _Figure) else value for key, value in file}
    fields["name"] = file.name.strip() or path.stem
    fields["peaks"] = {key: fact(file.peak[key]) for key in ARITHMETICS if key in file.peak}
    return Datasheet.model_validate(fields)


@cache
def catalogue() -> tuple[Datasheet, ...]:
    return tuple(map(read_datasheet, sorted(_CATALOGUE_FOLDER.glob("*.toml"))))


def names_datasheet(device: str | os.PathLike[str]) -> bool:
    """Whether `device` is a catalogue name or a TOML file, as opposed to a results file."""
    text = os.fspath(device)
    if text.lower().endswith(".toml"):
        return True
    is_path = os.path.isfile(text) or text.lower().endswith(".json")  # noqa: PTH113 - it never raises
    return not is_path and (listed_device(text) is not None or Path(text).name == text)


def find_device(device: str | os.PathLike[str]) -> Datasheet:
    """Reads a TOML file, or looks a name up in the catalogue, ignoring letter case and punctuation."""
    text = os.fspath(device)
    if text.lower().endswith(".toml"):
        return read_datasheet(Path(text))
    if sheet := listed_device(text):
        return sheet
    spellings = {spelling: sheet.name for sheet in catalogue() for spelling in _spellings(sheet)}
    names = ", ".join(sheet.name for sheet in catalogue())
    hint = did_you_mean(text, spellings) or f"give a .toml file, or one of {names}"
    raise DeviceError(f"{text[:60]!r} is not a file, and is not in the catalogue; {hint}")


def did_you_mean(given: str, names: Iterable[str] | Mapping[str, str]) -> str | None:
    """Suggests the names that contain `given` or are close to it. `names` may map aliases to names."""
    meanings = {plain_name(each): names[each] if isinstance(names, Mapping) else each for each in names}
    plain = plain_name(given)
    close = [each for each in meanings if plain and plain in each] or get_close_matches(plain, meanings)
    return f"did you mean {' or '.join(dict.fromkeys(meanings[each] for each in close))}?" if close else None


def listed_device(name: str) -> Datasheet | None:
    return next((sheet for sheet in catalogue() if has_name(sheet, name)), None)


def has_name(sheet: Datasheet, name: str) -> bool:
    """Whether `name` is the device's name, title or one of its aliases."""
    return plain_name(name) in _spellings(sheet)


def plain_name(name: str) -> str:
    """Drops letter case, spaces and punctuation, so that two spellings of a name compare equal."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _spellings(sheet: Datasheet) -> list[str]:
    return [plain_name(name) for name in (sheet.name, sheet.title, *sheet.aliases) if name]
