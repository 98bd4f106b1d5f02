"""TOML as people save and type it: keys in any case and spacing."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tierbench.errors import InputError
from tierbench.reading import read_text
from tierbench_kernels.text import parse_toml

MAX_FILE_BYTES = 2**18
_Read = TypeVar("_Read")


class SpellingError(ValueError):
    """A fault in a key or a value, which can be found again by how it is spelt."""

    def __init__(self, cause: str, spelling: str) -> None:
        super().__init__(cause)
        self.spelling = spelling


def read_toml(path: Path, what: str, interpret: Callable[[Mapping[str, Any]], _Read]) -> _Read:
    """`interpret` raises ValueError for a fault. tomllib keeps no lines, so that fault's is searched for."""
    text = read_text(path, what, MAX_FILE_BYTES)
    try:
        return interpret(parse_toml(text))
    except SpellingError as error:
        pattern = re.compile(rf"(?<![\w.,]){re.escape(error.spelling[:200])}(?!\w)")
        lines = [n for n, line in enumerate(text.split("\n"), 1) if pattern.search(line.partition("#")[0])]
        raise InputError(f"{path}{f', line {lines[0]}' if len(lines) == 1 else ''}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def suggestion(given: str, keys: Collection[str]) -> str:
    close = difflib.get_close_matches(given, keys, 1, 0.8)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(keys)}"


def known(
    table: Mapping[str, Any],
    keys: Collection[str],
    place: str,
    hint: Callable[[str, Collection[str]], str] = suggestion,
    synonyms: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The table under the usual spelling of each key."""
    meanings = {**(synonyms or {}), **{key: key for key in keys}}
    spellings = {re.sub("[ _-]", "", word): key for word, key in meanings.items() if key in keys}
    found = {}
    for given, value in table.items():
        plain = re.sub("[ _-]", "", given.lower())
        key = spellings.get(plain) or spellings.get(plain.removesuffix("s"))
        if key is None:
            raise SpellingError(
                f"unknown key {given[:40]!r}{place}; {hint(given[:200].lower(), keys)}", given
            )
        if key in found:
            raise SpellingError(f"{key} is given twice{place}; keep one", given)
        found[key] = value
    return found


def typed(
    table: Mapping[str, Any], key: str, kind: type, default: Any, wanted: str = "text in quotes"
) -> Any:
    if key in table and not isinstance(table[key], kind):
        raise ValueError(f"{key} must be {wanted}")
    return table.get(key, default)
