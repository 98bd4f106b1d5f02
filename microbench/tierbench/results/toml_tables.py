"""TOML as people save and type it: keys in any case and spacing."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any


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
            raise ValueError(f"unknown key {given[:40]!r}{place}; {hint(given.lower(), keys)}")
        if key in found:
            raise ValueError(f"{key} is given twice{place}; keep one")
        found[key] = value
    return found


def typed(
    table: Mapping[str, Any], key: str, kind: type, default: Any, wanted: str = "text in quotes"
) -> Any:
    if key in table and not isinstance(table[key], kind):
        raise ValueError(f"{key} must be {wanted}")
    return table.get(key, default)
