"""Text and TOML as people save them. Every file that tierbench reads as text is decoded here."""

import json
import re
import sys
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_DEPTH = 200
TOO_DEEP = f"the limit is {MAX_DEPTH} levels of nesting"
_INVISIBLE = "\ufeff\u200b\u2060\x1a"  # left by joining files, by web pages and by DOS


def decode(content: bytes) -> str:
    """UTF-8, 16 or 32, or else Windows-1252, in which Excel saves CSV. Every line ends in a line feed."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    for character in _INVISIBLE:
        text = text.replace(character, "")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def parse_toml(text: str) -> dict[str, Any]:
    """Bad text is a ValueError."""
    text = re.sub(r"(?m)^```\w*$", "", text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a page
    for number, line in enumerate(text.split("\n"), 1):
        # tomllib's time and memory grow with the square of a dotted key's length.
        if line.count(".") > MAX_DEPTH and not line.lstrip().startswith("#"):
            raise ValueError(f"{TOO_DEEP}, and line {number} has more dots")
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(
            f"not valid TOML: {error}; words, figures with units and keys with spaces go in straight quotes, "
            "and numbers have no commas"
        ) from None
    check_depth(document)
    return document


def check_depth(document: object) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return
        level = [part for each in nests for part in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)
