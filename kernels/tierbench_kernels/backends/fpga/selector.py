"""Parses the selector that follows `fpga:`. It opens no link, so the cycle model's users can import it."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

from tierbench_kernels.backends.fpga.design import Design, Platform
from tierbench_kernels.text import decode, parse_toml

_MAX_FILE_BYTES = 1 << 16
_SIZE = re.compile(r"(?:(\d{1,9})x(\d{1,9}))?(?:@(\d+(?:\.\d+)?) ?(?:mhz)?)?")
_TABLES = {
    table: [field.name for field in dataclasses.fields(kind)]
    for table, kind in (("design", Design), ("platform", Platform))
}


class Overlay(NamedTuple):
    design: Design
    platform: Platform

    def __str__(self) -> str:
        return f"{self.design} at {self.platform}"


def parse_selector(selector: str | None) -> Overlay | Path:
    """Returns the overlay to simulate, or the path of a board's bitstream. Raises ValueError if invalid."""
    text = (selector or "").strip()
    if text.lower().endswith(".bit"):
        return Path(text).expanduser()
    try:
        return _from_file(Path(text).expanduser()) if text.lower().endswith(".toml") else _from_size(text)
    except ValueError as error:
        raise ValueError(f"fpga:{text}: {error}") from None


def _from_size(text: str) -> Overlay:
    match = _SIZE.fullmatch(text.lower().replace("\N{MULTIPLICATION SIGN}", "x"))
    if match is None:
        raise ValueError(
            "give PE x SIMD as in 32x128, with MHz as in 32x128@300, a .toml file or a .bit file"
        )
    pe, simd, megahertz = match.groups()
    if megahertz and not 1 <= float(megahertz) <= 2000:
        raise ValueError(f"the clock is in MHz, from 1 to 2000, not {megahertz}")
    design = Design(int(pe), int(simd)) if pe else Design()
    return Overlay(design, Platform(float(megahertz) * 1e6) if megahertz else Platform())


def _from_file(path: Path) -> Overlay:
    """Reads an overlay from TOML. Its optional keys go under [design] and [platform], or at the top."""
    values: dict[str, Any] = {}
    for name, entry in _read(path).items():
        is_table = isinstance(entry, dict)
        if is_table and name.lower() not in _TABLES:
            raise ValueError(f"unknown table [{name}]; there are [design] and [platform]")
        for key, value in entry.items() if is_table else [(name, entry)]:
            field = key.lower().replace("-", "_")
            if not any(field in fields for fields in _TABLES.values()):
                known = "; ".join(f"[{table}] has {', '.join(fields)}" for table, fields in _TABLES.items())
                raise ValueError(f"unknown key {key!r}; {known}")
            if field in values:
                raise ValueError(f"{field} is given twice; keep one")
            values[field] = value
    design, platform = ({key: values[key] for key in fields if key in values} for fields in _TABLES.values())
    return Overlay(Design(**design), Platform(**platform))


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("this is not a file")
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the file: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"a design's file holds {_MAX_FILE_BYTES} bytes at most, and this is larger")
    return parse_toml(decode(data))
